import { cronTimes } from "../../workers/schedule.js";
import type { Context } from "../core/context.js";
import { databaseTime } from "../db/database.js";
import { MINUTE } from "../settings/duration.js";
import type { PlannedThread } from "../sweep/plan.js";
import { type PlanSummary, plan } from "../sweep/plan.js";

export interface KeptPlan {
  madeAt: Date;
  summary: PlanSummary;
  threads: Record<PlannedThread["action"], PlannedThread[]>;
}

const MOST_LISTED = 5000;
const LONGEST_KEPT = 5 * MINUTE;
/** A plan stands for so many times as long as it took to make: a small database's is always new. */
const REST = 10;

export async function nextSweep({ db, settings: { schedule } }: Context): Promise<Date | null> {
  if (!schedule) return null;
  return new Date(cronTimes(schedule.cron, schedule.timezone).next((await databaseTime(db)).getTime()));
}

/** The next sweep's plan. It takes a pass over every live thread, so callers share one. */
export class Plans {
  private last: { plan: KeptPlan; freshUntil: number } | undefined;
  private making: Promise<KeptPlan> | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly context: Context,
    private readonly closing: AbortSignal,
  ) {}

  /** A later page comes from the plan that the first did, for as long as that is kept. */
  async get(laterPage: boolean): Promise<KeptPlan> {
    if (this.last && (laterPage || performance.now() < this.last.freshUntil)) return this.last.plan;
    this.making ??= this.make().finally(() => {
      this.making = undefined;
    });
    return this.making;
  }

  /** For after an action that changes it. */
  drop(): void {
    this.last = undefined;
  }

  private async make(): Promise<KeptPlan> {
    const started = performance.now();
    const threads: KeptPlan["threads"] = { archive: [], keep: [] };
    const summary = await plan(this.context, { asOf: (await nextSweep(this.context)) ?? undefined }, (page) => {
      this.closing.throwIfAborted();
      for (const thread of page) if (threads[thread.action].length < MOST_LISTED) threads[thread.action].push(thread);
    });
    const now = performance.now();
    this.last = { plan: { madeAt: new Date(), summary, threads }, freshUntil: now + REST * (now - started) };
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.drop(), LONGEST_KEPT).unref();
    return this.last.plan;
  }
}
