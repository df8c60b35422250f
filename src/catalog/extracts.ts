// Which extracts have which threads. The journal is the only record of that, so it survives a rebuild.

import type { Sql } from "../db/database.js";

/** One run of `extract`. Its note says where the folder is. */
export const EXTRACT_RUN = "extract-run";
/** A thread's rows are about to be written to the extract that the details name. */
export const THREAD_EXTRACTED = "extract";
/** The extract's files no longer have them. */
export const THREAD_REMOVED = "extract-removed";

/** An extract that has a thread's rows. */
export interface ExtractCopy {
  id: string;
  /** The host and the folder, as of its last run. Null for a download, which no later run can change. */
  folder: string | null;
  /** When the thread was last written to it, and by whom. */
  at: Date;
  actor: string;
}

/** True for an entry `e` that put a thread in an extract, if no later entry has taken it out. */
const NOT_REMOVED = `e.action = '${THREAD_EXTRACTED}' and not exists (
  select from coldthread.journal x where x.thread_digest = e.thread_digest and x.action = '${THREAD_REMOVED}'
    and x.details->>'extract' = e.details->>'extract'
    and (x.seq > e.seq or (x.seq is null and (e.seq is not null or x.id > e.id))))`;

/** The extracts that still have what they took of the thread up to that time, oldest first. */
export function extractsWithThread(sql: Sql, digest: string, until?: Date): Promise<ExtractCopy[]> {
  return sql.query<ExtractCopy>(
    `select id, at, actor,
       (select coalesce(note, case when details->>'to' = 'folder' then 'unknown' end) from coldthread.journal
         where thread_digest is null and action = '${EXTRACT_RUN}' and details->>'extract' = kept.id
         order by at desc limit 1) as folder
     from (select distinct on (1) details->>'extract' as id, at, actor from coldthread.journal e
       where thread_digest = $1 and ($2::timestamptz is null or at <= $2) and ${NOT_REMOVED} order by 1, at desc) kept
     order by at, id`,
    [digest, until],
  );
}

/** The digests of the threads that the extract has, by the journal. It reads the whole journal. */
export async function threadsInExtract(sql: Sql, id: string): Promise<string[]> {
  const rows = await sql.query<{ digest: string }>(
    `select distinct thread_digest as digest from coldthread.journal e where details->>'extract' = $1 and ${NOT_REMOVED}`,
    [id],
  );
  return rows.map(({ digest }) => digest);
}
