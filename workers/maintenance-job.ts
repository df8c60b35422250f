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

/** A run that was in flight during the sweep writes afterwards: most within a minute, a slow one much later. */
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
    const chore = { kind: "heal", author: order.author, schemas } as const;
    await queues.chores.add(
      `heal-${shortHash([schemas, due])}`,
      { order: chore },
      { delay: Math.ceil(due - Date.now()) },
    );
  }
}

export async function runMaintenanceJob(
  station: WorkerContext,
  task: ActiveJob<MaintenanceJobType>,
): Promise<AttemptResult<MaintenanceJobType>> {
  const { order } = task;
  const context = contextOfAuthor(station, order);
  const turn = order.kind === "heal" ? undefined : order.turn;
  try {
    if (turn && !(await isScheduledRunDue(context.db, turn.schedule, turn.slot))) return { result: null };
    await withAnySignal([station.closing, task.lost], (signal) =>
      order.kind === "heal" ? healSchemas(context, order.schemas, signal) : RECURRING[order.kind](context, signal),
    );
    if (station.closing.aborted || task.lost.aborted) return { later: 0 };
    await publishJournal(context);
  } catch (error) {
    const { retryable, message } = toProblem(error);
    const failures = (task.state?.failures ?? 0) + 1;
    if (retryable && failures <= RETRIES) return { later: retryDelay(station, failures), state: { failures } };
    context.log.error({ job: task.id, error: message }, `The ${order.kind} failed`);
  }
  if (turn) await markScheduledRunDone(context.db, turn.schedule, turn.slot);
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
