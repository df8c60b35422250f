// Some of the catalog's tables hold each row only briefly. A sweep can pass more rows through them in the minute between
// two autovacuums than it leaves in all the others, and an index never gives back the room that it once needed.

import type { Database } from "../db/database.js";

/**
 * Frees the dead rows of these tables of the catalog. With `shrink` it also returns their empty ends, which takes a
 * brief lock that yields to anyone who waits. Postgres skips a table that another role owns, or is vacuuming.
 */
export async function vacuumCatalog(db: Database, tables: string[], { shrink = false } = {}): Promise<void> {
  await db.query(`vacuum (skip_locked, truncate ${shrink}) ${tables.map((table) => `coldthread.${table}`).join()}`);
}
