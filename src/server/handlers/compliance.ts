import { z } from "zod";
import { fromProblem, UsageError } from "../../base/errors.js";
import { type Hold, holdPages } from "../../catalog/holds.js";
import { eraseAll } from "../../compliance/erase.js";
import { cancelErasure, cancelErasures, erasePending, pendingErasures } from "../../compliance/erase-pending.js";
import { exportBundle } from "../../compliance/export.js";
import { placeHold, releaseHold } from "../../compliance/hold.js";
import { describePerson } from "../../compliance/person.js";
import type { ErasureReceipt, Receipt } from "../../compliance/receipts.js";
import { erasureReceipt, erasureReceipts } from "../../compliance/receipts.js";
import type { UnfinishedThreads } from "../../core/outcomes.js";
import { parseWhere } from "../../settings/where.js";
import { text } from "../api/common.js";
import { download, fileName, tarSink } from "../download.js";
import { fromCursor, toCursor } from "../input.js";
import type { Answer, Handlers } from "./call.js";
import { periodOf } from "./period.js";

const holdPlace = z.object({ schema: text, threadId: text.nullable(), id: z.guid() });

export const complianceHandlers = {
  person: ({ context, query }) => describePerson(context, { where: parseWhere(query.where ?? []), ...periodOf(query) }),

  async holds({ context: { db, settings }, query }) {
    const { limit, threadId } = query;
    const filter = { schemas: settings.schemas, case: query.case, threadIds: listOf(threadId) };
    const holds: Hold[] = (await holdPages(db, filter, fromCursor(holdPlace, query.cursor)).next()).value ?? [];
    const last = holds.length > limit ? holds[limit - 1] : undefined;
    return { items: holds.slice(0, limit), nextCursor: last ? toCursor(holdPlace.parse(last)) : null };
  },

  async placeHold({ context, body }) {
    const placed = await placeHold(context, { ...body, ...periodOf(body) });
    return unlessFruitless(placed, placed.held + Number(placed.filter !== null));
  },

  async releaseHold({ context, body }) {
    const released = await releaseHold(context, { ...body, ...periodOf(body) });
    return unlessFruitless(released, released.released);
  },

  erase: async ({ context, body }) => erasureOf(await eraseAll(context, { ...body, ...periodOf(body) })),

  async erasureReceipts({ context, body }) {
    const found =
      body.id === undefined ? await erasureReceipts(context, body) : [await erasureReceipt(context, body.id)];
    return { items: found.map(erasureOf) };
  },
  erasePending: ({ context, body }) => receiptsOf(erasePending(context, body.dryRun)),
  pendingErasures: ({ context }) => pendingErasures(context),

  async cancelErasure({ context, body: { threadId, where, reason } }) {
    if (threadId !== undefined && !where) return cancelErasure(context, { threadId, reason });
    if (threadId !== undefined || !where) throw new UsageError("Give either threadId or where");
    await cancelErasures(context, { where, reason });
    return { cancelled: true };
  },

  export({ context, body, signingKey, response }) {
    return download(
      response,
      { type: "application/x-tar", name: fileName("evidence", "tar") },
      async (write, signal) => {
        await exportBundle(context, { ...body, ...periodOf(body), signingKey }, tarSink(write), { signal });
      },
    );
  },
} satisfies Partial<Handlers>;

function listOf(threadId: string | undefined): string[] | undefined {
  return threadId === undefined ? undefined : [threadId];
}

/** A request that did nothing at all must not look like a success. */
function unlessFruitless<T extends UnfinishedThreads>(outcome: T, done: number): T {
  if (done === 0 && outcome.failures[0]) throw fromProblem(outcome.failures[0]);
  return outcome;
}

function erasureOf({ threads, selection, ...whole }: ErasureReceipt): Answer<"erase"> {
  return { ...whole, selection: { ...selection }, receipts: threads };
}

async function receiptsOf(erasing: AsyncIterable<Receipt>): Promise<{ receipts: Receipt[] }> {
  const receipts: Receipt[] = [];
  for await (const receipt of erasing) receipts.push(receipt);
  return { receipts };
}
