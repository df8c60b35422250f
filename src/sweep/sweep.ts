import { archiveBatch } from "../archive/archive-batch.js";
import type { ArchiveOutcome, BatchJob } from "../archive/batch.js";
import { checkBeforeArchiving } from "../archive/commit.js";
import { supersedeLeftOver } from "../archive/supersede.js";
import { NotFoundError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { HEARTBEAT_INTERVAL } from "../catalog/jobs.js";
import { catalogVersion } from "../catalog/migrate.js";
import { readThreads } from "../catalog/threads.js";
import { shrinkCatalog } from "../catalog/vacuum.js";
import type { Layout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { eraseLateWrites, findLateWrittenThreads } from "../compliance/erase-late-writes.js";
import { publishHolds, refreshHolds } from "../compliance/held-threads.js";
import type { Context } from "../core/context.js";
import { type ArchiveRules, recordPolicy, requireEncryptionAndLock } from "../core/decide-threads.js";
import { dropOldEntries } from "../core/drop-entries.js";
import { locateIds, type ScanScope, sweptSchemas, threadIdPages } from "../core/find-threads.js";
import { removeAbandonedUploads, setPendingLocks } from "../core/finish-uploads.js";
import { claimStore, requireCatalog } from "../core/init.js";
import type { ActiveJob } from "../core/jobs.js";
import { publishJournal } from "../core/journal.js";
import { requireKnownKeys } from "../core/labels.js";
import { type Skipped, skipped, type Watch } from "../core/outcomes.js";
import { requireOwnStore, requireStoreIdentity, writeClaim } from "../core/ownership.js";
import type { Selection } from "../core/select.js";
import type { Database } from "../db/database.js";
import { healInto } from "../restore/heal.js";
import { cleanWhere } from "../settings/where.js";
import { noticeDeletedThreads } from "./notice-deletions.js";
import { type ArchiveRequest, endSweepHere, type SweepJob, startSweepHere } from "./record.js";
import {
  addOutcome,
  emptyReport,
  measureTables,
  type SweepReport,
  stopForError,
  totalsOf,
  vacuumAndMeasure,
} from "./report.js";
import { BatchRunner, type ResumePoint } from "./run-batches.js";

export type { ArchiveRequest };

export interface ArchiveOptions extends Watch {
  /** Where batches run: in this process, unless a worker hands them to the queue. Each has a number of its own. */
  runBatch?: (job: BatchJob, number: number) => Promise<ArchiveOutcome[]>;
  /** How many batches `runBatch` can run at once, for now. By default, `limits.concurrency`. */
  concurrency?: () => number;
  /** Saves a point to `resume` from. Awaited before each batch starts. */
  onPlace?: (place: ResumePoint) => Promise<void>;
  /** Carries on the same request from there, totals and limit included. */
  resume?: ResumePoint | undefined;
}

interface CheckedSweep extends Pick<ArchiveRequest, "threadIds" | "where"> {
  layouts: Layout[];
  absent: Skipped[];
}

export interface PreparedSweep extends CheckedSweep {
  /** With the protection that this process insists on. */
  rules: ArchiveRules;
}

/**
 * One sweep: heal, then archive what the policy chooses. Throws if it cannot start, and no thread has changed then.
 * Once it has started it always returns its report, with `error` set if it could not go on. Either way it is a run.
 */
export async function archive(
  context: Context,
  request: ArchiveRequest = {},
  options: ArchiveOptions = {},
): Promise<SweepReport> {
  // Before its first sweep a database may have no catalog. And why a sweep cannot start matters more than why it
  // cannot be recorded, so a failure here is met again below.
  let job = await startSweepHere(context, request).catch(() => undefined);
  const start = async (): Promise<[ActiveJob<SweepJob>, PreparedSweep]> => {
    const preparing = (): Promise<PreparedSweep> => prepareSweep(context, request);
    const prepared = await (job?.withHeartbeat(HEARTBEAT_INTERVAL, preparing) ?? preparing());
    job ??= await startSweepHere(context, request);
    return [job, prepared];
  };
  const [started, prepared] = await start().catch(async (error: unknown) => {
    await endSweepHere(context, job, request, { error });
    throw error;
  });
  const report = await started.withHeartbeat(HEARTBEAT_INTERVAL, () => runSweep(started, request, prepared, options));
  await endSweepHere(context, started, request, { report });
  return report;
}

/** Throws what the database alone has against a sweep. Changes nothing, and needs no store. */
export async function checkSweep(context: Context, request: ArchiveRequest): Promise<CheckedSweep> {
  const { db } = context;
  const hasCatalog = (await catalogVersion(db)) > 0;
  if (hasCatalog) await requireCatalog(context);
  const schemas = await sweptSchemas(context, request.schemas);
  const layouts = await checkBeforeArchiving(context, schemas, request.mode ?? "archive");
  const where = cleanWhere(request.where);
  const threadIds = await checkIdsAndKeys(context, layouts, { threadIds: request.threadIds, where }, hasCatalog);
  return { layouts, absent: await absentThreads(db, { layouts, threadIds }), threadIds, where };
}

/** Everything that can refuse comes before `claimStore`, which is the first thing to write. */
export async function prepareSweep(context: Context, request: ArchiveRequest): Promise<PreparedSweep> {
  const [checked] = await Promise.all([checkSweep(context, request), context.store()]);
  const rules = await requireEncryptionAndLock(context, request.rules);
  await claimStore(context, { sweeps: true });
  return { ...checked, rules };
}

/** Never throws. The job's heartbeats carry the totals so far. */
export async function runSweep(
  job: ActiveJob<SweepJob>,
  request: ArchiveRequest,
  { layouts, absent, ...prepared }: PreparedSweep,
  options: ArchiveOptions,
): Promise<SweepReport> {
  const { context } = job;
  const started = performance.now();
  const report = structuredClone(options.resume?.report) ?? emptyReport(request.mode ?? "archive");
  const schema = layouts[0]?.schema ?? context.settings.schema;
  if (!options.resume) for (const outcome of absent) addOutcome(report, schema, outcome);
  try {
    await recordPolicy(context, request);
    const reportProgress = await createProgressReporter(context, { ...request, ...prepared }, options, layouts, report);
    const onChange = (): void => {
      job.latest.totals = totalsOf(report);
      reportProgress();
    };
    onChange();
    await runSweepSteps(context, { ...request, ...prepared }, { ...options, onChange }, layouts, report);
  } catch (error) {
    stopForError(report, error);
  }
  await publishJournal(context).catch((error: unknown) => stopForError(report, error));
  if (!report.error) await dropOldEntries(context, { signal: options.signal });
  if (report.error) report.stopped = "error";
  report.seconds = Math.round(performance.now() - started) / 1000;
  return report;
}

async function runSweepSteps(
  context: Context,
  request: ArchiveRequest & { rules: ArchiveRules },
  options: ArchiveOptions & { onChange(): void },
  layouts: Layout[],
  report: SweepReport,
): Promise<void> {
  const { threadIds, olderThan, include, where, remove, rules } = request;
  const { stop, release } = createStopController(request.stopAfter, options.signal);
  try {
    await setPendingLocks(context).catch(logWarning(context, "Some earlier archives are still owed their lock"));
    const before = await measureTables(context, layouts);
    const schemas = layouts.map(({ schema }) => schema);
    if (!options.resume && !threadIds && report.mode !== "copy") await eraseAllLateWrites(context, schemas, report);
    for (const layout of options.resume ? [] : layouts)
      await noticeDeletedThreads(context, layout, threadIds, report, stop.signal);
    if (!options.resume) await healInto(context, { schemas, threadIds }, report, stop.signal);
    if (!options.resume && !threadIds) await refreshHolds(context, layouts, report, stop.signal);
    for (const schema of options.resume ? [] : schemas)
      await supersedeLeftOver(context, { mode: report.mode, schema, rules }, threadIds, stop.signal);
    const sweep = new BatchRunner(
      context,
      {
        ...{ mode: report.mode, layouts, threadIds, stop, resume: options.resume, onPlace: options.onPlace },
        choice: { olderThan, include, where, remove },
        rules,
        limit: request.limit ?? Infinity,
        pace: request.pace ?? "full",
        concurrency: options.concurrency ?? (() => context.settings.limits.concurrency),
        runBatch: options.runBatch ?? ((job) => archiveBatch(context, job)),
        onChange: options.onChange,
      },
      report,
    );
    await sweep.run();
    if (report.error) return;
    await publishHolds(context);
    // A clone made during this sweep has its intents, and would remove their objects. A claim it lacks stops that.
    await writeClaim(context, await requireOwnStore(context));
    if (rules.retention.objectLock !== "off") await setPendingLocks(context);
    if (stop.signal.reason === "signal") return;
    report.leftovers =
      (await removeAbandonedUploads(context).catch(logWarning(context, "Leftovers were not all removed"))) ?? 0;
    if (report.archived > 0 && report.mode !== "copy") {
      await shrinkCatalog(context.db, ["intents", "live_threads"]).catch(
        logWarning(context, "The catalog was not vacuumed"),
      );
      const measured = vacuumAndMeasure(context, layouts, before);
      report.disk = (await measured.catch(logWarning(context, "The tables were not vacuumed or measured"))) ?? null;
    }
  } finally {
    release();
  }
}

/** What a run wrote back after an erasure must not wait for the next `expire`, nor be archived. */
async function eraseAllLateWrites(context: Context, schemas: string[], report: SweepReport): Promise<void> {
  const erasing = { salt: (await requireStoreIdentity(context)).salt, dryRun: false };
  for (const thread of await findLateWrittenThreads(context, schemas)) {
    for (const { outcome, problem } of await eraseLateWrites(context, thread, erasing)) {
      if (outcome === "failed" && problem)
        addOutcome(report, thread.schema, { result: "failed", threadId: thread.threadId, problem });
    }
  }
}

function createStopController(
  stopAfter: number | undefined,
  signal?: AbortSignal,
): { stop: AbortController; release(): void } {
  const stop = new AbortController();
  const onSignal = (): void => stop.abort("signal");
  if (signal?.aborted) onSignal();
  signal?.addEventListener("abort", onSignal);
  const timer =
    stopAfter === undefined ? undefined : setTimeout(() => stop.abort("time"), Math.min(stopAfter, 2 ** 31 - 1));
  return {
    stop,
    release() {
      clearTimeout(timer);
      signal?.removeEventListener("abort", onSignal);
    },
  };
}

/** Counts the threads first, which costs one pass over the indexes, so only if someone is watching. */
async function createProgressReporter(
  { db }: Context,
  { threadIds, limit }: ArchiveRequest,
  { onProgress }: Watch,
  layouts: Layout[],
  report: SweepReport,
): Promise<() => void> {
  if (!onProgress) return () => {};
  let total = limit ?? threadIds?.length ?? 0;
  if (!limit && !threadIds) for await (const { ids } of threadIdPages(db, { layouts })) total += ids.length;
  return () => {
    const { archived: done, skipped, failed, kept } = report;
    // The total is of the threads that may yet be archived, so it falls as others are kept.
    const left = total - skipped - failed - (limit ? 0 : kept);
    onProgress({ done, total: Math.max(done, left), bytes: report.sourceBytes });
  };
}

function logWarning({ log }: Context, message: string): (error: unknown) => undefined {
  return (error) => void log.warn({ error: toProblem(error).message }, message);
}

/** The named threads that have no rows, each with the reason. Throws if not one of the names is known at all. */
export async function absentThreads(db: Database, scope: ScanScope, withoutCatalog = false): Promise<Skipped[]> {
  const { threadIds = [], layouts } = scope;
  if (threadIds.length === 0) return [];
  const unknown = "there is no such thread";
  const reasons = new Map(threadIds.map((id) => [id, unknown]));
  const named = reasons.size;
  const hasCatalog = !withoutCatalog && (await catalogVersion(db)) > 0;
  for await (const { layout, ids } of threadIdPages(db, scope)) {
    const live = await db.transaction((tx) => threadsWithRows(tx, layout, ids));
    const recordOf = hasCatalog ? await readThreads(db, layout.schema, ids) : undefined;
    for (const id of ids) {
      if (live.has(id)) reasons.delete(id);
      else if (reasons.has(id) && recordOf?.(id).newestGeneration) reasons.set(id, "it is already archived");
    }
  }
  if ([...reasons.values()].filter((reason) => reason === unknown).length === named) {
    const what = named === 1 ? `There is no thread ${quoted(threadIds[0] ?? "")}` : `None of the ${named} threads is`;
    throw new NotFoundError(`${what} in schema ${layouts.map(({ schema }) => quoted(schema)).join(" or ")}`, {
      hint: "Check the id against the list of threads.",
      cliHint: "Run `coldthread plan --all` to see the threads that there are.",
    });
  }
  return [...reasons].map(([threadId, reason]) => skipped(threadId, reason));
}

/** Throws for a key that no thread has. Returns the ids as the tables spell them. */
export async function checkIdsAndKeys(
  context: Context,
  layouts: Layout[],
  { threadIds, where = {} }: Pick<Selection, "threadIds" | "where">,
  hasCatalog: boolean,
): Promise<string[] | undefined> {
  const sources = layouts.map((layout) => ({ schema: layout.schema, layout, hasCatalog }));
  await requireKnownKeys(context, sources, Object.keys(where));
  const located = threadIds && (await locateIds(context, sources, threadIds));
  return (
    located && [
      ...new Set(
        [...located].flatMap(([id, names]) => (names.length > 0 ? names.map(({ threadId }) => threadId) : id)),
      ),
    ]
  );
}
