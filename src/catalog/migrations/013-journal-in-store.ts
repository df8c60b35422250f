export const journalInStore: string = `
-- A row with the action 'batch' holds several entries, compressed. Its prev is the first one's, its seq and hash the last one's.
alter table coldthread.journal add column entries int not null default 1, add column batch bytea;

-- Set once a copy's routine entries have been dropped from the journal, to tell which copies a search must read.
alter table coldthread.journal_copies add column first_at timestamptz, add column last_at timestamptz, add column terms int[];

create or replace function coldthread.keep_journal() returns trigger language plpgsql set search_path = pg_catalog as $$
begin
  if tg_op = 'UPDATE' then
    if (new.id, new.at, new.actor, new.case_name, new.action, new.thread_digest, new.details::text, new.note_hash)
        is not distinct from
        (old.id, old.at, old.actor, old.case_name, old.action, old.thread_digest, old.details::text, old.note_hash)
      and (new.entries, new.batch) is not distinct from (old.entries, old.batch)
      and (old.seq is null or (new.seq, new.prev, new.hash) is not distinct from (old.seq, old.prev, old.hash))
      and ((new.note, new.note_salt) is null or (new.note, new.note_salt) is not distinct from (old.note, old.note_salt))
    then
      return new;
    end if;
  elsif tg_op = 'DELETE' then
    if old.note_hash is null and (select last_seq >= old.seq and stored and terms is not null
      from coldthread.journal_copies where first_seq <= old.seq order by first_seq desc limit 1)
    then
      return old;
    end if;
  end if;
  raise exception 'coldthread.journal is append-only' using errcode = 'integrity_constraint_violation';
end $$;
`;
