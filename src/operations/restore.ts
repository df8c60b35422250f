import pLimit from "p-limit";
import type { ThreadName } from "../catalog/journal-names.js";
import { archivePages, newestArchive } from "../catalog/listing.js";
import { readThreads } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/presence.js";
import { chunksOf } from "../chunks.js";
import { Database } from "../db/database.js";
import { UsageError } from "../errors.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";
import { restoreBatch, restoreBatches } from "./restoring/restore-batch.js";
import { type Restored, restoreThread } from "./restoring/restore-thread.js";
import { stopsEveryThread } from "./results/outage.js";
import {
  addShortfall,
  type Failed,
  failed,
  noShortfall,
  type Shortfall,
  type Skipped,
  skipped,
  type Watch,
} from "./results/outcomes.js";
import { chooseThreads } from "./selection/choose.js";
import { bySchema } from "./selection/ids.js";
import type { LabelCoverage, Selection } from "./selection/select.js";
import { checkSelection, isNarrowed, openSelection, selectedPages } from "./selection/select.js";

/** Plain JSON, so that it can wait in a queue. */
export interface RestoreRequest extends Selection {
  /** Every archived thread but the forgotten ones. Labels or a period alone narrow that. */
  all?: boolean;
  generation?: number;
  toUrl?: string;
  toSchema?: string;
  as?: string;
  /** Also brings back chats that their users deleted. */
  evenIfForgotten?: boolean;
}

export interface RestoreReport extends Shortfall, LabelCoverage {
  restored: number;
  /** Of those restored, the ones in which a turn had already run without its history. */
  damaged: number;
  rows: number;
  sourceBytes: number;
}

const PAGE = 1000;

/** Restores threads, each whole or not at all. One that fails does not stop the rest. */
export async function restore(context: Context, request: RestoreRequest, watch: Watch = {}): Promise<RestoreReport> {
  const { settings } = context;
  const { generation } = request;
  checkRestoreRequest(request);
  await Promise.all([requireCatalog(context), context.store()]);
  const remote = request.toUrl && request.toUrl !== settings.databaseUrl;
  const db = remote ? new Database({ databaseUrl: request.toUrl }, settings.limits) : undefined;
  const report: RestoreReport = { restored: 0, ...noShortfall(), unlabelled: 0, damaged: 0, rows: 0, sourceBytes: 0 };
  try {
    await db?.query("select");
    const chosen = await choose(context, request, report);
    const total = chosen.length;
    const cause = request.evenIfForgotten ? "even if forgotten" : request.threadIds ? "asked" : "among others";
    let fatal = false;
    const groups = bySchema(chosen);
    if (request.toSchema !== undefined && groups.length > 1) {
      throw new UsageError("The threads are in several schemas, and their ids could collide in one", {
        hint: "Restore one schema at a time.",
      });
    }
    for (const [schema, threadIds] of groups) {
      const { toSchema = schema } = request;
      const elsewhere = (threadId: string): boolean =>
        db !== undefined || toSchema !== schema || (request.as ?? threadId) !== threadId;
      const note = (outcome: Restored | Skipped | Failed): void => {
        addOutcome(report, schema, outcome);
        watch.onProgress?.({
          done: report.restored + report.skipped + report.failed,
          total,
          bytes: report.sourceBytes,
        });
      };
      const restoreOne = async (threadId: string): Promise<void> => {
        if (fatal || watch.signal?.aborted) return;
        const to = elsewhere(threadId) ? { db, schema: toSchema, threadId: request.as ?? threadId } : undefined;
        await restoreThread(context, { schema, threadId, generation, cause, to }).then(note, async (error: unknown) => {
          note(failed(threadId, error));
          fatal ||= await stopsEveryThread(context, error);
        });
      };

      const inPlace = !db && toSchema === schema;
      for (const page of await pagesOf(context, schema, threadIds, inPlace)) {
        if (fatal || watch.signal?.aborted) break;
        const left = new Set(page);
        if (inPlace && !request.threadIds)
          for (const id of await alreadyLive(context, schema, page))
            if (left.delete(id)) note(skipped(id, "it is already live"));
        const batches = page.length > 1 && !page.some(elsewhere) ? await restoreBatches(context, schema, page) : [];
        await pLimit(settings.limits.concurrency).map(batches, async (batch) => {
          for (const outcome of watch.signal?.aborted ? [] : await restoreBatch(context, schema, batch)) {
            left.delete(outcome.threadId);
            note(outcome);
          }
        });
        await pLimit(2 * settings.limits.concurrency).map(left, restoreOne);
      }
    }
    return report;
  } finally {
    await db?.close();
  }
}

