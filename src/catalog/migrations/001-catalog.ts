/** An archive's period of activity. A query must repeat this expression to use its index. */
export const ACTIVITY =
  "tstzrange(least(first_activity, last_activity), greatest(first_activity, last_activity), '[]')";
/** Stands for the set of metadata keys that an archive was indexed by. */
const INDEX_KEYS = "hashtextextended(jsonb_path_query_array(metadata, '$.keyvalue().key')::text, 0)";

export const catalog: string = `
-- One row: which store this catalog owns, and whether deletion is paused.
create table coldthread.control (
  singleton boolean primary key default true check (singleton),
  store_id text,
  salt bytea,
  -- Tells this database from a copy of it.
  database_id text,
  -- From the moment that a rebuild takes the store over until the catalog has caught up with it.
  rebuilding boolean not null default false,
  paused_at timestamptz,
  paused_by text,
  pause_reason text
);
insert into coldthread.control default values;

-- Every claim that this catalog has put in the store. One that it does not know came from another database.
create table coldthread.claims (
  token text primary key,
  made_at timestamptz not null default now()
);

create table coldthread.threads (
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  status text not null check (status in ('live', 'archived', 'trimmed', 'forgotten')),
  -- The generation that the status speaks of. Null for a restored copy, which has no archive of its own.
  generation int,
  -- Raised by every change to this row.
  epoch int not null default 1,
  changed_at timestamptz not null default now(),
  restored_at timestamptz,
  primary key (schema_name, thread_id)
);

create table coldthread.archives (
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  generation int not null,
  parent int,
  needs_parent boolean not null,
  kind text not null,
  format_version int not null,
  key text collate "C" not null,
  version_id text,
  stored_bytes bigint not null,
  sha256 text not null,
  content_digest text not null,
  source_bytes bigint not null,
  row_counts jsonb not null,
  state text not null,
  head_checkpoint_id text,
  first_activity timestamptz,
  last_activity timestamptz,
  archived_at timestamptz not null,
  retain_until timestamptz not null,
  metadata jsonb not null,
  checked_at timestamptz not null default now(),
  -- What the last check found wrong, if anything.
  damage text,
  -- Whether the store has been told to hold the object.
  legal_hold boolean not null default false,
  primary key (schema_name, thread_id, generation)
);
create unique index archives_key on coldthread.archives (key);
create index archives_checked_at on coldthread.archives (checked_at);
create index archives_legal_hold on coldthread.archives (schema_name, thread_id) where legal_hold;
-- For the filters of list. A prefix goes by the primary key.
create index archives_state on coldthread.archives (state);
create index archives_metadata on coldthread.archives using gin (metadata jsonb_path_ops) with (gin_pending_list_limit = 256);
create index archives_activity on coldthread.archives using gist (${ACTIVITY});
create index archives_index_keys on coldthread.archives (${INDEX_KEYS});

-- An object that may exist without an archive row. No key is written to the store before it is here.
create table coldthread.intents (
  key text collate "C" primary key,
  state text not null default 'pending' check (state in ('pending', 'committed', 'doomed')),
  expires_at timestamptz not null,
  -- The Object Lock that a committed archive is still owed.
  lock_mode text,
  lock_until timestamptz,
  version_id text
);

-- On one thread, or on a filter. A thread that a filter is seen to match gets a row of its own, and so stays held.
create table coldthread.holds (
  id uuid primary key default gen_random_uuid(),
  schema_name text collate "C" not null,
  thread_id text collate "C",
  filter jsonb check ((filter is null) <> (thread_id is null)),
  filter_id uuid,
  case_name text not null,
  reason text not null,
  placed_by text not null,
  placed_at timestamptz not null default now(),
  -- Whether the store has its copy.
  stored boolean not null default false,
  -- The row goes once that copy has.
  released_at timestamptz,
  -- For an erasure that no longer knows the id.
  thread_digest text collate "C"
);
create index holds_thread on coldthread.holds (schema_name, thread_id);
create index holds_digest on coldthread.holds (thread_digest);

-- Erasures that were asked for and have not begun, most often because of a hold.
create table coldthread.erasure_requests (
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  reason text not null,
  override_retention boolean not null,
  requested_by text not null,
  case_name text,
  requested_at timestamptz not null default now(),
  -- The digest of the erased thread that this one is a restored copy of.
  copy_of text collate "C",
  primary key (schema_name, thread_id)
);
create index erasure_requests_copies on coldthread.erasure_requests (copy_of) where copy_of is not null;

-- What is left of an erased thread. Generations up to through_generation are dead wherever they turn up.
create table coldthread.tombstones (
  thread_digest text collate "C" primary key,
  through_generation int not null,
  erased_at timestamptz not null default now(),
  -- Tells rows that a backup brought back from a new conversation under the same id.
  last_activity timestamptz,
  -- Null while the store may still hold some of it.
  finished_at timestamptz,
  locked_until timestamptz,
  unreached_copies jsonb not null default '[]'
);
create index tombstones_unfinished on coldthread.tombstones (thread_digest) where finished_at is null;

-- Threads are named by digest, and free text is kept in note, so that erasing a thread need not touch the rest.
create table coldthread.journal (
  id bigint generated always as identity primary key,
  at timestamptz not null default clock_timestamp(),
  actor text not null,
  case_name text,
  action text not null,
  thread_digest text collate "C",
  details jsonb not null,
  note text,
  note_salt bytea,
  -- Stands for the note in the chain. Without the salt, which goes with the note, it confirms no guess.
  note_hash bytea,
  -- The entry's place in the chain. Null until the sealer gets to it.
  seq bigint,
  prev bytea,
  hash bytea
);
create index journal_thread on coldthread.journal (thread_digest);
create unique index journal_chain on coldthread.journal (seq) where seq is not null;
create index journal_unsealed on coldthread.journal (id) where seq is null;

create function coldthread.keep_journal() returns trigger language plpgsql set search_path = pg_catalog as $$
begin
  if tg_op = 'UPDATE' then
    if (new.id, new.at, new.actor, new.case_name, new.action, new.thread_digest, new.details::text, new.note_hash)
        is not distinct from
        (old.id, old.at, old.actor, old.case_name, old.action, old.thread_digest, old.details::text, old.note_hash)
      and (old.seq is null or (new.seq, new.prev, new.hash) is not distinct from (old.seq, old.prev, old.hash))
      and ((new.note, new.note_salt) is null or (new.note, new.note_salt) is not distinct from (old.note, old.note_salt))
    then
      return new;
    end if;
  end if;
  raise exception 'coldthread.journal is append-only' using errcode = 'integrity_constraint_violation';
end $$;
create trigger append_only before update or delete on coldthread.journal
  for each row execute function coldthread.keep_journal();
create trigger never_emptied before truncate on coldthread.journal execute function coldthread.keep_journal();

-- The stretches of the chain that are in the store. Each is recorded here before it is written.
create table coldthread.journal_copies (
  first_seq bigint primary key,
  last_seq bigint not null,
  last_hash bytea not null,
  stored boolean not null default false
);
create index journal_copies_due on coldthread.journal_copies (first_seq) where not stored;

-- The notes that are in the store, or have yet to be put there or taken out.
create table coldthread.journal_notes (
  entry_id bigint primary key,
  state text not null default 'due' check (state in ('due', 'stored', 'erased'))
);
create index journal_notes_unsettled on coldthread.journal_notes (entry_id) where state <> 'stored';

-- Where a thread has been restored to, other than its own place.
create table coldthread.copies (
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  -- Null for this database.
  to_server text,
  to_schema text not null,
  to_thread_id text not null,
  made_at timestamptz not null default now()
);
create index copies_thread on coldthread.copies (schema_name, thread_id);
create index copies_place on coldthread.copies (to_schema, to_thread_id);

-- When a sweep first saw a thread whose rows have no time.
create table coldthread.sightings (
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  first_seen_at timestamptz not null default now(),
  primary key (schema_name, thread_id)
);

-- Where a sweep that stopped early got to.
create table coldthread.cursors (
  schema_name text not null,
  mode text not null,
  thread_id text not null,
  stopped_at timestamptz not null default now(),
  primary key (schema_name, mode)
);

-- Work that recurs. Every slot up to settled_through has had its run, or came before the schedule did.
create table coldthread.schedules (
  name text primary key,
  settled_through timestamptz not null default now()
);

create table coldthread.runs (
  id int generated always as identity primary key,
  mode text not null,
  actor text not null,
  -- The scheduled time that the run stands for.
  slot timestamptz,
  started_at timestamptz not null default now(),
  -- A run that is neither finished nor seen lately was killed.
  seen_at timestamptz not null default now(),
  finished_at timestamptz,
  -- Counts only: no thread id.
  totals jsonb,
  error text,
  -- It archived from all threads and was not interrupted: the kind of run whose absence monitoring must notice.
  nightly boolean not null default false
);
create index runs_nightly on coldthread.runs (id) where nightly;

create function coldthread.thread_digest(schema_name text, thread_id text) returns text
  language sql stable set search_path = pg_catalog
  as $$ select encode(sha256(salt || convert_to(schema_name, 'UTF8') || decode('00', 'hex')
    || convert_to(thread_id, 'UTF8')), 'hex') from coldthread.control $$;

create function coldthread.thread_lock_key(schema_name text, thread_id text) returns bigint
  language sql immutable parallel safe
  as $$ select pg_catalog.hashtextextended(schema_name || '/' || thread_id, 1668246628) $$;
`;
