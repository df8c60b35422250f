// What the catalog knows of each thread: its status, where it was restored to, and every other row that names it.

import { type Sql, storableIds } from "../db/database.js";
import { threadDigestSql } from "./journal.js";

/**
 * Where a thread's rows are. `live`: Postgres had every row when coldthread last looked. `archived`: the
 * rows were deleted. `trimmed`: the older ones were. `forgotten`: deleted at the user's wish, and not to come back.
 */
export type ThreadStatus = "live" | "archived" | "trimmed" | "forgotten";

/** All that the catalog knows of a thread. For one that it has never met: live, at epoch 0. */
export interface ThreadRecord {
  threadId: string;
  status: ThreadStatus;
  /** Rises with every change of status. */
  epoch: number;
  /** The current generation, to which `status` refers: the newest, unless an older one was restored. */
  generation: number | null;
  newestGeneration: number;
  held: boolean;
  restoredAt: Date | null;
  firstSeenAt: Date | null;
  /** The newest checkpoint that a wrapper wrote. */
  wrappedCheckpointId: string | null;
  /** How many labels have been noted for it. */
  notedLabels: number;
  /** The fingerprint of its rows when its archive was last found to hold them all. */
  copiedFingerprint: string | null;
  /** It is forgotten only because a sweep found its rows gone. */
  noticed: boolean;
}

export function defaultThreadRecord(threadId: string): ThreadRecord {
  const nulls = {
    generation: null,
    restoredAt: null,
    firstSeenAt: null,
    wrappedCheckpointId: null,
    copiedFingerprint: null,
  };
  return {
    threadId,
    status: "live",
    epoch: 0,
    newestGeneration: 0,
    held: false,
    notedLabels: 0,
    noticed: false,
    ...nulls,
  };
}

/** Looks threads up by id. */
export type ThreadRecords = (threadId: string) => ThreadRecord;

export async function readThreads(sql: Sql, schema: string, threadIds: string[]): Promise<ThreadRecords> {
  const own = "schema_name = $1 and thread_id = wanted.id";
  const rows = await sql.query<ThreadRecord>(
    `select wanted.id as "threadId", coalesce(t.status, 'live') as status, coalesce(t.epoch, 0) as epoch, t.generation,
        (select coalesce(max(generation), 0) from coldthread.archives where ${own}) as "newestGeneration",
        h.held is not null as held, t.restored_at as "restoredAt", s.first_seen_at as "firstSeenAt",
       l.wrapped_checkpoint_id as "wrappedCheckpointId", coalesce(jsonb_array_length(l.labels), 0) as "notedLabels",
       t.copied_fingerprint as "copiedFingerprint", coalesce(t.noticed, false) as noticed
      from unnest($2::text[]) wanted(id)
      left join lateral (select * from coldthread.threads where ${own} limit 1) t on true
      left join lateral (select true as held from coldthread.holds where ${own} and released_at is null limit 1) h on true
      left join lateral (select * from coldthread.sightings where ${own} limit 1) s on true
      left join lateral (select * from coldthread.live_threads where ${own} limit 1) l on true
     where t.status is not null or h.held or s.first_seen_at is not null or l.labels is not null`,
    [schema, storableIds(threadIds)],
  );
  const records = new Map(rows.map((row) => [row.threadId, row]));
  return (threadId) => records.get(threadId) ?? defaultThreadRecord(threadId);
}

export async function readThread(sql: Sql, schema: string, threadId: string): Promise<ThreadRecord> {
  return (await readThreads(sql, schema, [threadId]))(threadId);
}

export interface StatusChange {
  threadId: string;
  status: ThreadStatus;
  generation: number | null;
  /** Starts the period of `policy.restAfterRestore`, in which sweeps leave the thread alone. */
  restored?: boolean;
  /** The fingerprint of the rows that stay, if its archive has just been found to hold them all. */
  copied?: string | undefined;
  noticed?: boolean;
}

/**
 * Drops what a wrapper noted of each thread that is now archived, if the archive says it all: the wrapper wrote its newest
 * checkpoint, and it has every label and an owner for each.
 */
