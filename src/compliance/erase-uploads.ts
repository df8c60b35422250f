// Finds a person's threads of which only an uncommitted upload is left, since the application deleted the rows.

import pLimit from "p-limit";
import { DamagedError, KeyError, NotReadyError } from "../base/errors.js";
import { readArchives } from "../catalog/archives.js";
import { readErasedThrough } from "../catalog/erasures.js";
import { uncommittedUploads } from "../catalog/intents.js";
import type { ThreadName } from "../catalog/journal.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import type { ThreadSource } from "../core/find-threads.js";
import type { UnlabelledCount } from "../core/select.js";
import { headerOpenerOf } from "../format/age.js";
import { readArchive } from "../format/archive.js";
import type { ArchiveHeader } from "../format/header.js";
import type { Where } from "../settings/where.js";
import { parseThreadKey } from "../store/layout.js";

const READS_AT_ONCE = 16;

/** Ends a download once its header has been read. */
class HeaderRead extends Error {}

/** Only an upload's header says whose it is. One that cannot be read counts as unlabelled. */
export async function findThreadsInUploads(
  context: Context,
  sources: ThreadSource[],
  where: Where,
  isSelected: (thread: ThreadName) => boolean,
): Promise<UnlabelledCount & { threads: ThreadName[] }> {
  const found = { threads: [] as ThreadName[], unlabelled: 0 };
  await pLimit(READS_AT_ONCE).map(await uploadsNotErased(context), async (key) => {
    const header = await readHeader(context, key);
    if (header === "unreadable") return void found.unlabelled++;
    const source = sources.find(({ schema }) => schema === header?.schema);
    if (!header || !source) return;
    const owners = Object.entries(where).map(([label, value]) => ({ value, owner: header.owners?.[label] }));
    if (owners.some(({ value, owner }) => typeof owner === "string" && owner !== value)) return;
    const thread = { schema: source.schema, threadId: header.threadId };
    if (isSelected(thread)) return;
    const isOwned = owners.every(({ value, owner }) => owner === value);
    const isInUse = await hasRowsOrArchive(context, source, thread.threadId);
    if (isOwned && !isInUse) found.threads.push(thread);
    // An id that is in use is judged by its own labels, and may be someone else's by now.
    else if (isOwned || !isInUse) found.unlabelled++;
  });
  return found;
}

async function uploadsNotErased({ db }: Context): Promise<string[]> {
  const uploads = [...(await uncommittedUploads(db))].flatMap((key) => {
    const name = parseThreadKey(key);
    return name && !name.isMark ? { key, ...name } : [];
  });
  const erasedThrough = await readErasedThrough(
    db,
    uploads.map(({ digest }) => digest),
  );
  return uploads.filter(({ digest, generation }) => generation > erasedThrough(digest)).map(({ key }) => key);
}

/** Undefined if the object has not landed, or has been removed. */
async function readHeader(context: Context, key: string): Promise<ArchiveHeader | "unreadable" | undefined> {
  let found: ArchiveHeader | undefined;
  const header = (read: ArchiveHeader): never => {
    found = read;
    throw new HeaderRead();
  };
  try {
    const download = await (await context.store()).download({ key });
    if (download) await readArchive(download.body, { header }, { openHeader: headerOpenerOf(context.settings) });
  } catch (error) {
    if (error instanceof DamagedError || error instanceof KeyError || error instanceof NotReadyError)
      return "unreadable";
    if (!(error instanceof HeaderRead)) throw error;
  }
  return found;
}

function hasRowsOrArchive({ db }: Context, { schema, layout }: ThreadSource, threadId: string): Promise<boolean> {
  return db.transaction(
    async (tx) =>
      (layout !== null && (await threadsWithRows(tx, layout, [threadId])).size > 0) ||
      (await readArchives(tx, schema, [threadId])).length > 0,
    { snapshot: true },
  );
}
