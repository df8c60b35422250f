import type { BatchJob, Outcome } from "../src/archive/batch.js";
import type { Author } from "../src/catalog/journal.js";
import type { Progress } from "../src/core/outcomes.js";
import type { RestoreReport, RestoreRequest } from "../src/restore/restore.js";
import type { SweepReport } from "../src/sweep/report.js";
import type { Place } from "../src/sweep/run-batches.js";
import type { ArchiveRequest } from "../src/sweep/sweep.js";

// Jobs are stored in the queue as they are, so none of this may hold a credential.

/** One turn of a schedule. */
export interface Turn {
  schedule: string;
  /** In ISO 8601. */
  slot: string;
}

/** An order that someone may be waiting for. */
interface Asked<Request> {
  author: Author;
  request: Request;
  /** Whether anyone looks at its progress. */
  watched?: boolean;
}

export interface Sweeping {
  order: Asked<ArchiveRequest> & { turn?: Turn };
  /** `name` tells this sweep's batches from those of another under the same job id. */
  state: { name: string; startedAt: number; failures: number; place?: Place; progress?: Progress };
  /** Null for a turn that was no longer owed. */
  result: SweepReport | null;
}

export interface Batching {
  order: { author: Author; batch: BatchJob };
  state: { attempts: number; outcomes: Outcome[] };
  result: Outcome[];
}

export interface Rehydrating {
  order: Asked<Omit<RestoreRequest, "toUrl">>;
  state: {
    startedAt: number;
    failures: number;
    /** What earlier attempts settled. */
    earlier?: RestoreReport;
    /** The threads that are left, where they are known by name. */
    left?: string[];
    /** Threads that were restored, and that the next attempt will meet again and skip. */
    repeats?: number;
    progress?: Progress;
  };
  result: RestoreReport;
}

export interface Chore {
  order: { author: Author } & ({ kind: "heal"; schemas: string[] } | { kind: "scrub" | "expire"; turn: Turn });
  state: { failures: number };
  result: null;
}
