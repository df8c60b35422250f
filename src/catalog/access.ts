import { sqlState } from "../db/postgres-errors.js";
import type { Sql } from "../db/sql.js";
import { CATALOG_VERSION, catalogVersion } from "./migrate.js";
import { readThreads } from "./threads.js";

/** `absent`: `init` has not run. `denied`: this role may not read the catalog. `outdated`: it needs upgrading first. */
export type CatalogAccess = "readable" | "absent" | "denied" | "outdated";

/** For commands that must work with any role. Call it outside a transaction, which a refusal would abort. */
export async function catalogAccess(sql: Sql): Promise<CatalogAccess> {
  const version = await unlessDenied(catalogVersion(sql));
  if (version === 0) return "absent";
  if (version !== undefined && version < CATALOG_VERSION) return "outdated";
  return version !== undefined && (await unlessDenied(readThreads(sql, "", []))) ? "readable" : "denied";
}

/** Undefined where the role lacks a privilege. */
export function unlessDenied<T>(reading: Promise<T>): Promise<T | undefined> {
  return reading.catch((error: unknown) => {
    if (sqlState(error) === "42501") return undefined;
    throw error;
  });
}
