import { CATALOG_VERSION, catalogVersion } from "../../catalog/migrate.js";
import { lastWrapperWrite } from "../../catalog/savers.js";
import { readCatalogAccess } from "../../catalog/setup-sql.js";
import { readGuard } from "../../checkpoints/guard.js";
import type { Layout } from "../../checkpoints/layout.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import type { Settings } from "../../settings/settings.js";
import { type Finding, ok, warning } from "./check.js";

/** A saver that has been silent for longer has probably been taken out of the application. */
const SAVER_SILENCE = 7 * 24 * 3_600_000;

/** What becomes of a user who comes back to an archived thread. */
export async function checkReturningUsers(
  sql: Sql,
  layout: Layout,
  { policy }: Settings,
): Promise<Finding | Finding[]> {
  const guard = await readGuard(sql, layout);
  const guarded = guard.every(({ active }) => active);
  if (!guarded && guard.some(({ present }) => present)) {
    return warning(
      "The guard is missing, disabled or outdated on a table or a partition, so it lets some changes through",
      "Run `coldthread guard on`, or `coldthread guard off`.",
    );
  }
  // The check of the catalog tells of a lack of privileges.
  if ((await readCatalogAccess(sql))?.denied.includes("live_threads")) return [];
  const seen = (await catalogVersion(sql)) === CATALOG_VERSION ? await lastWrapperWrite(sql, layout.schema) : null;
  const when = seen?.toISOString().slice(0, 10);
  if (seen && (await databaseTime(sql)).getTime() - seen.getTime() < SAVER_SILENCE) {
    return ok(`A wrapped saver restores threads on demand; it last wrote on ${when}`);
  }
  if (policy.remove !== "whole")
    return ok("No wrapped saver has written lately, so each thread's newest state stays in Postgres");
  if (guarded) return ok("The guard refuses writes to an archived thread");
  return warning(
    `Nothing protects a user who returns to an archived thread${seen ? ` (no wrapped saver since ${when})` : ""}: it would start empty`,
    "Wrap the saver, or set policy.remove to auto.",
  );
}
