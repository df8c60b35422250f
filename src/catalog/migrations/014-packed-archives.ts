// Moves the archives' records into `packed_archives`, at half the size, and makes `archives` a view that unpacks them.
// The rows are copied beforehand in short steps, while a trigger carries over whatever changes meanwhile.

import { copyGrants } from "./grants.js";
import { lockInTurns } from "./locking.js";

const ROWS_PER_STEP = 2000;

const seconds = (time: string): string => `pg_catalog.date_part('epoch', ${time} at time zone 'UTC')`;

/** SQL: the number of the UTC day that a time falls on. */
export const dayOf = (time: string): string => `floor(${seconds(time)} / 86400)::int`;

/**
 * An archive's period of activity belongs to the first of these lengths, in seconds, that exceeds it, or else to the
 * last. Its `activity_bin` is that level and the number of such lengths from 1970 to the period's end. Many archives
 * share a bin, so its index takes a sixth of the room of one on the periods themselves.
 */
export const BIN_LENGTHS: readonly number[] = [1, 8, 64, 512, 4096].map((times) => times * 8 * 3600);
export const BINS_PER_LEVEL: number = 2 ** 32;

const ACTIVITY_BIN = "coldthread.activity_bin(first_activity, last_activity)";
const BIN_CASES = BIN_LENGTHS.map((length, level) => {
  const bin = `${level * BINS_PER_LEVEL} + floor(ended / ${length})::bigint`;
  return level < BIN_LENGTHS.length - 1 ? `when lasted < ${length} then ${bin}` : `else ${bin}`;
});

/** The digest's first seven digits, which with their length byte are the most that the smallest index entry holds. */
const KEY_START = `left(encode(thread_digest, 'hex'), 7) collate "C"`;
const OWNER_KEYS = "hashtextextended(jsonb_path_query_array(owners, '$.keyvalue().key')::text, 0)";

/** SQL: whether some key that the archive was read for has no owner. */
export const LACKS_AN_OWNER = "owners @? '$.* ? (@ == null)'";

/** The labels of a thread that has had no values but its owners. */
const labelsOfOwners = (owners: string): string => `(select coalesce(jsonb_object_agg(label.key,
    case label.value when 'null' then '[]' else jsonb_build_array(label.value) end), '{}') from jsonb_each(${owners}) label)`;

/** The end of the key that `newArchiveKey` gives an archive. */
const usualName = (generation: string, nonce: string, encrypted: string): string =>
  `lpad(${generation}::text, 6, '0') || '-' || encode(${nonce}, 'hex') || case when ${encrypted} then '.tar.zst.age' else '.tar.zst' end`;

/** SQL for the columns `labels` and `metadata`, each of which is null where `owners` says the same. */
export function packLabels(labels: string, owners: string, metadata: string): { labels: string; metadata: string } {
  return { labels: `nullif(${labels}, ${labelsOfOwners(owners)})`, metadata: `nullif(${metadata}, ${owners})` };
}

/** SQL that adds the rows of a query to `packed_archives`. The query has the columns of the view. */
export function insertPacked(query: string): string {
  const { labels, metadata } = packLabels("r.labels", "r.owners", "r.metadata");
  const columns = Object.entries({
    thread_digest: "decode(split_part(r.key, '/', 3), 'hex')",
    key_nonce: "k.nonce",
    encrypted: "k.encrypted",
    other_name: `nullif(k.name, ${usualName("r.generation", "k.nonce", "k.encrypted")})`,
    sha256: "decode(r.sha256, 'hex')",
    content_digest: "decode(r.content_digest, 'hex')",
    checkpoint_rows: "(r.row_counts->>'checkpoints')::int",
    blob_rows: "(r.row_counts->>'checkpoint_blobs')::int",
    write_rows: "(r.row_counts->>'checkpoint_writes')::int",
    head_uuid: "case when k.head_is_uuid then r.head_checkpoint_id::uuid end",
    other_head: "case when not k.head_is_uuid then r.head_checkpoint_id end",
    kind: "r.kind::coldthread.archive_kind",
    state: "r.state::coldthread.thread_state",
    labels,
    metadata,
  });
  return `insert into coldthread.packed_archives (${PLAIN_COLUMNS.join(", ")}, ${columns.map(([name]) => name).join(", ")})
  select ${PLAIN_COLUMNS.map((name) => `r.${name}`).join(", ")},
    ${columns.map(([, value]) => value).join(",\n    ")}
  from (${query}) r, lateral (select substr(r.key, 77) as name, r.key like '%.age' as encrypted,
    decode(substr(split_part(r.key, '-', 2), 1, 16), 'hex') as nonce,
    ${isUuid("r.head_checkpoint_id")} as head_is_uuid offset 0) k`;
}

