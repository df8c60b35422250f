// The table `holds`, and which of its changes the store still lacks.

import type { Sql } from "../db/database.js";
import { matchesPattern } from "../settings/patterns.js";

export interface Hold {
  id: string;
  schema: string;
  /** Null for a hold on a filter. */
  threadId: string | null;
  filter: Record<string, string> | null;
  /** The filter hold that brought this thread in. */
  filterId: string | null;
  case: string;
  reason: string;
  placedBy: string;
  placedAt: Date;
}

type HoldCursor = Pick<Hold, "schema" | "threadId" | "id"> & { placedAt?: Date | undefined };
export type FilterHold = Hold & { filter: Record<string, string> };
export type ThreadHold = Hold & { threadId: string };
export type NewHold = Pick<Hold, "schema" | "case" | "reason" | "placedBy" | "filterId">;

export interface HoldFilter {
  schemas?: string[] | undefined;
  threadIds?: string[] | undefined;
  case?: string | undefined;
  /** Holds on filters that have these values, and on the threads that they brought in. */
  where?: Record<string, string> | undefined;
  /** Part of the case, the thread's id, a filter's `KEY=VALUE`, the reason or who placed it, in any letter case. */
  search?: string | undefined;
  /** By when they were placed. */
  order?: "newest" | "oldest" | undefined;
}

const FIELDS = `id, schema_name as schema, thread_id as "threadId", filter, filter_id as "filterId", case_name as case,
  reason, placed_by as "placedBy", placed_at as "placedAt"`;
const IN_FORCE = `select ${FIELDS} from coldthread.holds where released_at is null`;
const PAGE = 1000;

/** SQL: whether a hold's schema is one of those in `parameter`. Either side may be a pattern. */
function ofSchemas(parameter: string): string {
  return `exists (select from unnest(${parameter}::text[]) wanted
    where coldthread.matches_pattern(wanted, schema_name) or coldthread.matches_pattern(schema_name, wanted))`;
}

/** The filter holds that cover one schema, or any. A filter hold's own schema may be a pattern. */
export async function readFilterHolds(sql: Sql, schema?: string): Promise<FilterHold[]> {
  const holds = await sql.query<FilterHold>(`${IN_FORCE} and thread_id is null order by placed_at, id`);
  return holds.filter((hold) => schema === undefined || matchesPattern(hold.schema, schema));
}

export function readThreadHolds(sql: Sql, schema: string, threadIds: string[]): Promise<ThreadHold[]> {
  return sql.query<ThreadHold>(`${IN_FORCE} and schema_name = $1 and thread_id = any($2) order by placed_at`, [
    schema,
    threadIds,
  ]);
}

/** The cases that hold a thread of which only the digest is known. */
export async function casesHoldingDigest(sql: Sql, digest: string): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    "select distinct case_name as name from coldthread.holds where thread_digest = $1 and released_at is null",
    [digest],
  );
  return rows.map(({ name }) => name);
}

/** Holds in force. By default in order of schema and thread, with filters first. */
export async function* holdPages(sql: Sql, filter: HoldFilter, after?: HoldCursor): AsyncGenerator<Hold[]> {
  // To the millisecond, as a cursor has it.
  const dateKey = (time: string): string =>
    filter.order ? `${filter.order === "newest" ? "-" : ""}floor(1000 * extract(epoch from ${time})), ` : "";
  const order = `${dateKey("placed_at")}schema_name, coalesce(thread_id, ''), id`;
  const searched = `concat_ws(E'\\n', case_name, thread_id, reason, placed_by,
    (select string_agg(key || '=' || value, E'\\n') from jsonb_each_text(filter)))`;
  for (let last = after; ; ) {
    const page = await sql.query<Hold>(
      `${IN_FORCE} and ($1::text[] is null or ${ofSchemas("$1")}) and ($2::text[] is null or thread_id = any($2))
        and ($3::text is null or case_name = $3)
        and ($4::text is null or (${order}) > (${dateKey("$9::timestamptz")}$4, $5, $6::uuid))
        and ($7::jsonb is null or coalesce(filter_id, id) in (select id from coldthread.holds where filter @> $7))
        and ($8::text is null or strpos(lower(${searched} collate "default"), lower($8)) > 0)
        order by ${order} limit ${PAGE}`,
      [
        ...[filter.schemas, filter.threadIds, filter.case, last?.schema, last?.threadId ?? "", last?.id],
        ...[filter.where, filter.search, ...(filter.order ? [last?.placedAt] : [])],
      ],
    );
    if (page.length > 0) yield page;
    if (page.length < PAGE) return;
    last = page.at(-1);
  }
}

