import { z } from "zod";
import { archiveBeforeRewrite, forget } from "../../compliance/forget.js";
import { readThreadDetails, readThreadPage, type ThreadPage } from "../../core/browse.js";
import { idsBySchema, threadNameKey } from "../../core/find-threads.js";
import { noUnfinishedThreads } from "../../core/outcomes.js";
import type { Selection } from "../../core/select.js";
import { verify } from "../../maintenance/verify.js";
import { type SearchHit, search } from "../../replay/search.js";
import { parseWhere } from "../../settings/where.js";
import { may, requirePermission } from "../access/gate.js";
import { text } from "../api/common.js";
import { fromCursor, toCursor } from "../input.js";
import { requireSaversDatabase } from "../recall.js";
import { jsonReply, verbatimReply } from "../replies.js";
import type { Call, Handlers } from "./call.js";
import { periodOf } from "./period.js";

const bookmark = z.object({ schema: text.optional(), among: z.enum(["archived", "live"]), after: text.optional() });
/** Each is read whole. */
const SEARCHED_A_CALL = 100;

export const threadHandlers = {
  async threads(call) {
    const { threads, next, unlabelled } = await pageOf(call, call.query.limit);
    return { items: threads, unlabelled, nextCursor: next && toCursor(next) };
  },

  async search(call) {
    const { context, body } = call;
    const { threads, next, unlabelled } = await pageOf(call, SEARCHED_A_CALL);
    const hits = new Map<string, SearchHit>();
    const totals = { searched: 0, incomplete: 0, failures: noUnfinishedThreads().failures };
    const groups = idsBySchema(threads);
    // An empty page must still refuse a text that cannot be looked for.
    for (const [schema, threadIds] of groups.length > 0 ? groups : [[undefined, []] as [undefined, string[]]]) {
      const report = await search(
        context,
        body.text,
        { schema, threadIds },
        { onHit: (hit) => void hits.set(threadNameKey(hit), hit) },
      );
      totals.searched += report.searched;
      totals.incomplete += report.incomplete;
      totals.failures.push(...report.failures);
    }
    const items = threads
      .map((thread) => ({ thread, matches: hits.get(threadNameKey(thread))?.matches ?? [] }))
      .filter(({ matches }) => matches.length > 0);
    return { items, nextCursor: next && toCursor(next), unlabelled, ...totals };
  },

  thread: ({ context, id }) => readThreadDetails(context, id),
  replay: async ({ context, recordings, id, query, request }) =>
    verbatimReply(request, await recordings.replay(context, id, query.generation)),
  replayStep: async ({ context, recordings, id, query, request }) =>
    verbatimReply(request, await recordings.step(context, id, query)),
  verify: ({ context, id }) => verify(context, { threadIds: [id] }),

  async recall({ context, recaller, id, body }) {
    await requireSaversDatabase(context, body.database);
    return recaller.recall(context, id, body);
  },

  async forget({ context, caller, id, body }) {
    await requireSaversDatabase(context, body.database);
    return forget(context, id, context.settings.schema, { hide: body.hide ?? !may(caller, "view") });
  },

  async preserve({ context, id, body }) {
    await requireSaversDatabase(context, body.database);
    return { removable: await archiveBeforeRewrite(context, id) };
  },

  async restore({ context, board, caller, id, query, body, request }) {
    if (body.evenIfForgotten) requirePermission(caller, "read");
    const job = await board.restore(context, id, { ...body, wait: query.wait });
    const outcome = job && job.status !== "done" ? "queued" : job?.result?.threads ? "restored" : "live";
    const answer = { schema: context.settings.schema, threadId: id, outcome, job };
    return jsonReply(request, answer, outcome === "queued" ? 202 : 200);
  },
} satisfies Partial<Handlers>;

function pageOf({ context, query }: Call<"threads"> | Call<"search">, limit: number): Promise<ThreadPage> {
  const { prefix, status, state, where, held, damaged } = query;
  const filter: Selection = {
    ...{ prefix, statuses: status, states: state, held, damaged, ...periodOf(query) },
    where: where && parseWhere(where),
  };
  return readThreadPage(context, filter, limit, fromCursor(bookmark, query.cursor));
}
