// Reads threads for an extract, and journals each before its rows are handed out.

import { createHmac } from "node:crypto";
import { createRequire } from "node:module";
import { chunksOf, groupBy } from "../base/collections.js";
import { KeyError, NotFoundError } from "../base/errors.js";
import { counted, quoted } from "../base/text.js";
import { readArchives } from "../catalog/archives.js";
import { readStoreIdentity } from "../catalog/control.js";
import { readErasedThreads, readErasedThrough } from "../catalog/erasures.js";
import { THREAD_EXTRACTED } from "../catalog/extracts.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { lockThread, tryShareThreads } from "../catalog/locks.js";
import { catalogVersion } from "../catalog/migrate.js";
import { fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { findLateWrites } from "../checkpoints/lineage.js";
import type { Context } from "../core/context.js";
import type { ThreadSummary } from "../core/describe-threads.js";
import { type ThreadSource, threadsWithContent } from "../core/find-threads.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { addUnfinishedThread, failed, noUnfinishedThreads, type Watch } from "../core/outcomes.js";
import { refuseIfRebuilding, requireStoreIdentity } from "../core/ownership.js";
import { startThaw } from "../core/read-archive.js";
import { matchThreads, openSelection, resolveThreads, type SchemaSelection, type Selection } from "../core/select.js";
import type { Sql } from "../db/database.js";
import { dialogueOf, readDialogue } from "../replay/dialogue.js";
import { readHistory } from "../replay/history.js";
import { readEachThread, type ThreadOutcome } from "../replay/read-threads.js";
import { ThreadRows } from "../replay/thread-rows.js";
import { threadDigest } from "../store/layout.js";
import { distinctCalls } from "./calls.js";
import { type Rows, threadRow, threadRows, unreadThreadRows } from "./tables.js";

/** Also how many thread locks one transaction holds. */
const THREADS_AT_ONCE = 200;
/** Another release may make other rows of the same thread. */
const { version: RELEASE } = createRequire(import.meta.url)("coldthread/package.json");

/** What an extract remembers of a thread, to tell later whether it has changed. It names nobody. */
export interface ThreadVersion {
  digest: string;
  /** Of all that its rows were made from. Null if it could not be read. */
  hash: string | null;
  /** Each erasure of the thread raises this number. */
  erasedThrough: number;
  /** In milliseconds. It moves on when the thread's oldest archive expires. */
  firstActivity: number | null;
  /** Whether it had rows in LangGraph's tables. */
  live: boolean;
  /** If some values did not open: a hash of the application's key that was tried. */
  failedKey?: string | undefined;
}

export interface ExtractedThread extends ThreadName {
  version: ThreadVersion;
  rows: Rows;
}

export interface CurrentThread {
  summary: ThreadSummary;
  version: ThreadVersion;
}

/** Every extract must be journalled, so this sets up the catalog if there is none. Returns the store's salt. */
export async function prepareCatalog(context: Context): Promise<string> {
  const { db, settings } = context;
  // Refuses a bad key before any thread is read.
  readDialogue(new ThreadRows(), { aesKey: settings.langgraphAesKey });
  if ((await catalogVersion(db)) === 0 || !(await readStoreIdentity(db))) await claimStore(context);
  await requireCatalog(context);
  await refuseIfRebuilding(db);
  return (await requireStoreIdentity(context)).salt;
}

/** For a new extract, where an id or a label key that nothing has is a mistake. Later it means that a thread has gone. */
export async function openNewSelection(context: Context, selection: Selection): Promise<SchemaSelection[]> {
  const { threadIds, schema, schemas } = selection;
  const [unknown, ...more] = threadIds
    ? (await resolveThreads(context, { threadIds, schema, schemas }, { everywhere: true })).unknown
    : [];
  if (!unknown) return openSelection(context, selection);
  const others = more.length > 0 ? `, nor ${counted(more.length, "other")} of those named` : "";
  throw new NotFoundError(`There is no thread ${quoted(unknown.threadId)}, live or archived${others}`, {
    hint: "Nothing was extracted. Run `coldthread threads` to find the threads.",
  });
}

export function isLive({ status }: ThreadSummary): boolean {
  return status === "live" || status === "trimmed";
}

export function keyedHash(salt: string, value: unknown): string {
  return createHmac("sha256", salt).update(JSON.stringify(value)).digest("base64url").slice(0, 22);
}

export class ExtractReader {
  readonly unfinished = noUnfinishedThreads();
  /** Threads that were read whole, and those that were tried. */
  read = 0;
  private done = 0;
  /** How many are to be tried, for the progress. */
  total: number | null = null;
  private fatal = false;
  private readonly keyHash: string;

  constructor(
    private readonly context: Context,
    private readonly extract: { id: string; salt: string },
    private readonly watch: Watch,
  ) {
    this.keyHash = keyedHash(extract.salt, context.settings.langgraphAesKey ?? null);
  }

  /** Whether it was told to stop, or met a failure that every other thread would meet. */
  get stopped(): boolean {
    return this.fatal || this.watch.signal?.aborted === true;
  }

  digestOf({ schema, threadId }: ThreadName): string {
    return threadDigest(this.extract.salt, schema, threadId);
  }

  isUnchanged(earlier: ThreadVersion, current: ThreadVersion): boolean {
    return earlier.hash === current.hash && (earlier.failedKey ?? this.keyHash) === this.keyHash;
  }

  /** Leaves out a thread of which there is only what a run in flight wrote after its erasure. */
  async versionsOf({ schema, layout }: ThreadSource, threads: ThreadSummary[]): Promise<CurrentThread[]> {
    const ids = threads.map(({ threadId }) => threadId);
    const digests = threads.map((thread) => this.digestOf(thread));
    if (ids.length === 0) return [];
    return this.context.db.transaction(
      async (tx) => {
        const archives = groupBy(await readArchives(tx, schema, ids), ({ threadId }) => threadId);
        const fingerprints = layout && (await fingerprintThreads(tx, layout, ids));
        const late = layout && (await findLateWrites(tx, layout, await readErasedThreads(tx, schema, ids)));
        const erasedThrough = await readErasedThrough(tx, digests);
        return threads.flatMap((summary, index) => {
          const [{ threadId }, digest] = [summary, digests[index] as string];
          if (late?.get(threadId) === "late") return [];
          const live = fingerprints?.get(threadId);
          const archived = archives.get(threadId)?.map(({ sha256 }) => sha256);
          const madeFrom = [RELEASE, live && fingerprintText(live), archived, threadRow(summary, true, [])];
          const version = {
            digest,
            hash: keyedHash(this.extract.salt, madeFrom),
            erasedThrough: erasedThrough(digest),
            firstActivity: summary.firstActivity?.getTime() ?? null,
            live: layout !== null && isLive(summary),
          };
          return { summary, version };
        });
      },
      { snapshot: true, byIndex: true },
    );
  }

  /**
   * Each of the threads that is still there and still selected. One that cannot be read comes with its `earlier` rows,
   * and so does one that is not tried because the reader has stopped.
   */
  async *readThreads(
    selection: SchemaSelection,
    threadIds: string[],
    earlier = new Map<string, ExtractedThread>(),
  ): AsyncGenerator<ExtractedThread> {
    for (const ids of chunksOf(threadIds, THREADS_AT_ONCE)) {
      const untried = new Set(ids);
      if (!this.stopped) yield* this.readChunk(selection, untried, earlier);
      for (const id of untried) {
        const kept = earlier.get(id);
        if (kept) yield kept;
      }
    }
  }

  /** Takes each thread out of `untried` once it knows what has become of it. */
  private async *readChunk(
    selection: SchemaSelection,
    untried: Set<string>,
    earlier: Map<string, ExtractedThread>,
  ): AsyncGenerator<ExtractedThread> {
    const { context, watch } = this;
    const { source } = selection;
    const { schema } = source;
    const ids = [...untried];
    // This comes before anything else is read of the threads, so that any erasure from here on shows in `record`.
    const erasedBefore = await readErasedThrough(
      context.db,
      ids.map((threadId) => this.digestOf({ schema, threadId })),
    );
    const selected = await this.versionsOf(source, (await matchThreads(context, selection, ids)).selected);
    const current = new Map(selected.map((thread) => [thread.summary.threadId, thread]));
    const present = await context.db.transaction((tx) => threadsWithContent(tx, source, ids));
    for (const id of ids) if (!present.has(id)) untried.delete(id);
    this.done += ids.length - current.size;

    const currentOf = (threadId: string): CurrentThread => current.get(threadId) as CurrentThread;
    const take = (stored: ThreadRows, threadId: string): ExtractedThread =>
      this.toThread(currentOf(threadId), stored, earlier.get(threadId));
    const options = { take, entry: () => null, signal: watch.signal };
    for await (const outcomes of readEachThread(context, source, [...current.keys()], options)) {
      const threads: ExtractedThread[] = [];
      for (const outcome of outcomes) {
        const { threadId } = outcome;
        untried.delete(threadId);
        if (outcome.result === "read") threads.push(outcome.value);
        if (outcome.result !== "failed") continue;
        await this.noteFailure(schema, outcome);
        const [{ summary, version }, before] = [currentOf(threadId), earlier.get(threadId)];
        // The rows that stay are as old as they were.
        const stale = { ...(before?.version ?? version), hash: null };
        threads.push({ schema, threadId, version: stale, rows: unreadThreadRows(summary, before?.rows) });
      }
      this.read += outcomes.filter(({ result }) => result === "read").length;
      this.done += outcomes.length;
      yield* await this.record(schema, threads, erasedBefore);
      watch.onProgress?.({ done: this.done, total: this.total, bytes: 0 });
    }
  }

  private toThread(
    { summary, version }: CurrentThread,
    stored: ThreadRows,
    earlier?: ExtractedThread,
  ): ExtractedThread {
    const { schema, threadId } = summary;
    const history = readHistory(stored, { aesKey: this.context.settings.langgraphAesKey });
    const dialogue = dialogueOf(history);
    const lacksKey = dialogue.reasons.some(({ code }) => code === "encrypted" || code === "wrong-key");
    if (lacksKey && earlier && !earlier.version.failedKey && earlier.rows.messages.length > 0) {
      throw new KeyError(`Thread ${quoted(threadId)} has changed, and its values no longer open`, {
        hint: "Its earlier rows stay. Set LANGGRAPH_AES_KEY to the application's key, and run it again.",
      });
    }
    const failedKey = lacksKey ? this.keyHash : undefined;
    const rows = threadRows(summary, dialogue, distinctCalls(history, dialogue));
    return { schema, threadId, version: { ...version, failedKey }, rows };
  }

  private async noteFailure(
    schema: string,
    outcome: Extract<ThreadOutcome<unknown>, { result: "failed" }>,
  ): Promise<void> {
    const { context } = this;
    const { threadId, problem } = outcome;
    this.fatal ||= outcome.fatal;
    const thawing =
      problem.code === "not-ready" &&
      (await startThaw(context, await readArchives(context.db, schema, [threadId])).catch((error: unknown) => error));
    addUnfinishedThread(this.unfinished, schema, thawing ? failed(threadId, thawing) : outcome);
  }

  /**
   * Journals the threads under their locks, so that an erasure either finds the entry and lists this extract, or has
   * come first. Returns those that have not been erased.
   */
  private async record(
    schema: string,
    threads: ExtractedThread[],
    erasedBefore: (digest: string) => number,
  ): Promise<ExtractedThread[]> {
    const { db, author, settings } = this.context;
    const recorded = new Set<ExtractedThread>();
    const append = async (tx: Sql, locked: ExtractedThread[]): Promise<void> => {
      const erasedNow = await readErasedThrough(
        tx,
        locked.map(({ version }) => version.digest),
      );
      const kept = locked.filter(({ version: { digest } }) => erasedNow(digest) === erasedBefore(digest));
      const entry = { action: THREAD_EXTRACTED, details: { extract: this.extract.id } };
      await appendJournal(
        tx,
        author,
        kept.map(({ threadId }) => ({ ...entry, thread: { schema, threadId } })),
      );
      for (const thread of kept) recorded.add(thread);
    };
    // Shared locks let the application go on using the threads. One that is busy is waited for with no other lock held.
    const busy = await db.transaction(async (tx) => {
      const ids = threads.map(({ threadId }) => threadId);
      const shared = new Set(await tryShareThreads(tx, schema, ids));
      await append(
        tx,
        threads.filter(({ threadId }) => shared.has(threadId)),
      );
      return threads.filter(({ threadId }) => !shared.has(threadId));
    });
    for (const thread of busy) {
      await db.transaction(
        async (tx) => {
          await lockThread(tx, schema, thread.threadId);
          await append(tx, [thread]);
        },
        { lockTimeout: settings.limits.statementTimeout },
      );
    }
    return threads.filter((thread) => recorded.has(thread));
  }
}
