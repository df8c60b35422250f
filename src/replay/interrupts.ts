import { entriesOf, field, sameValue, type Value } from "../serde/value.js";
import { INTERRUPT } from "./channels.js";
import type { Conversation } from "./history.js";
import type { Interrupt, Task } from "./model.js";

const APPROVER_KEY = /^((approved|answered|reviewed|decided|rejected)_?by|approver|reviewer)(_?(id|name|email))?$/i;

/**
 * A task keeps all its answers but only its latest question. So the last answer belongs to that question if the task
 * got past it, and to an earlier one if it is still waiting.
 */
export function pairAnswers(
  asked: Value | undefined,
  resumed: Value | undefined,
  gotPast: boolean,
  inSubgraph: Value[],
): Interrupt[] {
  const questions = questionsIn(asked).map((question): Interrupt => {
    const relayed = inSubgraph.some((inner) => sameValue(inner, question));
    return { status: gotPast ? "passed" : "unanswered", question, answeredBy: null, ...(relayed && { relayed }) };
  });
  const answers = listOf(resumed).map(answered);
  const last = gotPast && questions.length === 1 && !questions[0]?.relayed ? answers.pop() : undefined;
  return answers.concat(questions.map((question) => ({ ...question, ...last })));
}

export function questionsIn(asked: Value | undefined): Value[] {
  return listOf(asked).map((entry) => {
    const question = field(entry, "value");
    return question === undefined ? entry : question;
  });
}

/** A task that ran a subgraph may pass its question up, or ask one of its own. */
export function subgraphQuestions(conversation: Conversation, taskId: string): Value[] {
  return (conversation.subgraphs.get(taskId) ?? [])
    .flatMap((link) => link.writes.filter(({ channel }) => channel === INTERRUPT))
    .flatMap(({ stored }) => questionsIn(conversation.open(stored)));
}

/** The caller's answers are stored twice, unless the task that took them did not get to store its copy. */
export function withoutCopies(given: Interrupt[], tasks: Task[]): Interrupt[] {
  const taken = tasks.flatMap((task) => task.interrupts);
  if (taken.some(({ relayed }) => relayed)) return [];
  return given.filter(({ answer }) => !taken.some((interrupt) => sameValue(interrupt.answer, answer)));
}

export function answered(answer: Value): Interrupt {
  return {
    status: "answered",
    answer,
    answeredBy: entriesOf(answer).find(([key]) => APPROVER_KEY.test(key))?.[1] ?? null,
  };
}

export function listOf(value: Value | undefined): Value[] {
  if (value === undefined) return [];
  return Array.isArray(value) ? value : [value];
}
