import type { ThreadFacts } from "../../checkpoints/facts.js";
import type { ThreadSize } from "../../checkpoints/measure.js";
import { totalOf } from "../../checkpoints/tables.js";
import { DAY } from "../../settings/duration.js";
import { THREAD_STATES, type ThreadState } from "../../settings/settings.js";
import type { Candidate } from "../sweep/candidates.js";

/** `bytes` is as Postgres stores the rows, without indexes. */
export interface Tally {
  threads: number;
  rows: number;
  bytes: number;
}

export interface NotableThread extends Pick<ThreadFacts, "threadId" | "state" | "lastActivity"> {
  schema: string;
  rows: number;
  bytes: number;
}

/** Each band of idle time, and the days at which it ends. */
const AGE_BANDS = [
  ["under 1d", 1],
  ["1d to 7d", 7],
  ["7d to 14d", 14],
  ["14d to 30d", 30],
  ["30d to 90d", 90],
  ["90d to 365d", 365],
  ["over 365d", Infinity],
] as const;
type AgeBand = (typeof AGE_BANDS)[number][0] | "no time";

const MONTH: number = 30 * DAY;
const NOTABLE = 10;

/** Of a fixed size, however many threads are counted. */
export interface Census {
  total: Tally;
  byState: Record<ThreadState, Tally>;
  byAge: Record<AgeBand, Tally>;
  /** What the policy would archive now. */
  due: Tally;
  largest: NotableThread[];
  /** Not finished, and idle for over 30 days. */
  staleOpen: Tally & { oldest: NotableThread[] };
  begunLast30Days: Tally;
  withoutCheckpoint: Tally;
}

export function emptyCensus(): Census {
  return {
    total: noTally(),
    byState: tallies(THREAD_STATES),
    byAge: tallies([...AGE_BANDS.map(([name]) => name), "no time"]),
    due: noTally(),
    largest: [],
    staleOpen: { ...noTally(), oldest: [] },
    begunLast30Days: noTally(),
    withoutCheckpoint: noTally(),
  };
}

export function countThread(census: Census, { schema, facts, decision }: Candidate, size: ThreadSize, now: Date): void {
  const { threadId, state, firstActivity, lastActivity } = facts;
  const thread = { schema, threadId, state, lastActivity, rows: totalOf(size.rows), bytes: size.diskBytes };
  const add = (tally: Tally): void => {
    tally.threads++;
    tally.rows += thread.rows;
    tally.bytes += thread.bytes;
  };
  const idle = lastActivity ? now.getTime() - lastActivity.getTime() : Number.NaN;
  add(census.total);
  add(census.byState[state]);
  add(census.byAge[AGE_BANDS.find(([, days]) => idle < days * DAY)?.[0] ?? "no time"]);
  if (decision.action === "archive") add(census.due);
  if (firstActivity && now.getTime() - firstActivity.getTime() < MONTH) add(census.begunLast30Days);
  if (size.rows.checkpoints === 0) add(census.withoutCheckpoint);
  keepTop(census.largest, thread, ({ bytes }) => bytes);
  if (state !== "finished" && idle > MONTH) {
    add(census.staleOpen);
    keepTop(census.staleOpen.oldest, thread, (other) => -Number(other.lastActivity));
  }
}

function keepTop(top: NotableThread[], thread: NotableThread, rank: (thread: NotableThread) => number): void {
  const place = top.findLastIndex((other) => rank(other) >= rank(thread)) + 1;
  top.splice(place, 0, thread);
  top.splice(NOTABLE);
}

function noTally(): Tally {
  return { threads: 0, rows: 0, bytes: 0 };
}

function tallies<Name extends string>(names: readonly Name[]): Record<Name, Tally> {
  return Object.fromEntries(names.map((name) => [name, noTally()])) as Record<Name, Tally>;
}
