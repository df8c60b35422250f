import { type ErasureRequest, readTombstones, recordErasureRequest, recordTombstone } from "../../catalog/erasures.js";
import { doomIntentsUnder, intentsUnder } from "../../catalog/intents.js";
import { appendJournal, eraseNotes } from "../../catalog/journal.js";
import { lockThread, shareGlobalLock } from "../../catalog/locks.js";
import { refuseIfPaused } from "../../catalog/pause.js";
import { dropThread } from "../../catalog/removal.js";
import { lockDefinitions, purgeThread } from "../../checkpoints/delete.js";
import { refuseHazards } from "../../checkpoints/hazards.js";
import type { Layout } from "../../checkpoints/layout.js";
import type { Sql } from "../../db/sql.js";
import { UnavailableError } from "../../errors.js";
import { parseThreadKey, threadPrefix } from "../../store/object-names.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { type Assessment, assess } from "./assess.js";
import { sortCopies } from "./copies.js";
import { type Erasing, requireStillWanted } from "./erasing.js";
import { withoutId } from "./without-id.js";

export interface Purge extends Assessment {
  /** Of its tombstones. */
  digests: string[];
  /** Uploads of the thread that were under way, and can no longer be committed. */
  uploads: number;
  /** Restored copies in this database, whose erasure has been asked for. */
  copies: ErasureRequest[];
}

/**
 * The point of no return, in one transaction: deletes the thread's rows and all that the catalog has of it, and leaves
 * a tombstone. It does none of that if the assessment that it returns has an obstacle.
 */
export function purge(context: Context, request: ErasureRequest, digest: string, erasing: Erasing): Promise<Purge> {
  const { db, settings, author } = context;
  const { schema, threadId, overrideRetention } = request;
  return db.transaction(
    async (tx) => {
      await shareGlobalLock(tx);
      await lockThread(tx, schema, threadId);
      await requireStillWanted(tx, request, erasing);
      await refuseIfPaused(tx);
      const found = await assess(tx, settings, request);
      if (found.obstacle) return { ...found, digests: [], uploads: 0, copies: [] };
      const { archives, layout, lastActivity, now } = found;
      const { copies, unreachedCopies } = await sortCopies(tx, request, archives);
      const rows = layout ? await deleteRows(tx, layout, threadId, settings.allowTriggers) : 0;
      await dropThread(tx, schema, threadId);
      for (const copy of copies) await recordErasureRequest(tx, copy, erasing.copyOf?.[0] ?? digest);

      // A store that once lost its salt has the thread's older objects under another digest.
      const digests = [...new Set([digest, ...archives.flatMap(({ key }) => parseThreadKey(key)?.digest ?? [])])];
      const earlier = await readTombstones(tx, digests);
      let uploads = 0;
      for (const each of digests) {
        const before = earlier.get(each);
        // One more than there is: a batch that has already read the thread is writing that one.
        const next = Math.max(before?.throughGeneration ?? 0, archives.at(-1)?.generation ?? 0) + 1;
        await recordTombstone(tx, {
          ...{ digest: each, erasedAt: now, lastActivity, finishedAt: null },
          throughGeneration: Math.max(next, await newestLeftover(tx, each)),
          unreachedCopies: [...(before?.unreachedCopies ?? []), ...(each === digest ? unreachedCopies : [])],
        });
        uploads += await doomIntentsUnder(tx, threadPrefix(each));
        await eraseNotes(tx, each);
      }
      const details = { rows, archives: archives.length, overrideRetention, requestedBy: request.requestedBy };
      const entry = { action: "erase", thread: { digest }, details, note: withoutId(request.reason, threadId) };
      await appendJournal(tx, { ...author, case: request.case ?? undefined }, [entry]);
      return { ...found, rows, digests, uploads, copies };
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
}

/** The newest generation that may be in the store without being an archive: never committed, or expired. 0 for none. */
export async function newestLeftover(sql: Sql, digest: string): Promise<number> {
  const keys = [...(await intentsUnder(sql, threadPrefix(digest)))];
  return Math.max(0, ...keys.map((key) => parseThreadKey(key)?.generation ?? 0));
}

async function deleteRows(sql: Sql, layout: Layout, threadId: string, allowTriggers: string[]): Promise<number> {
  await lockDefinitions(sql, layout);
  await refuseHazards(sql, layout, allowTriggers);
  const rows = await purgeThread(sql, layout, threadId);
  if (rows !== null) return rows;
  throw new UnavailableError(`Thread ${quoted(threadId)} keeps being written to`, {
    hint: "Erase it again once its run has ended.",
  });
}
