import type { Problem } from "../base/errors.js";
import type { Tombstone, UnreachedCopy } from "../catalog/erasures.js";
import { readErasureEntries } from "../catalog/erasures.js";
import type { ThreadName } from "../catalog/journal.js";
import { countEntries } from "../catalog/journal.js";
import type { StoreItems } from "../checkpoints/long-term-store.js";
import type { Context } from "../core/context.js";
import type { LabelCoverage, Selection } from "../core/select.js";
import type { Sql } from "../db/sql.js";
import type { Remaining } from "../store/store.js";
import type { Erasing } from "./erase-checks.js";

/**
 * `erased`: nothing that coldthread can reach is left. `pending`: a hold, a lock or a run is in the way, and it will come up
 * again. `refused` and `failed`: see `problem`. `would-erase`: a dry run found nothing in the way.
 */
export type ErasureOutcome = "erased" | "pending" | "refused" | "failed" | "would-erase";

/** What became of one thread. It holds nothing of the conversation. */
export interface Receipt {
  /** Both null where an earlier run had already removed the id. */
  schema: string | null;
  threadId: string | null;
  /** How the journal and the store name the thread. Empty where `erasePending` reports on a request's long-term store. */
  digest: string;
  outcome: ErasureOutcome;
  /** Null if it is `erased` or `would-erase`. */
  problem: Problem | null;
  dryRun: boolean;
  /** Whether this is a restored copy of a thread that was asked for. */
  copy: boolean;
  at: Date;
  actor: string;
  case: string | null;
  /** Of the whole request that it belongs to. Null in a dry run, and where only the thread's erasure is on record. */
  receiptId: string | null;
  /** Threads that the request's labels could not judge. */
  unlabelled: number;
  /** Cases whose filter hold may cover this unlabelled thread, if that is why it was refused. */
  mayBelongTo: string[];
  /** By the erasure so far; in a dry run, the rows and archives that would be. `tableRows` are of `erasure.tables`. */
  destroyed: { rows: number; archives: number; objectVersions: number; uploads: number; tableRows: number };
  remains: {
    objectVersions: Remaining[];
    copies: UnreachedCopy[];
    exportedBundles: number;
    /** Tables that may hold something of the thread, and that `erasure.tables` does not name. */
    tables: string[];
    /** Places that coldthread never touches. */
    untouched: string[];
  };
}

/** What became of the person's part of LangGraph's long-term store. */
export interface StoreErasure extends StoreItems {
  /** `left`: nothing there was asked for; see `notes`. */
  outcome: ErasureOutcome | "left";
  /** What was left, and why. */
  notes: string[];
}

/** What became of one request to erase. */
export interface ErasureReceipt extends LabelCoverage {
  /** Fetches it again. Whoever has it can read the names in it. Null if nothing was recorded. */
  id: string | null;
  /** The worst among its parts. */
  outcome: ErasureOutcome;
  dryRun: boolean;
  /** Stands for what was chosen. A request that repeats it is refused if it would choose anything else. */
  preview: string;
  at: Date;
  actor: string;
  case: string | null;
  selection: Selection;
  threads: Receipt[];
  /** Threads in which the person only took part, or whose id others have used too. They stay, and can be erased by id. */
  participated: ThreadName[];
  longTermStore: StoreErasure;
}

export const NOTHING_DESTROYED: Readonly<Receipt["destroyed"]> = {
  rows: 0,
  archives: 0,
  objectVersions: 0,
  uploads: 0,
  tableRows: 0,
};

const OUT_OF_REACH = [
  "backups, replicas' delayed copies and archived WAL",
  "the deleted rows' bytes on disk, until Postgres reuses the space",
  "copies of the store",
];

export function untouched(erasesStore: boolean): string[] {
  return [
    erasesStore
      ? "the namespaces of LangGraph's long-term store that erasure.store does not name"
      : "LangGraph's long-term store",
    ...OUT_OF_REACH,
  ];
}

export function blankReceipt(
  { author }: Context,
  digest: string,
  { dryRun, copyOf }: Pick<Erasing, "dryRun" | "copyOf">,
): Receipt {
  return {
    ...{ threadId: null, schema: null, digest, outcome: dryRun ? "would-erase" : "erased", problem: null, dryRun },
    ...{ copy: copyOf !== undefined, at: new Date(), actor: author.actor, case: author.case ?? null },
    ...{ receiptId: null, unlabelled: 0, mayBelongTo: [] },
    destroyed: { ...NOTHING_DESTROYED },
    remains: { objectVersions: [], copies: [], exportedBundles: 0, tables: [], untouched: untouched(false) },
  };
}

/** Fills in what the journal says was destroyed, and by whom, so that every retry tells the same. */
export async function fillFromJournal(
  sql: Sql,
  receipt: Receipt,
  tombstones: Tombstone[],
  until?: Date,
): Promise<void> {
  const destroyed = { ...NOTHING_DESTROYED };
  for (const { digest, unreachedCopies } of tombstones) {
    const entries = await readErasureEntries(sql, digest, until);
    for (const { details } of entries) {
      for (const name of ["rows", "archives", "uploads", "tableRows"] as const) destroyed[name] += details[name] ?? 0;
      destroyed.objectVersions += details.removed ?? 0;
    }
    const [first] = entries;
    if (first?.action === "erase") Object.assign(receipt, { at: first.at, actor: first.actor, case: first.case });
    receipt.remains.copies.push(...unreachedCopies);
    receipt.remains.exportedBundles += await countEntries(sql, digest, "export");
  }
  receipt.destroyed = destroyed;
}
