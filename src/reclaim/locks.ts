// Who holds or waits for a table's lock. Whoever asks for the whole table makes every later statement queue behind
// it, so reclaim asks only when those ahead are about to finish.

import { UnavailableError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import type { CopiedTable } from "../checkpoints/repack.js";
import type { Database } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { formatDuration } from "../settings/units.js";

/** The `application_name` of the sessions of a pg_repack that coldthread started. No other session is ever ended. */
export const REPACK_SESSIONS = "coldthread pg_repack";
export const LOOK_EVERY = 100;
/** Milliseconds. A transaction that has had the table for this long may keep it for much longer. */
const LONG_HOLD = 500;
/** Milliseconds. pg_repack's own attempts at a lock end sooner. */
const LONG_WAIT = 1000;
/** Postgres stops an autovacuum that has held someone up for `deadlock_timeout`, a second by default. */
const AUTOVACUUM_WAIT = 2000;

/** How to wait for a transaction that is in the way. */
export interface Waiting {
  /** Milliseconds. */
  patience: number;
  signal: AbortSignal | undefined;
  /** `written` is about how many bytes of the copy exist. */
  onStep(step: string, written: number): void;
}

interface TableLock {
  transaction: string;
  /** Null for a prepared transaction. */
  pid: number | null;
  granted: boolean;
  autovacuum: boolean | null;
}

export class TableLocks {
  /** Each lock at the last look, with how many milliseconds it has been seen as it is. */
  private locks: (TableLock & { since: number; age: number })[] = [];
  private readonly watchedSince = performance.now();

  constructor(
    private readonly db: Database,
    private readonly table: CopiedTable,
  ) {}

  /** Reads the locks of others that are granted, or that wait for pg_repack. */
  async look(): Promise<void> {
    const found = await this.db.query<TableLock>(
      `with ours as (select coalesce(array_agg(pid), '{}') as pids from pg_stat_activity where application_name = $2)
        select virtualtransaction as transaction, l.pid, granted, backend_type = 'autovacuum worker' as autovacuum
        from ours, pg_locks l left join pg_stat_activity a using (pid)
        where locktype = 'relation' and relation = $1 and mode <> 'SIReadLock' and coalesce(l.pid, 0) <> all(pids)
          and database = (select oid from pg_database where datname = current_database())
          and (granted or pg_blocking_pids(l.pid) && pids)`,
      [this.table.oid, REPACK_SESSIONS],
    );
    const now = performance.now();
    const keyOf = ({ transaction, granted }: TableLock): string => `${transaction} ${granted}`;
    const earlier = new Map(this.locks.map((lock) => [keyOf(lock), lock.since]));
    this.locks = found.map((lock) => {
      const since = earlier.get(keyOf(lock)) ?? now;
      return { ...lock, since, age: now - since };
    });
  }

  /** Whether a request for the whole table is likely to be granted at once. */
  get isQuiet(): boolean {
    const agesAreKnown = this.locks.every(({ since }) => since - this.watchedSince > LONG_HOLD);
    return agesAreKnown && this.longHolder === undefined;
  }

  get longHolder(): string | undefined {
    return describe(this.locks.find(({ granted, age }) => granted && age > LONG_HOLD));
  }

  /** A session that pg_repack has held up for too long. Most often it wants to alter the table. */
  get longWaiter(): string | undefined {
    return describe(this.locks.find(({ granted, age }) => !granted && age > LONG_WAIT));
  }

  /** An autovacuum may take hours over a table that is about to be replaced. This lock holds up no reader or writer. */
  async stopAutovacuum(): Promise<void> {
    if (!this.locks.some(({ autovacuum, age }) => autovacuum && age > LONG_HOLD)) return;
    const lock = `lock table only ${this.table.name} in share update exclusive mode`;
    await unlessLocked(this.db.transaction((tx) => tx.query(lock), { lockTimeout: AUTOVACUUM_WAIT }));
  }

  /** Returns early if `signal` aborts, and throws after `patience` milliseconds. */
  async untilQuiet({ patience, signal, onStep }: Waiting): Promise<void> {
    const start = performance.now();
    for (await this.look(); !this.isQuiet && !signal?.aborted; await this.look()) {
      const holder = this.longHolder;
      if (holder && performance.now() - start > patience) throw waitedTooLong(this.table, holder, patience);
      if (holder) onStep(`waiting for ${holder}`, 0);
      await this.stopAutovacuum();
      await sleep(LOOK_EVERY, signal);
    }
  }
}

function describe(lock: TableLock | undefined): string | undefined {
  if (lock?.autovacuum) return "autovacuum";
  return lock && (lock.pid === null ? "a prepared transaction" : `the session with process id ${lock.pid}`);
}

export function waitedTooLong({ name }: CopiedTable, who: string, patience: number): UnavailableError {
  return new UnavailableError(`${name} has waited ${formatDuration(patience)} for ${who}`, {
    hint: "No session was cancelled. Run it again once that transaction has ended.",
  });
}

/** Undefined if a lock was not granted in time. */
export function unlessLocked<T>(work: Promise<T>): Promise<T | undefined> {
  return work.catch((error: unknown) => {
    if (sqlState(error) === "55P03") return undefined;
    throw error;
  });
}
