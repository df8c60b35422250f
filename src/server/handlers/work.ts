import type { IncomingMessage } from "node:http";
import { z } from "zod";
import type { JobView } from "../../../workers/job-tracker.js";
import { readRuns } from "../../catalog/runs.js";
import { recordReason } from "../../core/journal.js";
import { pause, resume } from "../../core/pause.js";
import { may, requirePermission } from "../access/gate.js";
import { fromCursor, toCursor } from "../input.js";
import { overview } from "../overview.js";
import { jsonReply } from "../replies.js";
import type { Handlers } from "./call.js";

const runPlace = z.object({ before: z.int32() });
const offset = z.object({ offset: z.int32().min(0) });

export const workHandlers = {
  overview: ({ context, upkeep, board }) => overview(context, upkeep, board),
  pause: ({ context, body }) => pause(context, body.reason),

  async resume({ context, body }) {
    await recordReason(context, "resume", body.reason);
    return resume(context);
  },

  async sweep({ context, board, query, body, request }) {
    return jobReply(request, await board.sweep(context, { reason: body.reason, wait: query.wait }));
  },

  async plan({ plans, query }) {
    const { madeAt, summary, threads } = await plans.get(query.cursor !== undefined);
    const { asOf, archive, keep, rows, bytes, causes, states, refusals } = summary;
    const { remove, trimmed, diskBytes, freedDiskBytes } = summary;
    const listed = threads[query.action];
    return {
      ...{ madeAt, asOf, threads: summary.threads, archive, keep, rows, bytes, causes, states, refusals },
      ...{ remove, trimmed, diskBytes, freedDiskBytes },
      ...{ listed: listed.length, ...pageOf(listed, query) },
    };
  },

  async runs({ context, query: { cursor, limit } }) {
    const runs = await readRuns(context.db, limit + 1, fromCursor(runPlace, cursor));
    const nextCursor = runs.length > limit ? toCursor({ before: runs[limit - 1]?.id }) : null;
    return { items: runs.slice(0, limit), nextCursor };
  },

  async jobs({ context, board, query }) {
    const wanted: string[] | undefined = query.status;
    return pageOf(
      (await board.list(context)).filter(({ status }) => wanted?.includes(status) ?? true),
      query,
    );
  },

  job({ context, board, caller, id }) {
    // Only those who know a thread's id can know its restore's.
    if (!(id.startsWith("restore-") && may(caller, "restore"))) requirePermission(caller, "view");
    return board.find(context, id);
  },

  retryJob: async ({ context, board, id, request }) => jobReply(request, await board.retry(context, id)),
} satisfies Partial<Handlers>;

function jobReply(request: IncomingMessage, job: JobView): Promise<Response> {
  return jsonReply(request, job, job.finishedAt ? 200 : 202);
}

/** Of a list that is in memory. */
function pageOf<T>(
  all: T[],
  { cursor, limit }: { cursor?: string | undefined; limit: number },
): { items: T[]; nextCursor: string | null } {
  const from = fromCursor(offset, cursor)?.offset ?? 0;
  const to = from + limit;
  return { items: all.slice(from, to), nextCursor: to < all.length ? toCursor({ offset: to }) : null };
}
