// The step of a rebuild that takes out of Postgres again the deleted chats that a backup has brought back. An
// application with no wrapper would show them to their users.
import { toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { isRebuilding } from "../catalog/control.js";
import type { ThreadName } from "../catalog/journal.js";
import { readLayout } from "../checkpoints/layout.js";
import { forgetWithoutErasing } from "../compliance/forget.js";
import { publishJournal } from "../core/journal.js";
import type { Sql } from "../db/database.js";
import { isOwnEntry } from "./catalog-queries.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** It archives the rows as any `forget` does, so it follows the step that puts the catalog into service. */
export async function forgetAgain({ context, report, watch, forgottenWithRows, mayWrite }: Rebuild): Promise<void> {
  const { db } = context;
  const mayArchive = mayWrite && !(await isRebuilding(db));
  for (const { schema, threadId } of forgottenWithRows) {
    if (watch.signal?.aborted) return;
    if (!mayArchive || !(await wasForgottenOnRequest(db, { schema, threadId }))) {
      const name = `${quoted(threadId)} in schema ${quoted(schema)}`;
      addNotice(report, `Thread ${name} was forgotten, and has rows. Run \`coldthread forget\` on it again.`);
      continue;
    }
    await forgetWithoutErasing(context, await readLayout(db, schema), threadId, true).catch((error: unknown) =>
      addProblem(report, { ...toProblem(error), schema, threadId }),
    );
  }
  if (mayArchive && forgottenWithRows.length > 0) await publishJournal(context);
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
