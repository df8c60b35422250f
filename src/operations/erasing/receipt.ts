import type { UnreachedCopy } from "../../catalog/erasures.js";
import type { Problem } from "../../errors.js";
import type { Remaining } from "../../store/store.js";

/**
 * `erased`: nothing that coldthread can reach is left. `pending`: a hold or a lock is in the way, and it will come up
 * again. `refused` and `failed`: see `problem`. `would-erase`: a dry run found nothing in the way.
 */
export type ErasureOutcome = "erased" | "pending" | "refused" | "failed" | "would-erase";

/** What became of one thread. It holds nothing of the conversation. */
export interface Receipt {
  /** Both null where an earlier run had already removed the id. */
  schema: string | null;
  threadId: string | null;
  /** How the journal and the store name the thread. */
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
  /** By this run; in a dry run, the rows and archives that would be. */
  destroyed: { rows: number; archives: number; objectVersions: number; uploads: number };
  remains: {
    objectVersions: Remaining[];
    copies: UnreachedCopy[];
    exportedBundles: number;
    /** Places that coldthread never touches. */
    untouched: string[];
  };
}

export const UNTOUCHED: string[] = [
  "LangGraph's long-term store",
  "backups, replicas' delayed copies and archived WAL",
  "the deleted rows' bytes on disk, until Postgres reuses the space",
  "copies of the store",
];
