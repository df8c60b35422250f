// One record for each generation of each thread. The table `packed_archives` stores them, and the view `archives` reads them.

import { chunksOf, groupBy } from "../base/collections.js";
import type { LabelsAndOwners } from "../checkpoints/labels.js";
import { type Database, type Sql, storableIds } from "../db/database.js";
import type { ArchiveHeader, ArchiveKind, ArchiveSummary } from "../format/header.js";
import type { ThreadState } from "../settings/settings.js";
import type { ObjectRef } from "../store/store.js";
import { keyIsAmong } from "./archive-keys.js";
import { LAST_LOOK } from "./migrations/007-cold-archives.js";
import { dayOf, insertPacked } from "./migrations/014-packed-archives.js";
import type { ThreadStatus } from "./threads.js";

export interface ArchiveId {
  schema: string;
  threadId: string;
  generation: number;
}

/** One object's key, version and SHA-256, and what its header says. */
export interface ArchiveRecord extends ArchiveId, ArchiveSummary, LabelsAndOwners {
  parent: number | null;
  needsParent: boolean;
  kind: ArchiveKind;
  formatVersion: number;
  key: string;
  versionId: string | null;
  state: ThreadState;
  headCheckpointId: string | null;
  firstActivity: Date | null;
  lastActivity: Date | null;
  archivedAt: Date;
  retainUntil: Date;
  metadata: Record<string, string | null>;
}

/** Each field's column, and the type to read it as. */
const COLUMNS: Record<keyof ArchiveRecord, [column: string, type: string]> = {
  threadId: ["thread_id", "text"],
  schema: ["schema_name", "text"],
  generation: ["generation", "int"],
  parent: ["parent", "int"],
  needsParent: ["needs_parent", "boolean"],
  kind: ["kind", "text"],
  formatVersion: ["format_version", "int"],
  key: ["key", "text"],
  versionId: ["version_id", "text"],
  storedBytes: ["stored_bytes", "float8"],
  sha256: ["sha256", "text"],
  contentDigest: ["content_digest", "text"],
  sourceBytes: ["source_bytes", "float8"],
  rows: ["row_counts", "jsonb"],
  state: ["state", "text"],
  headCheckpointId: ["head_checkpoint_id", "text"],
  firstActivity: ["first_activity", "timestamptz"],
  lastActivity: ["last_activity", "timestamptz"],
  archivedAt: ["archived_at", "timestamptz"],
  retainUntil: ["retain_until", "timestamptz"],
  metadata: ["metadata", "jsonb"],
  labels: ["labels", "jsonb"],
  owners: ["owners", "jsonb"],
};
const FIELDS = Object.entries(COLUMNS);

/** Selects an `ArchiveRecord` from `coldthread.archives a`. */
export const ARCHIVE_FIELDS: string = FIELDS.map(
  ([field, [column, type]]) => `a.${column}::${type} as "${field}"`,
).join();

export function recordOf(header: ArchiveHeader, summary: ArchiveSummary, object: ObjectRef): ArchiveRecord {
  const { schema, threadId, generation, parent, needsParent, kind, state, headCheckpointId, metadata } = header;
  return {
    ...{ schema, threadId, generation, parent, needsParent, kind, state, headCheckpointId, metadata },
    ...summary,
    // A header without labels has each key's newest value, and says nothing of who began the thread.
    labels:
      header.labels ??
      Object.fromEntries(Object.entries(metadata).map(([key, value]) => [key, value?.trim() ? [value.trim()] : []])),
    owners: header.owners ?? {},
    formatVersion: header.version,
    key: object.key,
    versionId: object.versionId ?? null,
    firstActivity: header.firstActivity === null ? null : new Date(header.firstActivity),
    lastActivity: header.lastActivity === null ? null : new Date(header.lastActivity),
    archivedAt: new Date(header.archivedAt),
    retainUntil: new Date(header.retainUntil),
  };
}

/** Whether the record is a placeholder for an object that a rebuild could not read. */
export function isPlaceholder({ sha256 }: ArchiveRecord): boolean {
  return sha256 === "";
}

// In order of key, since Postgres leaves an index's pages fuller when it is added to at the end.
const INSERT_ARCHIVES = `${insertPacked(
  `select ${FIELDS.map(([field, [column]]) => `"${field}" as ${column}`).join()}, now() as checked_at,
      null::timestamptz as seen_cold_at, null as damage, false as legal_hold, null::text[] as label_files
    from json_to_recordset($1) given(${FIELDS.map(([field, [, type]]) => `"${field}" ${type}`).join()})`,
)} order by r.thread_id collate "C"`;

