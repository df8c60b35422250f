// Returns the empty room in LangGraph's tables and the catalog to the disk, while the application runs.

import { type Problem, RefusedError, toProblem, UsageError } from "../base/errors.js";
import { RECLAIM_LOCK } from "../catalog/locks.js";
import { readLayout } from "../checkpoints/layout.js";
import { tablesCopiedByRepack } from "../checkpoints/repack.js";
import type { Context } from "../core/context.js";
import { sweptSchemas } from "../core/find-threads.js";
import type { Progress } from "../core/outcomes.js";
import { Connector } from "../db/connector.js";
import type { Sql } from "../db/database.js";
import { explainPostgresError } from "../db/postgres-errors.js";
import { MINUTE } from "../settings/units.js";
import { checkDisk, checkServer, checkTables, diskNeededFor, findLocalFolder, freeBytesIn } from "./checks.js";
import { endRepackSessions, removeCopy } from "./clean-up.js";
import { estimateTables, isWorthReclaiming, type TableEstimate } from "./estimate.js";
import { type Repacking, repackTable } from "./repack-table.js";

export interface ReclaimRequest {
  /** Checks and estimates, and changes nothing. */
  dryRun?: boolean | undefined;
  /** Bytes free on the server's disk. Needed unless the server runs on this machine. */
  freeDisk?: number | undefined;
  /** Milliseconds to wait for a transaction that is in a table's way. Ten minutes by default. */
  patience?: number | undefined;
}

/** `done` and `total` are the estimated bytes of the new tables, and `bytes` is what has been returned. */
export interface ReclaimProgress extends Progress {
  table: string;
  step: string;
}

export interface ReclaimWatch {
  onProgress?: (progress: ReclaimProgress) => void;
  /** Abandons the table in hand, and removes its copy. */
  signal?: AbortSignal | undefined;
}

export interface ReclaimedTable {
  name: string;
  result: "reclaimed" | "planned" | "stopped" | "failed";
  bytesBefore: number;
  /** An estimate if it is `planned`. */
  bytesAfter: number;
  /** The free disk that its rewrite needs. */
  bytesNeeded: number;
  problem: Problem | null;
}

export interface ReclaimReport {
  dryRun: boolean;
  /** Of LangGraph's tables and the catalog's, with their indexes. */
  bytesBefore: number;
  bytesAfter: number;
  /** Those with room worth returning. */
  tables: ReclaimedTable[];
  /** The tables on which an earlier run had left pg_repack's objects. A dry run leaves them too. */
  leftovers: string[];
  seconds: number;
}

const PATIENCE = 10 * MINUTE;
const SAMPLE_PAGES = 10_000;
const CONNECT_TIMEOUT = 15_000;
const TIMEOUTS = [
  "statement_timeout",
  "idle_in_transaction_session_timeout",
  "idle_session_timeout",
  "transaction_timeout",
];

/**
 * Rewrites, one at a time, each table that has room worth returning. It uses neither the store nor the catalog's rows,
 * so it can run as an administrator's role without that role coming to own anything.
 */
