// A fork is another database having used the store. What it erased, released, forgot and archived is set aside. That is
// written into the store, so that no later rebuild acts on it either: its tombstones, requests, receipts and forgotten
// marks get the fork's id added to their keys, and each of its archives gets an empty object with such a key beside it.
import { RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { writeRebuildState } from "../catalog/control.js";
import { appendJournal } from "../catalog/journal.js";
import { lockThread } from "../catalog/locks.js";
import { readThread, readThreads, setStatuses } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { newestOf } from "../core/read-archive.js";
import { MAX_RECORD_BYTES } from "../core/stored-records.js";
import {
  ERASURES_PREFIX,
  forgottenKeyOf,
  parseSetAsideKey,
  parseThreadKey,
  setAsideKey,
  THREADS_PREFIX,
  threadPrefix,
} from "../store/layout.js";
import type { Store } from "../store/store.js";
import { getBytes, putBytes } from "../store/store.js";
import {
  archivesUnderPrefix,
  type Fork,
  holdsReleasedElsewhere,
  newestFork,
  readRecordedObjects,
} from "./catalog-queries.js";
import type { FoundArchives } from "./record-archives.js";
import { eraseNotesAgain } from "./recover-journal.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** A little more than the largest stored record, once it is encrypted. */
const MAX_BYTES = MAX_RECORD_BYTES + (1 << 20);

export async function setAside({ store }: Rebuild, key: string, fork: string): Promise<void> {
  await moveObject(store, key, setAsideKey(key, fork));
}

/**
 * Sets aside the other database's archives and forgotten marks for threads that this database has too. A thread that
 * only the other knows is adopted as it is. `unknown` has the keys that are neither an archive nor an intent of this
 * catalog.
 */
export async function setAsideThreads(
  rebuild: Rebuild,
  { schema, threads, marks }: FoundArchives,
  unknown: Set<string>,
): Promise<void> {
  const { context, store, report } = rebuild;
  const { fork } = rebuild.state;
  if (!fork || !report.fork) return;
  const threadIds = [...threads.keys()];
  const { recordOf, recorded, present } = await context.db.transaction(async (tx) => {
    const layout = await findLayout(tx, schema);
    return {
      recordOf: await readThreads(tx, schema, threadIds),
      recorded: await readArchives(tx, schema, threadIds),
      present: layout ? await threadsWithRows(tx, layout, threadIds) : new Set<string>(),
    };
  });
  for (const [threadId, found] of threads) {
    const record = recordOf(threadId);
    if (record.epoch === 0 && !present.has(threadId)) continue;
    const name = `thread ${quoted(threadId)} in schema ${quoted(schema)}`;
    const own = recorded.filter((archive) => archive.threadId === threadId);
    const theirs = found.filter(({ key }) => unknown.has(key));
    for (const { key } of theirs) {
      await putIfAbsent(store, setAsideKey(key, fork), Buffer.alloc(0));
      rebuild.archivesSetAside.add(key);
      report.fork.archives++;
    }
    if (theirs.length > 0) addNotice(report, `The other database archived ${name}. That is kept, and not merged.`);
    const inUse = own.filter(({ generation }) => generation >= (record.generation ?? 0));
    for (const { key } of record.status === "forgotten" ? [] : [...inUse, ...theirs]) {
      if (!marks.delete(forgottenKeyOf(key))) continue;
      await setAside(rebuild, forgottenKeyOf(key), fork);
      report.fork.deletions++;
      addNotice(report, `The other database forgot ${name}. It is not forgotten here.`);
    }
  }
}

/** Only a person can say which side is right, so a fork with anything to decide is a problem. */
export async function reportFork({ context, report, state }: Rebuild): Promise<void> {
  if (!state.fork || !report.fork) return;
  const holds = await holdsReleasedElsewhere(context.db, state.fork);
  report.fork.releases = holds.length;
  for (const hold of holds) {
    const held = hold.threadId === null ? "a filter" : `thread ${quoted(hold.threadId)}`;
    addNotice(
      report,
      `The other database released the hold of case ${quoted(hold.case)} on ${held} in schema ${quoted(hold.schema)}. It stays.`,
    );
  }
  if (Object.values(report.fork).every((count) => count === 0)) return;
  const error = new RefusedError("Another database has used the store, and what it did was not carried out here", {
    hint: "If it was a clone, nothing more is needed. If it was the real one, run `coldthread rebuild --accept-fork`.",
  });
  addProblem(report, toProblem(error));
}

/** Takes back what was set aside at the newest fork. The later steps then treat it as this database's own past. */
export async function acceptFork(rebuild: Rebuild): Promise<void> {
  const { context, store, report, state } = rebuild;
  if (!rebuild.request.acceptFork || !report.journal) return;
  const fork = await newestFork(context.db);
  if (!fork) return addNotice(report, "There is no fork to accept.");
  await context.db.transaction(async (tx) => {
    if (!fork.accepted)
      await appendJournal(tx, context.author, [{ action: "fork-accepted", details: { fork: fork.id } }]);
    await eraseNotesAgain(tx);
    if (state.fork) await writeRebuildState(tx, { ...state, strangeClaims: false, fork: null });
  });
  [state.fork, report.fork] = [null, null];
  for (const prefix of [ERASURES_PREFIX, THREADS_PREFIX]) {
    for await (const { key } of store.list(prefix)) {
      const aside = parseSetAsideKey(key);
      if (aside?.fork !== fork.id) continue;
      if (parseThreadKey(aside.key)?.isMark === false) {
        await makeCurrent(rebuild, aside.key);
        await store.remove(key);
      } else if (!(await refuseIfArchivedSince(rebuild, aside.key, fork))) await moveObject(store, key, aside.key);
    }
  }
}

/**
 * Makes an accepted archive the thread's current one. If the thread has rows, `catchUp` merges the archive into them or
 * says why it cannot.
 */
async function makeCurrent({ context }: Rebuild, key: string): Promise<void> {
  const archive = (await readRecordedObjects(context.db, [key])).get(key);
  if (!archive) return;
  const { schema, threadId, generation } = archive;
  await context.db.transaction(async (tx) => {
    await lockThread(tx, schema, threadId);
    if (newestOf(await readArchives(tx, schema, [threadId]))?.key !== key) return;
    if ((await readThread(tx, schema, threadId)).status === "forgotten") return;
    await setStatuses(tx, schema, [{ threadId, status: "archived", generation }]);
  });
}

/**
 * Reports a problem, and returns true, for a tombstone whose thread this database has archived since the fork. A
 * tombstone goes by generation, so it would destroy some of those archives and leave the rest.
 */
async function refuseIfArchivedSince({ context, report }: Rebuild, key: string, fork: Fork): Promise<boolean> {
  const digest = /([0-9a-f]{64})\/\d+\.tombstone$/.exec(key)?.[1];
  const archives: ArchiveRecord[] = digest ? await archivesUnderPrefix(context.db, threadPrefix(digest)) : [];
  const since = archives.find(({ archivedAt }) => archivedAt > fork.foundAt);
  if (!since) return false;
  const { schema, threadId } = since;
  const error = new RefusedError(
    `The other database erased thread ${quoted(threadId)} in schema ${quoted(schema)}, which this one has archived since`,
    { hint: "Erase it by its id if it is to go." },
  );
  addProblem(report, { ...toProblem(error), schema, threadId });
  return true;
}

async function moveObject(store: Store, from: string, to: string): Promise<void> {
  const bytes = await getBytes(store, { key: from }, MAX_BYTES);
  if (!bytes) return;
  await putIfAbsent(store, to, bytes);
  await store.remove(from);
}

async function putIfAbsent(store: Store, key: string, bytes: Buffer): Promise<void> {
  if (!(await store.inspect({ key }))) await putBytes(store, key, bytes);
}
