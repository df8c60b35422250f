// Removes what an unfinished pg_repack has left. Its own clean-up may not have run, and waits for its lock with the
// application queued behind it.

import { UnavailableError } from "../base/errors.js";
import { attempts } from "../base/retry.js";
import type { CopiedTable } from "../checkpoints/repack.js";
import type { Database, Sql } from "../db/database.js";
import { REPACK_SESSIONS, TableLocks, unlessLocked, type Waiting } from "./locks.js";

/** Milliseconds for which the application may queue behind one attempt. */
const LOCK_TIMEOUT = 200;
const BACKOFF = { first: 100, longest: 2000 };
const PATIENCE_AFTER_STOP = 30_000;
const SESSIONS_END = { first: 10, longest: 1000, limit: 60 };
/** The first key of the advisory lock that any pg_repack holds on the table that it works on. */
const REPACK_LOCK = 16185446;

/**
 * A session whose pg_repack is dead carries on with its statement, which may be the copy of a whole table. The caller
 * holds the lock that keeps other reclaims out.
 */
export async function endRepackSessions(sql: Sql): Promise<void> {
  for await (const _ of attempts(SESSIONS_END)) {
    const ended = await sql.query(
      "select pg_terminate_backend(pid) from pg_stat_activity where application_name = $1 and datname = current_database()",
      [REPACK_SESSIONS],
    );
    if (ended.length === 0) return;
  }
  throw new UnavailableError("pg_repack's sessions have not ended", { hint: "Run it again." });
}

/**
 * Drops the copy, the trigger and the log. Throws if someone else's pg_repack is using them. The log grows until they
 * are gone, so this keeps trying for a while after `signal` aborts.
 */
export async function removeCopy(db: Database, table: CopiedTable, waiting: Waiting): Promise<void> {
  const { oid, name } = table;
  const drop = (statements: string): Promise<unknown> =>
    unlessLocked(
      db.transaction(
        async (tx) => {
          await requireNoRepack(tx, table);
          return tx.query(statements).then(() => true);
        },
        { lockTimeout: LOCK_TIMEOUT },
      ),
    );
  // The copy is what takes the room, and dropping it needs no lock on the table.
  const dropCopy = `drop table if exists repack.table_${oid}`;
  await drop(dropCopy);
  const locks = new TableLocks(db, table);
  let deadline = performance.now() + waiting.patience;
  for await (const _ of attempts(BACKOFF)) {
    await locks.untilQuiet(waiting);
    if (waiting.signal?.aborted) {
      const patience = Math.min(waiting.patience, PATIENCE_AFTER_STOP);
      deadline = Math.min(deadline, performance.now() + patience);
      await locks.untilQuiet({ ...waiting, patience, signal: undefined });
    }
    const dropped = await drop(`lock table only ${name} in access exclusive mode; ${dropCopy};
      drop trigger if exists repack_trigger on ${name};
      drop table if exists repack.log_${oid}; drop type if exists repack.pk_${oid}`);
    if (dropped) return;
    if (performance.now() > deadline) throw new UnavailableError(`${name} is never free for long enough`);
  }
}

async function requireNoRepack(tx: Sql, { oid, name }: CopiedTable): Promise<void> {
  const free = await tx.query(`select where pg_try_advisory_xact_lock(${REPACK_LOCK}, $1)`, [oid - 2 ** 31]);
  if (free.length > 0) return;
  throw new UnavailableError(`Another pg_repack is working on ${name}`, { hint: "Run it again once that has ended." });
}