function addOutcome(report: RestoreReport, schema: string, outcome: Restored | Skipped | Failed): void {
  if (outcome.result !== "restored") {
    addShortfall(report, schema, outcome);
    return;
  }
  report.restored++;
  report.damaged += Number(outcome.damagedTurn);
  report.rows += outcome.rows;
  report.sourceBytes += outcome.sourceBytes;
}

export function checkRestoreRequest(request: RestoreRequest): void {
  const { all, generation, as, toSchema, toUrl } = request;
  const { threadIds, where, since, until } = checkSelection(request);
  const refuse = (message: string, hint: string): never => {
    throw new UsageError(message, { hint });
  };
  if (all && threadIds) refuse("--all cannot be combined with thread ids", "Give one or the other.");
  if (!all && !threadIds && !where && !since && !until)
    refuse("No thread was named", "Give thread ids, --threads-from, --where or --all.");
  if ((as !== undefined || generation !== undefined) && threadIds?.length !== 1) {
    refuse("--as and --generation apply to a single thread", "Name exactly one.");
  }
  if (as === "" || as?.includes("\0")) refuse("--as needs a thread id", "Give the id that the copy is to have.");
  if (toSchema !== undefined && (toSchema === "" || Buffer.byteLength(toSchema) > 63 || toSchema === "coldthread")) {
    refuse("--to-schema needs a name of 1 to 63 bytes, other than coldthread", "Choose another name.");
  }
  if (toUrl !== undefined && !/^postgres(ql)?:\/\//i.test(toUrl)) {
    refuse("--to-url is not a Postgres URL", "Write it as postgres://user:password@host:5432/database.");
  }
}

/** Named threads as given. Otherwise those that have an archive; with no condition the catalog alone knows them. */
async function choose(context: Context, request: RestoreRequest, coverage: LabelCoverage): Promise<ThreadName[]> {
  const selection = checkSelection(request);
  if (selection.threadIds) {
    const { threads, unknown, unlabelled } = await chooseThreads(context, selection);
    coverage.unlabelled = unlabelled;
    return [...threads, ...unknown];
  }
  const chosen: ThreadName[] = [];
  const parts = await openSelection(context, selection);
  const pages =
    selection.where || isNarrowed(selection)
      ? selectedPages(context, parts, coverage)
      : archivePages(context.db, { schemas: parts.map(({ source }) => source.schema), current: true });
  for await (const page of pages)
    for (const { schema, threadId, generation } of page) if (generation !== null) chosen.push({ schema, threadId });
  return chosen;
}

/** Missing tables are made from the first archive, and the newest is the likeliest to have every column. */
async function pagesOf({ db }: Context, schema: string, threadIds: string[], inPlace: boolean): Promise<string[][]> {
  if (threadIds.length === 1 || (inPlace && (await findLayout(db, schema)))) return [...chunksOf(threadIds, PAGE)];
  const newest = await newestArchive(db, {
    schemas: [schema],
    threadIds,
    current: true,
    statuses: ["live", "archived", "trimmed"],
  });
  return [
    ...(newest ? [[newest.threadId]] : []),
    ...chunksOf(
      threadIds.filter((id) => id !== newest?.threadId),
      PAGE,
    ),
  ];
}

async function alreadyLive({ db }: Context, schema: string, threadIds: string[]): Promise<Set<string>> {
  const [layout, recordOf] = [await findLayout(db, schema), await readThreads(db, schema, threadIds)];
  const live = threadIds.filter((id) => recordOf(id).status === "live");
  return layout && live.length > 0 ? db.transaction((tx) => threadsWithRows(tx, layout, live)) : new Set();
}
