// Writes a selection's threads, messages and tool calls to a folder, or brings such a folder up to date.

import { createHash } from "node:crypto";
import { mkdir, realpath } from "node:fs/promises";
import { hostname } from "node:os";
import { chunksOf, groupBy } from "../base/collections.js";
import { RefusedError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { recogniseServer } from "../catalog/control.js";
import { readErasedThrough } from "../catalog/erasures.js";
import { EXTRACT_RUN, THREAD_REMOVED, threadsInExtract } from "../catalog/extracts.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { canonicalJson } from "../catalog/journal-chain.js";
import { tryLockExtract } from "../catalog/locks.js";
import { redactThreadId } from "../compliance/erase-thread.js";
import type { Context } from "../core/context.js";
import { describeThreads } from "../core/describe-threads.js";
import { idsBySchema } from "../core/find-threads.js";
import { recordReason } from "../core/journal.js";
import { addUnfinishedThread, failed, type UnfinishedThreads, type Watch } from "../core/outcomes.js";
import { compareWithStore } from "../core/ownership.js";
import {
  checkSelection,
  matchThreads,
  openSelection,
  type SchemaSelection,
  type Selection,
  schemaEntries,
  selectedPages,
  type UnlabelledCount,
} from "../core/select.js";
import type { Sql } from "../db/database.js";
import { matchLabels } from "../policy/labels.js";
import { MINUTE, SECOND } from "../settings/units.js";
import { ExtractFolder, type FolderState, newFolderState, PRIVATE_FOLDER, readFolderState } from "./folder.js";
import { type ExtractFormat, FORMATS } from "./formats.js";
import type { RowCounts } from "./part.js";
import {
  type CurrentThread,
  ExtractReader,
  isLive,
  keyedHash,
  openNewSelection,
  prepareCatalog,
  type ThreadVersion,
} from "./read.js";

export interface ExtractRequest extends Selection {
  /** A new or empty folder, or one that an earlier run made for the same selection. */
  out: string;
  /** By default the folder's own, and for a new one `parquet`. */
  format?: ExtractFormat | undefined;
  /** For the journal. */
  reason?: string | undefined;
}

/** The row counts and `bytes` are of the whole extract, and the other counts of this run. */
export interface ExtractReport extends RowCounts, UnlabelledCount, Pick<UnfinishedThreads, "failed" | "failures"> {
  /** Its id, in the journal and in receipts. */
  extract: string;
  format: ExtractFormat;
  bytes: number;
  read: number;
  removed: number;
  /** False if it was stopped, or met a failure that every other thread would have met. */
  finished: boolean;
}

/** What a run has to do. Threads that the folder has go by digest. */
interface Plan extends UnlabelledCount {
  gone: Set<string>;
  changed: Set<string>;
  added: Map<SchemaSelection, string[]>;
}

interface Run {
  context: Context;
  folder: ExtractFolder;
  reader: ExtractReader;
  watch: Watch;
}

const DIGESTS_PER_QUERY = 1000;
/** Parts with less than this are merged by any run that writes. */
const SMALL_PART = 0.25;
/** The server frees the folder's lock this long after it last heard from a run whose host has died. */
const LOCK_IDLE_TIMEOUT = 5 * MINUTE;
const LOCK_HEARTBEAT = 10 * SECOND;

export async function extract(context: Context, request: ExtractRequest, watch: Watch = {}): Promise<ExtractReport> {
  const { out, format } = request;
  if (!out) throw new UsageError("No folder was named", { cliMessage: "--out is empty", hint: "Name a new one." });
  if (format !== undefined && !FORMATS.includes(format))
    throw new UsageError(`There is no format ${quoted(format)}`, { hint: `Choose ${FORMATS.join(" or ")}.` });
  const selection = checkSelection(request);
  try {
    const isNew = (await readFolderState(out)) === null;
    const salt = await prepareCatalog(context);
    if (isNew) await openNewSelection(context, selection);
    await mkdir(out, PRIVATE_FOLDER);
    const place = `${hostname()}:${await realpath(out)}`;
    const asked = { catalog: keyedHash(salt, "extract"), selection: selectionHash(context, salt, selection) };
    return await withLockSession(context, async (session) => {
      // A new folder has no id yet, and another host knows a shared folder by another place.
      await lockFolder(session, out, place);
      const fresh = newFolderState({ ...asked, format: format ?? "parquet" });
      await lockFolder(session, out, ((await readFolderState(out)) ?? fresh).id);
      const state = (await readFolderState(out)) ?? fresh;
      refuseIfDifferent(out, state, { ...asked, format: format ?? state.format });
      if (state.parts.length > 0) await refuseIfCatalogBehindStore(context);

      await recordReason(context, "extract", request.reason);
      const details = { extract: state.id, format: state.format, to: "folder" };
      const note = withoutNames(place, selection);
      await appendJournal(context.db, context.author, [{ action: EXTRACT_RUN, details, note }]);
      let removed = 0;
      const folder = await ExtractFolder.open(out, state, {
        requireLock: async () => void (await session.query("select")),
        async onRemoved(digests) {
          await recordRemovals(context, state.id, digests);
          removed += digests.length;
        },
      });
      if (folder.journalMayDiffer && state !== fresh) await reconcileJournal(context, folder);
      const reader = new ExtractReader(context, { id: state.id, salt }, watch);
      const outcome = await update({ context, folder, reader, watch }, selection);
      const { failed, failures } = reader.unfinished;
      if (outcome.finished) await folder.finish({ failed, unlabelled: outcome.unlabelled });
      const counts = { ...folder.totals, read: reader.read, removed, failed, failures };
      return { extract: state.id, format: state.format, ...counts, ...outcome };
    });
  } catch (cause) {
    if (!(cause instanceof Error && "syscall" in cause && "code" in cause)) throw cause;
    const hint = "Give a folder that this user may write to, on a disk with room, and run it again.";
    throw new UsageError(`Cannot write to ${quoted(out)} (${cause.code})`, { hint, cause });
  }
}

async function update(run: Run, selection: Selection): Promise<Pick<ExtractReport, "unlabelled" | "finished">> {
  const { context, folder, reader } = run;

  // 1. Remove the erased threads. This needs only the catalog, so nothing that fails below can keep them here.
  await removeErased(run);

  // 2. Compare the selection with the folder. The person who alone had a label's key may have been erased.
  const selections = await openSelection(context, selection, { anyKey: true });
  const plan = await planUpdate(run, selections);
  const { unlabelled } = plan;
  if (reader.stopped) return { unlabelled, finished: false };

  // 3. Remove what has expired, or is no longer selected. This needs no store.
  await removeThreads(folder, plan.gone);

  // 4. Read the changed threads and the new ones.
  reader.total = [...plan.added.values()].reduce((sum, ids) => sum + ids.length, plan.changed.size);
  if (reader.total > 0) await replaceChanged(run, selections, plan.changed);
  for (const [selected, threadIds] of plan.added) {
    for await (const thread of reader.readThreads(selected, threadIds)) {
      await folder.add(thread);
      await folder.commit(1);
    }
  }
  await folder.commit();
  const finished = !reader.stopped;

  // 5. Remove the threads that were erased during the run.
  await removeErased(run);
  return { unlabelled, finished };
}

async function removeErased({ context, folder }: Run): Promise<void> {
  const erased = new Set<string>();
  for (const digests of chunksOf([...folder.threads.keys()], DIGESTS_PER_QUERY)) {
    const erasedThrough = await readErasedThrough(context.db, digests);
    for (const digest of digests)
      if (erasedThrough(digest) !== folder.threads.get(digest)?.erasedThrough) erased.add(digest);
  }
  await removeThreads(folder, erased);
}

async function removeThreads(folder: ExtractFolder, digests: Set<string>): Promise<void> {
  if (digests.size === 0) return;
  for (const part of folder.partsWith(digests)) {
    for (const thread of await folder.take(part)) if (!digests.has(thread.version.digest)) await folder.add(thread);
    await folder.commit(2 * SMALL_PART);
  }
  await folder.commit();
}

async function planUpdate(run: Run, selections: SchemaSelection[]): Promise<Plan> {
  const { context, folder, reader, watch } = run;
  let compared = 0;
  const plan: Plan = { gone: new Set(folder.threads.keys()), changed: new Set(), added: new Map(), unlabelled: 0 };
  const seen = new Set<string>();
  // A schema's tables are also missing during a reload or a migration, so that does not show that its threads have gone.
  const keepWithoutTables = ({ schema, threadId }: ThreadName): void => {
    plan.gone.delete(reader.digestOf({ schema, threadId }));
    const problem = new UsageError(`LangGraph's tables are no longer in the schema ${quoted(schema)}`, {
      hint: "The extract keeps its live threads as they were. If the tables are gone for good, give a new folder.",
    });
    addUnfinishedThread(reader.unfinished, schema, failed(threadId, problem));
  };
  const compare = (selection: SchemaSelection, { summary, version }: CurrentThread): void => {
    const earlier = folder.threads.get(version.digest) as ThreadVersion;
    seen.add(version.digest);
    // If the thread then cannot be read, the messages of an archive that has expired must not stay.
    if (summary.generation !== null && hasLostItsStart(earlier, summary.firstActivity)) {
      plan.added.get(selection)?.push(summary.threadId);
      return;
    }
    plan.gone.delete(version.digest);
    if (earlier.live && !selection.source.layout && isLive(summary)) keepWithoutTables(summary);
    else if (!reader.isUnchanged(earlier, version)) plan.changed.add(version.digest);
  };
  for (const selection of selections) {
    const added: string[] = [];
    plan.added.set(selection, added);
    for await (const page of selectedPages(context, [selection], plan)) {
      if (reader.stopped) return plan;
      const known = groupBy(page, (thread) => folder.threads.has(reader.digestOf(thread)));
      added.push(...(known.get(false) ?? []).map(({ threadId }) => threadId));
      for (const thread of await reader.versionsOf(selection.source, known.get(true) ?? [])) compare(selection, thread);
      compared += page.length;
      watch.onProgress?.({ done: compared, total: null, bytes: 0 });
    }
  }

  // The scan is no snapshot, and leaves out what it cannot judge. So a thread goes only once it has been looked up.
  const unseen = new Set([...plan.gone].filter((digest) => !seen.has(digest)));
  const namedIn = new Map(selections.map(({ source, conditions }) => [source.schema, new Set(conditions.threadIds)]));
  for (const part of folder.partsWith(unseen)) {
    const names = (await folder.readNames(part)).filter(({ version }) => unseen.has(version.digest));
    for (const [schema, ids] of idsBySchema(names)) {
      const selection = selections.find(({ source }) => source.schema === schema);
      if (!selection?.source.layout) {
        const live = ids.filter((threadId) => folder.threads.get(reader.digestOf({ schema, threadId }))?.live);
        for (const threadId of live) keepWithoutTables({ schema, threadId });
      }
      if (!selection) continue;
      const { threadIds, where } = selection.conditions;
      const wanted = threadIds ? ids.filter((id) => namedIn.get(schema)?.has(id)) : ids;
      const { selected, unlabelled } = await matchThreads(context, selection, wanted);
      for (const thread of await reader.versionsOf(selection.source, selected)) compare(selection, thread);
      if (unlabelled === 0) continue;
      const described = await describeThreads(context, selection.source, wanted, Object.keys(where ?? {}));
      for (const { summary, labels } of described) {
        const earlier = folder.threads.get(reader.digestOf(summary)) as ThreadVersion;
        const unjudged = ["unlabelled", "unread"].includes(matchLabels(labels, where));
        if (unjudged && !hasLostItsStart(earlier, summary.firstActivity)) plan.gone.delete(earlier.digest);
      }
    }
  }
  return plan;
}

function hasLostItsStart(earlier: ThreadVersion, firstActivity: Date | null): boolean {
  return earlier.firstActivity !== null && firstActivity !== null && firstActivity.getTime() > earlier.firstActivity;
}

/** Writes again each part that has a changed thread, and the small ones. It may leave the last for new threads to fill. */
async function replaceChanged(
  { folder, reader }: Run,
  selections: SchemaSelection[],
  changed: Set<string>,
): Promise<void> {
  const parts = new Set([...folder.partsWith(changed), ...folder.parts.filter(({ fill }) => fill < SMALL_PART)]);
  for (const part of parts) {
    if (reader.stopped) return;
    const threads = await folder.take(part);
    for (const thread of threads) if (!changed.has(thread.version.digest)) await folder.add(thread);
    for (const selection of selections) {
      const outdated = threads.filter(
        ({ schema, version }) => schema === selection.source.schema && changed.has(version.digest),
      );
      const earlier = new Map(outdated.map((thread) => [thread.threadId, thread]));
      for await (const thread of reader.readThreads(selection, [...earlier.keys()], earlier)) await folder.add(thread);
    }
    await folder.commit(2 * SMALL_PART);
  }
}

/** From here on, receipts no longer list the extract for these threads. */
async function recordRemovals({ db, author }: Context, id: string, digests: string[]): Promise<void> {
  for (const some of chunksOf(digests, DIGESTS_PER_QUERY)) {
    const entries = some.map((digest) => ({ action: THREAD_REMOVED, thread: { digest }, details: { extract: id } }));
    await appendJournal(db, author, entries);
  }
}

/** A thread is journalled before it is written, and its removal after it is gone, so a kill leaves too many on record. */
async function reconcileJournal(context: Context, folder: ExtractFolder): Promise<void> {
  const onRecord = await context.db.transaction((tx) => threadsInExtract(tx, folder.id), { statementTimeout: 0 });
  const absent = onRecord.filter((digest) => !folder.threads.has(digest));
  await recordRemovals(context, folder.id, absent);
}

/** The period and the list of ids may change from run to run. Leaving one out is more likely a slip, so that counts. */
function selectionHash(context: Context, salt: string, selection: Selection): string {
  const { threadIds, since, until, where, prefix, states, statuses, held, damaged } = selection;
  const lists = [schemaEntries(context, selection), states, statuses].map((list) => list?.toSorted() ?? null);
  const given = [threadIds, since, until, held, damaged].map(Boolean);
  return keyedHash(salt, [canonicalJson(where ?? {}), prefix ?? "", lists, given]);
}

function refuseIfDifferent(
  out: string,
  state: FolderState,
  asked: Pick<FolderState, "catalog" | "selection" | "format">,
): void {
  if (state.catalog !== asked.catalog) {
    throw new UsageError(`${quoted(out)} is an extract of another database`, {
      hint: "Check the database and the store, or give a new folder.",
    });
  }
  if (state.selection !== asked.selection) {
    throw new UsageError(`${quoted(out)} is an extract of another selection, or of other schemas`, {
      hint: "Ask as its first run did, or give a new folder. Only the times of the period and the list of ids may change.",
    });
  }
  if (state.format !== asked.format) {
    throw new UsageError(`${quoted(out)} is an extract in the format ${state.format}`, {
      hint: `Keep that format, or give a new folder for ${asked.format}.`,
    });
  }
}

/** An old backup or clone lacks threads that still exist, and has some that were erased. */
async function refuseIfCatalogBehindStore(context: Context): Promise<void> {
  const { db, settings } = context;
  if (!settings.store || (await recogniseServer(db, db.route)).unchanged) return;
  if (!(await compareWithStore(db, await context.store())).catalogBehind) return;
  throw new RefusedError("This database is behind its store, so it cannot tell which threads have gone", {
    hint: "Use the current database. After a failover or a restored backup, run `coldthread rebuild`.",
  });
}

/** The folder's place outlives an erasure in the journal, and people name a folder after whom it is about. */
function withoutNames(place: string, { threadIds = [], where = {}, prefix }: Selection): string {
  const lowerCase = place.toLowerCase();
  return [...threadIds, ...Object.values(where), prefix ?? ""]
    .filter((name) => lowerCase.includes(name.toLowerCase()))
    .reduce((text, name) => redactThreadId(text, name, "[selected]"), place);
}

/** A transaction that only holds locks. Unlike a lock file, they go the moment that the process is killed. */
function withLockSession<T>({ db }: Context, work: (session: Sql) => Promise<T>): Promise<T> {
  return db.transaction(
    async (tx) => {
      // If the connection is lost, the run learns of it before its next change to the folder.
      const heartbeat = setInterval(() => tx.query("select").catch(() => {}), LOCK_HEARTBEAT);
      return work(tx).finally(() => clearInterval(heartbeat));
    },
    { idleTimeout: LOCK_IDLE_TIMEOUT },
  );
}

async function lockFolder(session: Sql, out: string, name: string): Promise<void> {
  if (await tryLockExtract(session, createHash("sha256").update(name).digest().readBigInt64BE())) return;
  throw new RefusedError(`Another extract is writing to ${quoted(out)}`, { hint: "Run it again once that has ended." });
}
