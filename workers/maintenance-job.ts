// The heals that follow a sweep, and the recurring scrub and expiry.
import { expire } from "../src/compliance/expire.js";
import type { Context } from "../src/core/context.js";
import { submitJob } from "../src/core/jobs.js";
import { publishJournal } from "../src/core/journal.js";
import { scrub } from "../src/maintenance/verify.js";
import { heal } from "../src/restore/heal.js";
import type { JobRunner, WorkerContext } from "./worker-context.js";

interface MaintenanceJob {
  request: { schemas?: string[] };
  state: null;
  result: null;
}

/**
 * A LangGraph run that was in progress during the sweep writes afterwards: most within a minute, a slow one much later.
 * So a sweep is followed by two heals.
 */
export async function submitHeals(
  { queues, timing }: WorkerContext,
  context: Context,
  schemas?: string[],
): Promise<void> {
  for (const wait of [timing.heal, 15 * timing.heal]) {
    // Rounded up, so that sweeps that end close together share their heals.
    const due = Math.ceil((Date.now() + wait) / (wait / 2)) * (wait / 2);
    const [key, delay] = [`heal ${due} ${schemas}`, Math.ceil(due - Date.now())];
    await submitJob(context, { kind: "heal", request: { schemas }, key, delay }, queues);
  }
}

export const runMaintenanceJob: JobRunner<MaintenanceJob> = async (worker, { context, record }, request, signal) => {
  const { log } = context;
  if (record.kind === "heal") {
    const { healed, damaged, unhealed } = await heal(context, request, signal);
    log[damaged + unhealed > 0 ? "warn" : "info"]({ healed, damaged, unhealed }, "Heal finished");
  } else if (record.kind === "scrub") {
    const { checked, damaged, cold, failed } = await scrub(context, { signal });
    log.info({ checked, damaged, cold, failed }, "Scrub finished");
  } else {
    const { due, expired, kept, erasures, failed } = await expire(context, { signal });
    log[failed > 0 ? "error" : "info"]({ due, expired, kept, erasures, failed }, "Expiry finished");
  }
  if (worker.closing.aborted) return { status: "waiting", later: 0 };
  await publishJournal(context);
  return { status: "done" };
};