/** Returns the holds that are new. The caller has each thread's lock. */
export function insertThreadHolds(sql: Sql, hold: NewHold, threadIds: string[]): Promise<ThreadHold[]> {
  return sql.query<ThreadHold>(
    `insert into coldthread.holds (schema_name, thread_id, filter_id, case_name, reason, placed_by, thread_digest)
      select $1, wanted, $3, $4, $5, $6, coldthread.thread_digest($1, wanted) from unnest($2::text[]) wanted
      where not exists (select from coldthread.holds where released_at is null and schema_name = $1
          and thread_id = wanted and case_name = $4 and filter_id is not distinct from $3)
        and ($3::uuid is null or exists (select from coldthread.holds where id = $3 and released_at is null for share))
      returning ${FIELDS}`,
    [hold.schema, threadIds, hold.filterId, hold.case, hold.reason, hold.placedBy],
  );
}

/** Returns nothing if the case already holds that filter. */
export function insertFilterHold(sql: Sql, hold: NewHold, filter: Record<string, string>): Promise<FilterHold[]> {
  return sql.query<FilterHold>(
    `insert into coldthread.holds (schema_name, filter, case_name, reason, placed_by) select $1, $2, $3, $4, $5
      where not exists (select from coldthread.holds where released_at is null and schema_name = $1
        and filter = $2 and case_name = $3)
      returning ${FIELDS}`,
    [hold.schema, JSON.stringify(filter), hold.case, hold.reason, hold.placedBy],
  );
}

/** Records the holds that a rebuild finds in the store. */
export async function adoptHolds(sql: Sql, holds: Hold[]): Promise<void> {
  await sql.query(
    `insert into coldthread.holds (id, schema_name, thread_id, filter, filter_id, case_name, reason, placed_by, placed_at,
        stored, thread_digest)
      select *, true, coldthread.thread_digest(schema, "threadId")
      from json_to_recordset($1) h(id uuid, schema text, "threadId" text, filter jsonb, "filterId" uuid,
        "case" text, reason text, "placedBy" text, "placedAt" timestamptz)
      on conflict (id) do update set stored = true`,
    [JSON.stringify(holds)],
  );
}

/** Releases the holds, and those that they brought in as filters. Returns them all. */
export async function markHoldsReleased(sql: Sql, ids: string[]): Promise<Hold[]> {
  const release = (column: string): Promise<Hold[]> =>
    sql.query<Hold>(
      `update coldthread.holds set released_at = now() where ${column} = any($1) and released_at is null returning ${FIELDS}`,
      [ids],
    );
  // Two statements: the first waits for whoever is adding threads to a filter, and the second then sees them.
  return [...(await release("id")), ...(await release("filter_id"))];
}

/** Holds that have yet to be written to the store or, once released, removed from it. */
export function readUnsyncedHolds(sql: Sql): Promise<(Hold & { released: boolean })[]> {
  return sql.query(
    `select ${FIELDS}, released_at is not null as released from coldthread.holds
      where not stored or released_at is not null order by released, id limit ${PAGE}`,
  );
}

export async function markHoldsStored(sql: Sql, ids: string[]): Promise<void> {
  await sql.query("update coldthread.holds set stored = true where id = any($1)", [ids]);
}

export async function dropReleasedHolds(sql: Sql, ids: string[]): Promise<void> {
  await sql.query("delete from coldthread.holds where id = any($1) and released_at is not null", [ids]);
}

interface ThreadToSync {
  schema: string;
  threadId: string;
}

/**
 * Threads with an object whose legal hold in the store is on though no case holds it; with `includeHeld`, also the
 * reverse.
 */
export function threadsNeedingLegalHoldSync(sql: Sql, includeHeld: boolean): Promise<ThreadToSync[]> {
  return sql.query<ThreadToSync>(
    `with held as (select schema_name, thread_id from coldthread.holds where released_at is null and thread_id is not null)
      select schema_name as schema, thread_id as "threadId" from (
        select schema_name, thread_id from coldthread.archives join held using (schema_name, thread_id) where $1 and not legal_hold
        union (select schema_name, thread_id from coldthread.archives where legal_hold except table held)) threads`,
    [includeHeld],
  );
}

/**
 * Records that the legal hold on a thread's objects is on, or off, and returns the objects for which that is a change.
 */
export function markLegalHoldSynced(
  sql: Sql,
  { schema, threadId }: ThreadToSync,
  on: boolean,
): Promise<{ key: string; versionId: string | null }[]> {
  return sql.query(
    `update coldthread.archives set legal_hold = $3 where schema_name = $1 and thread_id = $2 and legal_hold <> $3
      returning key, version_id as "versionId"`,
    [schema, threadId, on],
  );
}

/** A filter counts once, whatever its threads and schemas. */
export async function countHolds(sql: Sql, schemas: string[]): Promise<number> {
  const [row] = await sql.query<{ count: number }>(
    `select count(distinct coalesce(case_name || filter::text, id::text))::int from coldthread.holds
     where released_at is null and filter_id is null and ${ofSchemas("$1")}`,
    [schemas],
  );
  return row?.count ?? 0;
}
