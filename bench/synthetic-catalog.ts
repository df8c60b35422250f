import { insertPacked } from "../src/catalog/migrations/014-packed-archives.js";

/** SQL for the archives of threads `from` to `to` of `total`, which span two years: in order of time, with ids in no order. */
export function archiveRows(from: number, to: number, total: number): string {
  return `select 'public' as schema_name, md5(n::text)::uuid::text as thread_id, 1 as generation, null::int as parent,
      false as needs_parent, 'whole' as kind, 1 as format_version,
      concat('threads/', left(digest, 2), '/', digest, '/000001-', left(md5(digest), 16), '.tar.zst') as key,
      null as version_id, 4000 as stored_bytes, digest as sha256, digest as content_digest, 90000 as source_bytes,
      jsonb '{"checkpoints": 9, "checkpoint_blobs": 20, "checkpoint_writes": 20}' as row_counts,
      case when n % 10000 = 0 then 'stopped' when n % 50 = 0 then 'failed' else 'finished' end as state,
      md5(digest)::uuid::text as head_checkpoint_id, at - n % 7 * interval '1 hour' as first_activity, at as last_activity,
      at as archived_at, at as retain_until, own as metadata, now() as checked_at, null as damage, false as legal_hold,
      jsonb_build_object('user_id', array[own->>'user_id'], 'tenant', array[own->>'tenant']) as labels, own as owners,
      null::text[] as label_files, null::timestamptz as seen_cold_at
    from generate_series(${from}, ${to}) n, encode(sha256(n::text::bytea), 'hex') digest,
      jsonb_build_object('user_id', (n / 5)::text, 'tenant', (n % 97)::text) own,
      lateral (select timestamptz '2024-01-01Z' + n::float8 / ${total} * interval '730 days' as at) times`;
}

/** SQL that adds those archives and their threads to the catalog. */
export function insertion(from: number, to: number, total: number): string {
  return `with made as (${insertPacked(archiveRows(from, to, total))} returning thread_id)
    insert into coldthread.threads select 'public', thread_id, 'archived', 1 from made`;
}
