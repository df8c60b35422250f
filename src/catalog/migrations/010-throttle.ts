export const throttle: string = `
-- At most one row: until when batches have booked limits.bytesPerSecond. It looks only seconds ahead, so a crash may
-- lose it, and writing it costs no flush.
create unlogged table coldthread.throttle (
  singleton boolean primary key default true check (singleton),
  booked_until timestamptz not null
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
    execute format('grant %s on coldthread.throttle to %s', held.privilege_type, held.role);
  end loop;
end $$;
`;
