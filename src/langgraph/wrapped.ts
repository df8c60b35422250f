import { randomBytes } from "node:crypto";
import type pg from "pg";
import type { RunStatements } from "../catalog/savers.js";
import type { Database } from "../db/database.js";
import { UsageError } from "../errors.js";

/** Where a `PostgresSaver` keeps its rows. It has no public way to ask. */
export interface Whereabouts {
  schema: string;
  pool: Pick<pg.Pool, "query">;
}

export function whereaboutsOf(saver: unknown): Whereabouts {
  const { pool, options } = Object(saver);
  if (typeof pool?.query === "function" && typeof options?.schema === "string") return { pool, schema: options.schema };
  throw new UsageError("rehydrating() needs a PostgresSaver", {
    hint: "Pass it the saver from @langchain/langgraph-checkpoint-postgres itself, inside any other wrapper.",
  });
}

/**
 * Two URLs can name one database, and a clone shares every id with its original. An advisory lock, though, is felt
 * only in the database where it is held.
 */
export async function requireSameDatabase(db: Database, { pool }: Whereabouts): Promise<void> {
  const key = randomBytes(8).readBigInt64BE().toString();
  const { rows } = await db.transaction(async (tx) => {
    await tx.query("select pg_advisory_xact_lock($1::bigint)", [key]);
    return pool.query("select pg_try_advisory_xact_lock_shared($1::bigint) as free", [key]);
  });
  if (rows[0]?.free === false) return;
  throw new UsageError(`The saver does not use the database that coldthread is set to, ${db.server}`, {
    hint: "Point COLDTHREAD_DATABASE_URL at the saver's database.",
  });
}

export function statementsOn({ pool }: Whereabouts): RunStatements {
  return async (text) => [await pool.query(text)].flat().at(-1)?.rows ?? [];
}