export async function insertArchives(sql: Sql, records: ArchiveRecord[]): Promise<void> {
  if (records.length > 0) await sql.query(INSERT_ARCHIVES, [JSON.stringify(records)]);
}

/** SQL: whether a row of `archives` is past its date. The index holds only the day. */
export const PAST_RETENTION = `retain_day <= ${dayOf("now()")} and retain_until < now()`;

export async function dropArchives(sql: Sql, archives: ArchiveId[]): Promise<void> {
  await sql.query(`delete from coldthread.archives a using ${GIVEN_IDS} where ${IS_GIVEN}`, [idsAsJson(archives)]);
}

/** Every generation of the threads, oldest first. */
export function readArchives(sql: Sql, schema: string, threadIds: string[]): Promise<ArchiveRecord[]> {
  return sql.query<ArchiveRecord>(
    `select ${ARCHIVE_FIELDS} from coldthread.archives a where schema_name = $1 and thread_id = any($2)
      order by thread_id, generation`,
    [schema, storableIds(threadIds)],
  );
}

/** Each thread's current generation, if it has one; with `status`, only for threads in that status. */
export async function readCurrentArchives(
  sql: Sql,
  schema: string,
  threadIds: string[],
  status?: ThreadStatus,
): Promise<Map<string, ArchiveRecord>> {
  if (threadIds.length === 0) return new Map();
  const records = await sql.query<ArchiveRecord>(
    `select ${ARCHIVE_FIELDS} from coldthread.threads t join coldthread.archives a using (schema_name, thread_id, generation)
      where t.schema_name = $1 and t.thread_id = any($2) and a.thread_id = any($2) and t.status = coalesce($3, t.status)`,
    [schema, storableIds(threadIds), status],
  );
  return new Map(records.map((record) => [record.threadId, record]));
}

/** SQL: the condition on a row of `archives`. */
export const IS_ENCRYPTED = "encrypted";

export async function hasEncryptedArchives(sql: Sql): Promise<boolean> {
  return (
    (await sql.query(`select from coldthread.archives where ${IS_ENCRYPTED} order by archived_at limit 1`)).length > 0
  );
}

/** The newest few and the oldest: whichever keys have been in use, one of them is likely to open with each. */
export function sampleEncryptedArchives(sql: Sql): Promise<ObjectRef[]> {
  const intact = `select key, version_id as "versionId" from coldthread.archives where ${IS_ENCRYPTED} and damage is null`;
  return sql.query(`(${intact} order by archived_at desc limit 3) union all (${intact} order by archived_at limit 1)`);
}

/** The keys that are neither an archive nor an upload of this catalog. */
export async function unknownKeys(sql: Sql, keys: string[]): Promise<string[]> {
  if (keys.length === 0) return [];
  const rows = await sql.query<{ key: string }>(
    `select unnest($1::text[]) collate "C" as key except select key from coldthread.archives where ${keyIsAmong("$1")}
      except select key from coldthread.intents where key = any($1)`,
    [keys],
  );
  return rows.map(({ key }) => key);
}

export interface VerifyResult extends ArchiveId {
  /** Null for an intact archive. */
  damage: string | null;
}

const GIVEN_IDS = `json_to_recordset($1) given(schema text, "threadId" text, generation int, damage text)`;
const IS_GIVEN = `(a.schema_name, a.thread_id, a.generation) = (given.schema, given."threadId", given.generation)`;

function idsAsJson(archives: (ArchiveId & Partial<VerifyResult>)[]): string {
  return JSON.stringify(
    archives.map(({ schema, threadId, generation, damage }) => ({ schema, threadId, generation, damage })),
  );
}

export async function recordVerifyResults(sql: Sql, results: VerifyResult[]): Promise<void> {
  if (results.length === 0) return;
  await sql.query(
    `update coldthread.archives a set checked_at = now(), damage = given.damage from ${GIVEN_IDS} where ${IS_GIVEN}`,
    [idsAsJson(results)],
  );
}

/**
 * Records that many archives are intact. A row's new version costs little WAL, and no room or index entry, only if it
 * fits on the old one's page. So each transaction takes one row from each page, and the next reuses the room it left.
 */
