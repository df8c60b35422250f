// Finds and erases late writes: rows that a run in flight wrote to a thread after the thread was erased.

import { RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { hasTombstones, readErasedThreads } from "../catalog/erasures.js";
import type { ThreadName } from "../catalog/journal.js";
import { findLayout } from "../checkpoints/layout.js";
import { findLateWrites, type LateWriteKind } from "../checkpoints/lineage.js";
import type { Context } from "../core/context.js";
import { threadIdPages } from "../core/find-threads.js";
import { threadDigest } from "../store/layout.js";
import type { ErasureOptions } from "./erase-checks.js";
import { eraseThread } from "./erase-thread.js";
import { newReceipt, type Receipt } from "./receipts.js";

interface LateWrittenThread extends ThreadName {
  lateness: LateWriteKind;
}

/** The erased threads that have late writes. One pass over the live ids finds them. */
export async function findLateWrittenThreads(
  { db }: Context,
  schemas: string[],
  threadIds?: string[],
): Promise<LateWrittenThread[]> {
  const threads: LateWrittenThread[] = [];
  for (const schema of (await hasTombstones(db)) ? schemas : []) {
    const layout = await findLayout(db, schema);
    if (!layout) continue;
    for await (const { ids } of threadIdPages(db, { layouts: [layout], threadIds })) {
      const found = await db.transaction(
        async (tx) => findLateWrites(tx, layout, await readErasedThreads(tx, schema, ids)),
        { snapshot: true },
      );
      for (const [threadId, lateness] of found) threads.push({ schema, threadId, lateness });
    }
  }
  return threads;
}

/** Fails for a thread that also has a new conversation or turn, which nobody has asked to erase. */
export async function eraseLateWrites(
  context: Context,
  { schema, threadId, lateness }: LateWrittenThread,
  options: ErasureOptions,
): Promise<Receipt[]> {
  if (lateness === "mixed") {
    const error = new RefusedError(
      `A run wrote erased content back into thread ${quoted(threadId)}, where a new conversation or turn has begun`,
      {
        hint: "Erase it by its id, which destroys both.",
      },
    );
    const receipt = newReceipt(context, threadDigest(options.salt, schema, threadId), options);
    return [{ ...receipt, schema, threadId, outcome: "failed", problem: toProblem(error) }];
  }
  const requestFields = {
    reason: "A run wrote it back after its erasure.",
    overrideRetention: true,
    requestedBy: context.author.actor,
    case: null,
  };
  return eraseThread(
    context,
    { schema, threadId, ...requestFields, requestedAt: new Date() },
    { ...options, alreadyRecorded: false, lateWrites: true },
  );
}
