// The step of a rebuild that takes out of Postgres again the deleted chats that a backup has brought back. An
// application with no wrapper would show them to their users.
import { groupBy } from "../base/collections.js";
import { fromProblem, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { readArchives, readCurrentArchives } from "../catalog/archives.js";
import { isRebuilding } from "../catalog/control.js";
import type { ThreadName } from "../catalog/journal.js";
import { knownSchemas, readThread } from "../catalog/threads.js";
import { findLayout, type Layout, readLayout } from "../checkpoints/layout.js";
import { readThreadStates } from "../checkpoints/state.js";
import { forgetWithoutErasing } from "../compliance/forget.js";
import { copyLiveThreads } from "../compliance/held-threads.js";
import { isOfDeletedThread } from "../core/deleted-threads.js";
import { resolveSchemas, threadIdPages } from "../core/find-threads.js";
import { publishJournal } from "../core/journal.js";
import { newestOf } from "../core/read-archive.js";
import type { Database, Sql } from "../db/database.js";
import { restoreThread } from "../restore/restore-thread.js";
import { archivesAfterForgotten, isOwnEntry, readDeletionTimes } from "./catalog-queries.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

type DeletedThread = ThreadName & { deletedAt: Date };

/** It archives the rows as any `forget` does, so it follows the step that puts the catalog into service. */
export async function forgetAgain(rebuild: Rebuild): Promise<void> {
  const { context, report, watch, mayWrite, forgottenWithRows } = rebuild;
  const { db } = context;
  const deletedByJournal = await findDeletedByJournal(rebuild);
  const mayArchive = mayWrite && !(await isRebuilding(db));
  const takeOut = async ({ schema, threadId }: ThreadName, work: () => Promise<unknown>): Promise<void> => {
    if (
      mayArchive &&
      (await db.transaction((tx) => wasForgottenOnRequest(tx, { schema, threadId }), { snapshot: true }))
    )
      await work().catch((error: unknown) => addProblem(report, { ...toProblem(error), schema, threadId }));
    else
      addNotice(report, `${wasForgotten({ schema, threadId })}, and has rows. Run \`coldthread forget\` on it again.`);
  };
  for (const thread of forgottenWithRows) {
    if (watch.signal?.aborted) return;
    const layout = await readLayout(db, thread.schema);
    const rows = await classifyRows(db, layout, thread.threadId);
    const remedy = "Unless they are a new chat, run `coldthread forget` on it again.";
    if (rows === "newer") addNotice(report, `${wasForgotten(thread)}, and has rows that may be newer. ${remedy}`);
    if (rows === "deleted") await takeOut(thread, () => forgetWithoutErasing(context, layout, thread.threadId, true));
  }
  for (const thread of deletedByJournal) {
    if (watch.signal?.aborted) return;
    const layout = await readLayout(db, thread.schema);
    const isLeft = async (tx: Sql): Promise<boolean> =>
      (await hasDeletedRows(tx, layout, thread.threadId)) &&
      (await readThread(tx, thread.schema, thread.threadId)).status !== "forgotten";
    if (await db.transaction(isLeft, { snapshot: true }))
      await takeOut(thread, () => forgetRows(rebuild, layout, thread));
  }
  await reportHiddenChats(rebuild);
  if (mayArchive && forgottenWithRows.length + deletedByJournal.length > 0) await publishJournal(context);
}

function wasForgotten({ schema, threadId }: ThreadName): string {
  return `Thread ${quoted(threadId)} in schema ${quoted(schema)} was forgotten`;
}

/** Whether the thread's rows are of a chat that its user deleted after the backup, which `forgetAgain` takes out. */
export async function hasDeletedRows(sql: Sql, layout: Layout, threadId: string): Promise<boolean> {
  const deletedAt = (await readDeletionTimes(sql, layout.schema, [threadId])).get(threadId);
  const [rows] = await readThreadStates(sql, layout, [threadId]);
  return !!deletedAt && !!rows?.lastActivity && rows.lastActivity <= deletedAt;
}

/** The old rows become the newest archive, so a later chat under the id is restored and copied, to be the newest again. */
async function forgetRows(
  { context, archivesSetAside }: Rebuild,
  layout: Layout,
  { schema, threadId, deletedAt }: DeletedThread,
): Promise<void> {
  const archives = await readArchives(context.db, schema, [threadId]);
  const newest = newestOf(archives.filter(({ key }) => !archivesSetAside.has(key)));
  const { hidden } = await forgetWithoutErasing(context, layout, threadId, true);
  if (hidden || !newest?.firstActivity || newest.firstActivity <= deletedAt) return;
  await restoreThread(context, { schema, threadId, generation: newest.generation, cause: "even if forgotten" });
  const [copy] = await copyLiveThreads(context, layout, [threadId]);
  if (copy?.result === "failed") throw fromProblem(copy.problem);
}

/** A pause or a failure can stop `forgetRows` before its restore. The user may have deleted the later chat since. */
async function reportHiddenChats({ context, report, archivesSetAside }: Rebuild): Promise<void> {
  const later = (await archivesAfterForgotten(context.db)).filter(({ key }) => !archivesSetAside.has(key));
  for (const archives of groupBy(later, ({ schema, threadId }) => `${schema}\0${threadId}`).values()) {
    const newest = newestOf(archives);
    if (!newest || (await isOfDeletedThread(context.db, await context.store(), newest))) continue;
    const remedy = `restore it with --generation ${newest.generation} and --even-if-forgotten`;
    addNotice(
      report,
      `${wasForgotten(newest)}, which hides a later chat. Unless its user deleted that too, ${remedy}.`,
    );
  }
}

/** The live ids that the journal shows a deletion of. A chat's mark goes when its archive expires. */
async function findDeletedByJournal({ context, watch }: Rebuild): Promise<DeletedThread[]> {
  const { db } = context;
  const found: DeletedThread[] = [];
  for (const schema of new Set([...(await resolveSchemas(context)), ...(await knownSchemas(db))])) {
    const layout = await findLayout(db, schema);
    if (!layout) continue;
    for await (const { ids } of threadIdPages(db, { layouts: [layout] })) {
      if (watch.signal?.aborted) return found;
      for (const [threadId, deletedAt] of await readDeletionTimes(db, schema, ids))
        found.push({ schema, threadId, deletedAt });
    }
  }
  return found;
}

/**
 * Sweeps go on beside a rebuild that has found nothing wrong, so the id's new chat may have been archived since the
 * thread was listed. A shallow saver's new chat differs from a backup's old one only by its time.
 */
function classifyRows(db: Database, layout: Layout, threadId: string): Promise<"none deleted" | "deleted" | "newer"> {
  return db.transaction(
    async (tx) => {
      const [rows] = await readThreadStates(tx, layout, [threadId]);
      const archive = (await readCurrentArchives(tx, layout.schema, [threadId])).get(threadId);
      const isForgotten = (await readThread(tx, layout.schema, threadId)).status === "forgotten";
      if (!rows) return "none deleted";
      if (archive && !isForgotten) return "none deleted";
      if (!archive || rows.headCheckpointId === archive.headCheckpointId) return "deleted";
      return rows.lastActivity && archive.lastActivity && rows.lastActivity <= archive.lastActivity
        ? "deleted"
        : "newer";
    },
    { snapshot: true },
  );
}

/** Rows that a sweep only found gone may have been lost by accident, and the backup restored to bring them back. */
async function wasForgottenOnRequest(sql: Sql, { schema, threadId }: ThreadName): Promise<boolean> {
  if (await hasDeletedRows(sql, await readLayout(sql, schema), threadId)) return true;
  const [entry] = await sql.query<{ noticed: boolean }>(
    `select details ? 'noticed' as noticed from coldthread.journal e
      where thread_digest = coldthread.thread_digest($1, $2) and action = 'forget' and ${isOwnEntry("e")}
      order by at desc limit 1`,
    [schema, threadId],
  );
  return entry?.noticed === false;
}
