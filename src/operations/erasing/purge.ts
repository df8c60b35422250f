import {
  type ErasureRequest,
  readErasedThreads,
  readTombstones,
  recordErasureRequest,
  recordTombstone,
} from "../../catalog/erasures.js";
import { doomIntentsUnder, intentsUnder } from "../../catalog/intents.js";
import { appendJournal, eraseNotes } from "../../catalog/journal.js";
import { lockThread, shareGlobalLock } from "../../catalog/locks.js";
import { refuseIfPaused } from "../../catalog/pause.js";
import { dropThread } from "../../catalog/removal.js";
import { countDeleted, lockDefinitions, purgeThread } from "../../checkpoints/delete.js";
import { passGuard } from "../../checkpoints/guard.js";
import { refuseHazards } from "../../checkpoints/hazards.js";
import { findLateWrites } from "../../checkpoints/late-writes.js";
import type { Layout } from "../../checkpoints/layout.js";
import type { Sql } from "../../db/sql.js";
import { RefusedError, UnavailableError } from "../../errors.js";
import { parseThreadKey, threadPrefix } from "../../store/object-names.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { type Assessment, assess } from "./assess.js";
import { sortCopies } from "./copies.js";
import { type Erasing, NoLongerWaiting, requireStillWanted } from "./erasing.js";
import { withoutId } from "./without-id.js";

export interface Purge extends Assessment {
  /** Of its tombstones. */
  digests: string[];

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
      const found = await assess(tx, settings, request, erasing);
      if (erasing.late && !(await isStillLate(tx, found.layout, threadId))) throw new NoLongerWaiting();
      if (found.obstacle) return { ...found, digests: [], copies: [] };
      const { archives, lastActivity, now, watchUntil } = found;
      const { copies, unreachedCopies } = await sortCopies(tx, request, archives);
      const { rows, tableRows } = await deleteRows(tx, found, threadId, settings.allowTriggers);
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
          ...{ digest: each, erasedAt: now, lastActivity, watchUntil, finishedAt: null },
          throughGeneration: Math.max(next, await newestLeftover(tx, each)),
          unreachedCopies: [...(before?.unreachedCopies ?? []), ...(each === digest ? unreachedCopies : [])],
        });
        uploads += await doomIntentsUnder(tx, threadPrefix(each));
        if (!erasing.late) await eraseNotes(tx, each);
      }
      const counts = Object.fromEntries(Object.entries({ uploads, tableRows }).filter(([, count]) => count > 0));
      const details = {
        ...{ rows, archives: archives.length, ...counts, overrideRetention, requestedBy: request.requestedBy },
        ...{ late: erasing.late, unrelatedTo: request.unrelatedTo ?? undefined },
      };
      const entry = { action: "erase", thread: { digest }, details, note: withoutId(request.reason, threadId) };
      await appendJournal(tx, { ...author, case: request.case ?? undefined }, [entry]);
      return { ...found, digests, copies };
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
}

/** The newest generation that may be in the store without being an archive: never committed, or expired. 0 for none. */
export async function newestLeftover(sql: Sql, digest: string): Promise<number> {
  const keys = [...(await intentsUnder(sql, threadPrefix(digest)))];
  return Math.max(0, ...keys.map((key) => parseThreadKey(key)?.generation ?? 0));
}

async function isStillLate(sql: Sql, layout: Layout | null, threadId: string): Promise<boolean> {
  const late = layout && (await findLateWrites(sql, layout, await readErasedThreads(sql, layout.schema, [threadId])));
  return late?.get(threadId) === "late";
}

async function deleteRows(
  sql: Sql,
  { layout, tables }: Assessment,
  threadId: string,
  allowTriggers: string[],
): Promise<{ rows: number; tableRows: number }> {
  if (layout) {
    await lockDefinitions(sql, layout);
    await refuseHazards(
      sql,
      layout,
      allowTriggers,
      tables.map(({ name }) => name),
    );
  }
  await passGuard(sql);
  const before = tables.length > 0 ? await countDeleted(sql, tables) : 0;
  const gone = await purgeThread(sql, layout, tables, threadId);
  if (!gone) {
    throw new UnavailableError(`Thread ${quoted(threadId)} keeps being written to`, {
      hint: "Erase it again once its run has ended.",
    });
  }
  // A foreign key or a trigger of the application's tables can reach other threads, which may be held.
  if (tables.length > 0 && (await countDeleted(sql, tables)) - before > gone.rows + gone.tableRows) {
    throw new RefusedError(
      `Deleting thread ${quoted(threadId)} from erasure.tables would delete other threads' rows too`,
      {
        hint: "Nothing was erased. Erase those threads first, or change the foreign key or trigger that leads to them.",
      },
    );
  }
  return gone;
}
