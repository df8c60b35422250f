// The labels that the catalog keeps: those noted for live threads, and those added to archives after they were written.

import { type FoundLabel, joinLabels, type LabelsAndOwners } from "../checkpoints/labels.js";
import { type Sql, storableIds } from "../db/database.js";
import type { Where } from "../settings/where.js";
import { keyIs, keyIsAmong } from "./archive-keys.js";
import type { ArchiveRecord } from "./archives.js";
import { packLabels } from "./migrations/014-packed-archives.js";

/** What has been noted for those of the threads that have any label in `live_threads`. */
export async function readNotedLabels(
  sql: Sql,
  schema: string,
  threadIds: string[],
): Promise<Map<string, FoundLabel[]>> {
  const rows = await sql.query<{ id: string; labels: FoundLabel[] }>(
    `select wanted.id, labels from unnest($2::text[]) wanted(id), lateral (
       select labels from coldthread.live_threads where schema_name = $1 and thread_id = wanted.id limit 1) noted`,
    [schema, storableIds(threadIds)],
  );
  return new Map(rows.map(({ id, labels }) => [id, labels]));
}

export async function noteLabels(
  sql: Sql,
  schema: string,
  threads: { threadId: string; labels: FoundLabel[] }[],
): Promise<void> {
  if (threads.length === 0) return;
  await sql.query(
    `insert into coldthread.live_threads as t (schema_name, thread_id, labels)
     select $1, "threadId", labels from json_to_recordset($2) given("threadId" text, labels jsonb)
     on conflict (schema_name, thread_id) do update set labels = t.labels || excluded.labels, written_at = now()`,
    [schema, JSON.stringify(threads)],
  );
}

/** The threads for which all of these labels have been noted, whether or not anything is left of them. */
export async function threadsNotedWith(sql: Sql, schema: string, where: Where): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    "select thread_id as id from coldthread.live_threads where schema_name = $1 and labels @> $2",
    [schema, JSON.stringify(Object.entries(where).map(([key, value]) => ({ key, value })))],
  );
  return rows.map(({ id }) => id);
}

/** Has every wrapper record these keys from its next call on. */
export async function addLabelKeys(sql: Sql, keys: string[]): Promise<void> {
  await sql.query(
    `update coldthread.control set label_keys = array(select distinct unnest(label_keys || $1::text[]) order by 1)
     where not label_keys @> $1`,
    [keys],
  );
}

/** Whether any archive of the schemas has a value for the key. */
export async function archivesHaveKey(sql: Sql, schemas: string[], key: string): Promise<boolean> {
  const found = await sql.query(
    "select from coldthread.archives where schema_name = any($1) and label_values->$2::text not in ('null', '[]') limit 1",
    [schemas, key],
  );
  return found.length > 0;
}

export interface AddedLabels extends LabelsAndOwners, Pick<ArchiveRecord, "key" | "metadata"> {
  /** The object that has these labels, if the archive itself does not. */
  file?: string | undefined;
}

/** Adds to what the catalog has of the archives. Returns the keys of those that are still there. */
export async function addArchiveLabels(tx: Sql, additions: AddedLabels[]): Promise<Set<string>> {
  const rows = await tx.query<LabelsAndOwners & { key: string }>(
    `select key, labels, owners from coldthread.archives where ${keyIsAmong("$1")} order by key for update`,
    [additions.map(({ key }) => key)],
  );
  const known = new Map(rows.map((row) => [row.key, row]));
  const joined = additions.flatMap((added) => {
    const before = known.get(added.key);
    return before ? { ...added, ...joinLabels(before, added) } : [];
  });
  const { labels, metadata } = packLabels("added.labels", "added.owners", "added.metadata || old.metadata");
  await tx.query(
    `update coldthread.packed_archives a set labels = ${labels}, owners = added.owners, metadata = ${metadata},
       label_files = case when file is null or file = any(label_files) then label_files else label_files || file end
     from json_to_recordset($1) added(key text, labels jsonb, owners jsonb, metadata jsonb, file text), lateral (
       select schema_name, thread_id, generation, metadata from coldthread.archives where ${keyIs("added.key")} limit 1) old
     where (a.schema_name, a.thread_id, a.generation) = (old.schema_name, old.thread_id, old.generation)`,
    [JSON.stringify(joined)],
  );
  return new Set(known.keys());
}

export async function labelFilesOf(sql: Sql, archiveKeys: string[]): Promise<string[]> {
  const rows = await sql.query<{ file: string }>(
    `select unnest(label_files) as file from coldthread.archives where ${keyIsAmong("$1")}`,
    [archiveKeys],
  );
  return rows.map(({ file }) => file);
}

/** When a wrapper last wrote to a thread of the schema. */
export async function lastWrapperWrite(sql: Sql, schema: string): Promise<Date | null> {
  const [row] = await sql.query<{ at: Date | null }>(
    "select max(written_at) as at from coldthread.live_threads where schema_name = $1 and wrapped_checkpoint_id is not null",
    [schema],
  );
  return row?.at ?? null;
}

const IS_IDLE = "written_at < now() - interval '1 day'";

/** A page of the threads that a wrapper has noted, but not for a day, and that never had an archive. */
export async function idleNotedThreadIds(
  sql: Sql,
  schema: string,
  { after, limit }: { after: string | undefined; limit: number },
): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    `select thread_id as id from coldthread.live_threads l where schema_name = $1 and ($2::text is null or thread_id > $2)
       and ${IS_IDLE} and not exists (select from coldthread.threads where schema_name = $1 and thread_id = l.thread_id)
     order by 1 limit $3`,
    [schema, after, limit],
  );
  return rows.map(({ id }) => id);
}

export async function dropNotedLabels(sql: Sql, schema: string, threadId: string): Promise<void> {
  await sql.query("delete from coldthread.live_threads where schema_name = $1 and thread_id = $2", [schema, threadId]);
}

/** Drops what is noted for the threads, but for one that a wrapper has written to since it was listed. */
export async function dropNotedThreads(sql: Sql, schema: string, threadIds: string[]): Promise<void> {
  await sql.query(`delete from coldthread.live_threads where schema_name = $1 and thread_id = any($2) and ${IS_IDLE}`, [
    schema,
    threadIds,
  ]);
}
