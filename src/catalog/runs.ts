import type { Sql } from "../db/sql.js";

export interface Run {
  id: number;
  mode: string;
  actor: string;
  /** The scheduled time that the run stands for. */
  slot: Date | null;
  startedAt: Date;
  finishedAt: Date | null;
  outcome: "running" | "killed" | "done" | "failed";
  totals: Record<string, unknown> | null;
  error: string | null;
}

/** Milliseconds between a run's signs of life. */
export const RUN_PULSE = 15_000;

export async function startRun(sql: Sql, run: Pick<Run, "mode" | "actor" | "slot">): Promise<number> {
  const [row] = await sql.query<{ id: number }>(
    "insert into coldthread.runs (mode, actor, slot) values ($1, $2, $3) returning id",
    [run.mode, run.actor, run.slot],
  );
  return row?.id ?? 0;
}

export async function touchRun(sql: Sql, id: number, totals: object): Promise<void> {
  await sql.query("update coldthread.runs set seen_at = now(), totals = $2 where id = $1 and finished_at is null", [
    id,
    JSON.stringify(totals),
  ]);
}

export async function finishRun(
  sql: Sql,
  id: number,
  totals: object,
  error: string | null,
  nightly = false,
): Promise<void> {
  await sql.query(
    "update coldthread.runs set finished_at = now(), totals = $2, error = $3, nightly = $4 where id = $1",
    [id, JSON.stringify(totals), error, nightly],
  );
}

/** Newest first. */
export function readRuns(
  sql: Sql,
  limit: number,
  { before, mode }: { before?: number; mode?: string } = {},
): Promise<Run[]> {
  return sql.query<Run>(
    `select id, mode, actor, slot, started_at as "startedAt", finished_at as "finishedAt",
        case when error is not null then 'failed' when finished_at is not null then 'done'
          when seen_at > now() - interval '${4 * RUN_PULSE} ms' then 'running' else 'killed' end as outcome,
        totals, error
      from coldthread.runs where ($2::int is null or id < $2) and ($3::text is null or mode = $3)
      order by id desc limit $1`,
    [limit, before, mode],
  );
}

/** The sweeps that failed or were killed since the last that went well. Newest first. */
export async function readUnmendedRuns(sql: Sql): Promise<Run[]> {
  const runs = await readRuns(sql, 20, { mode: "archive" });
  const sound = runs.findIndex(({ outcome }) => outcome === "done");
  return runs.slice(0, sound < 0 ? undefined : sound).filter(({ outcome }) => outcome !== "running");
}
