import pLimit from "p-limit";
import { RefusedError, toProblem } from "../base/errors.js";
import { refuseIfPaused } from "../catalog/control.js";
import { markUploadsEnded, recordIntents, resolveIntents } from "../catalog/intents.js";
import { bufferThreads, streamThread, type TableRows } from "../checkpoints/copy-out.js";
import { type Layout, readLayout, totalOf } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { removeLeftovers } from "../core/abandoned-uploads.js";
import { type Context, streamingTimeouts } from "../core/context.js";
import { requireProtection } from "../core/judge.js";
import { failed, type Skipped, skipped } from "../core/outcomes.js";
import { requireOwnStore, storeIdentity } from "../core/ownership.js";
import { MAX_MEMBER_BYTES } from "../format/header.js";
import { type Archived, type BatchJob, type Outcome, Throttle } from "./batch.js";
import { commit } from "./commit.js";
import { chooseSubjects, type Subject } from "./prepare.js";
import { type Packed, pack, setOwedLocks, storeAndReadBack, type Verified } from "./upload.js";

const UPLOADS_AT_ONCE = 16;

/**
 * Snapshot, pack and upload, read back, commit. Never throws: each thread gets an outcome.
 * The caller has made sure that the context's store is this catalog's.
 */
export function archiveBatch(context: Context, job: BatchJob): Promise<Outcome[]> {
  return requireProtection(context, job.rules).then(
    (rules) => context.batchSlots(() => together(context, { ...job, rules })),
    (error: unknown) => job.threadIds.map((id) => failed(id, error)),
  );
}

async function together(context: Context, job: BatchJob): Promise<Outcome[]> {
  const outcomes = new Map<string, Outcome>();
  const intents: string[] = [];
  const verified: Verified[] = [];
  const unanswered: string[] = [];
  const note = (outcome: Outcome): void => void outcomes.set(outcome.threadId, outcome);
  try {
    const { salt } = await storeIdentity(context);
    const { layout, skips, threads } = await takeSnapshot(context, job, salt, intents);
    skips.forEach(note);
    await pLimit(UPLOADS_AT_ONCE).map(threads, async ({ subject, pack }) => {
      try {
        verified.push(await storeAndReadBack(context, await pack()));
      } catch (error) {
        unanswered.push(subject.key);
        note(failed(subject.threadId, error));
      }
    });
    (await commitIfInOwnStore(context, job, layout, verified)).forEach(note);
  } catch (error) {
    await settle(context, intents, unanswered);
    if (!(await mayBeOneThread(context, job, error))) return job.threadIds.map((id) => undone(id, error));
    for (const id of job.threadIds) (await together(context, { ...job, threadIds: [id] })).forEach(note);
    return [...outcomes.values()];
  }
  // A COMMIT whose answer was lost may have happened. The intents know.
  const committed = await settle(context, intents, unanswered);
  if (job.rules.retention.objectLock !== "off") {
    await setOwedLocks(context, intents).catch((error: unknown) => {
      context.log.warn({ error: toProblem(error).message }, "Some archives have only their first day's lock so far");
    });
  }
  for (const thread of verified) if (committed.has(thread.subject.key)) note(archived(thread));
  return [...outcomes.values()];
}

/** A read-back shows that some store has the archives. Since the sweep began, another may have taken this catalog's place. */
async function commitIfInOwnStore(
  context: Context,
  job: BatchJob,
  layout: Layout,
  all: Verified[],
): Promise<Outcome[]> {
  if (all.length === 0) return [];
  return requireOwnStore(context).then(
    () => commitOrIsolate(context, job, layout, all),
    (error: unknown) => all.map(({ subject }) => failed(subject.threadId, error)),
  );
}

async function commitOrIsolate(context: Context, job: BatchJob, layout: Layout, all: Verified[]): Promise<Outcome[]> {
  const threadIds = all.map(({ subject }) => subject.threadId);
  try {
    const skips = new Map((await commit(context, job, layout, all)).map((skip) => [skip.threadId, skip]));
    return all.map((thread) => skips.get(thread.subject.threadId) ?? archived(thread));
  } catch (error) {
    if (!(await mayBeOneThread(context, { ...job, threadIds }, error))) return threadIds.map((id) => undone(id, error));
    const outcomes: Outcome[] = [];
    for (const thread of all) outcomes.push(...(await commitOrIsolate(context, job, layout, [thread])));
    return outcomes;
  }
}

