import { z } from "zod";
import { type Hold, holdPages } from "../../catalog/holds.js";
import { fromProblem } from "../../errors.js";
import { cancelErasure, erase, erasePending, pendingErasures } from "../../operations/erase.js";
import type { Receipt } from "../../operations/erasing/receipt.js";
import { exportBundle } from "../../operations/export.js";
import { placeHold, releaseHold } from "../../operations/hold.js";
import { recordReason } from "../../operations/journal/grounds.js";
import type { Shortfall } from "../../operations/results/outcomes.js";
import { text } from "../api/common.js";
import { download, fileName, tarSink } from "../download.js";
import { fromCursor, toCursor } from "../input.js";
import type { Handlers } from "./call.js";

const holdPlace = z.object({ schema: text, threadId: text.nullable(), id: z.guid() });

export const complianceHandlers = {
  async holds({ context: { db, settings }, query }) {
    const { limit, threadId } = query;
    const filter = { schemas: [settings.schema], case: query.case, threadIds: listOf(threadId) };
    const holds: Hold[] = (await holdPages(db, filter, fromCursor(holdPlace, query.cursor)).next()).value ?? [];
    const last = holds.length > limit ? holds[limit - 1] : undefined;
    return { items: holds.slice(0, limit), nextCursor: last ? toCursor(holdPlace.parse(last)) : null };
  },

  async placeHold({ context, body }) {
    const placed = await placeHold(context, body);
    return unlessFruitless(placed, placed.held + Number(placed.filter !== null));
  },

  async releaseHold({ context, body }) {
    const released = await releaseHold(context, body);
    return unlessFruitless(released, released.released);
  },

  erase: ({ context, body }) => receiptsOf(erase(context, body)),
  erasePending: ({ context, body }) => receiptsOf(erasePending(context, body.dryRun)),
  pendingErasures: ({ context }) => pendingErasures(context),
  cancelErasure: ({ context, body }) => cancelErasure(context, body),

  export({ context, body, signingKey, response }) {
    const { threadIds, where, reason } = body;
    return download(
      response,
      { type: "application/x-tar", name: fileName("evidence", "tar") },
      async (write, signal) => {
        await recordReason(context, "export", reason, threadIds);
        await exportBundle(context, { threadIds, where, signingKey }, tarSink(write), { signal });
      },
    );
  },
} satisfies Partial<Handlers>;

function listOf(threadId: string | undefined): string[] | undefined {
  return threadId === undefined ? undefined : [threadId];
}

/** A request that did nothing at all must not look like a success. */
function unlessFruitless<T extends Shortfall>(outcome: T, done: number): T {
  if (done === 0 && outcome.failures[0]) throw fromProblem(outcome.failures[0]);
  return outcome;
}

async function receiptsOf(erasing: AsyncIterable<Receipt>): Promise<{ receipts: Receipt[] }> {
  const receipts: Receipt[] = [];
  for await (const receipt of erasing) receipts.push(receipt);
  return { receipts };
}
