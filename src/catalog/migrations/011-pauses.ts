export const pauses: string = `
-- The pauses that stand. One that is lifted is left only in the journal.
create table coldthread.pauses (
  id int generated always as identity primary key,
  paused_at timestamptz not null default now(),
  paused_by text not null,
  reason text not null
);

-- Whoever may read or write the catalog may do so in the new table too.
do $$
declare
  held record;
begin
  for held in
    select distinct privilege_type, case grantee when 0 then 'public' else grantee::regrole::text end as role
    from pg_class, aclexplode(relacl) where oid = 'coldthread.control'::regclass
  loop
    execute format('grant %s on coldthread.pauses to %s', held.privilege_type, held.role);
  end loop;
end $$;

-- An earlier release may be pausing at this moment.
lock table coldthread.control;
insert into coldthread.pauses (paused_at, paused_by, reason)
  select paused_at, coalesce(paused_by, ''), coalesce(pause_reason, '') from coldthread.control where paused_at is not null;
-- A sweep of an earlier release that is still running then fails, where it would have missed a new pause.
alter table coldthread.control drop paused_at, drop paused_by, drop pause_reason;
`;
