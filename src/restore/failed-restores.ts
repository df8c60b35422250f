// The catalog's record of restores that failed, for the list of jobs.

import type { Problem } from "../base/errors.js";
import type { Sql } from "../db/database.js";

export interface FailedRestore {
  id: number;
  schema: string;
  threadId: string;
  actor: string;
  problem: Problem;
  failedAt: Date;
}

/** Passes over threads that the catalog does not know. */
export async function recordFailedRestores(
  sql: Sql,
  actor: string,
  failures: ({ schema: string; threadId: string } & Problem)[],
): Promise<void> {
  for (const { schema, threadId, ...problem } of failures.filter(({ code }) => code !== "not-found")) {
    await sql.query(
      `insert into coldthread.failed_restores (schema_name, thread_id, epoch, actor, problem)
        select schema_name, thread_id, epoch, $3, $4 from coldthread.threads where schema_name = $1 and thread_id = $2
        on conflict (schema_name, thread_id) do update
          set epoch = excluded.epoch, actor = $3, problem = $4, failed_at = now()`,
      [schema, threadId, actor, JSON.stringify(problem)],
    );
  }
}

/** The newest thousand whose threads have not moved since. */
export function readFailedRestores(sql: Sql, schemas: string[]): Promise<FailedRestore[]> {
  return sql.query<FailedRestore>(
    `select id, schema_name as schema, thread_id as "threadId", actor, problem, failed_at as "failedAt"
      from coldthread.failed_restores f where schema_name = any($1)
        and epoch = (select epoch from coldthread.threads where (schema_name, thread_id) = (f.schema_name, f.thread_id))
      order by failed_at desc limit 1000`,
    [schemas],
  );
}
