// Runs pg_repack on one table, holds its swap back until the table is quiet, and stops it if it holds anyone up.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { ColdthreadError, RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import { counted, printable } from "../base/text.js";
import { tablesCopiedByRepack } from "../checkpoints/repack.js";
import type { Connector } from "../db/connector.js";
import type { Database, Sql } from "../db/database.js";
import { withLibpqEnvironment } from "../db/libpq.js";
import { freeBytesIn } from "./checks.js";
import { endRepackSessions, removeCopy } from "./clean-up.js";
import type { TableEstimate } from "./estimate.js";
import { LOOK_EVERY, REPACK_SESSIONS, TableLocks, type Waiting, waitedTooLong } from "./locks.js";

export interface Repacking extends Waiting {
  db: Database;
  connector: Connector;
  /** A connection that stays open for the whole reclaim. */
  session: Sql;
  program: string;
  /** The server's settings that would end a long or idle session, and that are therefore turned off. */
  timeouts: string[];
}

const ATTEMPTS = 3;
const MEASURE_EVERY = 1000;
/** The estimate of what a rewrite needs can be wrong, and others write to the disk too. */
const LEAST_FREE_DISK = 64e6;
/**
 * pg_repack asks for the table's lock for 100 ms, then 200 and so on. After `--wait-timeout` seconds it would cancel
 * those in its way, and with `--no-kill-backend` it gives up. So no attempt is longer than 600 ms.
 */
const FLAGS = ["--no-kill-backend", "--wait-timeout=1", "--no-order", "--no-analyze", "--no-superuser-check"];
/** Milliseconds. For the clean-up of versions before 1.5, which has no limit of its own. */
const LOCK_TIMEOUT = 700;

const SWAPPING = "swapping the copy in";
const STEPS: [line: string, step: string][] = [
  ["---- copy tuples ----", "copying its rows"],
  ["---- create indexes ----", "building its indexes"],
  ["---- swap ----", SWAPPING],
];

const NO_LOCK = /timed out, do not cancel|unsafe queries remain|lock timeout/;

/** An attempt ended because the application was using the table. The next may be luckier. */
class GaveWayError extends UnavailableError {}

/**
 * Returns whether the table was rewritten, which it is not if `signal` aborts. Either way, and also if it throws,
 * pg_repack's objects are gone or the error says that they are not. `folder` holds its files, if they are local.
 */
export async function repackTable(run: Repacking, table: TableEstimate, folder: string | undefined): Promise<boolean> {
  const { db, signal } = run;
  const oldFile = await fileOf(db, table);
  for (let attempt = 1; ; attempt++) {
    const locks = new TableLocks(db, table);
    await locks.untilQuiet(run);
    if (signal?.aborted) return false;
    const failure = await runProgram(run, table, locks, folder).catch((error: unknown) => error);
    await cleanUp(run, table, failure);
    // pg_repack exits with 0 when it has passed a table over, and with an error if only its last step has failed.
    if ((await fileOf(db, table)) !== oldFile) return true;
    if (signal?.aborted) return false;
    if (!(failure instanceof GaveWayError) || attempt === ATTEMPTS) throw failure;
  }
}

async function fileOf(sql: Sql, { oid }: TableEstimate): Promise<unknown> {
  return (await sql.query("select pg_relation_filenode($1::oid) as file", [oid]))[0]?.file;
}

async function cleanUp(run: Repacking, table: TableEstimate, failure: unknown): Promise<void> {
  const { db } = run;
  try {
    await endRepackSessions(db);
    if (!(await tablesCopiedByRepack(db)).some(({ oid }) => oid === table.oid)) return;
    await removeCopy(db, table, run);
  } catch (cause) {
    const why = toProblem(cause).message.replace(/\. .*/s, "");
    throw new UnavailableError(`pg_repack's trigger may still be on ${table.name}, and its log growing: ${why}`, {
      hint: "Run `coldthread reclaim` again soon, which removes them.",
      cause: failure ?? cause,
    });
  }
}

/** Resolves to the error that explains the run, should the table prove not to have been rewritten. */
function runProgram(
  run: Repacking,
  table: TableEstimate,
  locks: TableLocks,
  folder: string | undefined,
): Promise<ColdthreadError> {
  // Without `row_security`, a policy could hide rows from the copy, and they would be lost.
  const settings = [...run.timeouts.map((name) => `${name}=0`), `lock_timeout=${LOCK_TIMEOUT}`, "row_security=off"];
  return withLibpqEnvironment(run.connector, { name: REPACK_SESSIONS, settings }, async (env) => {
    // pg_repack does not swap while a transaction that is older than its copy is open, and meanwhile keeps the copy up
    // to date. So this one, which has no snapshot and no lock, chooses the moment.
    await run.session.query("begin isolation level read committed");
    const program = new RepackProcess(run.program, table, env);
    try {
      await supervise(run, table, program, locks, folder);
      return program.failure();
    } finally {
      await program.kill();
      await run.session.query("rollback");
    }
  });
}

