/** SQL that gives whoever may read or write the table `from` the same rights on new tables. Migrations use it, so it never changes. */
export function copyGrants(from: string, ...tables: string[]): string {
  return `do $$
declare
  held record;
begin
  for held in
    select distinct privilege_type, case grantee when 0 then 'public' else grantee::regrole::text end as role
    from pg_class, aclexplode(relacl) where oid = '${from}'::regclass
  loop
    execute format('grant %s on ${tables.join(", ")} to %s', held.privilege_type, held.role);
  end loop;
end $$;`;
}
