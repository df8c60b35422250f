// The heals that follow a sweep, and the recurring scrub and expiry.
import { toProblem } from "../src/base/errors.js";
import { isScheduledRunDue, markScheduledRunDone } from "../src/catalog/runs.js";
import { expire } from "../src/compliance/expire.js";
import type { Context } from "../src/core/context.js";
import { publishJournal } from "../src/core/journal.js";
import { scrub } from "../src/maintenance/verify.js";
import type { ActiveJob, AttemptResult } from "../src/queue/consume.js";
import { shortHash } from "../src/queue/job-queue.js";
import { heal } from "../src/restore/heal.js";
import type { SweepReport } from "../src/sweep/report.js";
import type { MaintenanceJobType, SweepJobType } from "./queues.js";
import { contextOfAuthor, retryDelay, type WorkerContext, withAnySignal } from "./worker-context.js";

const RETRIES = 5;
const RECURRING = { scrub: scrubArchives, expire: expireArchives };

/**
 * A LangGraph run that was in progress during the sweep writes afterwards: most within a minute, a slow one much later.
 * So a sweep is followed by two heals.
 */
export async function scheduleHeals(
  { context, queues, timing }: WorkerContext,
  order: SweepJobType["order"],
  report: SweepReport,
): Promise<void> {
  if (report.archived === 0 || report.mode === "copy") return;
  const schemas = order.request.schemas ?? context.settings.schemas;
  for (const wait of [timing.heal, 15 * timing.heal]) {
    // Rounded up, so that sweeps that end close together share their heals.
    const due = Math.ceil((Date.now() + wait) / (wait / 2)) * (wait / 2);
    const healOrder = { kind: "heal", author: order.author, schemas } as const;
    await queues.maintenance.add(
      `heal-${shortHash([schemas, due])}`,
      { order: healOrder },
      { delay: Math.ceil(due - Date.now()) },
    );
  }
}

export async function runMaintenanceJob(
  worker: WorkerContext,
  job: ActiveJob<MaintenanceJobType>,
): Promise<AttemptResult<MaintenanceJobType>> {
  const { order } = job;
  const context = contextOfAuthor(worker, order);
  const occurrence = order.kind === "heal" ? undefined : order.turn;
  try {
    if (occurrence && !(await isScheduledRunDue(context.db, occurrence.schedule, occurrence.slot)))
      return { result: null };
    await withAnySignal([worker.closing, job.lost], (signal) =>
      order.kind === "heal" ? healSchemas(context, order.schemas, signal) : RECURRING[order.kind](context, signal),
    );
    if (worker.closing.aborted || job.lost.aborted) return { later: 0 };
    await publishJournal(context);
  } catch (error) {
    const { retryable, message } = toProblem(error);
    const failures = (job.state?.failures ?? 0) + 1;
    if (retryable && failures <= RETRIES) return { later: retryDelay(worker, failures), state: { failures } };
    context.log.error({ job: job.id, error: message }, `The ${order.kind} failed`);
  }
  if (occurrence) await markScheduledRunDone(context.db, occurrence.schedule, occurrence.slot);
  return { result: null };
}

async function healSchemas(context: Context, schemas: string[], signal: AbortSignal): Promise<void> {
  const { healed, damaged, unhealed } = await heal(context, { schemas }, signal);
  context.log[damaged + unhealed > 0 ? "warn" : "info"]({ healed, damaged, unhealed }, "Heal finished");
}

async function scrubArchives(context: Context, signal: AbortSignal): Promise<void> {
  const { checked, damaged, cold, failed } = await scrub(context, { signal });
  context.log.info({ checked, damaged, cold, failed }, "Scrub finished");
}

async function expireArchives(context: Context, signal: AbortSignal): Promise<void> {
  const { due, expired, kept, erasures, failed } = await expire(context, { signal });
  context.log[failed > 0 ? "error" : "info"]({ due, expired, kept, erasures, failed }, "Expiry finished");
}
