// The step of a rebuild that takes out of Postgres again the deleted chats that a backup has brought back. An
// application with no wrapper would show them to their users.
import { toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { readCurrentArchives } from "../catalog/archives.js";
import { isRebuilding } from "../catalog/control.js";
import type { ThreadName } from "../catalog/journal.js";
import { knownSchemas, readThread } from "../catalog/threads.js";
import { findLayout, type Layout, readLayout } from "../checkpoints/layout.js";
import { readThreadStates } from "../checkpoints/state.js";
import { forgetWithoutErasing } from "../compliance/forget.js";
import { resolveSchemas, threadIdPages } from "../core/find-threads.js";
import { publishJournal } from "../core/journal.js";
import type { Database, Sql } from "../db/database.js";
import { isOwnEntry } from "./catalog-queries.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** It archives the rows as any `forget` does, so it follows the step that puts the catalog into service. */
export async function forgetAgain(rebuild: Rebuild): Promise<void> {
  const { context, report, watch, mayWrite } = rebuild;
  const { db } = context;
  const forgottenWithRows = [...rebuild.forgottenWithRows, ...(await findForgottenAndExpired(rebuild))];
  const mayArchive = mayWrite && !(await isRebuilding(db));
  for (const { schema, threadId } of forgottenWithRows) {
    if (watch.signal?.aborted) return;
    const name = `${quoted(threadId)} in schema ${quoted(schema)}`;
    const layout = await readLayout(db, schema);
    const rows = await classifyRows(db, layout, threadId);
    if (rows === "none deleted") continue;
    if (rows === "newer") {
      const remedy = "Unless they are a new chat, run `coldthread forget` on it again.";
      addNotice(report, `Thread ${name} was forgotten, and has rows that may be newer. ${remedy}`);
      continue;
    }
    if (!mayArchive || !(await wasForgottenOnRequest(db, { schema, threadId }))) {
      addNotice(report, `Thread ${name} was forgotten, and has rows. Run \`coldthread forget\` on it again.`);
      continue;
    }
    await forgetWithoutErasing(context, layout, threadId, true).catch((error: unknown) =>
      addProblem(report, { ...toProblem(error), schema, threadId }),
    );
  }
  if (mayArchive && forgottenWithRows.length > 0) await publishJournal(context);
}

/**
 * Deleted chats whose archives have expired since the backup, and their marks with them, so that only the journal knows
 * of them. Rows that are newer than the deletion are a new chat.
 */
async function findForgottenAndExpired({ context, watch }: Rebuild): Promise<ThreadName[]> {
  const { db } = context;
  const found: ThreadName[] = [];
  for (const schema of new Set([...(await resolveSchemas(context)), ...(await knownSchemas(db))])) {
    const layout = await findLayout(db, schema);
    if (!layout) continue;
    for await (const { ids } of threadIdPages(db, { layouts: [layout] })) {
      if (watch.signal?.aborted) return found;
      const deleted = await db.query<{ threadId: string; at: Date }>(
        `select wanted as "threadId", last.at from unnest($2::text[]) wanted, lateral (
            select action, at from coldthread.journal e
            where thread_digest = coldthread.thread_digest($1, wanted) and ${isOwnEntry("e")}
              and (action = 'erase' or action = 'forget' and not details ? 'noticed'
                or action = 'restore' and details->'elsewhere' = 'false')
            order by at desc limit 1) last
          where last.action = 'forget'
            and not exists (select from coldthread.threads where schema_name = $1 and thread_id = wanted
              and (generation is not null or restored_at > last.at))`,
        [schema, ids],
      );
      for (const { threadId, at } of deleted) {
        const [rows] = await db.transaction((tx) => readThreadStates(tx, layout, [threadId]), { snapshot: true });
        if (rows?.lastActivity && rows.lastActivity <= at) found.push({ schema, threadId });
      }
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
      if (!rows || (archive && (await readThread(tx, layout.schema, threadId)).status !== "forgotten"))
        return "none deleted";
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
  const [entry] = await sql.query<{ noticed: boolean }>(
    `select details ? 'noticed' as noticed from coldthread.journal e
      where thread_digest = coldthread.thread_digest($1, $2) and action = 'forget' and ${isOwnEntry("e")}
      order by at desc limit 1`,
    [schema, threadId],
  );
  return entry?.noticed === false;
}
