import { keyIs, keyIsAmong, keyIsUnder, keyStartOf } from "../catalog/archive-keys.js";
import { ARCHIVE_FIELDS, type ArchiveRecord } from "../catalog/archives.js";
import { OUTDATED_BY_REBUILD } from "../catalog/jobs.js";
import type { Sql } from "../db/database.js";
import type { ObjectRef } from "../store/store.js";

/**
 * For a catalog that is behind its store. Its queued jobs may have been carried out or withdrawn since, and any job may
 * name a thread that has been erased since. Heals, scrubs and expiries stay: they name none, and are safe to repeat.
 */
export async function endOutdatedJobs(sql: Sql): Promise<void> {
  await sql.query(
    "delete from coldthread.jobs where kind = 'batch' or kind in ('restore', 'search') and finished_at is not null",
  );
  await sql.query(
    `update coldthread.jobs set status = 'failed', problem = $1, finished_at = now()
      where kind in ('sweep', 'restore', 'search') and queue is not null and finished_at is null`,
    [JSON.stringify(OUTDATED_BY_REBUILD)],
  );
  await sql.query(
    `update coldthread.jobs set request = null, state = null, result = null
      where kind in ('sweep', 'restore', 'search') and num_nonnulls(request, state, result) > 0`,
  );
}

// What only the journal knows: neither an archive's header nor an old backup has it.

export async function releaseAsJournalled(sql: Sql): Promise<void> {
  await sql.query(
    `update coldthread.holds set released_at = now() where released_at is null
      and id::text in (select details->>'hold' from coldthread.journal e where action = 'release' and ${isOwnEntry("e")})`,
  );
}

/** Drops the erasure requests that have since been carried out or cancelled. */
export async function dropFinishedErasureRequests(sql: Sql): Promise<void> {
  await sql.query(
    `delete from coldthread.erasure_requests r where exists (select from coldthread.journal e
      where thread_digest = coldthread.thread_digest(r.schema_name, r.thread_id)
        and action in ('erase', 'erase-cancelled') and at >= r.requested_at and ${isOwnEntry("e")})`,
  );
}

/**
 * When each thread was last forgotten on request, unless that chat has been erased, restored or written over with a copy
 * since. A restore of a later chat under the id leaves the deletion standing.
 */
export async function readDeletionTimes(sql: Sql, schema: string, threadIds: string[]): Promise<Map<string, Date>> {
  const entries = (alias: string): string =>
    `from coldthread.journal ${alias} where ${alias}.thread_digest = coldthread.thread_digest($1, wanted) and ${isOwnEntry(alias)}`;
  const askedBack = "r.details->'elsewhere' = 'false' and coalesce((r.details->>'began')::timestamptz <= f.at, true)";
  const rows = await sql.query<{ threadId: string; at: Date }>(
    `select wanted as "threadId", last.at from unnest($2::text[]) wanted, lateral (
        select f.at ${entries("f")} and f.action = 'forget' and not f.details ? 'noticed'
          and not exists (select ${entries("r")} and r.at >= f.at
            and (r.action = 'erase' or r.action = 'restore' and ${askedBack}))
        order by f.at desc limit 1) last
      where not exists (select from coldthread.threads, coldthread.copies
          where threads.schema_name = $1 and threads.thread_id = wanted and restored_at > last.at
            and to_server is null and to_schema = $1 and to_thread_id = wanted)`,
    [schema, threadIds],
  );
  return new Map(rows.map(({ threadId, at }) => [threadId, at]));
}

export async function extendAsJournalled(sql: Sql): Promise<void> {
  await sql.query(
    `update coldthread.archives a set retain_until = e.until
      from (select key, max((details->>'until')::timestamptz) as until
        from coldthread.journal, jsonb_array_elements_text(details->'keys') key where action = 'extend' group by key) e
      where a.key_start = ${keyStartOf("e.key")} and a.key = e.key and a.retain_until < e.until`,
  );
}

/** Of these keys, those of forgotten archives that someone has since asked to restore in their own place. */
export async function restoredSinceForgotten(sql: Sql, keys: string[]): Promise<Set<string>> {
  const own = `from coldthread.journal e
    where thread_digest = coldthread.thread_digest(a.schema_name, a.thread_id) and ${isOwnEntry("e")}`;
  const ofArchive = "details->'generation' = to_jsonb(a.generation)";
  const rows = await sql.query<{ key: string }>(
    `select key from coldthread.archives a where ${keyIsAmong("$1")}
      and exists (select ${own} and action = 'forget' and ${ofArchive})
      and (select max(at) ${own} and action = 'restore' and ${ofArchive} and details->'elsewhere' = 'false'
          and details->>'cause' in ('even if forgotten', 'asked'))
        > (select max(at) ${own} and action in ('forget', 'expire'))`,
    [keys],
  );
  return new Set(rows.map(({ key }) => key));
}