/** Whether to try each thread alone, so that a bad one does not take its batch with it. Not if nothing works. */
async function mayBeOneThread({ db }: Context, job: BatchJob, error: unknown): Promise<boolean> {
  if (job.threadIds.length === 1 || error instanceof RefusedError) return false;
  return db
    .transaction(async (tx) => threadsWithRows(tx, await readLayout(tx, job.schema), []))
    .then(
      () => true,
      () => false,
    );
}

/** Removes what was uploaded in vain, and returns the keys that were committed. Clean-up finishes what this cannot. */
async function settle(context: Context, intents: string[], unanswered: string[]): Promise<Set<string>> {
  if (intents.length === 0) return new Set();
  let committed = new Set<string>();
  try {
    const settlement = await resolveIntents(context.db, intents);
    committed = settlement.committed;
    await markUploadsEnded(
      context.db,
      [...settlement.doomed].filter((key) => !unanswered.includes(key)),
    );
    await removeLeftovers(context, settlement, { final: false });
  } catch (error) {
    context.log.warn({ error: toProblem(error).message }, "Left unused uploads for a later clean-up");
  }
  return committed;
}

function undone(threadId: string, error: unknown): Outcome {
  return error instanceof RefusedError ? skipped(threadId, error.message) : failed(threadId, error);
}

function archived({ subject: { removal, trimmedBytes }, archive, reused }: Verified): Archived {
  const { threadId, generation, sourceBytes, storedBytes } = archive;
  const freed = {
    trimmed: removal === "history",
    freedBytes: removal === "whole" ? sourceBytes : Math.min(trimmedBytes, sourceBytes),
  };
  return {
    result: "archived",
    threadId,
    generation,
    rows: totalOf(archive.rows),
    sourceBytes,
    storedBytes,
    reused,
    ...freed,
  };
}

interface Snapshot {
  layout: Layout;
  skips: Skipped[];
  threads: { subject: Subject; pack(): Promise<Packed> }[];
}

/** Sizes are estimates: compressed jsonb grows when it is read. */
const BUFFER_SLACK = 3;

/**
 * Reads a batch in one REPEATABLE READ transaction. Several threads are held in memory, so that the transaction is
 * over before the store is touched. A thread on its own may be of any size, so it is packed as it streams.
 * `intents` is filled as they are written, since they need settling even when this throws.
 */
function takeSnapshot(context: Context, job: BatchJob, salt: string, intents: string[]): Promise<Snapshot> {
  const { db, settings } = context;
  const streaming = job.threadIds.length === 1;
  const options = { snapshot: true, byIndex: true, ...(streaming && streamingTimeouts(settings, job.bytes)) };
  return db.transaction(async (tx) => {
    if (job.mode !== "copy") await refuseIfPaused(tx);
    const layout = await readLayout(tx, job.schema);
    const { subjects, skips } = await chooseSubjects(tx, layout, job, salt);
    const [first] = subjects;
    if (!first) return { layout, skips, threads: [] };

    // On another connection, while this one lives: a failover that loses these rows then loses the intents too.
    intents.push(...subjects.map((subject) => subject.key));
    await recordIntents(db, intents);

    if (streaming) {
      const rows = throttled(
        streamThread(tx, layout, first.threadId, MAX_MEMBER_BYTES),
        new Throttle(settings.limits.bytesPerSecond),
      );
      const packed = await pack(context, first, rows, job.bytes);
      return { layout, skips, threads: [{ subject: first, pack: async () => packed }] };
    }
    const threadIds = subjects.map((subject) => subject.threadId);
    const limit = BUFFER_SLACK * Math.max(job.bytes, settings.limits.batchBytes);
    const buffered = await bufferThreads(tx, layout, threadIds, limit);
    const packBuffered = (subject: Subject): Promise<Packed> => {
      const runs = buffered.get(subject.threadId) ?? [];
      buffered.delete(subject.threadId);
      return pack(context, subject, runs, bytesOf(runs));
    };
    return { layout, skips, threads: subjects.map((subject) => ({ subject, pack: () => packBuffered(subject) })) };
  }, options);
}

async function* throttled(runs: AsyncIterable<TableRows>, throttle: Throttle): AsyncGenerator<TableRows> {
  for await (const run of runs) {
    await throttle.take(bytesOf([run]));
    yield run;
  }
}

function bytesOf(runs: TableRows[]): number {
  return runs.reduce((sum, { rows }) => rows.reduce((bytes, row) => bytes + row.bytes, sum), 0);
}
