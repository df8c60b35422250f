import type { Sql } from "../db/sql.js";
import { threadPrefix } from "../store/object-names.js";
import { threadDigestSql } from "./thread-digest.js";

// The journal names threads by digest. These queries find the ids again, for showing its entries.

export interface ThreadName {
  schema: string;
  threadId: string;
}

/** True for a row of `journal` whose thread was erased. A new conversation under the same id is another thread. */
export const OF_ERASED_THREAD = `exists (select from coldthread.tombstones t where t.thread_digest = journal.thread_digest
  and (journal.at <= t.erased_at or journal.action in ('erase', 'erase-objects', 'notes-erased')))`;

/** In order of digest, so that two callers cannot deadlock. */
export async function saveNames(sql: Sql, threads: ThreadName[]): Promise<void> {
  if (threads.length === 0) return;
  await sql.query(
    `insert into coldthread.journal_names select ${threadDigestSql("schema", '"threadId"')}, schema, "threadId"
      from json_to_recordset($1) threads(schema text, "threadId" text), coldthread.control
      order by 1 on conflict do nothing`,
    [JSON.stringify(threads.map(({ schema, threadId }) => ({ schema, threadId })))],
  );
}

/**
 * For the threads of entries that are being sealed. An archive names its thread, and takes the name along when it
 * expires. A reading can save a name just after an erasure has removed it, and the later of their two seals sees both.
 */
export async function dropSpareNames(sql: Sql, digests: string[]): Promise<void> {
  if (digests.length === 0) return;
  await sql.query(
    `delete from coldthread.journal_names where thread_digest = any(array(
      select thread_digest from coldthread.journal_names n where thread_digest = any($1)
        and (exists (select from coldthread.tombstones t where t.thread_digest = n.thread_digest offset 0)
          or exists (select from coldthread.archives a
            where a.schema_name = n.schema_name and a.thread_id = n.thread_id offset 0))
      for update skip locked))`,
    [digests],
  );
}

/** By digest. The threads were live when they were named, and may be gone. */
export async function savedNames(sql: Sql, digests: string[]): Promise<Map<string, ThreadName>> {
  return byDigest(
    await sql.query(
      `select thread_digest as digest, schema_name as schema, thread_id as "threadId" from coldthread.journal_names
        where thread_digest = any($1)`,
      [digests],
    ),
  );
}

/** By digest, those of the threads that have an archive or a hold. */
export async function catalogNames(sql: Sql, digests: string[]): Promise<Map<string, ThreadName>> {
  return byDigest(
    await sql.query(
      `select digest, schema_name as schema, thread_id as "threadId" from unnest($1::text[], $2::text[]) wanted(digest, prefix),
        lateral ((select schema_name, thread_id from coldthread.archives where key > prefix and key < prefix || '~' limit 1)
          union all select schema_name, thread_id from coldthread.holds where thread_digest = digest limit 1) found`,
      [digests, digests.map(threadPrefix)],
    ),
  );
}

/** Those of the entries whose thread was erased. */
export async function erasedEntries(sql: Sql, seqs: number[]): Promise<Set<number>> {
  const rows = await sql.query<{ seq: string }>(
    `select seq from coldthread.journal where seq = any($1) and ${OF_ERASED_THREAD}`,
    [seqs],
  );
  return new Set(rows.map(({ seq }) => Number(seq)));
}

function byDigest(rows: (ThreadName & { digest: string })[]): Map<string, ThreadName> {
  return new Map(rows.map(({ digest, ...name }) => [digest, name]));
}