export async function reclaim(
  context: Context,
  request: ReclaimRequest = {},
  watch: ReclaimWatch = {},
): Promise<ReclaimReport> {
  const { db } = context;
  const { dryRun = false, freeDisk, patience = PATIENCE } = request;
  if (!(patience >= 0 && (freeDisk ?? 0) >= 0)) throw new UsageError("freeDisk and patience must be numbers from 0 up");
  const started = performance.now();
  const schemas = await sweptSchemas(context);
  for (const schema of schemas) await readLayout(db, schema);
  const program = await checkServer(context);

  return withReclaimLock(context, async (connection) => {
    if (!dryRun) await endRepackSessions(db);
    const leftovers = await tablesCopiedByRepack(db);
    for (const table of dryRun ? [] : leftovers) {
      const onStep = (step: string): void =>
        watch.onProgress?.({ table: table.name, step, done: 0, total: null, bytes: 0 });
      onStep("removing what an earlier run left");
      await removeCopy(db, table, { patience, signal: watch.signal, onStep });
    }

    const all = await estimateTables(db, schemas, { samplePages: SAMPLE_PAGES, evenUnreadable: true });
    // What the smaller ones return makes room for the larger.
    const chosen = all.filter(isWorthReclaiming).sort((a, b) => a.compactBytes - b.compactBytes);
    await checkTables(db, chosen);

    const total = chosen.reduce((sum, { compactBytes }) => sum + compactBytes, 0);
    const tables: ReclaimedTable[] = [];
    let [done, returned] = [0, 0];
    for (const table of chosen) {
      const onStep = (step: string, written: number): void => {
        const copied = Math.max(0, Math.min(written, table.compactBytes));
        watch.onProgress?.({ table: table.name, step, done: done + copied, total, bytes: returned });
      };
      const run = { ...connection, db, program, patience, signal: watch.signal, onStep };
      const outcome = await reclaimTable(run, table, request, returned);
      tables.push(outcome);
      done += table.compactBytes;
      returned += outcome.bytesBefore - outcome.bytesAfter;
    }
    const bytesBefore = all.reduce((sum, { bytes }) => sum + bytes, 0);
    return {
      ...{ dryRun, bytesBefore, bytesAfter: bytesBefore - returned, tables },
      leftovers: leftovers.map(({ name }) => name),
      seconds: Math.round(performance.now() - started) / 1000,
    };
  });
}

/** Never throws. `returned` is what the tables before it gave back, or would have. */
async function reclaimTable(
  run: Repacking,
  table: TableEstimate,
  { dryRun, freeDisk }: ReclaimRequest,
  returned: number,
): Promise<ReclaimedTable> {
  const { db } = run;
  const { name, bytes } = table;
  const unchanged = { name, bytesBefore: bytes, bytesAfter: bytes, bytesNeeded: diskNeededFor(table), problem: null };
  if (run.signal?.aborted) return { ...unchanged, result: "stopped" };
  try {
    const folder = await findLocalFolder(db, table);
    const measured = folder === undefined ? undefined : (await freeBytesIn(folder)) + (dryRun ? returned : 0);
    checkDisk(table, freeDisk === undefined ? measured : Math.min(freeDisk + returned, measured ?? Infinity));
    if (dryRun) return { ...unchanged, result: "planned", bytesAfter: table.compactBytes };
    if (!(await repackTable(run, table, folder))) return { ...unchanged, result: "stopped" };
    await db.query(`analyze (skip_locked) ${name}`);
    const [size] = await db.query("select pg_total_relation_size($1::oid) as bytes", [table.oid]);
    return { ...unchanged, result: "reclaimed", bytesAfter: Number(size?.bytes) };
  } catch (error) {
    return { ...unchanged, result: "failed", problem: toProblem(error) };
  }
}

/** The lock is a session's, since pg_repack would wait for ever for a transaction that held it. */
async function withReclaimLock<T>(
  { settings }: Context,
  work: (connection: Pick<Repacking, "connector" | "session" | "timeouts">) => Promise<T>,
): Promise<T> {
  const connector = new Connector(settings, { name: "coldthread", timeout: CONNECT_TIMEOUT });
  const client = await connector.connect();
  const session: Sql = {
    query: (text, values) =>
      client.query(text, values).then(
        ({ rows }) => rows,
        (error: unknown) => Promise.reject(explainPostgresError(error, connector.server)),
      ),
  };
  try {
    if ((await session.query(`select where pg_try_advisory_lock(${RECLAIM_LOCK})`)).length === 0) {
      throw new RefusedError("Another reclaim is running on this database", { hint: "Wait until it has ended." });
    }
    const turnedOff = await session.query<{ name: string }>(
      "select name, set_config(name, '0', false) from pg_settings where name = any($1)",
      [TIMEOUTS],
    );
    return await work({ connector, session, timeouts: turnedOff.map(({ name }) => name) });
  } finally {
    await client.end();
  }
}
