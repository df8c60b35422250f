// Some of the catalog's tables hold each row only for a time. A sweep can drop more of their rows in the minute between
// two autovacuums than it adds to all the others. Postgres skips each table that another role owns.

import type { Database } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";

/** Indexing this much takes a few milliseconds. `reclaim` deals with a larger table. */
const SMALL_TABLE_BYTES = 1 << 20;
/** What the indexes of an empty table may take. */
const EMPTY_INDEX_BYTES = 1 << 16;
const LOCK_TIMEOUT = 50;

const qualify = (tables: string[]): string[] => tables.map((table) => `coldthread.${table}`);

/** Frees the room of these tables' dead rows for new ones. Nobody waits for it. */
export async function vacuumCatalog(db: Database, tables: string[]): Promise<void> {
  await db.query(`vacuum (skip_locked, truncate false) ${qualify(tables).join()}`);
}

/**
 * Also returns the tables' empty ends. An index never shrinks by itself, so a table that is now small, and smaller than
 * its indexes, is indexed anew. If it is in use, that is left for the next sweep.
 */
export async function shrinkCatalog(db: Database, tables: string[]): Promise<void> {
  await db.query(`vacuum (skip_locked) ${qualify(tables).join()}`);
  const emptied = await db.query<{ name: string }>(
    `select oid::regclass::text as name from pg_class where oid = any($1::regclass[]) and pg_has_role(relowner, 'usage')
      and pg_relation_size(oid) < least(${SMALL_TABLE_BYTES}, pg_indexes_size(oid) - ${EMPTY_INDEX_BYTES})`,
    [qualify(tables)],
  );
  for (const { name } of emptied) {
    await db
      .transaction((tx) => tx.query(`reindex table ${name}`), { lockTimeout: LOCK_TIMEOUT })
      .catch((error: unknown) => {
        if (sqlState(error) !== "55P03") throw error;
      });
  }
}
