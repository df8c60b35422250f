// How long a sweep should take, from how fast the recent ones went.

import { readRuns } from "../catalog/runs.js";
import type { Sql } from "../db/database.js";
import type { Limits } from "../settings/settings.js";

/** Enough to reach back to a scheduled sweep past a day's sweeps by hand. */
const RUNS_READ = 50;
/** Few, so that the rate soon follows a change of hardware or settings. */
const RUNS_USED = 5;

interface Work {
  threads: number;
  /** Of rows, as Postgres sends them. */
  bytes: number;
}

export interface TimedSweep extends Work {
  seconds: number;
  scheduled: boolean;
}

export interface Duration {
  seconds: number;
  /** The sum of the sweeps whose rate this assumes. */
  measured: Work & { seconds: number };
}

/** The recent sweeps that archived something and met no failure, newest first. */
export async function readTimedSweeps(sql: Sql): Promise<TimedSweep[]> {
  return (await readRuns(sql, RUNS_READ, { mode: "archive" })).flatMap(({ totals, startedAt, finishedAt, ...run }) => {
    const [threads, bytes] = [Number(totals?.archived), Number(totals?.sourceBytes)];
    if (!finishedAt || run.error !== null || !(threads > 0 && bytes > 0)) return [];
    return {
      threads,
      bytes,
      seconds: (finishedAt.getTime() - startedAt.getTime()) / 1000,
      scheduled: run.slot !== null,
    };
  });
}

/** Null if there is no work, or no sweep has been timed. */
export function estimateDuration(
  work: Work & { scheduled: boolean },
  timed: TimedSweep[],
  { bytesPerSecond = Infinity }: Pick<Limits, "bytesPerSecond">,
): Duration | null {
  // Scheduled sweeps have a pace of their own.
  const alike = timed.filter(({ scheduled }) => scheduled === work.scheduled);
  const used = (alike.length > 0 ? alike : timed).slice(0, RUNS_USED);
  if (work.threads === 0 || used.length === 0) return null;
  const sum = (key: keyof Duration["measured"]): number => used.reduce((total, sweep) => total + sweep[key], 0);
  const measured = { threads: sum("threads"), bytes: sum("bytes"), seconds: sum("seconds") };
  // Small threads cost by their number and large ones by their size, so the slower of the two counts.
  const scale = Math.max(work.threads / measured.threads, work.bytes / measured.bytes);
  return { seconds: Math.max(scale * measured.seconds, work.bytes / bytesPerSecond), measured };
}
