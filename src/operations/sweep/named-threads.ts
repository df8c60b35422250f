import { catalogVersion } from "../../catalog/migrate.js";
import { readThreads } from "../../catalog/threads.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import type { Database } from "../../db/database.js";
import { NotFoundError } from "../../errors.js";
import { quoted } from "../../text.js";
import { type Skipped, skipped } from "../results/outcomes.js";
import { type Scope, threadIdPages } from "./candidates.js";

/** The named threads that have no rows, each with the reason. Throws if not one of the names is known at all. */
export async function absentThreads(db: Database, scope: Scope, withoutCatalog = false): Promise<Skipped[]> {
  const { threadIds = [], layouts } = scope;
  if (threadIds.length === 0) return [];
  const unknown = "there is no such thread";
  const reasons = new Map(threadIds.map((id) => [id, unknown]));
  const named = reasons.size;
  const hasCatalog = !withoutCatalog && (await catalogVersion(db)) > 0;
  for await (const { layout, ids } of threadIdPages(db, scope)) {
    const live = await db.transaction((tx) => threadsWithRows(tx, layout, ids));
    const recordOf = hasCatalog ? await readThreads(db, layout.schema, ids) : undefined;
    for (const id of ids) {
      if (live.has(id)) reasons.delete(id);
      else if (reasons.has(id) && recordOf?.(id).newestGeneration) reasons.set(id, "it is already archived");
    }
  }
  if ([...reasons.values()].filter((reason) => reason === unknown).length === named) {
    const what = named === 1 ? `There is no thread ${quoted(threadIds[0] ?? "")}` : `None of the ${named} threads is`;
    throw new NotFoundError(`${what} in schema ${layouts.map(({ schema }) => quoted(schema)).join(" or ")}`, {
      hint: "Run `coldthread plan --all` to see the threads that there are.",
    });
  }
  return [...reasons].map(([threadId, reason]) => skipped(threadId, reason));
}