/** Whether the text is exactly what its `uuid` prints as. */
function isUuid(text: string): string {
  return `${text} collate "C" ~ '^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$'`;
}

/** The table and the view have these alike, so they can be updated through the view. */
const PLAIN_COLUMNS = `schema_name thread_id generation parent needs_parent format_version version_id stored_bytes
  source_bytes first_activity last_activity archived_at retain_until owners checked_at seen_cold_at damage legal_hold
  label_files`.split(/\s+/);

/** Rows of the table `archives`, at any version. Before version 6 they get the labels that it would have given them. */
const oldRows = (rows: string): string => `select a.schema_name, a.thread_id, a.generation, a.parent, a.needs_parent,
    a.kind, a.format_version, a.key, a.version_id, a.stored_bytes, a.sha256, a.content_digest, a.source_bytes, a.row_counts,
    a.state, a.head_checkpoint_id, a.first_activity, a.last_activity, a.archived_at, a.retain_until, a.metadata,
    a.checked_at, a.damage, a.legal_hold, later.seen_cold_at, later.label_files, coalesce(later.owners, '{}') as owners,
    coalesce(later.labels, (select jsonb_object_agg(m.key, to_jsonb(array_remove(array[nullif(btrim(m.value), '')], null)))
      from jsonb_each_text(a.metadata) m), '{}') as labels
  from ${rows} a, jsonb_to_record(to_jsonb(a)) later(labels jsonb, owners jsonb, label_files text[], seen_cold_at timestamptz)`;

/** Gives new objects the owner of the catalog's tables, who need not be the role that migrates. */
const keepOwner = (...objects: string[]): string =>
  objects
    .map(
      (object) => `execute format('alter ${object} owner to %s',
  (select relowner::regrole from pg_class where oid = 'coldthread.threads'::regclass));`,
    )
    .join("\n");

