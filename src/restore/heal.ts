import { toProblem } from "../base/errors.js";
import { readCurrentArchives } from "../catalog/archives.js";
import { hasArchivedOrTrimmedThreads, readThreads, type ThreadStatus } from "../catalog/threads.js";
import { findLayout, type Layout } from "../checkpoints/layout.js";
import { threadsContinuingArchive } from "../checkpoints/lineage.js";
import { threadsWithHead, threadsWithRows } from "../checkpoints/scan.js";
import { threadsNeedingTrimmedHistory } from "../checkpoints/trim.js";
import type { Context } from "../core/context.js";
import { resolveSchemas, threadIdPages } from "../core/find-threads.js";
import { requireCatalog } from "../core/init.js";
import { MAX_LISTED } from "../core/outcomes.js";
import type { Sql } from "../db/database.js";
import { idTaken } from "./load.js";
import { restoreThread } from "./restore-thread.js";

export interface HealReport {
  healed: number;
  /** Of those healed, the ones in which a turn had already run without its history. */
  damaged: number;
  /** Threads whose live rows are a different conversation, or could not be healed for another reason. */
  unhealed: number;
  healProblems: { schema: string; threadId: string; message: string; cliMessage?: string }[];
}

interface HealRequest {
  schemas?: string[] | undefined;
  threadIds?: string[] | undefined;
}

export function emptyHealReport(): HealReport {
  return { healed: 0, damaged: 0, unhealed: 0, healProblems: [] };
}

/** Puts archived rows back under live rows that continue them: those of a run that was in flight during a delete. */
export async function heal(context: Context, request: HealRequest = {}, signal?: AbortSignal): Promise<HealReport> {
  await requireCatalog(context);
  const report = emptyHealReport();
  await healInto(context, request, report, signal);
  return report;
}

/** As `heal`, adding to a report that the caller has, such as a sweep's. */
export async function healInto(
  context: Context,
  request: HealRequest,
  report: HealReport,
  signal?: AbortSignal,
): Promise<void> {
  const { db } = context;
  for (const schema of await resolveSchemas(context, request.schemas)) {
    const layout = (await hasArchivedOrTrimmedThreads(db, schema)) && (await findLayout(db, schema));
    if (!layout) continue;
    for await (const { ids } of threadIdPages(db, { layouts: [layout], threadIds: request.threadIds })) {
      const { continued, replaced } = await db.transaction((tx) => findThreadsToHeal(tx, layout, ids), {
        snapshot: true,
      });
      for (const threadId of replaced) addUnhealed(report, schema, threadId, idTaken({ schema, threadId }));
      for (const threadId of continued) if (!signal?.aborted) await healThread(context, report, schema, threadId);
      if (signal?.aborted) return;
    }
  }
}

/**
 * Of the archived and trimmed threads that were written to: those whose rows continue their archive, and those whose id
 * now has a different conversation.
 */
export async function findThreadsToHeal(
  sql: Sql,
  layout: Layout,
  ids: string[],
): Promise<{ continued: string[]; replaced: string[] }> {
  const recordOf = await readThreads(sql, layout.schema, ids);
  const withStatus = (status: ThreadStatus): string[] => ids.filter((id) => recordOf(id).status === status);
  const withRows = [...(await threadsWithRows(sql, layout, withStatus("archived")))];
  const archives = await readCurrentArchives(sql, layout.schema, withRows);
  const continuing = await threadsContinuingArchive(sql, layout, [...archives.values()]);
  const needingHistory = await threadsNeedingTrimmedHistory(sql, layout, withStatus("trimmed"));
  // Without its archive's head a thread has been pruned or deleted by the application, which healing must not undo.
  const trimmed = await readCurrentArchives(sql, layout.schema, [...needingHistory]);
  const forked = await threadsWithHead(sql, layout, [...trimmed.values()]);
  return { continued: [...continuing, ...forked], replaced: withRows.filter((id) => !continuing.has(id)) };
}

async function healThread(context: Context, report: HealReport, schema: string, threadId: string): Promise<void> {
  try {
    const outcome = await restoreThread(context, { schema, threadId, cause: "heal" });
    if (outcome.result !== "restored") return;
    report.healed++;
    if (!outcome.damagedTurn) return;
    report.damaged++;
    addHealProblem(report, {
      schema,
      threadId,
      message: "Healed, but damaged: a turn had already run without its history.",
    });
  } catch (error) {
    addUnhealed(report, schema, threadId, error);
  }
}

function addUnhealed(report: HealReport, schema: string, threadId: string, error: unknown): void {
  report.unhealed++;
  const { message, cliMessage } = toProblem(error);
  addHealProblem(report, { schema, threadId, message, ...(cliMessage && { cliMessage }) });
}

function addHealProblem({ healProblems }: HealReport, problem: HealReport["healProblems"][number]): void {
  if (healProblems.length < MAX_LISTED) healProblems.push(problem);
}
