import type { Sql } from "../db/sql.js";
import { ENTRY_COLUMNS, type SealedEntry } from "./journal-chain.js";

export interface EntryFilter {
  digests?: string[] | undefined;
  actor?: string | undefined;
  actions?: string[] | undefined;
  case?: string | undefined;
  since?: Date | undefined;
  /** Exclusive. */
  until?: Date | undefined;
}

export interface Paging {
  /** The `seq` of the last entry of the page before. */
  after?: number | undefined;
  limit: number;
  newestFirst?: boolean | undefined;
}

/** The digests in the journal that begin with any of these hex digits. */
export async function completeDigests(sql: Sql, starts: string[]): Promise<string[]> {
  const rows = await sql.query<{ digest: string }>(
    `select distinct thread_digest as digest from unnest($1::text[]) start
      join coldthread.journal on thread_digest >= start and thread_digest < start || 'g'`,
    [starts],
  );
  return rows.map(({ digest }) => digest);
}

/** Sealed entries, in the chain's order. */
export function findEntries(sql: Sql, filter: EntryFilter, paging: Paging): Promise<SealedEntry[]> {
  const values: unknown[] = [];
  const terms = ["seq is not null"];
  const where = (value: unknown, term: (bound: string) => string): void => {
    if (value !== undefined) terms.push(term(`$${values.push(value)}`));
  };
  where(filter.digests, (digests) => `thread_digest = any(${digests})`);
  where(filter.actor, (actor) => `actor = ${actor}`);
  where(filter.actions, (actions) => `action = any(${actions})`);
  where(filter.case, (name) => `case_name = ${name}`);
  where(filter.since, (time) => `at >= ${time}`);
  where(filter.until, (time) => `at < ${time}`);
  where(paging.after, (seq) => `seq ${paging.newestFirst ? "<" : ">"} ${seq}`);
  return sql.query(
    `select ${ENTRY_COLUMNS} from coldthread.journal where ${terms.join(" and ")}
      order by journal.seq ${paging.newestFirst ? "desc" : "asc"} limit $${values.push(paging.limit)}`,
    values,
  );
}
