import type { Period } from "../../catalog/journal-period.js";

/** A date alone is its midnight in UTC. */
export function periodOf({ since, until }: { since?: string | undefined; until?: string | undefined }): Period {
  return { since: since ? new Date(since) : undefined, until: until ? new Date(until) : undefined };
}