export async function recordIntact(db: Database, archives: ArchiveId[]): Promise<void> {
  const rows = await db.query<ArchiveId & { turn: string }>(
    `select given.*, row_number() over (partition by (a.ctid::text::point)[0]) as turn
      from ${GIVEN_IDS}, lateral (select ctid from coldthread.packed_archives a where ${IS_GIVEN} limit 1) a`,
    [idsAsJson(archives)],
  );
  for (const turn of groupBy(rows, (row) => row.turn).values()) {
    const results = turn.map((archive) => ({ ...archive, damage: null }));
    await db.transaction((tx) => recordVerifyResults(tx, results), { byIndex: true });
  }
}

export interface ArchiveToVerify extends ArchiveRecord {
  /** When it was last read back, or found in a cold storage class. */
  lookedAt: Date;
  wasCold: boolean;
  damaged: boolean;
}

/** How many of the archives that are due, for a check or to expire, one query finds. It reads them all to do so. */
const DUE_PER_SCAN = 50_000;

/** The archives of every schema that nothing has looked at since `time`, longest ago first. Each comes once. No index has that time, so this reads the table once for each `perScan`. */
export async function* pagesToVerify(
  sql: Sql,
  time: Date,
  pageSize = 500,
  perScan = DUE_PER_SCAN,
): AsyncGenerator<ArchiveToVerify[]> {
  const order = `${LAST_LOOK}, schema_name, thread_id, generation`;
  for (let after: unknown[] = ["-infinity", "", "", 0]; ; ) {
    // The position travels as JSON, since a `Date` would lose the microseconds.
    const due = await sql.query<ArchiveId & { position: string }>(
      `select schema_name as schema, thread_id as "threadId", generation, to_json(${LAST_LOOK}) as position
        from coldthread.archives where ${LAST_LOOK} < $1 and (${order}) > ($2, $3, $4, $5) order by ${order} limit ${perScan}`,
      [time, ...after],
    );
    for (const page of chunksOf(due, pageSize)) {
      yield await sql.query<ArchiveToVerify>(
        `select ${ARCHIVE_FIELDS}, ${LAST_LOOK} as "lookedAt", seen_cold_at is not null as "wasCold", a.damage is not null as damaged
          from ${GIVEN_IDS}, lateral (select * from coldthread.archives a where ${IS_GIVEN} limit 1) a
          where ${LAST_LOOK} < $2 order by ${LAST_LOOK}`,
        [idsAsJson(page), time],
      );
    }
    const last = due[perScan - 1];
    if (!last) return;
    after = [last.position, last.schema, last.threadId, last.generation];
  }
}

/**
 * Notes that the archive was found in a cold storage class. That neither counts as verifying it nor clears its damage.
 */
export async function recordSeenCold(sql: Sql, { schema, threadId, generation }: ArchiveId): Promise<void> {
  await sql.query(
    "update coldthread.archives set seen_cold_at = now() where (schema_name, thread_id, generation) = ($1, $2, $3)",
    [schema, threadId, generation],
  );
}

const EXPIRY_PAGE = 100;

/** The threads that have an archive past its date, in pages. */
export async function* threadsPastRetention(sql: Sql, schema: string): AsyncGenerator<string[]> {
  for (let after: string | null = null; ; ) {
    // Materialized, or the planner would walk the whole primary key to avoid a sort.
    const rows: { id: string }[] = await sql.query(
      `with due as materialized (select thread_id as id from coldthread.archives where schema_name = $1 and ${PAST_RETENTION})
        select distinct id from due where $2::text is null or id > $2 order by 1 limit ${DUE_PER_SCAN}`,
      [schema, after],
    );
    const ids = rows.map(({ id }) => id);
    yield* chunksOf(ids, EXPIRY_PAGE);
    if (ids.length < DUE_PER_SCAN) return;
    after = ids.at(-1) ?? null;
  }
}

/** When each thread's status last changed. */
export async function readStatusTimes(sql: Sql, schema: string, threadIds: string[]): Promise<Map<string, Date>> {
  const rows = await sql.query<{ id: string; at: Date }>(
    "select thread_id as id, changed_at as at from coldthread.threads where schema_name = $1 and thread_id = any($2)",
    [schema, threadIds],
  );
  return new Map(rows.map(({ id, at }) => [id, at]));
}

/** Moves the retention date of the thread's archives forward, never back. */
export async function extendRetention(sql: Sql, schema: string, threadId: string, until: Date): Promise<void> {
  await sql.query(
    "update coldthread.archives set retain_until = $3 where schema_name = $1 and thread_id = $2 and retain_until < $3",
    [schema, threadId, until],
  );
}
