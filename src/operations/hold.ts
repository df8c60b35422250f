import { isDeepStrictEqual } from "node:util";
import { readErasureRequests, readTombstones } from "../catalog/erasures.js";
import {
  type Grounds,
  type Hold,
  type HoldFilter,
  holdPages,
  insertFilterHold,
  markReleased,
  readFilterHolds,
  readThreadHolds,
} from "../catalog/holds.js";
import { appendJournal } from "../catalog/journal.js";
import { outwaitCommits } from "../catalog/locks.js";
import { knownSchemas, readThreads } from "../catalog/threads.js";
import { readLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/presence.js";
import { type Sql, storable } from "../db/sql.js";
import { NotFoundError, RefusedError } from "../errors.js";
import { threadDigest } from "../store/object-names.js";
import { quoted } from "../text.js";
import type { Context } from "./context.js";
import { copyLiveThreads } from "./holding/copies.js";
import { holdEntry, holdMatches, holdThreads } from "./holding/place.js";
import { publishHolds } from "./holding/stored.js";
import { init, requireCatalog } from "./init.js";
import { requireGrounds } from "./journal/grounds.js";
import { publishJournal } from "./journal/publish.js";
import { noSuchThread } from "./reading/chain.js";
import type { Source } from "./reading/gather-rows.js";
import { chooseThreads, requireSelection, type Selection } from "./reading/selected-threads.js";
import { openSource } from "./reading/source.js";
import { reindex } from "./reindex.js";
import { addShortfall, failed, noShortfall, type Shortfall } from "./results/outcomes.js";
import { storeIdentity } from "./storage/ownership.js";

/** `where` alone names a filter, which also covers future threads. With ids, it narrows them. */
export interface HoldRequest extends Selection {
  case: string;
  reason: string;
}

export interface HoldReport extends Shortfall {
  case: string;
  /** Threads that this case holds through this request, whether or not it did before. */
  held: number;
  /** Of those, the live ones, of which the store now has a verified copy. */
  copied: number;
  /** Of those, the ones whose erasure had begun: only what it had not yet destroyed is kept. */
  partlyErased: number;
  filter: Record<string, string> | null;
}

export interface ReleaseReport extends Shortfall {
  case: string;
  released: number;
  /** Of those, the threads that another hold still covers. */
  stillHeld: number;
  /** Of the others, the ones whose erasure was waiting. */
  erasuresFreed: number;
}

/** Places a legal hold. When this returns, the store knows of it too. Safe to repeat. */
export async function placeHold(context: Context, request: HoldRequest): Promise<HoldReport> {
  const { schema = context.settings.schema, where } = request;
  checkRequest(request);
  await init(context);
  const source = await openSource(context, schema);
  const grounds: Grounds = {
    schema,
    case: request.case,
    reason: request.reason,
    placedBy: context.author.actor,
    filterId: null,
  };
  const filter = request.threadIds ? null : (where ?? null);
  // On a misspelt schema it would be acknowledged, and hold nothing.
  if (filter && !source.layout && !(await knownSchemas(context.db)).includes(schema))
    await readLayout(context.db, schema);
  const report: HoldReport = { case: request.case, held: 0, copied: 0, partlyErased: 0, filter, ...noShortfall() };
  const threadIds = filter
    ? await holdFilter(context, grounds, filter, report)
    : await holdNamed(context, source, grounds, await chooseThreads(context, source, request), report);
  report.held = threadIds.length;
  await publishHolds(context);
  for (const outcome of source.layout ? await copyLiveThreads(context, source.layout, threadIds) : []) {
    if (outcome.result === "failed") addShortfall(report, schema, outcome);
    else report.copied++;
  }
  await publishHolds(context);
  await publishJournal(context);
  return report;
}

/** Releases one case's hold. Other cases' holds on the same threads stay. */
export async function releaseHold(context: Context, request: HoldRequest): Promise<ReleaseReport> {
  const { db, author, settings } = context;
  const { schema = settings.schema, reason } = request;
  checkRequest(request);
  await requireCatalog(context);
  await init(context);
  const report: ReleaseReport = { case: request.case, released: 0, stillHeld: 0, erasuresFreed: 0, ...noShortfall() };
  // Also when there turns out to be nothing to release: a release that was killed is finished by running it again.
  try {
    const holds = await holdsToRelease(context, schema, request, report);
    const released = await db.transaction(async (tx) => {
      const all = await markReleased(
        tx,
        holds.map(({ id }) => id),
      );
      const entries = all.map((hold) => holdEntry("release", hold, hold.filterId ? undefined : reason));
      await appendJournal(tx, { ...author, case: request.case }, entries);
      return new Set(all.flatMap(({ threadId }) => threadId ?? []));
    });
    const stillHeld = new Set((await readThreadHolds(db, schema, [...released])).map(({ threadId }) => threadId));
    const waiting = (await readErasureRequests(db)).filter((erasure) => erasure.schema === schema);
    report.released = released.size;
    report.stillHeld = stillHeld.size;
    report.erasuresFreed = waiting.filter(({ threadId }) => released.has(threadId) && !stillHeld.has(threadId)).length;
    return report;
  } finally {
    await publishHolds(context);
  }
}

/** The holds in force. A filter comes with one entry for each thread that it has been seen to match. */
export async function* listHolds(context: Context, filter: HoldFilter = {}): AsyncGenerator<Hold> {
  await requireCatalog(context);
  for await (const page of holdPages(context.db, filter)) yield* page;
}

function checkRequest(request: HoldRequest): void {
  requireGrounds({ "--case": request.case, "--reason": request.reason });
  requireSelection(request);
}

async function holdFilter(
  context: Context,
  grounds: Grounds,
  filter: Record<string, string>,
  report: Shortfall,
): Promise<string[]> {
  const { db, author } = context;
  await db.transaction(async (tx) => {
    const entries = (await insertFilterHold(tx, grounds, filter)).map((hold) => holdEntry("hold", hold, hold.reason));
    await appendJournal(tx, { ...author, case: grounds.case }, entries);
  });
  // Whatever destroys from now on sees the filter. This waits for what had already looked.
  await outwaitCommits(db);
  await publishHolds(context);
  // An archive that cannot be indexed now counts as held until it can.
  for (const { schema, threadId, ...problem } of (await reindex(context, { keys: Object.keys(filter) })).failures) {
    addShortfall(report, schema, { result: "failed", threadId, problem });
  }
  const threadIds = new Set<string>();
  for (const hold of await readFilterHolds(db, grounds.schema)) {
    if (hold.case !== grounds.case || !isDeepStrictEqual(hold.filter, { ...filter })) continue;
    for (const id of (await holdMatches(context, hold)).threadIds) threadIds.add(id);
  }
  return [...threadIds];
}

/** A misspelt id must not pass for a held thread. */
async function holdNamed(
  context: Context,
  { schema, layout }: Source,
  grounds: Grounds,
  threadIds: string[],
  report: HoldReport,
): Promise<string[]> {
  const { salt } = await storeIdentity(context);
  const held = new Set<string>();
  const existing = async (sql: Sql, ids: string[]): Promise<string[]> => {
    const live = layout ? await threadsWithRows(sql, layout, ids) : new Set();
    const recordOf = await readThreads(sql, schema, ids);
    const tombstones = await readTombstones(
      sql,
      ids.map((id) => threadDigest(salt, schema, id)),
    );
    for (const id of ids) {
      const partlyErased = tombstones.get(threadDigest(salt, schema, id))?.finishedAt === null;
      if (partlyErased || live.has(id) || recordOf(id).newestGeneration > 0) held.add(id);
      report.partlyErased += Number(partlyErased);
    }
    return ids.filter((id) => held.has(id));
  };
  await holdThreads(context, grounds, storable(threadIds), existing);
  for (const id of threadIds) if (!held.has(id)) addShortfall(report, schema, failed(id, noSuchThread(schema, id)));
  return [...held];
}

async function holdsToRelease(
  context: Context,
  schema: string,
  request: HoldRequest,
  report: Shortfall,
): Promise<Hold[]> {
  const ofCase = (hold: Hold): boolean => hold.case === request.case;
  const notHeld = (what: string): NotFoundError =>
    new NotFoundError(`Case ${quoted(request.case)} has no hold on ${what}`, { hint: "Run `coldthread hold list`." });
  if (!request.threadIds) {
    const filters = (await readFilterHolds(context.db, schema)).filter(ofCase);
    const same = filters.filter(({ filter }) => isDeepStrictEqual(filter, { ...request.where }));
    if (same.length === 0) throw notHeld("that filter");
    return same;
  }
  const threadIds = await chooseThreads(context, await openSource(context, schema), request);
  const holds = (await readThreadHolds(context.db, schema, storable(threadIds))).filter(ofCase);
  const direct = holds.filter(({ filterId }) => !filterId);
  const [covered, own] = [
    new Set(holds.map(({ threadId }) => threadId)),
    new Set(direct.map(({ threadId }) => threadId)),
  ];
  for (const id of threadIds.filter((id) => !own.has(id))) {
    const byFilter = new RefusedError(`Case ${quoted(request.case)} holds thread ${quoted(id)} through a filter`, {
      hint: "Release the filter, with --where alone; `coldthread hold list` shows it.",
    });
    addShortfall(report, schema, failed(id, covered.has(id) ? byFilter : notHeld(`thread ${quoted(id)}`)));
  }
  return direct;
}