const DROP_NOTES = `delete from coldthread.live_threads l
  where schema_name = $1 and thread_id = any(array(select "threadId" from changes where status = 'archived'))
    and exists (select from changes c, coldthread.archives a
      where c."threadId" = l.thread_id and (a.schema_name, a.thread_id, a.generation) = ($1, l.thread_id, c.generation)
        and a.head_checkpoint_id = l.wrapped_checkpoint_id
        and not exists (select from jsonb_to_recordset(l.labels) noted(key text, value text)
          where a.owners->>noted.key is null or a.labels->noted.key ? noted.value is not true) offset 0)
  returning thread_id`;

/** Notes it again for each such thread that has rows again, since they may outlive the archive. */
const RESTORE_NOTES = `insert into coldthread.live_threads as l
  select $1, c."threadId", coalesce((select jsonb_agg(jsonb_build_object('key', label.key, 'value', each_value,
        'first', a.head_checkpoint_id, 'origin', case when a.owners->>label.key = each_value then 'input' else 'answer' end))
      from jsonb_each(a.labels) label, jsonb_array_elements_text(label.value) each_value), '[]'),
    case when a.wrapped then a.head_checkpoint_id end, coalesce(a.last_activity, a.archived_at)
  from changes c, lateral (select * from coldthread.threads join coldthread.archives using (schema_name, thread_id, generation)
    where schema_name = $1 and thread_id = c."threadId" and wrapped is not null and head_checkpoint_id is not null limit 1) a
  where c.status in ('live', 'trimmed')
  on conflict (schema_name, thread_id) do update set labels = excluded.labels || l.labels,
    wrapped_checkpoint_id = greatest(l.wrapped_checkpoint_id, excluded.wrapped_checkpoint_id)`;

/** The caller holds each thread's lock. */
export async function setStatuses(sql: Sql, schema: string, changes: StatusChange[]): Promise<void> {
  await sql.query(
    `with changes as (
        select * from json_to_recordset($2) c("threadId" text, status text, generation int, restored boolean, copied text, noticed boolean)),
      gone as (
        delete from coldthread.sightings where schema_name = $1
          and thread_id = any(array(select "threadId" from changes where status in ('archived', 'forgotten')))),
      dropped_notes as (${DROP_NOTES}), restored_notes as (${RESTORE_NOTES})
      insert into coldthread.threads as t (schema_name, thread_id, status, generation, restored_at, copied_fingerprint, noticed, wrapped)
      select $1, "threadId", status, generation, case when restored then now() end, copied,
        nullif(noticed and status = 'forgotten', false), nullif("threadId" in (table dropped_notes), false)
      from changes order by "threadId" collate "C"
      on conflict (schema_name, thread_id) do update set status = excluded.status, generation = excluded.generation,
        copied_fingerprint = excluded.copied_fingerprint, noticed = excluded.noticed,
        wrapped = coalesce(excluded.wrapped, case when t.wrapped is not null and excluded.status in ('archived', 'forgotten')
          then t.wrapped and t.generation is not distinct from excluded.generation end),
        epoch = t.epoch + 1, changed_at = now(), restored_at = coalesce(excluded.restored_at, t.restored_at)`,
    [schema, JSON.stringify(changes)],
  );
}

/** Whether any thread of the schema has rows that are only in the store. */
export async function hasArchivedOrTrimmedThreads(sql: Sql, schema: string): Promise<boolean> {
  const found = await sql.query(
    "select from coldthread.threads where schema_name = $1 and status in ('archived', 'trimmed') limit 1",
    [schema],
  );
  return found.length > 0;
}

export async function recordFirstSeen(sql: Sql, schema: string, threadIds: string[]): Promise<void> {
  await sql.query("insert into coldthread.sightings select $1, unnest($2::text[]) on conflict do nothing", [
    schema,
    threadIds,
  ]);
}

/** Whether the thread's live rows are a conversation that began after its current archive ended. */
export async function startedAnew(sql: Sql, schema: string, threadId: string): Promise<boolean> {
  return (await sql.query("select where coldthread.started_anew($1, $2)", [schema, threadId])).length > 0;
}

/** Every schema that coldthread has archived from or restored to. */
export async function knownSchemas(sql: Sql): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    `with recursive found(name) as (select min(schema_name) from coldthread.threads
       union all select (select min(schema_name) from coldthread.threads where schema_name > name) from found where name is not null)
     select name from found where name is not null`,
  );
  return rows.map(({ name }) => name);
}

