import { countDamaged } from "../../catalog/listing.js";
import { CATALOG_VERSION, catalogVersion } from "../../catalog/migrate.js";
import { refuseIfPaused } from "../../catalog/pause.js";
import { readCatalogAccess } from "../../catalog/setup-sql.js";
import type { Sql } from "../../db/sql.js";
import { RefusedError } from "../../errors.js";
import { counted, quoted } from "../../text.js";
import { ASK_FOR_GRANTS, type Finding, failure, ok, warning } from "./check.js";
import type { Server } from "./server.js";

export async function checkCatalog(sql: Sql, { role, mayCreate }: Server): Promise<Finding> {
  const access = await readCatalogAccess(sql);
  if (access && access.denied.length > 0) {
    const what = access.usable ? `coldthread.${access.denied.join(", coldthread.")}` : "the schema coldthread";
    return failure(`${quoted(role)} lacks privileges on ${what}`, ASK_FOR_GRANTS);
  }
  const version = await catalogVersion(sql);
  if (version === CATALOG_VERSION) return ok(`At version ${version}`);
  const [state, verb] = version === 0 ? ["There is none yet", "create"] : [`At the old version ${version}`, "upgrade"];
  return (access?.mayMigrate ?? mayCreate)
    ? ok(`${state}; \`coldthread init\` or the first sweep will ${verb} it`)
    : failure(`${state}, and ${quoted(role)} may not ${verb} it`, ASK_FOR_GRANTS);
}

export async function checkPause(sql: Sql): Promise<Finding> {
  try {
    await refuseIfPaused(sql);
    return ok("Deletion is not paused");
  } catch (error) {
    if (!(error instanceof RefusedError)) throw error;
    return warning(error.message, error.hint ?? "");
  }
}

export async function checkDamage(sql: Sql): Promise<Finding> {
  const damaged = await countDamaged(sql);
  if (damaged === 0) return ok("None was damaged when it was last read");
  return failure(
    `${counted(damaged, "archive")} failed the last check`,
    "Run `coldthread verify` to see which, put their objects back from a backup of the store, and verify again.",
  );
}
