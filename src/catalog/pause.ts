import type { Sql } from "../db/sql.js";
import { RefusedError } from "../errors.js";
import { quoted } from "../text.js";

export interface Pause {
  since: Date;
  by: string;
  reason: string;
}

export async function readPause(sql: Sql): Promise<Pause | null> {
  const [pause] = await sql.query<Pause>(
    "select paused_at as since, paused_by as by, pause_reason as reason from coldthread.control where paused_at is not null",
  );
  return pause ?? null;
}

export async function refuseIfPaused(sql: Sql): Promise<void> {
  const pause = await readPause(sql);
  if (!pause) return;
  const message = `Deletion was paused by ${quoted(pause.by)} at ${pause.since.toISOString()}: ${quoted(pause.reason)}`;
  throw new RefusedError(message, { hint: "Run `coldthread resume` to allow it again." });
}

export async function setPause(sql: Sql, by: string, reason: string): Promise<void> {
  await sql.query(
    "update coldthread.control set paused_at = coalesce(paused_at, now()), paused_by = $1, pause_reason = $2",
    [by, reason],
  );
}

/** Returns whether there was a pause to lift. */
export async function clearPause(sql: Sql): Promise<boolean> {
  const cleared = await sql.query(
    `update coldthread.control set paused_at = null, paused_by = null, pause_reason = null
      where paused_at is not null returning singleton`,
  );
  return cleared.length > 0;
}
