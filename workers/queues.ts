// The four queues, and what their jobs hold. Jobs are stored as they are and outlive an upgrade, so no field may hold a
// credential or change its name.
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

/** One scheduled time of one schedule. */
export interface Occurrence {
  schedule: string;
  /** The scheduled time, in ISO 8601. */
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
  /** Null if another job has already run for the same scheduled time. */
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
    /** The totals of the threads that earlier attempts finished. */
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
  maintenance: JobQueue<MaintenanceJobType>;
  close(): Promise<void>;
}

/** Needs a catalog that has recorded its store. */
export async function openQueues(context: Context): Promise<Queues> {
  const backend = await openBackend(context.settings);
  const [prefix] = await Promise.all([readQueuePrefix(context.db), backend.prepare()]);
  const names = queueNames(prefix);
  const queues = {
    sweeps: new JobQueue<SweepJobType>(backend, names.sweeps),
    batches: new JobQueue<BatchJobType>(backend, names.batches),
    restores: new JobQueue<RestoreJobType>(backend, names.restores),
    maintenance: new JobQueue<MaintenanceJobType>(backend, names.chores),
  };
  return { backend, prefix, ...queues, close: () => closeQueues(backend, Object.values(queues)) };
}
