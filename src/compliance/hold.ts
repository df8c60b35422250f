import { isDeepStrictEqual } from "node:util";
import { chunksOf } from "../base/collections.js";
import { NotFoundError, RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { readErasureRequests, readTombstones } from "../catalog/erasures.js";
import {
  type FilterHold,
  type Hold,
  type HoldFilter,
  holdPages,
  insertFilterHold,
  markHoldsReleased,
  type NewHold,
  readFilterHolds,
  readThreadHolds,
  type ThreadHold,
} from "../catalog/holds.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { addLabelKeys } from "../catalog/labels.js";
import { waitForCommits } from "../catalog/locks.js";
import { knownSchemas, readThreads } from "../catalog/threads.js";
import { findLayout, readLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { idsBySchema, openSource, threadNameKey } from "../core/find-threads.js";
import { readHoldCoverage } from "../core/hold-coverage.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { publishJournal, requireReason } from "../core/journal.js";
import { findUnknownKey, requireKnownKeys } from "../core/labels.js";
import { addUnfinishedThread, failed, noUnfinishedThreads, type UnfinishedThreads } from "../core/outcomes.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { noSuchThread } from "../core/read-archive.js";
import { labelArchives, type ReindexReport, recordListedForLive } from "../core/reindex.js";
import {
  checkSelection,
  isNarrowed,
  openSources,
  requireSelection,
  resolveThreads,
  type Selection,
  schemaEntries,
  type UnlabelledCount,
} from "../core/select.js";
import { matchesPattern } from "../settings/patterns.js";
import { cleanWhere, type Where } from "../settings/where.js";
import { threadDigest } from "../store/layout.js";
import { copyLiveThreads, holdEntry, holdFilterMatches, holdThreads, publishHolds } from "./held-threads.js";

/**
 * `where` alone names a filter, which also covers future threads. With any other condition, the threads that match now
 * are held.
 */
export interface HoldRequest extends Selection {
  case: string;
  reason: string;
}

export interface HoldReport extends UnfinishedThreads, UnlabelledCount {
  case: string;
  /** Threads that this case holds through this request, whether or not it did before. */
  held: number;
  /** Of those, the live ones, of which the store now has a verified copy. */
  copied: number;
  /** Of those, the ones whose erasure had begun: only what it had not yet destroyed is kept. */
  partlyErased: number;
  filter: Record<string, string> | null;
}

export interface ReleaseReport extends UnfinishedThreads {
  case: string;
  released: number;
  /** Of those, the threads that another hold still covers. */
  stillHeld: number;
  /** Of the others, the ones whose erasure was waiting. */
  erasuresFreed: number;
}

const THREADS_PER_QUERY = 1000;

type HoldFields = Omit<NewHold, "schema">;

/** Places a legal hold. When this returns, the store knows of it too. Safe to repeat. */
export async function placeHold(context: Context, request: HoldRequest): Promise<HoldReport> {
  const selection = checkRequest(request);
  await claimStore(context);
  const fields = { case: request.case, reason: request.reason, placedBy: context.author.actor, filterId: null };
  const filter = filterOf(selection);
  const report: HoldReport = {
    case: request.case,
    held: 0,
    copied: 0,
    partlyErased: 0,
    unlabelled: 0,
    filter,
    ...noUnfinishedThreads(),
  };
  const held = await (filter
    ? placeFilterHold(context, selection, filter, fields, report)
    : placeThreadHolds(context, selection, fields, report));
  report.held = held.length;
  await publishHolds(context);

  for (const [schema, threadIds] of idsBySchema(held)) {
    const layout = await findLayout(context.db, schema);
    for (const outcome of layout ? await copyLiveThreads(context, layout, threadIds) : []) {
      if (outcome.result === "failed") addUnfinishedThread(report, schema, outcome);
      else report.copied++;
    }
  }
  await publishHolds(context);
  await publishJournal(context);
  return report;
}

/** Releases one case's hold. Other cases' holds on the same threads stay. */
export async function releaseHold(context: Context, request: HoldRequest): Promise<ReleaseReport> {
  const { db, author } = context;
  const selection = checkRequest(request);
  await requireCatalog(context);
  await claimStore(context);
  const report: ReleaseReport = {
    case: request.case,
    released: 0,
    stillHeld: 0,
    erasuresFreed: 0,
    ...noUnfinishedThreads(),
  };
  // The store is updated even if there is nothing to release, so that running a killed release again finishes it.
  try {
    const holds = await findHoldsToRelease(context, selection, request.case, report);
    const released = await db.transaction(async (tx) => {
      const pages: Hold[][] = [];
      for (const some of chunksOf(holds, THREADS_PER_QUERY))
        pages.push(
          await markHoldsReleased(
            tx,
            some.map(({ id }) => id),
          ),
        );
      const all = pages.flat();
      const first = all.find(({ filter }) => filter);
      const entries = all.map((hold) =>
        holdEntry("release", hold, hold.filterId ? undefined : request.reason, hold.filter !== null && hold !== first),
      );
      for (const some of chunksOf(entries, THREADS_PER_QUERY))
        await appendJournal(tx, { ...author, case: request.case }, some);
      return all.flatMap(({ schema, threadId }) => (threadId === null ? [] : { schema, threadId }));
    });
    const waiting = new Set((await readErasureRequests(db)).map(threadNameKey));
    for (const [schema, threadIds] of pagesBySchema(released)) {
      const source = await openSource(context, schema);
      const holdCoverageOf = await db.transaction((tx) => readHoldCoverage(tx, context.settings, source, threadIds), {
        snapshot: true,
      });
      const free = threadIds.filter((id) => holdCoverageOf(id).holds.length === 0);
      report.released += threadIds.length;
      report.stillHeld += threadIds.length - free.length;
      report.erasuresFreed += free.filter((threadId) => waiting.has(threadNameKey({ schema, threadId }))).length;
    }
    return report;
  } finally {
    await publishHolds(context);
  }
}

/** The holds in force. A filter comes with one entry for each thread that it has been seen to match. */
export async function* listHolds(context: Context, filter: HoldFilter = {}): AsyncGenerator<Hold> {
  await requireCatalog(context);
  const { schemas, threadIds } = filter;
  const named = threadIds ? (await resolveThreads(context, { schemas, threadIds }, { everywhere: true })).threads : [];
  const allSpellings = threadIds && [...new Set([...threadIds, ...named.map(({ threadId }) => threadId)])].sort();
  for (const some of allSpellings ? chunksOf(allSpellings, THREADS_PER_QUERY) : [undefined]) {
    for await (const page of holdPages(context.db, { ...filter, threadIds: some, where: cleanWhere(filter.where) }))
      yield* page;
  }
  // A thread that has only now come to match a filter is held by it all the same.
  for (const [schema, ids] of pagesBySchema(named)) {
    const source = await openSource(context, schema);
    const holdCoverageOf = await context.db.transaction((tx) => readHoldCoverage(tx, context.settings, source, ids), {
      snapshot: true,
    });
    for (const threadId of ids) {
      const filters = holdCoverageOf(threadId).holds.filter(
        (hold) => hold.filter && hold.case === (filter.case ?? hold.case) && !filter.where,
      );
      for (const hold of filters) yield { ...hold, schema, threadId, filter: null, filterId: hold.id };
    }
  }
}

/** The threads' ids by schema, each once, and few enough at a time for one query. */
function pagesBySchema(threads: ThreadName[]): [schema: string, threadIds: string[]][] {
  return idsBySchema(threads).flatMap(([schema, ids]) =>
    [...chunksOf([...new Set(ids)], THREADS_PER_QUERY)].map((page): [string, string[]] => [schema, page]),
  );
}

function checkRequest(request: HoldRequest): Selection {
  requireReason({ case: request.case, reason: request.reason });
  requireSelection(request);
  return checkSelection(request);
}

function filterOf(selection: Selection): Where | null {
  return isNarrowed(selection) ? null : (selection.where ?? null);
}

/** One hold for each entry of `schemas`, so that a pattern also covers schemas that do not exist yet. */
async function placeFilterHold(
  context: Context,
  selection: Selection,
  filter: Where,
  fields: HoldFields,
  report: HoldReport,
): Promise<ThreadName[]> {
  const { db, author } = context;
  const keys = Object.keys(filter);
  const sources = await openSources(context, selection);
  // `readLayout` throws for a misspelt schema, on which the hold would be acknowledged and hold nothing.
  const known = await knownSchemas(db);
  for (const { schema, layout } of sources) if (!layout && !known.includes(schema)) await readLayout(db, schema);

  const indexArchives = (): Promise<ReindexReport> =>
    labelArchives(context, { schemas: sources.map(({ schema }) => schema), lacking: keys }, keys);
  // Reading every archive can take hours, so the hold comes first unless only they can show that the key exists.
  const indexed = (await findUnknownKey(context, sources, keys)) === undefined ? undefined : await indexArchives();
  if (indexed?.failed === 0) await requireKnownKeys(context, sources, keys);
  await db.transaction(async (tx) => {
    const holds: FilterHold[] = [];
    for (const schema of schemaEntries(context, selection))
      holds.push(...(await insertFilterHold(tx, { ...fields, schema }, filter)));
    await addLabelKeys(tx, keys);
    await appendJournal(
      tx,
      { ...author, case: fields.case },
      holds.map((hold, at) => holdEntry("hold", hold, hold.reason, at > 0)),
    );
  });
  // Any delete that begins from now on sees the filter. This waits for those that checked the holds before it.
  await waitForCommits(db);
  await publishHolds(context);

  // An archive that cannot be read now counts as held until it can.
  for (const { schema, threadId, ...problem } of (indexed ?? (await indexArchives())).failures) {
    addUnfinishedThread(report, schema, { result: "failed", threadId, problem });
  }
  const held: ThreadName[] = [];
  for (const source of sources) {
    const { schema } = source;
    const hold = (await readFilterHolds(db, schema)).find(
      (candidate) => candidate.case === fields.case && isDeepStrictEqual(candidate.filter, { ...filter }),
    );
    if (!hold) continue;
    await recordListedForLive(context, source);
    const { threadIds, unlabelled } = await holdFilterMatches(context, [hold], schema);
    for (const threadId of threadIds) held.push({ schema, threadId });
    report.unlabelled += unlabelled;
  }
  return held;
}

/** Holds the chosen threads that exist, and reports the others: a misspelt id must not pass for a held thread. */
async function placeThreadHolds(
  context: Context,
  selection: Selection,
  fields: HoldFields,
  report: HoldReport,
): Promise<ThreadName[]> {
  const { salt } = await requireStoreIdentity(context);
  const { threads, unknown, unlabelled } = await resolveThreads(context, selection, { everywhere: true });
  const held: ThreadName[] = [];
  for (const [schema, threadIds] of idsBySchema(threads)) {
    const layout = await findLayout(context.db, schema);
    await holdThreads(context, { ...fields, schema }, threadIds, async (sql, ids) => {
      const live = layout ? await threadsWithRows(sql, layout, ids) : new Set();
      const recordOf = await readThreads(sql, schema, ids);
      const tombstones = await readTombstones(
        sql,
        ids.map((id) => threadDigest(salt, schema, id)),
      );
      return ids.filter((threadId) => {
        const partlyErased = tombstones.get(threadDigest(salt, schema, threadId))?.finishedAt === null;
        const exists = partlyErased || live.has(threadId) || recordOf(threadId).newestGeneration > 0;
        (exists ? held : unknown).push({ schema, threadId });
        report.partlyErased += Number(partlyErased);
        return exists;
      });
    });
  }
  for (const { schema, threadId } of unknown)
    addUnfinishedThread(report, schema, failed(threadId, noSuchThread(schema, threadId)));
  report.unlabelled = unlabelled;
  return held;
}

async function findHoldsToRelease(
  context: Context,
  selection: Selection,
  caseName: string,
  report: UnfinishedThreads,
): Promise<Hold[]> {
  const ofCase = (hold: Hold): boolean => hold.case === caseName;
  const notHeld = (what: string): NotFoundError =>
    new NotFoundError(`Case ${quoted(caseName)} has no hold on ${what}`, { hint: "Run `coldthread hold list`." });
  const wanted = filterOf(selection);
  if (wanted) {
    const entries = schemaEntries(context, selection);
    const matching = (await readFilterHolds(context.db)).filter(
      (hold) =>
        ofCase(hold) &&
        isDeepStrictEqual(cleanWhere(hold.filter), { ...wanted }) &&
        entries.some((entry) => matchesPattern(entry, hold.schema)),
    );
    if (matching.length === 0) throw notHeld("that filter in these schemas");
    return matching;
  }

  const { threads, unknown } = await resolveThreads(context, selection, { everywhere: true });
  const holds: ThreadHold[] = [];
  for (const [schema, threadIds] of pagesBySchema(threads))
    holds.push(...(await readThreadHolds(context.db, schema, threadIds)).filter(ofCase));
  const direct = holds.filter(({ filterId }) => !filterId);
  const [covered, heldDirectly] = [new Set(holds.map(threadNameKey)), new Set(direct.map(({ threadId }) => threadId))];
  for (const thread of [...threads, ...unknown].filter(({ threadId }) => !heldDirectly.has(threadId))) {
    const id = quoted(thread.threadId);
    const byFilter = new RefusedError(`Case ${quoted(caseName)} holds thread ${id} through a filter`, {
      hint: "Release the filter, by its labels alone; the list of holds shows it.",
      cliHint: "Release the filter, with --where alone; `coldthread hold list` shows it.",
    });
    addUnfinishedThread(
      report,
      thread.schema,
      failed(thread.threadId, covered.has(threadNameKey(thread)) ? byFilter : notHeld(`thread ${id}`)),
    );
  }
  return direct;
}
