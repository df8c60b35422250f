// The step of a rebuild that takes out of Postgres again the deleted chats that a backup has brought back. An
// application with no wrapper would show them to their users.
import { toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { readCurrentArchives } from "../catalog/archives.js";
import { isRebuilding } from "../catalog/control.js";
import type { ThreadName } from "../catalog/journal.js";
import { type Layout, readLayout } from "../checkpoints/layout.js";
import { readThreadStates } from "../checkpoints/state.js";
import { forgetWithoutErasing } from "../compliance/forget.js";
import { publishJournal } from "../core/journal.js";
import type { Database, Sql } from "../db/database.js";
import { isOwnEntry } from "./catalog-queries.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** It archives the rows as any `forget` does, so it follows the step that puts the catalog into service. */
export async function forgetAgain({ context, report, watch, forgottenWithRows, mayWrite }: Rebuild): Promise<void> {
  const { db } = context;
  const mayArchive = mayWrite && !(await isRebuilding(db));
  for (const { schema, threadId } of forgottenWithRows) {
    if (watch.signal?.aborted) return;
    const name = `${quoted(threadId)} in schema ${quoted(schema)}`;
    const layout = await readLayout(db, schema);
    if (await mayHaveLaterTurns(db, layout, threadId)) {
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

/** A shallow saver's new chat differs from a backup's old one only by its time. */
function mayHaveLaterTurns(db: Database, layout: Layout, threadId: string): Promise<boolean> {
  return db.transaction(
    async (tx) => {
      const [rows] = await readThreadStates(tx, layout, [threadId]);
      const archive = (await readCurrentArchives(tx, layout.schema, [threadId])).get(threadId);
      if (!rows || rows.headCheckpointId === archive?.headCheckpointId) return false;
      return !rows.lastActivity || !archive?.lastActivity || rows.lastActivity > archive.lastActivity;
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
