import type { ArchiveOutcome, BatchJob } from "../src/archive/batch.js";
import type { Author } from "../src/catalog/journal.js";
import type { Context } from "../src/core/context.js";
import type { Progress } from "../src/core/outcomes.js";
import type { Backend } from "../src/queue/backend.js";
import { closeQueues, JobQueue, openBackend, queueNames, readQueuePrefix } from "../src/queue/job-queue.js";
import type { RestoreReport, RestoreRequest } from "../src/restore/restore.js";
import type { SweepReport } from "../src/sweep/report.js";
import type { ResumePoint } from "../src/sweep/run-batches.js";
import type { ArchiveRequest } from "../src/sweep/sweep.js";

// Jobs are stored in the queue as they are, so none of this may hold a credential.

/** One turn of a schedule. */
export interface Occurrence {
  schedule: string;
  /** In ISO 8601. */
  slot: string;
}

/** An order that someone may be waiting for. */
interface RequestOrder<Request> {
  author: Author;
  request: Request;
  /** Whether anyone looks at its progress. */
  watched?: boolean;
}

export interface SweepJobType {
  order: RequestOrder<ArchiveRequest> & { turn?: Occurrence };
  /** `name` tells this sweep's batches from those of another under the same job id. */
  state: { name: string; startedAt: number; failures: number; place?: ResumePoint; progress?: Progress };
  /** Null for a turn that was no longer owed. */
  result: SweepReport | null;
}

export interface BatchJobType {
  order: { author: Author; batch: BatchJob };
  state: { attempts: number; outcomes: ArchiveOutcome[] };
  result: ArchiveOutcome[];
}

export interface RestoreJobType {
  order: RequestOrder<Omit<RestoreRequest, "toUrl">>;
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

export interface MaintenanceJobType {
  order: { author: Author } & ({ kind: "heal"; schemas: string[] } | { kind: "scrub" | "expire"; turn: Occurrence });
  state: { failures: number };
  result: null;
}

/** A queue for each kind of work, so that a restore never waits behind a sweep, nor a batch behind its own sweep. */
export interface Queues {
  backend: Backend;
  /** What the queues' names start with. */
  prefix: string;
  sweeps: JobQueue<SweepJobType>;
  batches: JobQueue<BatchJobType>;
  restores: JobQueue<RestoreJobType>;
  chores: JobQueue<MaintenanceJobType>;
  close(): Promise<void>;
}

/** Needs a catalog that is bound to its store. */
export async function openQueues(context: Context): Promise<Queues> {
  const backend = await openBackend(context.settings);
  const [name] = await Promise.all([readQueuePrefix(context.db), backend.prepare()]);
  const names = queueNames(name);
  const lanes = {
    sweeps: new JobQueue<SweepJobType>(backend, names.sweeps),
    batches: new JobQueue<BatchJobType>(backend, names.batches),
    restores: new JobQueue<RestoreJobType>(backend, names.restores),
    chores: new JobQueue<MaintenanceJobType>(backend, names.chores),
  };
  return { backend, prefix: name, ...lanes, close: () => closeQueues(backend, Object.values(lanes)) };
}
