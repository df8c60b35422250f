// Submits a job, and lets the process that has taken it keep its record.
import { randomUUID } from "node:crypto";
import pLimit from "p-limit";
import { ColdthreadError, toProblem } from "../base/errors.js";
import { type Job, type JobChanges, type JobType, updateJob } from "../catalog/jobs.js";
import { takeSubmitLock } from "../catalog/locks.js";
import { type Run, settleSlot } from "../catalog/runs.js";
import type { JobKind, Queues } from "../queue/queues.js";
import type { Context } from "./context.js";
import { withoutErasedThreads } from "./erase-from-jobs.js";

export interface JobOrder {
  kind: JobKind;
  request: unknown;
  /** Whether anyone looks at its progress. */
  watched?: boolean | undefined;
  /** An unfinished job with this key answers in place of a new one. So does one that has ended after `since`. */
  key?: string | undefined;
  since?: Date;
  /** The scheduled time that it stands for, of the schedule that `key` names. Each has one job. */
  slot?: Date | undefined;
  /** Milliseconds before it may start. */
  delay?: number;
  /** A batch has one job for each number, however often it is submitted. */
  batch?: { of: string; number: number };
  retryOf?: string | undefined;
  sweep?: Pick<Run, "mode" | "full" | "asked"> & { schemas: string[] };
}

/**
 * Records a job, hands it to the workers if there are `queues`, and returns its id. Once it is on record the workers
 * find it, even if the queue is down or loses it. A slot that needs no job returns an id that none has.
 */
export async function submitJob(context: Context, order: JobOrder, queues?: Queues): Promise<string> {
  const { db, author, log } = context;
  const { kind, key, slot, batch, sweep, delay = 0 } = order;
  const newId = batch ? `${batch.of}-${batch.number}` : `${kind}-${randomUUID()}`;
  const { id, isNew } = await db.transaction(
    async (tx) => {
      if (key || sweep) await takeSubmitLock(tx);
      const [same] = key
        ? await tx.query<{ id: string }>(
            "select id from coldthread.jobs where key = $1 and (finished_at is null or finished_at > $2)",
            [key, order.since],
          )
        : [];
      if (same || (key && slot && !(await settleSlot(tx, key, slot)))) return { id: same?.id ?? newId, isNew: false };
      // A batch and a search have threads that were found a while ago.
      const { request } =
        batch || kind === "search" ? await withoutErasedThreads(tx, { request: order.request }) : order;
      const added = await tx.query(
        `insert into coldthread.jobs (id, kind, parent_id, retry_of, key, queue, actor, case_name, request, progress,
            due_at, slot, mode, schemas, is_full, asked, run)
          values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, now() + $11 * interval '1 ms', $12, $13, $14, $15, $16,
            case when $2 = 'sweep' then (select coalesce(max(run), 0) + 1 from coldthread.jobs) end)
          on conflict (id) do nothing returning id`,
        [
          ...[newId, kind, batch?.of, order.retryOf, key, queues?.prefix, author.actor, author.case],
          ...[request && JSON.stringify(request), order.watched ? { done: 0, total: null, bytes: 0 } : null, delay],
          ...[slot, sweep?.mode, sweep?.schemas, sweep?.full ?? false, sweep?.asked],
        ],
      );
      return { id: newId, isNew: added.length > 0 };
    },
    { lockTimeout: 0 },
  );
  if (isNew) {
    await queues?.deliver(kind, id, delay).catch((error: unknown) => {
      log.warn({ job: id, error: toProblem(error).message }, "The job is on record, and waits for the queue");
    });
  }
  return id;
}

/** A job that this process has taken. */
export class ActiveJob<T extends JobType> {
  /** Aborts when the job is asked to stop. */
  readonly stopped = new AbortController();
  /** Aborts when the job has passed to another worker, or has been ended for it. */
  readonly lost = new AbortController();
  /** Counts that the next heartbeat saves. */
  latest: Pick<JobChanges, "progress" | "totals"> = {};
  /** What a worker does once it has recorded the attempt. */
  afterSave: (() => Promise<void> | undefined) | undefined;
  private readonly oneAtATime = pLimit(1);

  constructor(
    /** The journal names whoever asked for the job, and not the worker. */
    readonly context: Context,
    /** As it was when it was taken. */
    readonly record: Job<T>,
  ) {
    if (record.stop) this.stopped.abort();
  }

  /** Throws if the job is no longer this process's. */
  save(changes: JobChanges<T>): Promise<void> {
    const { db } = this.context;
    const { state, result, problem } = changes;
    return this.oneAtATime(async () => {
      const all = { ...this.latest, ...changes };
      const saved = await ((state ?? result ?? problem)
        ? db.transaction(async (tx) => updateJob(tx, this.record, await withoutErasedThreads(tx, all)), {
            lockTimeout: 0,
          })
        : updateJob(db, this.record, all));
      if (!saved) this.lost.abort(new ColdthreadError("The job is no longer this worker's"));
      else if (saved.stop) this.stopped.abort();
      this.lost.signal.throwIfAborted();
    });
  }

  /** Shows, every so many milliseconds until `work` ends, that the job's process is alive. */
  async withHeartbeat<R>(every: number, work: () => Promise<R>): Promise<R> {
    let warned = false;
    const warnOnce = (error: unknown): void => {
      if (warned || this.lost.signal.aborted) return;
      warned = true;
      this.context.log.warn({ job: this.record.id, error: toProblem(error).message }, "A job's progress was not saved");
    };
    const timer = setInterval(() => this.oneAtATime.activeCount === 0 && this.save({}).catch(warnOnce), every).unref();
    return work().finally(() => clearInterval(timer));
  }
}
