import { lastSaverSeen } from "../../catalog/savers.js";
import { readCatalogAccess } from "../../catalog/setup-sql.js";
import { readGuard } from "../../checkpoints/guard.js";
import type { Layout } from "../../checkpoints/layout.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import { type Finding, ok, warning } from "./check.js";

/** A saver that has been silent for longer has probably been taken out of the application. */
const SAVER_SILENCE = 7 * 24 * 3_600_000;

/** Whether anything protects a user who comes back to an archived thread. */
export async function checkReturningUsers(sql: Sql, layout: Layout): Promise<Finding | Finding[]> {
  const guard = await readGuard(sql, layout);
  if (guard.every(({ active }) => active)) return ok("The guard refuses writes to an archived thread");
  if (guard.some(({ present }) => present)) {
    return warning(
      "The guard is missing or disabled on a table or a partition, so it lets some writes through",
      "Run `coldthread guard on`, or `coldthread guard off`.",
    );
  }
  // The check of the catalog tells of this.
  if ((await readCatalogAccess(sql))?.denied.includes("savers")) return [];
  const seen = await lastSaverSeen(sql, layout.schema);
  const when = seen?.toISOString().slice(0, 10);
  if (seen && (await databaseTime(sql)).getTime() - seen.getTime() < SAVER_SILENCE) {
    return ok(`A read-through saver restores threads on demand; last seen on ${when}`);
  }
  const since = seen ? ` (no read-through saver since ${when})` : "";
  return warning(
    `Nothing protects a user who returns to an archived thread${since}: it would start empty`,
    'Wrap the saver in rehydrating() from "coldthread/langgraph", or run `coldthread guard on`.',
  );
}
