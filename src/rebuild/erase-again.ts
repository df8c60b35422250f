// The step of a rebuild that repeats erasures whose rows or objects have come back.
import { chunksOf } from "../base/collections.js";
import { RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { readPause } from "../catalog/control.js";
import {
  extendTombstone,
  hasTombstones,
  readTombstones,
  recordErasureRequest,
  type Tombstone,
  unfinishedTombstones,
} from "../catalog/erasures.js";
import { readFilterHolds } from "../catalog/holds.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { dropNotedLabels } from "../catalog/labels.js";
import { bypassGuard, lockThread, shareGlobalLock } from "../catalog/locks.js";
import { knownSchemas, readThread, setStatuses } from "../catalog/threads.js";
import { type Fingerprint, fingerprintThreads } from "../checkpoints/copy-out.js";
import { deleteThreads, lockTableDefinitions, refuseUnsafeDeletes, removeUnchanged } from "../checkpoints/delete.js";
import { findLayout, type Layout } from "../checkpoints/layout.js";
import { earliest, latest } from "../checkpoints/lineage.js";
import { readThreadStates } from "../checkpoints/state.js";
import { idsWithoutThread, openErasureTables } from "../compliance/erase-tables.js";
import { eraseThread, finishErasure } from "../compliance/erase-thread.js";
import type { Receipt } from "../compliance/receipts.js";
import type { Context } from "../core/context.js";
import { resolveSchemas, type ThreadSource, threadIdPages } from "../core/find-threads.js";
import { casesOf, readHoldCoverage } from "../core/hold-coverage.js";
import { newestOf } from "../core/read-archive.js";
import { databaseTime, type Sql } from "../db/database.js";
import { restoreThread } from "../restore/restore-thread.js";
import { parseThreadKey, threadDigest, threadPrefix } from "../store/layout.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

const BROUGHT_BACK = "A backup or a replica brought it back.";
const IDS_PER_PAGE = 1000;

/** Carries out again the erasures that a backup, a replica or an older copy of the store has undone. */
export async function eraseAgain(rebuild: Rebuild): Promise<void> {
  const { context, identity, report, erasedElsewhere } = rebuild;
  const { db } = context;
  if (!(await hasTombstones(db)) && erasedElsewhere.size === 0) return;
  for (const schema of new Set([...(await resolveSchemas(context)), ...(await knownSchemas(db))])) {
    const layout = await findLayout(db, schema);
    await eraseTableRowsAgain(rebuild, { schema, layout, hasCatalog: true });
    if (!layout) continue;
    const digestOf = (threadId: string): string => threadDigest(identity.salt, schema, threadId);
    for await (const { ids } of threadIdPages(db, { layouts: [layout] })) {
      if (rebuild.watch.signal?.aborted) return;
      const tombstones = await readTombstones(db, ids.map(digestOf));
      for (const threadId of ids) {
        const tombstone = tombstones.get(digestOf(threadId));
        if (tombstone) await eraseRowsAgain(rebuild, layout, threadId, tombstone);
        if (erasedElsewhere.has(digestOf(threadId)))
          addNotice(
            report,
            `The other database erased thread ${nameOf(schema, threadId)}, or meant to. Its rows stay.`,
          );
      }
    }
  }
  for (const tombstone of mayErase(rebuild) && report.erased > 0 ? await unfinishedTombstones(db) : []) {
    reportReceipt(rebuild, await finishErasure(context, tombstone, { salt: identity.salt, dryRun: false }));
  }
}

/** 1970 if there has been none. */
export async function timeOfLastErasure(sql: Sql): Promise<string> {
  const [row] = await sql.query<{ at: Date | null }>("select max(erased_at) as at from coldthread.tombstones");
  return (row?.at ?? new Date(0)).toISOString();
}

/**
 * For erased threads of which only rows in `erasure.tables` have come back. Those rows have no time, so they are taken
 * only for an erasure that this database has missed: after one that it made itself, they are a new conversation's.
 * A new catalog cannot tell which erasures those are.
 */
async function eraseTableRowsAgain(rebuild: Rebuild, source: ThreadSource): Promise<void> {
  const { context, identity, state, report } = rebuild;
  const { db, settings } = context;
  const { schema } = source;
  const ids = new Set<string>();
  await db.transaction(
    async (tx) => {
      for (const table of await openErasureTables(tx, settings, source))
        for (const id of await idsWithoutThread(tx, table, source)) ids.add(id);
    },
    { snapshot: true, statementTimeout: 0 },
  );
  const digestOf = (threadId: string): string => threadDigest(identity.salt, schema, threadId);
  for (const page of chunksOf([...ids], IDS_PER_PAGE)) {
    const tombstones = await readTombstones(db, page.map(digestOf));
    for (const threadId of page) {
      const tombstone = tombstones.get(digestOf(threadId));
      if (!tombstone || tombstone.erasedAt <= new Date(state.erasedThrough ?? 0)) continue;
      if (rebuild.watch.signal?.aborted || (await storeHasLaterArchive(rebuild, tombstone))) continue;
      if (state.erasedThrough === undefined) {
        const erased = `Thread ${nameOf(schema, threadId)} was erased`;
        addNotice(report, `${erased}, and has rows in erasure.tables. If they are the old ones, erase it again.`);
      } else if ((await eraseWholeAgain(rebuild, { schema, threadId }, tombstone))?.destroyed.tableRows)
        report.erasedAgain++;
    }
  }
}

/**
 * Whether the id has started a thread that has been archived since. The catalog lacks an archive that is cold or could
 * not be read, and another erasure would destroy it.
 */
async function storeHasLaterArchive({ store }: Rebuild, { digest, throughGeneration }: Tombstone): Promise<boolean> {
  for await (const { key } of store.list(threadPrefix(digest)))
    if ((parseThreadKey(key)?.generation ?? 0) > throughGeneration) return true;
  return false;
}

export function mayErase({ mayWrite, knowsHolds }: Rebuild): boolean {
  return mayWrite && knowsHolds;
}

/** The id may have started a new thread since, so only rows that the erasure would have taken are deleted. */
async function eraseRowsAgain(rebuild: Rebuild, layout: Layout, threadId: string, tombstone: Tombstone): Promise<void> {
  const { context, report } = rebuild;
  const { db } = context;
  const { schema } = layout;
  const erased = `Thread ${nameOf(schema, threadId)} was erased`;
  const refuse = (message: string, hint: string): void =>
    addProblem(report, { ...toProblem(new RefusedError(message, { hint })), schema, threadId });
  const { facts, record, archives, fingerprints } = await db.transaction(
    async (tx) => ({
      facts: (await readThreadStates(tx, layout, [threadId]))[0],
      record: await readThread(tx, schema, threadId),
      archives: await readArchives(tx, schema, [threadId]),
      fingerprints: await fingerprintThreads(tx, layout, [threadId]),
    }),
    { snapshot: true },
  );
  // Another thread that was restored under this id has times of its own.
  if (!facts || (record.restoredAt && record.restoredAt > tombstone.erasedAt)) return;
  // An erasure that this database has missed may not have seen these rows, if the application had just deleted them.
  const { erasedThrough = 0, behindSince = 0 } = rebuild.state;
  const wasMissed = tombstone.erasedAt > new Date(erasedThrough) && tombstone.erasedAt < new Date(behindSince);
  const end = wasMissed ? latest([tombstone.lastActivity ?? [], tombstone.erasedAt].flat()) : tombstone.lastActivity;
  const [first, last] = [facts.firstActivity, facts.lastActivity];
  if (!first || !last || !end)
    return addNotice(report, `${erased}, and has rows with no time. If they are the old ones, erase it again.`);
  if (first > end) {
    // A new catalog cannot tell whether this database saw the erasure.
    if (rebuild.state.erasedThrough === undefined && first <= tombstone.erasedAt)
      addNotice(report, `${erased}, and has rows from before that. If they are the old ones, erase it again.`);
    return;
  }
  // A later rebuild, as after a pause, no longer knows that the erasure was missed.
  if (wasMissed) await extendTombstone(db, tombstone.digest, earliest([last, end]) ?? end);
  if (last > end) return refuse(`${erased}, but its rows came back and have been used since`, "Erase it by its id.");

  if (archives.length > 0 || (await storeHasLaterArchive(rebuild, tombstone))) {
    if (archives.some(({ headCheckpointId }) => headCheckpointId === facts.headCheckpointId))
      return refuse(`${erased}, but its rows came back and have been archived since`, "Erase it by its id.");
    // An earlier rebuild that had to keep the rows took them for the thread's, in place of the later chat.
    const own = archives.filter(({ key }) => !rebuild.archivesSetAside.has(key));
    const later = record.status === "live" ? newestOf(own) : undefined;
    if (!mayErase(rebuild) || !(await deleteOnlyRows(context, layout, threadId, tombstone, fingerprints, later)))
      return refuse(`${erased}, and its old rows could not be removed`, "End any pause or hold, and run this again.");
    report.erasedAgain++;
    if (later?.kind === "trim" || later?.kind === "copy")
      await restoreThread(context, { schema, threadId, cause: "returning" }).catch((error: unknown) =>
        addProblem(report, { ...toProblem(error), schema, threadId }),
      );
    return;
  }
  if ((await eraseWholeAgain(rebuild, { schema, threadId }, tombstone))?.destroyed.rows) report.erasedAgain++;
}

/** Records the request first, so that one which has to wait is carried out later. */
async function eraseWholeAgain(
  rebuild: Rebuild,
  { schema, threadId }: ThreadName,
  tombstone: Tombstone,
): Promise<Receipt | undefined> {
  const { context, identity } = rebuild;
  const { db, author } = context;
  const cases = await casesBefore(db, schema, tombstone);
  const request = {
    ...(cases.length > 0 && { unrelatedTo: cases }),
    ...{ schema, threadId, reason: BROUGHT_BACK, overrideRetention: true, requestedBy: author.actor },
    ...{ case: author.case ?? null, requestedAt: await databaseTime(db) },
  };
  await recordErasureRequest(db, request);
  if (!mayErase(rebuild)) {
    const error = new RefusedError(`Thread ${nameOf(schema, threadId)} was erased, and its rows have come back`, {
      hint: "Run this again once all can be read.",
    });
    addProblem(rebuild.report, { ...toProblem(error), schema, threadId });
    return undefined;
  }
  const receipts = await eraseThread(context, request, { salt: identity.salt, dryRun: false, alreadyRecorded: true });
  for (const receipt of receipts) reportReceipt(rebuild, receipt);
  return receipts[0];
}

/**
 * For an id whose archives belong to a later thread, which an erasure would destroy too. Returns whether the rows were
 * deleted.
 */
function deleteOnlyRows(
  { db, settings, author }: Context,
  layout: Layout,
  threadId: string,
  tombstone: Tombstone,
  expected: Map<string, Fingerprint>,
  later: ArchiveRecord | undefined,
): Promise<boolean> {
  const { schema } = layout;
  return db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await lockThread(tx, schema, threadId);
    const coverage = (await readHoldCoverage(tx, settings, { schema, layout, hasCatalog: true }, [threadId]))(threadId);
    const unrelated = await casesBefore(tx, schema, tombstone);
    const mayBeHeld = coverage.holds.length > 0 || coverage.undecided.some((hold) => !unrelated.includes(hold.case));
    if (mayBeHeld || (await readPause(tx))) return false;
    await lockTableDefinitions(tx, layout);
    await refuseUnsafeDeletes(tx, layout, settings.allowTriggers);
    await bypassGuard(tx);
    if ((await removeUnchanged(tx, layout, expected, deleteThreads)).length === 0) return false;
    await dropNotedLabels(tx, schema, threadId);
    if (later) await setStatuses(tx, schema, [{ threadId, status: "archived", generation: later.generation }]);
    await appendJournal(tx, author, [{ action: "erase-rows", thread: { schema, threadId }, note: BROUGHT_BACK }]);
    return true;
  });
}

/**
 * The cases whose holds on filters all stood at the first erasure, and so did not cover the thread. It may have lost the
 * labels that showed this, with its archives.
 */
async function casesBefore(sql: Sql, schema: string, { erasedAt }: Tombstone): Promise<string[]> {
  const holds = await readFilterHolds(sql, schema);
  const later = casesOf(holds.filter(({ placedAt }) => placedAt >= erasedAt));
  return casesOf(holds).filter((name) => !later.includes(name));
}

/** Objects that wait for an Object Lock to end get a notice, and do not fail the rebuild. */
function reportReceipt({ report }: Rebuild, { outcome, problem, schema, threadId, destroyed }: Receipt): void {
  if (!problem) return;
  if (outcome === "pending" && (threadId === null || destroyed.rows > 0))
    addNotice(report, `An erasure is not finished. ${problem.cliMessage ?? problem.message}`);
  else addProblem(report, { ...problem, ...(schema !== null && threadId !== null && { schema, threadId }) });
}

function nameOf(schema: string, threadId: string): string {
  return `${quoted(threadId)} in schema ${quoted(schema)}`;
}
