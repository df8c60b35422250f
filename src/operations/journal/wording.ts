import type { SealedEntry } from "../../catalog/journal-chain.js";
import type { Choice } from "../../policy/choice.js";
import { formatDuration } from "../../settings/duration.js";
import { THREAD_STATES } from "../../settings/settings.js";
import type { Rules } from "../rules/judge.js";
import type { JournalVerdict } from "./verify.js";

const SHORT = 40;

/** An entry's note and its short facts, as one line for people. Keys, hashes and tables are left to the JSON. */
export function describeDetails({ action, details, note, noteHash }: Omit<SealedEntry, "prev" | "hash">): string {
  const facts = Object.entries(action === "policy" ? policyFacts(details) : details).flatMap(([name, value]) => {
    if (value === true) return [name];
    const plain = Array.isArray(value) && value.every((item) => typeof item !== "object") ? value.join("+") : value;
    const shown = (typeof plain === "string" && plain !== "" && plain.length <= SHORT) || typeof plain === "number";
    return shown ? [`${name} ${plain}`] : [];
  });
  const said = note !== null ? [JSON.stringify(note)] : noteHash ? ["(note removed)"] : [];
  return [...said, ...facts].join(", ");
}

/** Why a journal in which no fault was found is not sound either. */
export function describeUncopied({ uncopied, unsealed }: JournalVerdict): string {
  const entries = uncopied === 1 ? "1 journal entry is" : `${uncopied.toLocaleString("en-US")} journal entries are`;
  const notSealed = unsealed > 0 ? ` (${unsealed.toLocaleString("en-US")} not even sealed)` : "";
  return `${entries} not yet copied to the store${notSealed}, so a change or a removal there would not show`;
}

function policyFacts({ policy, retention, olderThan, include }: Partial<Rules> & Choice): object {
  const age = (value: unknown): unknown => (typeof value === "number" ? formatDuration(value) : value);
  return {
    ...Object.fromEntries(THREAD_STATES.map((state) => [state, age(policy?.[state])])),
    rules: policy?.rules?.length || undefined,
    keep: age(retention?.keep),
    thenDelete: retention?.thenDelete,
    olderThan: age(olderThan),
    include,
  };
}
