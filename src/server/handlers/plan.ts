import { LRUCache } from "lru-cache";
import { readRuns } from "../../catalog/runs.js";
import type { Context } from "../../core/context.js";
import { MINUTE } from "../../settings/units.js";
import { type PlannedThread, type PlanOutlook, type PlanSummary, plan } from "../../sweep/plan.js";
import { slicePage } from "../http/requests.js";
import type { Answer, Handlers } from "./call.js";

export function planHandlers(plans: PlanCache): Handlers<"plan"> {
  return {
    async plan({ query: { action, cursor, limit } }) {
      const { summary, lists } = await plans.get({ firstPage: cursor === undefined });
      const { asOf: madeAt, nextSweep, remove, refusals, disk } = summary;
      const listed = lists[action];
      return {
        ...totalsOf(nextSweep ?? summary),
        ...{ madeAt, now: totalsOf(summary), scheduled: nextSweep !== null, stopAfter: nextSweep?.stopAfter ?? null },
        ...{ remove, refusals, listed: listed.length, ...slicePage(listed, { cursor, limit }) },
        reclaimableBytes: disk.reclaimableBytes,
      };
    },
  };
}

function totalsOf(outlook: PlanOutlook): Answer<"plan">["now"] {
  const { asOf, threads, archive, keep, rows, bytes, causes, states } = outlook;
  const { trimmed, diskBytes, freedDiskBytes, duration } = outlook;
  return { asOf, threads, archive, keep, rows, bytes, causes, states, trimmed, diskBytes, freedDiskBytes, duration };
}

interface CachedPlan {
  summary: PlanSummary;
  lists: Record<"archive" | "keep" | "now" | "later", PlannedThread[]>;
  /** On the clock of `performance.now()`. */
  freshUntil: number;
  /** How the recent sweeps stood when it was begun. */
  sweeps: string;
}

const RECENT_SWEEPS = 10;
const MAX_LISTED_THREADS = 5000;
/** A plan stays fresh for this many times as long as it took to make, so a small database's is always new. */
const FRESH_FOR_TIMES_COST = 10;

/** Making a plan takes a pass over every live thread, so callers share it. */
export class PlanCache {
  private readonly cache = new LRUCache<"plan", CachedPlan>({ max: 1, ttl: 5 * MINUTE, ttlAutopurge: true });
  private making: Promise<CachedPlan> | undefined;
  private changes = 0;

  constructor(
    private readonly context: Context,
    private readonly closing: AbortSignal,
  ) {}

  /** Only a first page needs a fresh plan. Later pages come from the same plan for as long as it is cached. */
  async get({ firstPage }: { firstPage: boolean }): Promise<CachedPlan> {
    const cached = this.cache.get("plan");
    if (cached && !firstPage) return cached;
    // A sweep may end in any process, and a plan from before its end lists threads that it has archived.
    const sweeps = await this.describeSweeps();
    if (cached?.sweeps === sweeps && performance.now() < cached.freshUntil) return cached;
    const joined = await this.making;
    if (joined?.sweeps === sweeps) return joined;
    this.making ??= this.make(sweeps).finally(() => {
      this.making = undefined;
    });
    return this.making;
  }

  /** Something has happened that may change the plan, also one that is being made. */
  clear(): void {
    this.changes++;
    this.cache.clear();
  }

  private async describeSweeps(): Promise<string> {
    return (await readRuns(this.context.db, RECENT_SWEEPS)).map(({ id, status }) => `${id} ${status}`).join();
  }

  private async make(sweeps: string): Promise<CachedPlan> {
    const [started, changesBefore] = [performance.now(), this.changes];
    const lists: CachedPlan["lists"] = { archive: [], keep: [], now: [], later: [] };
    const add = (list: PlannedThread[], thread: PlannedThread): unknown =>
      list.length < MAX_LISTED_THREADS && list.push(thread);
    const summary = await plan(this.context, {}, (page, atNextSweep) => {
      this.closing.throwIfAborted();
      for (const [at, thread] of page.entries()) {
        const later = atNextSweep?.[at] ?? thread;
        add(lists[later.action], later);
        if (thread.action === "archive") add(lists.now, thread);
        else if (later.action === "archive") add(lists.later, later);
      }
    });
    const now = performance.now();
    const freshFor = this.changes === changesBefore ? FRESH_FOR_TIMES_COST * (now - started) : 0;
    const made = { summary, lists, sweeps, freshUntil: now + freshFor };
    this.cache.set("plan", made);
    return made;
  }
}
