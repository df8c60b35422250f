import { type Fields, field, isFields, tagged, type Value } from "../../src/encodings/value.js";
import type { TranscriptEntry } from "../../src/replay/describe-steps.js";
import { describeSteps, type StepText } from "../../src/replay/describe-steps.js";
import type { Change, Replay, State, Step } from "../../src/replay/model.js";

export type Mark = "error" | "question" | "branch" | "human" | "ai" | "tool" | "quiet";

export interface DescribedStep extends StepText {
  /** What belongs in a chat: the entries without changes of data. */
  chatEntries: TranscriptEntry[];
  /** The most notable thing in the step. */
  mark: Mark;
}

const MARKS = ["error", "question", "human", "ai", "tool"] as const;
const ABOUT_A_MESSAGE = /^(User|Assistant|Tool|System|Summary|Message|Remove message)\b/;

export function stepsForPlayer(replay: Replay): DescribedStep[] {
  return describeSteps(replay).map((text) => {
    const chatEntries = text.entries.filter(belongsInChat);
    return { ...text, chatEntries, mark: markOf(text.step, chatEntries) };
  });
}

function belongsInChat({ tone, label }: TranscriptEntry): boolean {
  return tone === "removed" ? ABOUT_A_MESSAGE.test(label) : tone !== "data";
}

function markOf(step: Step, chatEntries: TranscriptEntry[]): Mark {
  const mark = MARKS.find((tone) => chatEntries.some((entry) => entry.tone === tone)) ?? "quiet";
  return step.forkedFrom !== null && mark !== "error" && mark !== "question" ? "branch" : mark;
}

export const MARK_NAMES: Record<Mark, string> = {
  error: "Error",
  question: "Approval",
  branch: "New branch",
  human: "User",
  ai: "Assistant",
  tool: "Tool",
  quiet: "",
};

/** The steps of a replay and the one in view, which the player's panes share. */
export interface StepCursor {
  steps: DescribedStep[];
  /** The `number` of the step in view. */
  current: number;
  goTo(step: number): void;
}

/** Only every so many steps' state is kept, since memory would otherwise grow with steps times messages. */
const KEEP_EVERY = 64;

/** The state at any step, from the steps' changes alone, so that stepping asks nothing of the server. */
export class StateCache {
  readonly #kept = new Map<number, State>();

  constructor(private readonly steps: Step[]) {}

  at(number: number | null): State {
    const path: Step[] = [];
    let state: State = {};
    for (let step = this.steps[(number ?? 0) - 1]; step; step = this.steps[(step.previous ?? 0) - 1]) {
      const kept = this.#kept.get(step.number);
      if (kept || path.length === this.steps.length) {
        state = kept ?? state;
        break;
      }
      path.push(step);
    }
    for (const [index, step] of path.reverse().entries()) {
      for (const change of step.changes) state = this.#apply(state, change, 0);
      if (index % KEEP_EVERY === KEEP_EVERY - 1) this.#kept.set(step.number, state);
    }
    return state;
  }

  #apply(fields: Fields, change: Change, depth: number): Fields {
    const key = change.path[depth] ?? "";
    const old = Object.hasOwn(fields, key) ? fields[key] : undefined;
    if (depth < change.path.length - 1) return { ...fields, [key]: this.#apply(old as Fields, change, depth + 1) };
    switch (change.op) {
      case "set":
        return { ...fields, [key]: this.#withoutReferences(change.after) };
      case "append":
        return { ...fields, [key]: `${old}${change.text}` };
      case "splice": {
        const list = old as Value[];
        const rest = list.slice(change.index + change.removed.length);
        return { ...fields, [key]: list.slice(0, change.index).concat(change.added, rest) };
      }
      case "remove":
        return Object.fromEntries(Object.entries(fields).filter(([name]) => name !== key));
    }
  }

  #withoutReferences(value: Value): Value {
    const repeat = tagged(Array.isArray(value) ? value[0] : value, "repeat");
    if (repeat) {
      const held = field(this.at(repeat.step), repeat.channel) ?? null;
      return Array.isArray(value) ? (held as Value[]).slice(0, repeat.count ?? 0).concat(value.slice(1)) : held;
    }
    if (!isFields(value)) return value;
    return Object.fromEntries(Object.entries(value).map(([key, part]) => [key, this.#withoutReferences(part)]));
  }
}
