/**
 * SQL that locks the tables of a `regclass[]`, in order, until the transaction ends. Whoever comes later queues behind a
 * request for a lock, so it asks for 400 ms at most, gives all back, and tries again. That is also less than
 * `deadlock_timeout`, so a deadlock never ends the other side. Migrations use it, so it never changes.
 */
export function lockInTurns(tables: string, mode: "share" | "share row exclusive" | "access exclusive"): string {
  return `declare
  wanted regclass[] := ${tables};
  each_table regclass;
  deadline timestamptz;
  pause float8 := 0.1;
begin
  perform set_config('lock_timeout', '0', true);
  -- An autovacuum yields only to a long wait. This mode holds up no reader or writer meanwhile.
  foreach each_table in array wanted loop
    execute format('lock table %s in share update exclusive mode', each_table);
  end loop;
  loop
    begin
      deadline := clock_timestamp() + interval '400 ms';
      foreach each_table in array wanted loop
        perform set_config('lock_timeout', greatest(1, 1000 * date_part('epoch', deadline - clock_timestamp()))::int::text, true);
        execute format('lock table %s in ${mode} mode', each_table);
      end loop;
      exit;
    exception when lock_not_available or deadlock_detected then
      perform pg_sleep(pause);
      pause := least(2 * pause, 5);
    end;
  end loop;
  perform set_config('lock_timeout', '0', true);
end;`;
}