/** The last archives of forgotten threads whose id has started another thread since. */
export function earlierForgottenArchives(sql: Sql): Promise<ArchiveRecord[]> {
  const thread = "(b.schema_name, b.thread_id) = (a.schema_name, a.thread_id)";
  return sql.query<ArchiveRecord>(
    `select ${ARCHIVE_FIELDS} from coldthread.archives a join coldthread.threads t using (schema_name, thread_id)
      where a.generation <> t.generation and not exists (select from coldthread.archives b where ${thread} and b.parent = a.generation)
        and (select action from coldthread.journal e
          where thread_digest = coldthread.thread_digest(a.schema_name, a.thread_id) and ${isOwnEntry("e")}
            and details->'generation' = to_jsonb(a.generation) and at >= a.archived_at
            and (action = 'forget' or action = 'restore' and details->'elsewhere' = 'false')
          order by at desc limit 1) = 'forget'`,
  );
}

/** The archives that began after their thread's forgotten one had ended. */
export function archivesAfterForgotten(sql: Sql): Promise<ArchiveRecord[]> {
  return sql.query<ArchiveRecord>(
    `select ${ARCHIVE_FIELDS} from coldthread.archives a join coldthread.threads t using (schema_name, thread_id)
      where t.status = 'forgotten' and a.first_activity > (select last_activity from coldthread.archives b
        where (b.schema_name, b.thread_id, b.generation) = (t.schema_name, t.thread_id, t.generation))`,
  );
}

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

// Archives by key, as the store lists them.

export interface RecordedObject extends ArchiveRecord {
  damage: string | null;
}

export async function readRecordedObjects(sql: Sql, keys: string[]): Promise<Map<string, RecordedObject>> {
  const archives = await sql.query<RecordedObject>(
    `select ${ARCHIVE_FIELDS}, a.damage from coldthread.archives a where ${keyIsAmong("$1")}`,
    [keys],
  );
  return new Map(archives.map((archive) => [archive.key, archive]));
}

export async function hasArchives(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.archives limit 1")).length > 0;
}

/** A part of the store's listing. */
export interface KeyRange {
  after: string;
  /** Null for the last range. */
  through: string | null;
  keys: string[];
}

const PAGE_SIZE = 500;

/** The `key_start` of whatever sorts beside this key. Undefined for a key that is in no thread's folder. */
function startOfDigest(key: string): string | undefined {
  return /^threads\/([0-9a-f]{2})\/(\1[0-9a-f]{5})/.exec(key)?.[2];
}

/** The catalog's archives whose keys fall in the range, and that the store did not list. */
export async function* archivesMissingFromRange(
  sql: Sql,
  { after, through, keys }: KeyRange,
): AsyncGenerator<ArchiveRecord[]> {
  for (let from: string | undefined = after; from !== undefined; ) {
    const page: ArchiveRecord[] = await sql.query<ArchiveRecord>(
      `select ${ARCHIVE_FIELDS} from coldthread.archives a
        where key_start between $4 and $5 and key > $1 and ($2::text is null or key <= $2) and key <> all($3)
        order by key_start, key limit ${PAGE_SIZE}`,
      [from, through, keys, startOfDigest(from) ?? "", startOfDigest(through ?? "") ?? "~"],
    );
    if (page.length > 0) yield page;
    from = page.at(PAGE_SIZE - 1)?.key;
  }
}

/**
 * For an object that has just been read whole and found to be the one that its record describes. Another version has no
 * legal hold.
 */
export async function updateVersionId(sql: Sql, { key, versionId }: ObjectRef): Promise<void> {
  await sql.query(
    `update coldthread.archives set version_id = $2, checked_at = now(), damage = null,
      legal_hold = legal_hold and version_id is not distinct from $2 where ${keyIs("$1")}`,
    [key, versionId],
  );
}

/** Makes way for the real records of objects that can now be read. */
export async function dropPlaceholders(sql: Sql, keys: string[]): Promise<void> {
  await sql.query(`delete from coldthread.archives where ${keyIsAmong("$1")} and sha256 = ''`, [keys]);
}

export function archivesUnderPrefix(sql: Sql, prefix: string): Promise<ArchiveRecord[]> {
  return sql.query(`select ${ARCHIVE_FIELDS} from coldthread.archives a where ${keyIsUnder("$1")}`, [prefix]);
}

type LabelFile = Pick<ArchiveRecord, "schema" | "threadId" | "key"> & { file: string };

export async function* labelFilePages(sql: Sql): AsyncGenerator<LabelFile[]> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const page: LabelFile[] = await sql.query<LabelFile>(
      `select schema_name as schema, thread_id as "threadId", key, unnest(label_files) as file from (
        select * from coldthread.archives where key_start >= ${keyStartOf("$1")} and key > $1 and label_files is not null
        order by key_start, key limit ${PAGE_SIZE}) a order by key`,
      [after],
    );
    yield page;
    after = page.at(-1)?.key;
  }
}
