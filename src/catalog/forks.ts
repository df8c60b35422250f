import type { Sql } from "../db/sql.js";

// When two databases have used one store, the journal has both sides' entries. A `fork` entry says which are the other
// side's, and they count for nothing until a `fork-accepted` entry names that fork.

/** The condition that the journal entry with this alias is to be acted on. */
export function isOwnEntry(entry: string): string {
  return `not exists (select from coldthread.journal fork where fork.action = 'fork'
    and to_jsonb(${entry}.seq) between fork.details->'first' and fork.details->'last'
    and not exists (select from coldthread.journal accepted
      where accepted.action = 'fork-accepted' and accepted.details->'fork' = fork.details->'fork'))`;
}

export interface Fork {
  id: string;
  foundAt: Date;
  accepted: boolean;
}

export async function newestFork(sql: Sql): Promise<Fork | undefined> {
  const [fork] = await sql.query<Fork>(
    `select details->>'fork' as id, at as "foundAt", exists (select from coldthread.journal
        where action = 'fork-accepted' and details->'fork' = fork.details->'fork') as accepted
      from coldthread.journal fork where action = 'fork' order by seq desc nulls first, fork.id desc limit 1`,
  );
  return fork;
}

/** The holds in force that only the other side of this fork has released, but for those that a filter brought in. */
export function holdsReleasedElsewhere(
  sql: Sql,
  fork: string,
): Promise<{ case: string; schema: string; threadId: string | null }[]> {
  return sql.query(
    `select case_name as case, schema_name as schema, thread_id as "threadId" from coldthread.holds
      where released_at is null and filter_id is null and id::text in (
        select e.details->>'hold' from coldthread.journal e, coldthread.journal fork
        where e.action = 'release' and fork.action = 'fork' and fork.details->>'fork' = $1
          and to_jsonb(e.seq) between fork.details->'first' and fork.details->'last')
      order by placed_at`,
    [fork],
  );
}
