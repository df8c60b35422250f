import type { Sql } from "../db/sql.js";

/** Slots up to this time need no run. A schedule that is new starts from now. */
export async function settledThrough(sql: Sql, name: string): Promise<Date> {
  await sql.query("insert into coldthread.schedules (name) values ($1) on conflict do nothing", [name]);
  const [row] = await sql.query<{ time: Date }>(
    "select settled_through as time from coldthread.schedules where name = $1",
    [name],
  );
  return row?.time ?? new Date();
}

/** False once the slot has had its run, or its schedule has been removed. */
export async function isOwed(sql: Sql, name: string, slot: string): Promise<boolean> {
  const rows = await sql.query("select from coldthread.schedules where name = $1 and settled_through < $2", [
    name,
    slot,
  ]);
  return rows.length > 0;
}

export async function settleSlot(sql: Sql, name: string, slot: string): Promise<void> {
  await sql.query("update coldthread.schedules set settled_through = greatest(settled_through, $2) where name = $1", [
    name,
    slot,
  ]);
}

/** Returns the names of those that it removed. */
export async function keepOnlySchedules(sql: Sql, names: string[]): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    "delete from coldthread.schedules where name <> all($1) returning name",
    [names],
  );
  return rows.map(({ name }) => name);
}

/** Undefined until a worker has taken up a schedule of sweeps. */
export async function lastSettledSweep(sql: Sql): Promise<Date | undefined> {
  const [row] = await sql.query<{ time: Date }>(
    "select settled_through as time from coldthread.schedules where name like 'sweep %' order by 1 desc limit 1",
  );
  return row?.time;
}
