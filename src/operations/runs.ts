import { type Run, readRuns } from "../catalog/runs.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";

/** The history of sweeps, newest first. */
export async function runs(context: Context, limit = 20): Promise<Run[]> {
  await requireCatalog(context);
  return readRuns(context.db, limit);
}
