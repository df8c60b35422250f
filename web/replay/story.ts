import type { TranscriptEntry } from "../../src/replay/describe-steps.js";
import { describeSteps, type StepText } from "../../src/replay/describe-steps.js";
import type { Replay, Step } from "../../src/replay/model.js";

export type Mark = "error" | "question" | "branch" | "human" | "ai" | "tool" | "quiet";

export interface Scene extends StepText {
  /** What belongs in a chat: the entries without changes of data, and without what a subgraph has already told. */
  said: TranscriptEntry[];
  /** The most notable thing in the step. */
  mark: Mark;
}

const MARKS = ["error", "question", "human", "ai", "tool"] as const;
const ABOUT_A_MESSAGE = /^(User|Assistant|Tool|System|Message|Remove message)\b/;

export function storyOf(replay: Replay): Scene[] {
  // By the step that started the subgraph.
  const toldBelow = new Map<number | null, Set<string>>();
  return describeSteps(replay).map((passage) => {
    const { step, entries } = passage;
    const spoken = entries.filter(isSpoken);
    const told = step.previous === null ? undefined : toldBelow.get(step.previous);
    const said = spoken.filter((entry) => !(isMessage(entry) && told?.has(keyOf(entry))));
    if (step.calledFrom !== null) {
      const all = toldBelow.get(step.calledFrom) ?? new Set();
      for (const entry of spoken) all.add(keyOf(entry));
      toldBelow.set(step.calledFrom, all);
    }
    return { ...passage, said, mark: markOf(step, said) };
  });
}

function isSpoken({ tone, label }: TranscriptEntry): boolean {
  return tone === "removed" ? ABOUT_A_MESSAGE.test(label) : tone !== "data";
}

function isMessage({ tone }: TranscriptEntry): boolean {
  return tone === "human" || tone === "ai" || tone === "tool" || tone === "system";
}

function keyOf({ label, text }: TranscriptEntry): string {
  return `${label}\n${text}`;
}

function markOf(step: Step, said: TranscriptEntry[]): Mark {
  const mark = MARKS.find((tone) => said.some((entry) => entry.tone === tone)) ?? "quiet";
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
