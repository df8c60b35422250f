import type { Entry } from "./ledger.js";

/**
 * Every row that the application committed and did not itself overwrite or delete. Rows are told apart by content:
 * a key that is inserted again after its row was archived makes a second row, and both are owed.
 */
export function owedRows(ledger: Entry[], mayDelete: (row: Entry, at: number) => boolean): Entry[] {
  const owed = new Map<string, Entry>();
  for (const entry of ledger) {
    const row = owed.get(entry.digest);
    if (entry.event === "written" || entry.event === "overwritten") owed.delete(entry.digest);
    if (entry.event === "written") owed.set(entry.digest, entry);
    if (entry.event === "deleted" && row && mayDelete(row, entry.at)) owed.delete(entry.digest);
  }
  return [...owed.values()];
}

/** Rows that a restore wrote and the application never had. */
export function inventedRows(ledger: Entry[]): Entry[] {
  const written = new Set(ledger.filter(({ event }) => event === "written").map(({ digest }) => digest));
  return ledger.filter(({ event, digest }) => event === "restored" && !written.has(digest));
}

/**
 * The rows of one thread that a restore must bring back: the last version of each key, and of a thread that
 * may have started anew, only those that descend from the same first checkpoint as its newest.
 */
export function currentConversation(owed: Entry[], mayStartAnew: boolean): Entry[] {
  const rows = [...new Map(owed.map((row) => [row.key, row])).values()];
  if (!mayStartAnew) return rows;
  const checkpoints = rows.filter(({ blobs }) => blobs).sort((a, b) => (a.key < b.key ? -1 : 1));
  const rootOf = new Map<string | null, string | null>();
  for (const { checkpoint, parent } of checkpoints) rootOf.set(checkpoint, rootOf.get(parent) ?? checkpoint);
  const root = rootOf.get(checkpoints.at(-1)?.checkpoint ?? null);
  const isCurrent = ({ checkpoint }: Entry): boolean => root !== undefined && rootOf.get(checkpoint) === root;
  const blobs = new Set(checkpoints.filter(isCurrent).flatMap((row) => row.blobs));
  return rows.filter((row) => isCurrent(row) || blobs.has(row.key));
}
