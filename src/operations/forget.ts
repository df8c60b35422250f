import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { lockThread, shareGlobalLock } from "../catalog/locks.js";
import { refuseIfPaused } from "../catalog/pause.js";
import { readThread, setStatuses } from "../catalog/threads.js";
import { type Layout, readLayout } from "../checkpoints/layout.js";
import { measureThreads } from "../checkpoints/measure.js";
import { threadsWithRows } from "../checkpoints/presence.js";
import type { Database } from "../db/database.js";
import type { Sql } from "../db/sql.js";
import { fromProblem, type Problem, RefusedError, UnavailableError } from "../errors.js";
import type { Settings } from "../settings/settings.js";
import { sleep } from "../sleep.js";
import { readMarker } from "../store/marker.js";
import { forgottenKeyOf } from "../store/object-names.js";
import { getBytes, putBytes } from "../store/small-objects.js";
import { quoted } from "../text.js";
import { archiveBatch } from "./batch/archive-batch.js";
import type { Context } from "./context.js";
import { erase } from "./erase.js";
import { readCover } from "./holding/coverage.js";
import { init } from "./init.js";
import { newestOf, noSuchThread } from "./reading/chain.js";
import { rulesOf } from "./rules/judge.js";
import { requireOwnership, requireOwnMarker } from "./storage/ownership.js";
import { preflight } from "./sweep/preflight.js";

export interface Forgotten {
  schema: string;
  threadId: string;
  /** The archive that an auditor can still replay. Null if the settings had it erased. */
  generation: number | null;
}

const ATTEMPTS = 5;

/** The pools whose process has run `init`. */
const initialised = new WeakSet<Database>();

/** The user deleted this chat: archives it now, whatever its age, and marks it so that nothing restores it unasked. */
export async function forget(context: Context, threadId: string, schema = context.settings.schema): Promise<Forgotten> {
  if (context.settings.retention.onForget === "erase") return eraseInstead(context, schema, threadId);
  if (threadId.includes("\0")) throw noSuchThread(schema, threadId);
  const layout = await readLayout(context.db, schema);
  // Even to call a thread unknown: a catalog that is behind its store would let it come back later.
  await requireOwnStore(context);
  const forgotten = { schema, threadId, generation: await removeAndMark(context, layout, threadId) };
  const archive = newestOf(await readArchives(context.db, schema, [threadId]));
  if (archive) await markForgotten(context, archive);
  return forgotten;
}

/** It is enough that the thread is out of reach: a lock on what remains in the store is no failure. */
async function eraseInstead(context: Context, schema: string, threadId: string): Promise<Forgotten> {
  const request = { schema, threadIds: [threadId], reason: "The user deleted this chat.", overrideRetention: true };
  let stopped: Problem | null = null;
  for await (const { copy, outcome, problem, remains } of erase(context, request)) {
    if (!copy && !(outcome === "pending" && remains.objectVersions.length > 0)) stopped = problem;
  }
  if (stopped) throw fromProblem(stopped);
  return { schema, threadId, generation: null };
}

/** An application forgets threads all day. After its first `init`, reading the store is enough. */
async function requireOwnStore(context: Context): Promise<void> {
  if (!initialised.has(context.db)) {
    await init(context);
    initialised.add(context.db);
    return;
  }
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  await requireOwnership(context, store);
}

/** Returns the generation that the thread ends with. */
async function removeAndMark(context: Context, layout: Layout, threadId: string): Promise<number> {
  const { db, settings } = context;
  const { schema } = layout;
  for (let attempt = 1; ; attempt++) {
    const generation = await markIfGone(context, layout, threadId);
    if (generation !== null) return generation;
    await preflight(context, [schema], "forget");
    const sizes = await db.transaction((tx) => measureThreads(tx, layout, [threadId]));
    const [outcome] = await archiveBatch(context, {
      ...{ mode: "forget", schema, threadIds: [threadId], bytes: sizes.get(threadId)?.bytes ?? 0 },
      ...{ choice: { olderThan: 0, include: "all" }, rules: rulesOf(settings) },
    });
    if (!outcome) throw new Error("A batch returned no outcome");
    if (outcome.result === "archived") return outcome.generation;
    if (outcome.result === "failed") throw fromProblem(outcome.problem);
    if (attempt === ATTEMPTS) {
      throw new UnavailableError(`Thread ${quoted(threadId)} could not be forgotten: ${outcome.reason}`, {
        hint: "Try again once its run has ended.",
      });
    }
    await sleep(100 * (attempt - 1) ** 2);
  }
}

/** Marks the thread and returns its generation if it has no rows left; null if it still has. */
function markIfGone({ db, author, settings }: Context, layout: Layout, threadId: string): Promise<number | null> {
  const { schema } = layout;
  return db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await lockThread(tx, schema, threadId);
    const thread = await readThread(tx, schema, threadId);
    const gone = (await threadsWithRows(tx, layout, [threadId])).size === 0;
    const generation = thread.newestGeneration;
    if (gone && generation === 0) throw noSuchThread(schema, threadId);
    if (gone && thread.status === "forgotten") return generation;
    await refuseIfPaused(tx);
    await refuseIfHeld(tx, settings, layout, threadId);
    if (!gone) return null;
    await setStatuses(tx, schema, [{ threadId, status: "forgotten", generation }]);
    await appendJournal(tx, author, [{ action: "forget", thread: { schema, threadId }, details: { generation } }]);
    return generation;
  });
}

async function refuseIfHeld(sql: Sql, settings: Settings, layout: Layout, threadId: string): Promise<void> {
  const coverOf = await readCover(sql, settings, { schema: layout.schema, layout, hasCatalog: true }, [threadId]);
  if (coverOf(threadId).holds.length === 0) return;
  throw new RefusedError(`Thread ${quoted(threadId)} is under a legal hold`, {
    hint: "Hide it in the application until the hold is released.",
  });
}

/** So that `rebuild` does not bring the thread back to its user. */
export async function markForgotten(context: Context, archive: ArchiveRecord): Promise<void> {
  const store = await context.store();
  const key = forgottenKeyOf(archive.key);
  await putBytes(store, key, Buffer.alloc(0)).catch(async (error: unknown) => {
    // A folder refuses to write a key twice.
    if (!(await getBytes(store, { key }, 0))) throw error;
  });
}
