import { catalogVersion } from "../../catalog/migrate.js";
import { readThreads } from "../../catalog/threads.js";
import type { Layout } from "../../checkpoints/layout.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import type { Database } from "../../db/database.js";
import { NotFoundError } from "../../errors.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { type Skipped, skipped } from "../results/outcomes.js";
import { locateIds } from "../selection/ids.js";
import { requireKnownKeys } from "../selection/keys.js";
import type { Selection } from "../selection/select.js";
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
      hint: "Check the id against the list of threads.",
      cliHint: "Run `coldthread plan --all` to see the threads that there are.",
    });
  }
  return [...reasons].map(([threadId, reason]) => skipped(threadId, reason));
}

/** Throws for a key that no thread has. Returns the ids as the tables spell them. */
export async function checkChoice(
  context: Context,
  layouts: Layout[],
  { threadIds, where = {} }: Pick<Selection, "threadIds" | "where">,
  hasCatalog: boolean,
): Promise<string[] | undefined> {
  const sources = layouts.map((layout) => ({ schema: layout.schema, layout, hasCatalog }));
  await requireKnownKeys(context, sources, Object.keys(where));
  const located = threadIds && (await locateIds(context, sources, threadIds));
  return (
    located && [
      ...new Set(
        [...located].flatMap(([id, names]) => (names.length > 0 ? names.map(({ threadId }) => threadId) : id)),
      ),
    ]
  );
}
