import { randomBytes } from "node:crypto";
import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import type pg from "pg";
import { UsageError } from "../base/errors.js";
import type { Database } from "../db/database.js";
import type { RunStatements, SaverAnswer } from "./saver-call.js";

/** Where a `PostgresSaver` keeps its rows. It has no public way to ask. */
export interface Whereabouts {
  schema: string;
  pool: Pick<pg.Pool, "query" | "connect">;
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

/** A statement for the end of a write's own transaction, and where its answer goes. */
export interface BeforeCommit {
  statement: string;
  answer?: SaverAnswer | { next: "busy" | "isolation" } | undefined;
}

/**
 * A view of the saver that sends the statement along with its COMMIT, which saves a round trip and a transaction.
 * A subclass, which may keep state of its own, is used as it is. Then there is no answer.
 */
export function sendingWithCommit(saver: PostgresSaver, extra: BeforeCommit | undefined): PostgresSaver {
  if (!extra || saver.constructor.name !== "PostgresSaver") return saver;
  const { pool } = whereaboutsOf(saver);
  const connect = async (): Promise<object> => {
    const client = await pool.connect();
    const query = async (text: string, values?: unknown[]): Promise<unknown> => {
      if (text !== "COMMIT") return client.query(text, values);
      const [own, commit] = [await client.query(`${extra.statement}; COMMIT`)].flat();
      extra.answer = own?.rows[0]?.answer;
      return commit;
    };
    return { query, release: client.release.bind(client) };
  };
  return Object.create(saver, { pool: { value: { connect, query: pool.query.bind(pool) } } });
}
