import type { Sql } from "../db/sql.js";
import { ARCHIVE_FIELDS, type ArchiveId, type ArchiveRecord } from "./archives.js";
import { LAST_LOOK } from "./migrations/007-cold-archives.js";

export interface DueArchive extends ArchiveRecord {
  /** When it was last read back, or found in a cold storage class. */
  lookedAt: Date;
  wasCold: boolean;
  damaged: boolean;
}

/** The archives of every schema that nothing has looked at since `time`, longest ago first. Each comes once. */
export async function* duePages(sql: Sql, time: Date, size = 500): AsyncGenerator<DueArchive[]> {
  for (let after = ["-infinity", ""]; ; ) {
    // The position travels as JSON, since a `Date` would lose the microseconds.
    const page = await sql.query<DueArchive & { position: string }>(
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

/** Notes that the archive is there, unread. That neither counts as reading it back nor clears its damage. */
export async function recordSeenCold(sql: Sql, { schema, threadId, generation }: ArchiveId): Promise<void> {
  await sql.query(
    "update coldthread.archives set seen_cold_at = now() where (schema_name, thread_id, generation) = ($1, $2, $3)",
    [schema, threadId, generation],
  );
}