const CREATE_TABLE = `
create type coldthread.archive_kind as enum ('whole', 'copy', 'trim', 'another');
create type coldthread.thread_state as enum ('finished', 'waiting', 'failed', 'stopped', 'unknown');

-- A filter names it ten times. Written out, or at a higher cost, it would have the planner start parallel workers.
create function coldthread.activity_bin(first timestamptz, last timestamptz) returns bigint
  language plpgsql immutable parallel safe cost 1 as $bin$
declare
  ended float8 := ${seconds("greatest(first, last)")};
  lasted float8 := ended - ${seconds("least(first, last)")};
begin
  return case ${BIN_CASES.join("\n    ")} end;
end $bin$;
grant execute on function coldthread.activity_bin to public;

-- The widest alignment comes first, so that no byte is padding. A null takes no room.
create table coldthread.packed_archives (
  first_activity timestamptz,
  last_activity timestamptz,
  archived_at timestamptz not null,
  retain_until timestamptz not null,
  -- No index has these two, so that recording a check adds to none.
  checked_at timestamptz not null,
  seen_cold_at timestamptz,
  stored_bytes bigint not null,
  source_bytes bigint not null,
  generation int not null,
  parent int,
  checkpoint_rows int not null,
  blob_rows int not null,
  write_rows int not null,
  kind coldthread.archive_kind not null,
  state coldthread.thread_state not null,
  format_version smallint not null,
  needs_parent boolean not null,
  legal_hold boolean not null,
  encrypted boolean not null,
  head_uuid uuid,
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  thread_digest bytea not null check (length(thread_digest) = 32),
  key_nonce bytea not null,
  sha256 bytea not null,
  content_digest bytea not null,
  owners jsonb not null,
  -- Each is null where the owners are the thread's only values.
  labels jsonb,
  metadata jsonb,
  -- The end of a key that has another generation's number, and a head whose id is no uuid.
  other_name text,
  other_head text,
  version_id text,
  damage text,
  label_files text[],
  primary key (schema_name, thread_id, generation)
);
create index packed_archives_key on coldthread.packed_archives ((${KEY_START}));
create index packed_archives_labels on coldthread.packed_archives using gin ((coalesce(labels, owners)) jsonb_path_ops)
  with (fastupdate = off);
-- Postgres stores a repeated value once, so each of these three takes about 7 bytes for an archive.
create index packed_archives_activity on coldthread.packed_archives ((${ACTIVITY_BIN}));
create index packed_archives_retention on coldthread.packed_archives ((${dayOf("retain_until")}));
create index packed_archives_label_keys on coldthread.packed_archives (${OWNER_KEYS});
create index packed_archives_unowned on coldthread.packed_archives (schema_name) where ${LACKS_AN_OWNER};
create index packed_archives_state on coldthread.packed_archives (state) where state <> 'finished';
create index packed_archives_later on coldthread.packed_archives (archived_at) where generation > 1;
create index packed_archives_encrypted on coldthread.packed_archives (archived_at) where encrypted;
create index packed_archives_damaged on coldthread.packed_archives (schema_name, thread_id) where damage is not null;
create index packed_archives_legal_hold on coldthread.packed_archives (schema_name, thread_id) where legal_hold;
${copyGrants("coldthread.archives", "coldthread.packed_archives").replaceAll("$$", () => "$grants$")}
${keepOwner("table coldthread.packed_archives", "type coldthread.archive_kind", "type coldthread.thread_state", "function coldthread.activity_bin")}

-- The last row that has been copied.
create table coldthread.packing (
  singleton boolean primary key default true,
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  generation int not null,
  done boolean not null
);
insert into coldthread.packing values (true, '', '', 0, false);

create function coldthread.pack_change() returns trigger
  language plpgsql security definer set search_path = pg_catalog, pg_temp as $pack$
begin
  delete from coldthread.packed_archives
    where (schema_name, thread_id, generation) = (old.schema_name, old.thread_id, old.generation);
  if tg_op <> 'DELETE' then
    ${insertPacked(oldRows("(select new.*)"))};
  end if;
  return null;
end $pack$;
revoke execute on function coldthread.pack_change from public;
${lockInTurns("'{coldthread.archives}'", "share row exclusive")}
create trigger pack_change after insert or update or delete on coldthread.archives
  for each row execute function coldthread.pack_change();
alter table coldthread.archives enable always trigger pack_change;
${keepOwner("table coldthread.packing", "function coldthread.pack_change")}`;

const INDEX_THREADS = `
${lockInTurns("'{coldthread.threads}'", "share")}
create index threads_status on coldthread.threads (status) where status <> 'archived';
create index threads_live_or_forgotten on coldthread.threads (status, schema_name, thread_id) where status in ('live', 'forgotten');`;

const COPY_ROWS = `
-- Without the lock, a row that is being deleted could be copied after its trigger has run.
${lockInTurns("'{coldthread.archives}'", "share")}
declare
  last record;
begin
  select * into last from coldthread.packing;
  with page as (
      select * from coldthread.archives
      where (schema_name, thread_id, generation) > (last.schema_name, last.thread_id, last.generation)
      order by schema_name, thread_id, generation limit ${ROWS_PER_STEP}),
    copied as (${insertPacked(oldRows("page"))} on conflict do nothing)
  select schema_name, thread_id, generation, count(*) over () < ${ROWS_PER_STEP} as done into last
    from page order by schema_name desc, thread_id desc, generation desc limit 1;
  update coldthread.packing set done = coalesce(last.done, true), schema_name = coalesce(last.schema_name, ''),
    thread_id = coalesce(last.thread_id, ''), generation = coalesce(last.generation, 0);
end;`;

const relationExists = (name: string): string =>
  `exists (select from pg_class where relnamespace = 'coldthread'::regnamespace and relname = '${name}')`;

