import pLimit from "p-limit";
import type { ArchiveRecord } from "../catalog/archives.js";
import { readFilterHolds } from "../catalog/holds.js";
import { dropIntents } from "../catalog/intents.js";
import { appendJournal } from "../catalog/journal.js";
import { shareGlobalLock, tryLockThreads } from "../catalog/locks.js";
import { refuseIfPaused } from "../catalog/pause.js";
import { threadsPastRetention } from "../catalog/retention.js";
import { deleteThreads, lockDefinitions, removeUnchanged } from "../checkpoints/delete.js";
import type { Fingerprint } from "../checkpoints/fingerprint.js";
import { fingerprintThreads } from "../checkpoints/fingerprint.js";
import { refuseHazards } from "../checkpoints/hazards.js";
import type { Layout } from "../checkpoints/layout.js";
import { findLayout } from "../checkpoints/layout.js";
import type { Sql } from "../db/sql.js";
import type { ExpiryVerdict } from "../policy/expiry.js";
import { ruleKeys } from "../policy/labels.js";
import type { Settings } from "../settings/settings.js";
import type { Context } from "./context.js";
import { erasePending } from "./erase.js";
import type { Receipt } from "./erasing/receipt.js";
import { type JudgedThread, judgeArchives } from "./expiring/judge-archives.js";
import { retire } from "./expiring/retire.js";
import { markForgotten } from "./forget.js";
import { claimStore, requireCatalog } from "./init.js";
import { recordPolicy } from "./journal/policy.js";
import { publishJournal } from "./journal/publish.js";
import { labelArchives } from "./reindex.js";
import { addShortfall, failed, noShortfall, type Shortfall, skipped } from "./results/outcomes.js";
import { keysOfFilters } from "./rules/judge.js";
import { schemasOf } from "./schemas.js";

export interface ExpireReport extends Shortfall {
  dryRun: boolean;
  thenDelete: boolean;
  /** Archives that are past their date and that nothing protects. */
  due: number;
  dueBytes: number;
  /** Of those, the ones destroyed. */
  expired: number;
  /** Threads whose newest state, left in Postgres by a trim, goes with those archives. */
  newestStates: number;
  /** Archives past their date that stay, by cause. */
  kept: Record<"held" | "grace" | "continued", number>;
  /** Of those held, the ones that have no value for a key of a filter hold, or could not be read for a key of a rule. */
  unlabelled: number;
  /** Erasures that were waiting: carried out (or ready to be, in a dry run), and still blocked. */
  erasures: { done: number; pending: number };
}

export interface ExpireOptions {
  dryRun?: boolean | undefined;
  signal?: AbortSignal | undefined;
  /** Hears of each archive that is past its date. */
  onArchive?: (archive: ArchiveRecord & { verdict: ExpiryVerdict }) => Promise<void>;
}

const OBJECTS_AT_ONCE = 16;

/** Destroys archives that are past their date, if `retention.thenDelete` is set, and takes up pending erasures. */
export async function expire(context: Context, options: ExpireOptions = {}): Promise<ExpireReport> {
  const { db, settings } = context;
  const { dryRun = false, signal } = options;
  const { thenDelete } = settings.retention;
  const destroying = thenDelete && !dryRun;
  const report: ExpireReport = {
    ...{
      dryRun,
      thenDelete,
      due: 0,
      dueBytes: 0,
      expired: 0,
      newestStates: 0,
      kept: { held: 0, grace: 0, continued: 0 },
    },
    ...{ unlabelled: 0, erasures: { done: 0, pending: 0 }, ...noShortfall() },
  };
  await requireCatalog(context);
  if (destroying) {
    await refuseIfPaused(db);
    await claimStore(context);
    await recordPolicy(context);
  }
  for await (const receipt of erasePending(context, dryRun, signal)) countErasure(report, receipt, settings.schema);
  for (const schema of await schemasOf(context)) {
    for await (const threadIds of threadsPastRetention(db, schema)) {
      if (signal?.aborted) return report;
      if (destroying) await readForRules(context, schema, threadIds);
      const threads = destroying
        ? await destroyDue(context, schema, threadIds, report)
        : await db.transaction((tx) => judgeArchives(tx, settings, schema, threadIds), { snapshot: true });
      report.newestStates += threads.filter(({ rowsGoToo }) => rowsGoToo).length;
      for (const { archives } of threads.filter(({ unlabelled }) => unlabelled))
        report.unlabelled += archives.filter(({ verdict }) => verdict === "held").length;
      for (const archive of threads.flatMap(({ archives }) => archives)) {
        if (archive.verdict === "retained") continue;
        if (archive.verdict !== "due") report.kept[archive.verdict]++;
        else {
          report.due++;
          report.dueBytes += archive.storedBytes;
        }
        await options.onArchive?.(archive);
      }
    }
  }
  return report;
}

