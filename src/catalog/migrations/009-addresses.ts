export const addresses: string = `
alter table coldthread.control
  -- The server on which this catalog was last found to own its store, and the database there.
  add server_started_at timestamptz,
  add database_oid oid,
  -- What a rebuild has learnt, for as long as it keeps the catalog out of service. See RebuildState.
  add rebuild jsonb;

-- The addresses by which the store's owner has been reached. A local one is qualified by its machine.
create table coldthread.addresses (
  address text not null,
  machine text not null,
  boot text not null,
  -- Whether a sweep or a worker has used it.
  sweeps boolean not null,
  used_at timestamptz not null default now(),
  primary key (address, machine)
);

-- Its one row survives a clean restart and pg_upgrade. A crash, a replica and a backup of a running server lose it,
-- since it is unlogged, and a dump gives it another xmin.
create unlogged table coldthread.continuity (
  singleton boolean primary key default true check (singleton),
  written_by bigint not null default txid_current() % 4294967296
);

-- Whether this database has kept every commit since it was last found to own its store. A standby cannot read the table.
create function coldthread.is_continuous() returns boolean language plpgsql stable set search_path = pg_catalog, pg_temp as $$
begin
  if pg_is_in_recovery() then return false; end if;
  return exists (select from coldthread.continuity where xmin::text = written_by::text);
end $$;

alter table coldthread.claims
  add stored boolean not null default false,
  -- If it is in the store after this, someone has put older objects back.
  add removed_at timestamptz;
create index claims_made_at on coldthread.claims (made_at);

-- Whoever may read or write the catalog may do so in the new tables too.
do $$
declare
  held record;
begin
  for held in
    select distinct privilege_type, case grantee when 0 then 'public' else grantee::regrole::text end as role
    from pg_class, aclexplode(relacl) where oid = 'coldthread.control'::regclass
  loop
    execute format('grant %s on coldthread.addresses, coldthread.continuity to %s', held.privilege_type, held.role);
    execute format('grant execute on function coldthread.is_continuous to %s', held.role);
  end loop;
end $$;

-- A server that has run since before the catalog's last claim is no backup that was restored since.
update coldthread.control set server_started_at = pg_postmaster_start_time(), database_oid = d.oid from pg_database d
  where datname = current_database() and split_part(database_id, '/', 2) = d.oid::text
    and pg_postmaster_start_time() < (select max(made_at) from coldthread.claims);
insert into coldthread.continuity select from coldthread.control where server_started_at is not null;

create index journal_forks on coldthread.journal (id) where action in ('fork', 'fork-accepted');
`;