/** PL/pgSQL that does the next bounded piece of the copy, on a catalog of any earlier version. */
export const PACKING_STEP = `if not ${relationExists("packing")} then ${CREATE_TABLE}
elsif not ${relationExists("threads_status")} then ${INDEX_THREADS}
elsif not (select done from coldthread.packing) then ${COPY_ROWS}
end if;`;

/** SQL, for after a step: whether it was the last. */
export const IS_PACKED = "(select done from coldthread.packing)";

/** An upgrade runs this before any migration, since 6 and 7 would rewrite and index every row under their locks. */
export const EMPTY_OLD_ARCHIVES = `do $$ begin
if not ${IS_PACKED} then raise exception 'coldthread: the archives have not all been copied. Run this again from its start.'; end if;
end $$;
truncate coldthread.archives;`;

export const packedArchives: string = `
-- Only a new catalog has steps left to do.
do $step$ begin loop
${PACKING_STEP}
exit when ${IS_PACKED};
end loop; end $step$;

alter table coldthread.archives rename to unpacked_archives;
create view coldthread.archives as select ${PLAIN_COLUMNS.join(", ")}, kind, state, encrypted,
    ('threads/' || encode(substr(thread_digest, 1, 1), 'hex') || '/' || encode(thread_digest, 'hex') || '/'
      || coalesce(other_name, ${usualName("generation", "key_nonce", "encrypted")})) collate "C" as key,
    encode(sha256, 'hex') as sha256,
    encode(content_digest, 'hex') as content_digest,
    jsonb_build_object('checkpoints', checkpoint_rows, 'checkpoint_blobs', blob_rows, 'checkpoint_writes', write_rows) as row_counts,
    coalesce(head_uuid::text, other_head) as head_checkpoint_id,
    coalesce(labels, ${labelsOfOwners("owners")}) as labels,
    coalesce(metadata, owners) as metadata,
    -- The rest are what the indexes hold. In label_values, a key has an array or a lone value.
    ${KEY_START} as key_start,
    coalesce(labels, owners) as label_values,
    ${OWNER_KEYS} as label_keys,
    ${dayOf("retain_until")} as retain_day,
    ${ACTIVITY_BIN} as activity_bin
  from coldthread.packed_archives;
${copyGrants("coldthread.unpacked_archives", "coldthread.archives", "coldthread.packed_archives")}

do $$
declare
  publication record;
begin
  ${keepOwner("view coldthread.archives")}
  if (select relreplident from pg_class where oid = 'coldthread.unpacked_archives'::regclass) = 'f' then
    alter table coldthread.packed_archives replica identity full;
  end if;
  for publication in select pubname, pg_has_role(pubowner, 'usage') as owned,
      coalesce(to_jsonb(r)->>'prqual', to_jsonb(r)->>'prattrs') is not null as filtered
    from pg_publication p join pg_publication_rel r on prpubid = p.oid where prrelid = 'coldthread.unpacked_archives'::regclass
  loop
    if publication.filtered then
      raise exception 'coldthread: the publication % has only some rows or columns of coldthread.archives, which is becoming a view. Take the table out of it, and run this again.',
        quote_ident(publication.pubname);
    elsif not publication.owned then
      raise exception using errcode = 'insufficient_privilege', message = format(
        'coldthread: the publication %I must move from coldthread.archives to a new table. Have its owner run the output of \`coldthread init --print-sql\`.',
        publication.pubname);
    end if;
    execute format('alter publication %I add table coldthread.packed_archives', publication.pubname);
  end loop;
end $$;
drop table coldthread.unpacked_archives, coldthread.packing;
drop function coldthread.pack_change;

-- It repeated the id of every trimmed thread.
drop index coldthread.threads_not_archived;
-- Set while the archive stands in for the thread's row of live_threads. True if a wrapper wrote its newest checkpoint.
alter table coldthread.threads add wrapped boolean;

-- Each intent is updated once. With room for that on its page, it keeps one index entry.
alter table coldthread.intents set (fillfactor = 45);

create index tombstones_erased_at on coldthread.tombstones (erased_at);
`;
