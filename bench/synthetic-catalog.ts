/** SQL for threads `from` to `to` of `total`, which span two years: archived in order of time, with ids in no order. */
export function insertion(from: number, to: number, total: number): string {
  return `with made as (
      insert into coldthread.archives (schema_name, thread_id, generation, needs_parent, kind, format_version, key,
        stored_bytes, sha256, content_digest, source_bytes, row_counts, state, head_checkpoint_id, first_activity,
        last_activity, archived_at, retain_until, metadata, labels, owners)
      select 'public', md5(n::text)::uuid, 1, false, 'whole', 1, concat('threads/00/', digest, '/000001-', md5(digest)),
        4000, digest, digest, 90000, '{"checkpoints": 9, "checkpoint_blobs": 20, "checkpoint_writes": 20}',
        case when n % 10000 = 0 then 'stopped' when n % 50 = 0 then 'failed' else 'finished' end, md5(digest)::uuid,
        at - n % 7 * interval '1 hour', at, at, at, own,
        jsonb_build_object('user_id', array[own->>'user_id'], 'tenant', array[own->>'tenant']), own
      from generate_series(${from}, ${to}) n, encode(sha256(n::text::bytea), 'hex') digest,
        jsonb_build_object('user_id', (n / 5)::text, 'tenant', (n % 97)::text) own,
        lateral (select timestamptz '2024-01-01Z' + n::float8 / ${total} * interval '730 days' as at) times
      returning thread_id)
    insert into coldthread.threads select 'public', thread_id, 'archived', 1 from made`;
}
