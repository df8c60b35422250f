import type { SealedEntry } from "../../catalog/journal-chain.js";
import { catalogNames, erasedEntries, savedNames, type ThreadName } from "../../catalog/journal-names.js";
import { findLayout } from "../../checkpoints/layout.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { scanThreadIds } from "../../checkpoints/scan.js";
import { UsageError } from "../../errors.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { schemasOf } from "../schemas.js";
import { storeIdentity } from "../storage/ownership.js";

/** Pages of 1,000 live ids that one page of entries may cost. */
const SCANNED_FOR_A_PAGE = 5;

/** The thread of each entry, by `seq`, where it still exists. The cost does not grow with the database. */
export async function nameEntries(context: Context, entries: SealedEntry[]): Promise<Map<number, ThreadName>> {
  const { db } = context;
  const onThreads = entries.flatMap(({ seq, thread }) => (thread ? { seq, thread } : []));
  const erased = await erasedEntries(
    db,
    onThreads.map(({ seq }) => seq),
  );
  const wanted = onThreads.filter(({ seq }) => !erased.has(seq));
  const digests = [...new Set(wanted.map(({ thread }) => thread))];
  const known = await catalogNames(db, digests);
  const others = digests.filter((digest) => !known.has(digest));
  const live = await nameLiveThreads(context, others, SCANNED_FOR_A_PAGE);
  return new Map(
    wanted.flatMap(({ seq, thread }) => {
      const name = known.get(thread) ?? live.get(thread);
      return name ? [[seq, name]] : [];
    }),
  );
}

/**
 * Those of the threads that are live, by digest. An entry from an earlier release or from a rebuild has no saved name,
 * and is looked for by hashing live ids, `maxPages` pages of them at most.
 */
export async function nameLiveThreads(
  context: Context,
  digests: string[],
  maxPages: number,
): Promise<Map<string, ThreadName>> {
  if (digests.length === 0) return new Map();
  const names = await savedNames(context.db, digests);
  const unsaved = new Set(digests.filter((digest) => !names.has(digest)));
  for (const schema of new Set([...names.values()].map((name) => name.schema))) {
    await dropDeleted(context, schema, names).catch(unlessUnreadable);
  }
  if (unsaved.size > 0) await scanFor(context, unsaved, names, maxPages).catch(unlessUnreadable);
  return names;
}

/** The journal must be listed even for a role that may not see LangGraph's tables. */
function unlessUnreadable(error: unknown): void {
  if (!(error instanceof UsageError)) throw error;
}

async function dropDeleted({ db }: Context, schema: string, names: Map<string, ThreadName>): Promise<void> {
  const inSchema = [...names].filter(([, name]) => name.schema === schema);
  const ids = inSchema.map(([, { threadId }]) => threadId);
  const layout = await findLayout(db, schema);
  const live = layout && (await db.transaction((tx) => threadsWithRows(tx, layout, ids), { snapshot: true }));
  for (const [digest, { threadId }] of inSchema) if (!live?.has(threadId)) names.delete(digest);
}

async function scanFor(
  context: Context,
  wanted: Set<string>,
  names: Map<string, ThreadName>,
  maxPages: number,
): Promise<void> {
  const { db } = context;
  const { salt } = await storeIdentity(context);
  let pages = 0;
  for (const schema of await schemasOf(context)) {
    const layout = await findLayout(db, schema);
    for await (const ids of layout ? scanThreadIds(db, layout) : []) {
      for (const threadId of ids) {
        const digest = threadDigest(salt, schema, threadId);
        if (wanted.delete(digest)) names.set(digest, { schema, threadId });
      }
      if (wanted.size === 0 || ++pages >= maxPages) return;
    }
  }
}