/** An archive may hold a label that earns a longer period, or a hold, and that its record does not have yet. */
async function readForRules(context: Context, schema: string, threadIds: string[]): Promise<void> {
  const keys = [
    ...new Set([...ruleKeys(context.settings.policy), ...keysOfFilters(await readFilterHolds(context.db, schema))]),
  ];
  if (keys.length > 0)
    await labelArchives(context, { schemas: [schema], threadIds, lacking: keys }, keys, { skipDamaged: true });
}

/** The catalog lets go first, so it never points at an object that is gone. */
async function destroyDue(
  context: Context,
  schema: string,
  threadIds: string[],
  report: ExpireReport,
): Promise<JudgedThread[]> {
  const { db, settings, author } = context;
  const { threads, keys, forgotten } = await db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await refuseIfPaused(tx);
    const locked = await tryLockThreads(tx, schema, threadIds);
    for (const id of threadIds) if (!locked.has(id)) addShortfall(report, schema, skipped(id, "it is in use"));
    const layout = await findLayout(tx, schema);
    // Taken before the judgement, so that whatever is written from here on keeps its thread.
    const rows = layout ? await fingerprintThreads(tx, layout, [...locked]) : new Map<string, Fingerprint>();
    const judged = await judgeArchives(tx, settings, schema, [...locked]);
    const remnants = new Map(
      [...rows].filter(([id]) => judged.some(({ record, rowsGoToo }) => rowsGoToo && record.threadId === id)),
    );
    const removed = layout && remnants.size > 0 ? await removeRemnants(tx, settings, layout, remnants) : [];
    const stays = (id: string): boolean => remnants.has(id) && !removed.includes(id);
    for (const id of remnants.keys()) if (stays(id)) addShortfall(report, schema, skipped(id, "it is in use"));
    const threads = judged.filter(({ record }) => !stays(record.threadId));
    const retirements = threads.map(({ record, archives }) => ({
      record,
      going: archives.filter(({ verdict }) => verdict === "due"),
      staying: archives.filter(({ verdict }) => verdict !== "due"),
    }));
    const entries = retirements
      .flatMap(({ going }) => going)
      .map(({ threadId, generation, key, retainUntil }) => ({
        action: "expire",
        thread: { schema, threadId },
        details: { generation, key, retainUntil, ...(removed.includes(threadId) && { newestState: true }) },
      }));
    await appendJournal(tx, author, entries);
    return { threads, ...(await retire(tx, schema, retirements)) };
  });
  if (keys.length === 0) return threads;
  // Before the objects go, so that an old backup of the catalog can learn why they have.
  await publishJournal(context);
  for (const archive of forgotten) await markForgotten(context, archive);
  const errors = await removeObjects(context, keys);
  for (const { threadId, key, verdict } of threads.flatMap(({ archives }) => archives)) {
    if (errors.has(key)) addShortfall(report, schema, failed(threadId, errors.get(key)));
    else report.expired += Number(verdict === "due");
  }
  return threads;
}

async function removeRemnants(
  sql: Sql,
  settings: Settings,
  layout: Layout,
  expected: Map<string, Fingerprint>,
): Promise<string[]> {
  await lockDefinitions(sql, layout);
  await refuseHazards(sql, layout, settings.allowTriggers);
  return removeUnchanged(sql, layout, expected, deleteThreads);
}

/** Returns why each object that is left is. A later sweep's clean-up tries those again. */
async function removeObjects(context: Context, keys: string[]): Promise<Map<string, unknown>> {
  const store = await context.store();
  const errors = new Map<string, unknown>();
  await pLimit(OBJECTS_AT_ONCE).map(keys, (key) => store.remove(key).catch((error: unknown) => errors.set(key, error)));
  await dropIntents(
    context.db,
    keys.filter((key) => !errors.has(key)),
  );
  return errors;
}

function countErasure(report: ExpireReport, { outcome, problem, ...receipt }: Receipt, schema: string): void {
  if (!problem) report.erasures.done++;
  else report.erasures.pending++;
  if (outcome !== "failed" || !problem) return;
  addShortfall(report, receipt.schema ?? schema, {
    result: "failed",
    threadId: receipt.threadId ?? receipt.digest,
    problem,
  });
}
