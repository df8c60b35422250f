import { copyGrants } from "./grants.js";

/** Stands for the set of keys that an archive has been read for. A query must repeat it to use its index. */
export const LABEL_KEYS = "hashtextextended(jsonb_path_query_array(owners, '$.keyvalue().key')::text, 0)";

export const labels: string = `
-- The keys that wrappers record. It only grows.
alter table coldthread.control add label_keys text[] not null default '{user_id}';

drop index coldthread.archives_metadata, coldthread.archives_index_keys;
alter table coldthread.archives
  add labels jsonb not null default '{}',
  add owners jsonb not null default '{}',
  -- Objects in the store with labels that were learnt after the archive was written.
  add label_files text[];
-- The newest value is all that is known until the archive has been read again, which gives it an entry in owners.
update coldthread.archives set labels = (
    select jsonb_object_agg(key, to_jsonb(array_remove(array[nullif(btrim(value), '')], null))) from jsonb_each_text(metadata))
  where metadata <> '{}';
create index archives_labels on coldthread.archives using gin (labels jsonb_path_ops) with (gin_pending_list_limit = 256);
create index archives_label_keys on coldthread.archives (${LABEL_KEYS});

-- What a thread's rows do not say: the labels that came with its runs, and the newest checkpoint that a wrapper wrote.
create table coldthread.live_threads (
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  labels jsonb not null default '[]',
  wrapped_checkpoint_id text collate "C",
  written_at timestamptz not null default now(),
  primary key (schema_name, thread_id)
) with (fillfactor = 85);

-- The rows' fingerprint when the thread was last copied, so that an unchanged one is not copied again.
alter table coldthread.threads add copied_fingerprint text;

-- For an entry of the setting schemas, in which * matches any text.
create function coldthread.matches_pattern(pattern text, name text) returns boolean language sql immutable parallel safe
  as $$ select name like replace(replace(replace(replace(pattern, '!', '!!'), '%', '!%'), '_', '!_'), '*', '%') escape '!' $$;

alter table coldthread.erasure_requests add unrelated_to text[], add owner jsonb;

-- While a run may still be writing the erased thread back.
alter table coldthread.tombstones add watch_until timestamptz;

-- One for each request to erase. Its content names people and threads, so it is encrypted under the receipt's id.
create table coldthread.receipts (
  id_digest text collate "C" primary key,
  content bytea not null,
  -- The id, for as long as something is left to do.
  pending_id text
);
create index receipts_pending on coldthread.receipts (id_digest) where pending_id is not null;

-- Whoever may read or write the catalog may do so in the new tables too.
${copyGrants("coldthread.threads", "coldthread.live_threads", "coldthread.receipts")}

-- A table with no key refuses DELETE once a publication covers it.
alter table coldthread.copies replica identity full;
`;
