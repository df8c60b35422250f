import type { LabelOrigin } from "../checkpoints/labels.js";
import type { Database } from "../db/database.js";
import type { Sql } from "../db/sql.js";
import { literal } from "../db/sql.js";
import { takeSetupLock } from "./locks.js";

/** What a wrapper has just done with a thread. */
export interface SaverCall {
  namespace: string;
  /** The checkpoint that the call asked for, or the parent of the one that it read or wrote. */
  needs?: string | undefined;
  /** The checkpoint that the call read or wrote. */
  own?: string | undefined;
  /** The call listed the history as far back as it goes. */
  history?: boolean | undefined;
  /** For a write: how its labels came. */
  write?: Exclude<LabelOrigin, "listed"> | undefined;
  labels?: [key: string, value: string][];
  /** The write made the thread a copy of another, whose labels it takes. */
  copyOf?: [threadId: string, oldestCheckpoint: string];
}

export interface SaverAnswer {
  /**
   * `ok`: the call stands. `archived` and `trimmed`: it needs rows that only the store has. `forgotten`: its user
   * deleted the chat. `erased`: it carries on a conversation that was erased.
   */
  next: "ok" | "archived" | "trimmed" | "forgotten" | "erased";
  epoch: number;
  /** Whether the catalog knows its store's threads. It does not while it is new, or being rebuilt. */
  bound: boolean;
  /** The label keys to send. */
  keys: string[];
  /** As the tables spell it. */
  threadId: string;
}

/** A pool of node-postgres, or anything else that runs several statements in one message. */
export type RunStatements = (text: string) => Promise<{ answer?: SaverAnswer | { next: "busy" } }[]>;

/** With its values inside, so that it can share a message with another statement. */
export function saverCallSql(schema: string, threadId: string, call: SaverCall & { alone?: true }): string {
  const values = [schema, threadId, JSON.stringify(call)].map((value) => literal(value));
  return `select coldthread.saver_call(${values.join(", ")}) as answer`;
}

/** One round trip, outside any transaction. Null while the thread is being archived or restored. */
export async function callForSaver(
  run: RunStatements,
  schema: string,
  threadId: string,
  call: SaverCall,
): Promise<SaverAnswer | null> {
  const statement = saverCallSql(schema, threadId, { ...call, alone: true });
  const [row] = await run(`set transaction isolation level read committed; ${statement}`);
  if (!row?.answer) throw new Error("coldthread.saver_call gave no answer");
  return row.answer.next === "busy" ? null : row.answer;
}

/** Grants `saver_call` to each role that may write checkpoints, and lacks it. Its owner must run this. */
export const GRANT_TO_WRITERS = `do $$
declare
  writer regrole;
begin
  for writer in select r.oid from pg_roles r where not rolsuper and rolname !~ '^pg_'
    and exists (select from pg_class c where relname = 'checkpoints' and relkind in ('r', 'p') and relpersistence <> 't'
      and has_table_privilege(r.oid, c.oid, 'insert'))
    and not (has_schema_privilege(r.oid, 'coldthread', 'usage')
      and has_function_privilege(r.oid, 'coldthread.saver_call(text, text, jsonb)', 'execute'))
  loop
    execute format('grant usage on schema coldthread to %1$s; grant execute on function coldthread.saver_call to %1$s', writer);
  end loop;
end $$;`;

/** Does nothing where an administrator owns the catalog: `init --print-sql` has the grant for them. */
export async function grantToWriters(db: Database): Promise<void> {
  const owned = await db.query(
    "select from pg_proc where oid = 'coldthread.saver_call(text, text, jsonb)'::regprocedure and pg_has_role(proowner, 'usage')",
  );
  if (owned.length === 0) return;
  await db.transaction(
    async (tx) => {
      // Two grants on one object at once would conflict.
      await takeSetupLock(tx);
      await tx.query(GRANT_TO_WRITERS);
    },
    { lockTimeout: 0 },
  );
}

/** When a wrapper last wrote to a thread of the schema. */
export async function lastWrapperWrite(sql: Sql, schema: string): Promise<Date | null> {
  const [row] = await sql.query<{ at: Date | null }>(
    "select max(written_at) as at from coldthread.live_threads where schema_name = $1 and wrapped_checkpoint_id is not null",
    [schema],
  );
  return row?.at ?? null;
}

/** Two routes to one running database give the same text. A clone and a replica give another. */
export async function runningDatabase(sql: Sql): Promise<string | undefined> {
  const [row] = await sql.query<{ name: string }>(
    "select current_database() || '/' || extract(epoch from pg_postmaster_start_time()) as name",
  );
  return row?.name;
}

const IDLE = "written_at < now() - interval '1 day'";

/** A page of the threads that a wrapper has noted, but not for a day, and that never had an archive. */
export async function idleNotedThreadIds(
  sql: Sql,
  schema: string,
  { after, limit }: { after: string | undefined; limit: number },
): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    `select thread_id as id from coldthread.live_threads l where schema_name = $1 and ($2::text is null or thread_id > $2)
       and ${IDLE} and not exists (select from coldthread.threads where schema_name = $1 and thread_id = l.thread_id)
     order by 1 limit $3`,
    [schema, after, limit],
  );
  return rows.map(({ id }) => id);
}

/** Spares a thread that a wrapper has written to since it was listed. */
export async function dropNotes(sql: Sql, schema: string, threadIds: string[]): Promise<void> {
  await sql.query(`delete from coldthread.live_threads where schema_name = $1 and thread_id = any($2) and ${IDLE}`, [
    schema,
    threadIds,
  ]);
}
