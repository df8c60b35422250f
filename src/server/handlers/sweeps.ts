import { LRUCache } from "lru-cache";
import { z } from "zod";
import type { JobView } from "../../../workers/job-tracker.js";
import { cronTimes } from "../../../workers/schedule.js";
import { readRuns } from "../../catalog/runs.js";
import type { Context } from "../../core/context.js";
import { recordReason } from "../../core/journal.js";
import { pause, resume } from "../../core/pause.js";
import { databaseTime } from "../../db/database.js";
import { MINUTE } from "../../settings/units.js";
import type { PlannedThread } from "../../sweep/plan.js";
import { type PlanSummary, plan } from "../../sweep/plan.js";
import { hasPermission, requirePermission } from "../http/authenticator.js";
import { jsonReply } from "../http/replies.js";
import { fromCursor, type Http, toCursor } from "../http/requests.js";
import type { Answer, Handlers, Services } from "./call.js";

type SweepRoute = "pause" | "resume" | "sweep" | "plan" | "runs" | "jobs" | "job" | "retryJob";

const runCursor = z.object({ before: z.int32() });
const offsetCursor = z.object({ offset: z.int32().min(0) });

export function sweepHandlers({ jobs }: Services, plans: PlanCache): Handlers<SweepRoute> {
  return {
    pause: ({ context, body }) => pause(context, body.reason),

    async resume({ context, body }) {
      await recordReason(context, "resume", body.reason);
      return resume(context);
    },

    async sweep({ context, query, body, http }) {
      return jobReply(http, await jobs.sweep(context, { reason: body.reason, wait: query.wait }));
    },

    async plan({ query }) {
      const { madeAt, summary, threads } = await plans.get({ firstPage: query.cursor === undefined });
      const { asOf, archive, keep, rows, bytes, causes, states, refusals } = summary;
      const { remove, trimmed, diskBytes, freedDiskBytes } = summary;
      const listed = threads[query.action];
      return {
        ...{ madeAt, asOf, threads: summary.threads, archive, keep, rows, bytes, causes, states, refusals },
        ...{ remove, trimmed, diskBytes, freedDiskBytes },
        ...{ listed: listed.length, ...slicePage(listed, query) },
      };
    },

    async runs({ context, query: { cursor, limit } }) {
      const runs = await readRuns(context.db, limit + 1, fromCursor(runCursor, cursor));
      const nextCursor = runs.length > limit ? toCursor({ before: runs[limit - 1]?.id }) : null;
      return { items: runs.slice(0, limit), nextCursor };
    },

    async jobs({ context, query }) {
      const wanted: string[] | undefined = query.status;
      const listed = (await jobs.list(context)).filter(({ status }) => wanted?.includes(status) ?? true);
      return slicePage(listed, query);
    },

    job({ context, caller, id }) {
      // A restore job's id is made from its thread's id, so only a caller who knows that thread can ask for it.
      if (!(id.startsWith("restore-") && hasPermission(caller, "restore"))) requirePermission(caller, "view");
      return jobs.find(context, id);
    },

    retryJob: async ({ context, id, http }) => jobReply(http, await jobs.retry(context, id)),
  };
}

function jobReply(http: Http, job: JobView): Response {
  return jsonReply(http, job satisfies Answer<"job">, job.finishedAt ? 200 : 202);
}

/** One page of a list that is in memory. */
function slicePage<T>(
  all: T[],
  { cursor, limit }: { cursor?: string | undefined; limit: number },
): { items: T[]; nextCursor: string | null } {
  const from = fromCursor(offsetCursor, cursor)?.offset ?? 0;
  const to = from + limit;
  return { items: all.slice(from, to), nextCursor: to < all.length ? toCursor({ offset: to }) : null };
}

/** Null if there is no schedule. */
export async function nextSweepTime({ db, settings: { schedule } }: Context): Promise<Date | null> {
  if (!schedule) return null;
  return new Date(cronTimes(schedule.cron, schedule.timezone).next((await databaseTime(db)).getTime()));
}

interface CachedPlan {
  madeAt: Date;
  summary: PlanSummary;
  threads: Record<PlannedThread["action"], PlannedThread[]>;
  /** On the clock of `performance.now()`. */
  freshUntil: number;
}

const MAX_LISTED_THREADS = 5000;
/** A plan stays fresh for this many times as long as it took to make, so a small database's is always new. */
const FRESH_FOR_TIMES_COST = 10;

/** The next sweep's plan. Making one takes a pass over every live thread, so callers share it. */
export class PlanCache {
  private readonly cache = new LRUCache<"plan", CachedPlan>({ max: 1, ttl: 5 * MINUTE, ttlAutopurge: true });
  private making: Promise<CachedPlan> | undefined;

  constructor(
    private readonly context: Context,
    private readonly closing: AbortSignal,
  ) {}

  /** Only a first page needs a fresh plan. Later pages come from the same plan for as long as it is cached. */
  async get({ firstPage }: { firstPage: boolean }): Promise<CachedPlan> {
    const cached = this.cache.get("plan");
    if (cached && (!firstPage || performance.now() < cached.freshUntil)) return cached;
    this.making ??= this.make().finally(() => {
      this.making = undefined;
    });
    return this.making;
  }

  clear(): void {
    this.cache.clear();
  }

  private async make(): Promise<CachedPlan> {
    const started = performance.now();
    const threads: CachedPlan["threads"] = { archive: [], keep: [] };
    const summary = await plan(this.context, { asOf: (await nextSweepTime(this.context)) ?? undefined }, (page) => {
      this.closing.throwIfAborted();
      for (const thread of page) {
        if (threads[thread.action].length < MAX_LISTED_THREADS) threads[thread.action].push(thread);
      }
    });
    const now = performance.now();
    const made = { madeAt: new Date(), summary, threads, freshUntil: now + FRESH_FOR_TIMES_COST * (now - started) };
    this.cache.set("plan", made);
    return made;
  }
}
