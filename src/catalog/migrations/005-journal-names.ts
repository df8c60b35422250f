export const journalNames: string = `
-- The ids of threads that the journal speaks of and that have no archive. Hashing every live id would be too slow.
create table coldthread.journal_names (
  thread_digest text collate "C" primary key,
  schema_name text collate "C" not null,
  thread_id text collate "C" not null
);

-- Whoever could read or write the journal must still be able to.
do $$
declare
  held record;
begin
  for held in
    select distinct privilege_type, case grantee when 0 then 'public' else grantee::regrole::text end as role
    from pg_class, aclexplode(relacl) where oid = 'coldthread.journal'::regclass
  loop
    execute format('grant %s on coldthread.journal_names to %s', held.privilege_type, held.role);
  end loop;
end $$;

create index journal_policies on coldthread.journal (id) where action = 'policy';
`;
