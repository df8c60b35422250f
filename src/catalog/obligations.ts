import type { Sql } from "../db/sql.js";
import { ARCHIVE_FIELDS, type ArchiveRecord } from "./archives.js";

// What a rebuild learns from the journal: neither an archive's header nor an old backup knows of it.

export async function releaseAsJournalled(sql: Sql): Promise<void> {
  await sql.query(
    `update coldthread.holds set released_at = now() where released_at is null
      and id::text in (select details->>'hold' from coldthread.journal where action = 'release')`,
  );
}

/** Drops the erasure requests that have since been carried out or cancelled. */
export async function dropSettledRequests(sql: Sql): Promise<void> {
  await sql.query(
    `delete from coldthread.erasure_requests r where exists (select from coldthread.journal
      where thread_digest = coldthread.thread_digest(r.schema_name, r.thread_id)
        and action in ('erase', 'erase-cancelled') and at >= r.requested_at)`,
  );
}

export async function extendAsJournalled(sql: Sql): Promise<void> {
  await sql.query(
    `update coldthread.archives a set retain_until = e.until
      from (select key, max((details->>'until')::timestamptz) as until
        from coldthread.journal, jsonb_array_elements_text(details->'keys') key where action = 'extend' group by key) e
      where a.key = e.key and a.retain_until < e.until`,
  );
}

/** Some of the archives that the journal says have expired. */
export function expiredAsJournalled(sql: Sql): Promise<ArchiveRecord[]> {
  return sql.query<ArchiveRecord>(
    `select ${ARCHIVE_FIELDS} from coldthread.archives a
      where key in (select details->>'key' from coldthread.journal where action = 'expire') limit 200`,
  );
}