/** Returns when the program has ended or `signal` aborts. Throws if it must be stopped. */
async function supervise(
  { db, session, patience, signal, onStep }: Repacking,
  table: TableEstimate,
  program: RepackProcess,
  locks: TableLocks,
  folder: string | undefined,
): Promise<void> {
  const sizeBefore = await databaseSize(db);
  let [written, measuredAt] = [0, performance.now()];
  let readyAt: number | undefined;
  let swapAllowed = false;
  while (!program.hasEnded && !signal?.aborted) {
    await locks.look();
    if (locks.longWaiter) {
      throw new GaveWayError(`The rewrite of ${table.name} gave way to ${locks.longWaiter}, which it was holding up`, {
        hint: "Run it again when nothing is altering or locking the table.",
      });
    }
    if (folder && (await freeBytesIn(folder)) < LEAST_FREE_DISK) {
      throw new RefusedError(`The rewrite of ${table.name} was stopped, since the server's disk was nearly full`, {
        hint: "Archive more threads first, or enlarge the disk.",
      });
    }
    if (performance.now() - measuredAt > MEASURE_EVERY) {
      // Until it is committed, the copy shows in nothing but the database's size.
      [written, measuredAt] = [(await databaseSize(db)) - sizeBefore, performance.now()];
    }
    let step = swapAllowed ? SWAPPING : program.step;
    if (program.olderTransactions > 0 && !swapAllowed) {
      readyAt ??= performance.now();
      const others = program.olderTransactions - 1;
      const blocker = locks.longHolder ?? (others > 0 ? `${counted(others, "older transaction")} to end` : undefined);
      if (blocker && performance.now() - readyAt > patience) throw waitedTooLong(table, blocker, patience);
      if (blocker) step = `waiting for ${blocker}`;
      await locks.stopAutovacuum();
      swapAllowed = !blocker && locks.isQuiet;
      if (swapAllowed) await session.query("rollback");
    }
    onStep(step, written);
    await Promise.race([sleep(LOOK_EVERY, signal), program.ended]);
  }
}

async function databaseSize(sql: Sql): Promise<number> {
  return Number((await sql.query("select pg_database_size(current_database()) as bytes"))[0]?.bytes);
}

/** The running program, and what its messages say. */
class RepackProcess {
  step = "starting";
  /** How many transactions it waits for, once its copy is ready. */
  olderTransactions = 0;
  hasEnded = false;
  readonly ended: Promise<void>;
  private complaint: string | undefined;
  private readonly child: ReturnType<typeof spawn>;

  constructor(
    program: string,
    private readonly table: TableEstimate,
    env: NodeJS.ProcessEnv,
  ) {
    // Detached, so that a terminal's Ctrl-C does not start its own clean-up. Only at DEBUG does it name its steps.
    const child = spawn(program, [...FLAGS, "--no-password", "--elevel=DEBUG", `--table=${table.name}`], {
      env,
      detached: true,
      stdio: ["ignore", "ignore", "pipe"],
    });
    this.child = child;
    createInterface({ input: child.stderr }).on("line", (line) => this.read(line));
    this.ended = once(child, "close")
      .then(([code, signal]) => (signal ? `it was ended by ${signal}` : `it exited with ${code}`))
      .catch((error: unknown) => toProblem(error).message)
      .then((how) => {
        this.complaint ??= how;
        this.hasEnded = true;
      });
  }

  kill(): Promise<void> {
    this.child.kill("SIGKILL");
    return this.ended;
  }

  failure(): ColdthreadError {
    const { name } = this.table;
    if (NO_LOCK.test(this.complaint ?? "")) {
      return new GaveWayError(`${name} was too busy for pg_repack to get its lock`, {
        hint: "No session was cancelled. Run it again at a quieter time.",
      });
    }
    return new ColdthreadError(`pg_repack did not rewrite ${name}: ${printable(this.complaint ?? "it was stopped")}`, {
      hint: "The table is as it was. Mend that, and run it again.",
    });
  }

  /** Of an error it keeps the first line, since the details can quote rows. */
  private read(line: string): void {
    this.step = STEPS.find(([mark]) => line.endsWith(mark))?.[1] ?? this.step;
    this.olderTransactions = Number(
      /^NOTICE: Waiting for (\d+) transactions/.exec(line)?.[1] ?? this.olderTransactions,
    );
    const [, level, message] = /^(ERROR|FATAL|WARNING): +(.{1,300})/.exec(line) ?? [];
    if (!message || this.child.killed) return;
    this.complaint = message;
    // Its own clean-up would ask for the table's lock again and again, with the application queued behind it.
    if (level !== "WARNING" || NO_LOCK.test(message)) void this.kill();
  }
}
