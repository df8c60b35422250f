// The table `archives`: one record for each generation of each thread.

import type { LabelsAndOwners } from "../checkpoints/labels.js";
import { type Sql, storableIds } from "../db/database.js";
import type { ArchiveHeader, ArchiveKind, ArchiveSummary } from "../format/header.js";
import type { ThreadState } from "../settings/settings.js";
import type { ObjectRef } from "../store/store.js";
import { LAST_LOOK } from "./migrations/007-cold-archives.js";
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

export async function insertArchives(sql: Sql, records: ArchiveRecord[]): Promise<void> {
  if (records.length === 0) return;
  await sql.query(
    `insert into coldthread.archives (${FIELDS.map(([, [column]]) => column).join()})
      select * from json_to_recordset($1) r(${FIELDS.map(([field, [, type]]) => `"${field}" ${type}`).join()})`,
    [JSON.stringify(records)],
  );
}

export async function dropArchives(sql: Sql, archives: ArchiveId[]): Promise<void> {
  await sql.query(
    `delete from coldthread.archives a using json_to_recordset($1) gone(schema text, "threadId" text, generation int)
      where (a.schema_name, a.thread_id, a.generation) = (gone.schema, gone."threadId", gone.generation)`,
    [JSON.stringify(archives.map(({ schema, threadId, generation }) => ({ schema, threadId, generation })))],
  );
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
export const IS_ENCRYPTED = "key like '%.age'";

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
    `select unnest($1::text[]) collate "C" as key except select key from coldthread.archives where key = any($1)
      except select key from coldthread.intents where key = any($1)`,
    [keys],
  );
  return rows.map(({ key }) => key);
}

export interface VerifyResult extends ArchiveId {
  /** Null for an intact archive. */
  damage: string | null;
}

export async function recordVerifyResults(sql: Sql, results: VerifyResult[]): Promise<void> {
  if (results.length === 0) return;
  await sql.query(
    `update coldthread.archives a set checked_at = now(), damage = c.damage
      from json_to_recordset($1) c(schema text, "threadId" text, generation int, damage text)
      where (a.schema_name, a.thread_id, a.generation) = (c.schema, c."threadId", c.generation)`,
    [
      JSON.stringify(
        results.map(({ schema, threadId, generation, damage }) => ({ schema, threadId, generation, damage })),
      ),
    ],
  );
}

export interface ArchiveToVerify extends ArchiveRecord {
  /** When it was last read back, or found in a cold storage class. */
  lookedAt: Date;
  wasCold: boolean;
  damaged: boolean;
}

/** The archives of every schema that nothing has looked at since `time`, longest ago first. Each comes once. */
export async function* pagesToVerify(sql: Sql, time: Date, size = 500): AsyncGenerator<ArchiveToVerify[]> {
  for (let after = ["-infinity", ""]; ; ) {
    // The position travels as JSON, since a `Date` would lose the microseconds.
    const page = await sql.query<ArchiveToVerify & { position: string }>(
      `select ${ARCHIVE_FIELDS}, ${LAST_LOOK} as "lookedAt", to_json(${LAST_LOOK}) as position,
          seen_cold_at is not null as "wasCold", damage is not null as damaged
        from coldthread.archives a
        where ${LAST_LOOK} >= $2 and ${LAST_LOOK} < $1 and (${LAST_LOOK} > $2 or a.key > $3)
        order by ${LAST_LOOK}, a.key limit ${size}`,
      [time, ...after],
    );
    const last = page.at(-1);
    if (!last) return;
    yield page;
    after = [last.position, last.key];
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
    const rows: { id: string }[] = await sql.query(
      `select distinct thread_id as id from coldthread.archives
        where schema_name = $1 and retain_until < now() and ($2::text is null or thread_id > $2) order by 1 limit ${EXPIRY_PAGE}`,
      [schema, after],
    );
    if (rows.length > 0) yield rows.map(({ id }) => id);
    if (rows.length < EXPIRY_PAGE) return;
    after = rows.at(-1)?.id ?? null;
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