/** A page of the threads that have an archive and should have rows, and of those whose rows a sweep found gone. */
export function threadsToCheckForDeletion(
  sql: Sql,
  schema: string,
  { after, limit }: { after: string | undefined; limit: number },
): Promise<{ id: string; status: ThreadStatus }[]> {
  const pages = ["status = 'live'", "status = 'trimmed'", "noticed"].map(
    (kind) => `(select thread_id as id, status from coldthread.threads where ${kind} and generation is not null
      and schema_name = $1 and ($2::text is null or thread_id > $2) order by 1 limit $3)`,
  );
  return sql.query(`${pages.join(" union all ")} order by 1 limit $3`, [schema, after, limit]);
}

/** Forgotten threads whose rows a pause kept in Postgres. */
export async function forgottenThreadsWithRows(sql: Sql, schema: string): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    "select thread_id as id from coldthread.threads where status = 'forgotten' and schema_name = $1 and copied_fingerprint is not null",
    [schema],
  );
  return rows.map(({ id }) => id);
}

export interface RestoredCopy {
  /** Null for this database. */
  server: string | null;
  schema: string;
  threadId: string;
}

export async function recordRestoredCopy(
  sql: Sql,
  from: { schema: string; threadId: string },
  to: { server: string | null; schema: string; threadId: string },
): Promise<void> {
  await sql.query("insert into coldthread.copies values ($1, $2, $3, $4, $5)", [
    from.schema,
    from.threadId,
    to.server,
    to.schema,
    to.threadId,
  ]);
}

export function readRestoredCopies(sql: Sql, schema: string, threadId: string): Promise<RestoredCopy[]> {
  return sql.query<RestoredCopy>(
    `select distinct to_server as server, to_schema as schema, to_thread_id as "threadId" from coldthread.copies
      where schema_name = $1 and thread_id = $2`,
    [schema, threadId],
  );
}

/** Removes the threads' status. Where they were restored to is kept, for an erasure to find. */
export async function dropStatuses(sql: Sql, schema: string, threadIds: string[]): Promise<void> {
  await sql.query("delete from coldthread.threads where schema_name = $1 and thread_id = any($2)", [schema, threadIds]);
}

const OF_THREAD = "schema_name = $1 and thread_id = $2";

/** Every row that names a thread, but for holds in force. */
const ROWS_NAMING_THREAD = Object.entries({
  archives: OF_THREAD,
  threads: OF_THREAD,
  live_threads: OF_THREAD,
  sightings: OF_THREAD,
  cursors: OF_THREAD,
  erasure_requests: OF_THREAD,
  journal_names: "thread_digest = coldthread.thread_digest($1, $2)",
  holds: `${OF_THREAD} and released_at is not null`,
  copies: `(${OF_THREAD}) or (to_server is null and to_schema = $1 and to_thread_id = $2)`,
});

export async function catalogNamesThread(sql: Sql, schema: string, threadId: string): Promise<boolean> {
  const tests = ROWS_NAMING_THREAD.map(([table, rows]) => `exists (select from coldthread.${table} where ${rows})`);
  return (await sql.query(`select where ${tests.join(" or ")}`, [schema, threadId])).length > 0;
}

/** The caller has the thread's lock. */
export async function dropThreadFromCatalog(
  sql: Sql,
  schema: string,
  threadId: string,
  { keepLabels = false } = {},
): Promise<void> {
  const deletes = ROWS_NAMING_THREAD.filter(([table]) => !keepLabels || table !== "live_threads").map(
    ([table, rows]) => `${table} as (delete from coldthread.${table} where ${rows})`,
  );
  await sql.query(`with ${deletes.join(", ")} select`, [schema, threadId]);
}

/** Those of the threads that have a hold, a request for erasure or a tombstone. */
export async function threadsHeldOrErased(sql: Sql, schema: string, threadIds: string[]): Promise<string[]> {
  const own = "schema_name = $1 and thread_id = wanted";
  const rows = await sql.query<{ id: string }>(
    `select wanted as id from unnest($2::text[]) wanted, coldthread.control
     where exists (select from coldthread.holds where ${own}) or exists (select from coldthread.erasure_requests where ${own})
       or exists (select from coldthread.tombstones where thread_digest = ${threadDigestSql("$1", "wanted")})`,
    [schema, threadIds],
  );
  return rows.map(({ id }) => id);
}
