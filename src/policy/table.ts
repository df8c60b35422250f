import type { ThreadFacts } from "../checkpoints/facts.js";
import { type ApplicationTable, THREAD_STATES, type ThreadState } from "../settings/settings.js";
import { quote } from "../settings/wording.js";

/** What the application's table adds to a decision. Empty where it has nothing to say. */
export interface TableView {
  /** Why it keeps the thread, whatever its age. */
  objection?: string;
  state?: ThreadState;
  updatedAt?: Date | null;
}

export function consultTable(table: ApplicationTable | undefined, listed: ThreadFacts["listed"]): TableView {
  if (!table) return {};
  if (listed === undefined) return { objection: `${table.name} was not read` };
  if (listed === null) return table.unlisted === "keep" ? { objection: `not listed in ${table.name}` } : {};
  const { status, updatedAt } = listed;
  if (table.status === undefined) return { updatedAt };
  if (status === null) return { objection: `no status in ${table.name}` };
  const state = Object.hasOwn(table.states, status)
    ? table.states[status]
    : THREAD_STATES.find((name) => name === status);
  return state
    ? { state, updatedAt }
    : { objection: `status ${quote(status)} in ${table.name} is not mapped to a state` };
}
