import type { TestDatabase } from "./postgres.js";

/** Gives a thread `count` more blobs, each of `bytes` that do not compress. */
export function pad(db: TestDatabase, threadId: string, count: number, bytes: number) {
  return db.query(
    `insert into checkpoint_blobs (thread_id, checkpoint_ns, channel, version, type, blob)
      select $1, '', 'padding', n, 'bytes',
        (select string_agg(sha256((n || '/' || i)::bytea), '') from generate_series(1, $3::int / 32) i)
      from generate_series(1, $2::int) n`,
    [threadId, count, bytes],
  );
}
