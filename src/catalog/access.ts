import { sqlState } from "../db/postgres-errors.js";
import type { Sql } from "../db/sql.js";
import { catalogVersion } from "./migrate.js";
import { readThreads } from "./threads.js";

/** `absent`: `init` has not run. `denied`: there is a catalog, and this role may not read it. */
export type CatalogAccess = "readable" | "absent" | "denied";

/** For commands that must work with any role. Call it outside a transaction, which a refusal would abort. */
export async function catalogAccess(sql: Sql): Promise<CatalogAccess> {
  const version = await unlessDenied(catalogVersion(sql));
  if (version === 0) return "absent";
  return version !== undefined && (await unlessDenied(readThreads(sql, "", []))) ? "readable" : "denied";
}

/** Undefined where the role lacks a privilege. */
export function unlessDenied<T>(reading: Promise<T>): Promise<T | undefined> {
  return reading.catch((error: unknown) => {
    if (sqlState(error) === "42501") return undefined;
    throw error;
  });
}
