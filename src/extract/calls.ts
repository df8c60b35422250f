// Each tool call once, with the arguments that it ran with. A dialogue has the calls as messages word them: an edited
// message repeats all its calls, and in Python a reviewer's edit is in no message at all.

import { addToGroup, groupBy } from "../base/collections.js";
import { field, sameValue, textField, type Value } from "../encodings/value.js";
import { MESSAGES, RESUME } from "../replay/channels.js";
import type { Dialogue, DialogueMessage, DialogueToolCall } from "../replay/dialogue.js";
import { itemsWithin } from "../replay/find-messages.js";
import type { History, LinkedCheckpoint } from "../replay/history.js";
import { channelAt } from "../replay/stored-values.js";

export interface DistinctCall {
  /** As it was when it was answered, or else as it stands. */
  call: DialogueToolCall;
  /** The arguments that were first asked for, if they were others. */
  editedFrom?: Value | undefined;
  /** By `identityOf`. A fork can run a call again. */
  results: Set<unknown>;
}

/** Where Python's `HumanInTheLoopMiddleware` keeps a turn's edits, by call id. */
const REVIEWER_EDITS = "hitl_edited_tool_calls";

export function distinctCalls({ checkpoints }: History, dialogue: Dialogue): DistinctCall[] {
  const callsOf = groupBy(dialogue.toolCalls, ({ message }) => message);
  const saidAs = groupBy(dialogue.messages, identityOf);
  const reruns = findReruns(dialogue, callsOf);

  const asRun = (call: DialogueToolCall, result: DialogueMessage): DialogueToolCall => {
    const { step, pending } = saidAs.get(identityOf(result))?.[0] ?? result;
    const checkpoint = step === null ? undefined : checkpoints[step - 1];
    const edit = checkpoint && call.id ? reviewerEdit(checkpoint, pending, call.id) : undefined;
    const superseded = call.superseded || (result !== call.result && result.superseded);
    return {
      ...call,
      name: textField(edit, "name") ?? call.name,
      args: field(edit, "args") ?? call.args,
      result,
      superseded,
    };
  };
  const withRuns = (call: DialogueToolCall): DialogueToolCall[] => {
    if (!call.result) return [call];
    const runs = [...(reruns.get(call) ?? []), call.result].map((result) => asRun(call, result));
    return [{ ...call, result: null, superseded: true }, ...runs];
  };
  return [...groupWordings(callsOf)].flatMap((wordings) => mergeWordings(wordings.flatMap(withRuns)));
}

/** The same for each wording of an edited message. */
function identityOf(said: DialogueMessage): unknown {
  const { id } = said.message;
  return id === undefined ? said : `${said.conversation} ${id}`;
}

/** The dialogue pairs a call with one result. Any other that follows it on another branch is that of another run. */
function findReruns(
  { messages, toolCalls }: Dialogue,
  callsOf: Map<DialogueMessage, DialogueToolCall[]>,
): Map<DialogueToolCall, DialogueMessage[]> {
  const paired = new Set(toolCalls.map(({ result }) => result && identityOf(result)));
  const latest = new Map<string | null, DialogueToolCall>();
  const reruns = new Map<DialogueToolCall, DialogueMessage[]>();
  for (const said of messages) {
    for (const call of callsOf.get(said) ?? []) latest.set(call.id, call);
    const { toolCallId } = said.message;
    const call = toolCallId && !paired.has(identityOf(said)) ? latest.get(toolCallId) : undefined;
    if (call?.result && call.result.branch !== said.branch) addToGroup(reruns, call, said);
  }
  return reruns;
}

/**
 * The name and arguments that ran in place of the call's own, given the step that has its result. The result's text
 * tells of the edit too, but any tool could write that.
 */
function reviewerEdit(step: LinkedCheckpoint, pending: boolean, callId: string): Value | undefined {
  const edit = field(channelAt(step, REVIEWER_EDITS), callId);
  if (edit !== undefined) return edit;
  // With `interrupt_mode="per_call"`, it is the answer to the task that ran the tool.
  const { decode } = step.conversation;
  const writes = (pending ? step : step.parent)?.writes ?? [];
  for (const answer of writes.filter(({ channel }) => channel === RESUME)) {
    const action = field([decode(answer.stored)].flat()[0], "edited_action");
    if (action === undefined) continue;
    const written = writes
      .filter(({ taskId, channel }) => taskId === answer.taskId && channel === MESSAGES)
      .flatMap(({ stored }) => itemsWithin(decode(stored), MESSAGES));
    if (written.length === 1 && written[0]?.message?.toolCallId === callId) return action;
  }
  return undefined;
}

/** For each call, its wordings in the order said. */
function* groupWordings(callsOf: Map<DialogueMessage, DialogueToolCall[]>): Generator<DialogueToolCall[]> {
  for (const edits of groupBy(callsOf, ([said]) => identityOf(said)).values()) {
    // Some models give several calls of one message the same id, or none.
    const keyed = edits.flatMap(([, calls]) =>
      [...groupBy(calls, ({ id, name }) => id || name)].flatMap(([id, sameId]) =>
        sameId.map((call, place) => ({ call, key: `${place} ${id}` })),
      ),
    );
    for (const wordings of groupBy(keyed, ({ key }) => key).values()) yield wordings.map(({ call }) => call);
  }
}

/** Wordings stay apart only if their arguments differ, and each was answered or still awaits its answer. */
function mergeWordings(wordings: DialogueToolCall[]): DistinctCall[] {
  const merged: DistinctCall[] = [];
  for (const wording of wordings) {
    const result = wording.result && identityOf(wording.result);
    let same =
      merged.find(({ results }) => results.has(result)) ??
      merged.find(({ call }) => call.name === wording.name && sameValue(call.args, wording.args));
    if (!same) {
      const first = merged[0]?.call.args;
      const editedFrom = first === undefined || sameValue(first, wording.args) ? undefined : first;
      same = { call: wording, editedFrom, results: new Set() };
      merged.push(same);
    }
    const { call } = same;
    same.call = {
      ...(call.result ? call : wording),
      result: wording.result && !wording.result.superseded ? wording.result : (call.result ?? wording.result),
      superseded: call.superseded && wording.superseded,
    };
    if (result !== null) same.results.add(result);
  }
  const kept = merged.filter(({ call }) => call.result !== null || !call.superseded);
  return kept.length > 0 ? kept : merged.slice(-1);
}
