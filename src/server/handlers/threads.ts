import { LRUCache } from "lru-cache";
import { z } from "zod";
import { readTombstones } from "../../catalog/erasures.js";
import type { ThreadName } from "../../catalog/journal.js";
import { readThread } from "../../catalog/threads.js";
import { readThreadDetails, readThreadPage, type ThreadPage } from "../../core/browse.js";
import type { Context } from "../../core/context.js";
import { idsBySchema, threadNameKey } from "../../core/find-threads.js";
import { MAX_LISTED, noUnfinishedThreads } from "../../core/outcomes.js";
import { requireStoreIdentity } from "../../core/ownership.js";
import type { Selection } from "../../core/select.js";
import { readThreadPageByDate } from "../../core/threads-by-date.js";
import { verify } from "../../maintenance/verify.js";
import { noSuchStep } from "../../replay/build.js";
import type { Replay } from "../../replay/model.js";
import { type LoadedThread, loadThread } from "../../replay/replay.js";
import { type SearchHit, search } from "../../replay/search.js";
import { MINUTE } from "../../settings/units.js";
import { parseWhere } from "../../settings/where.js";
import { threadDigest } from "../../store/layout.js";
import { text } from "../api/fields.js";
import type { ResponseOf } from "../api/index.js";
import { requirePermission } from "../http/authenticator.js";
import { jsonReply, verbatimReply } from "../http/replies.js";
import { fromCursor, periodOf, toCursor } from "../http/requests.js";
import type { Answer, Call, Handlers, Services } from "./call.js";

type ThreadRoute = "threads" | "search" | "thread" | "replay" | "replayStep" | "verify" | "restore";

const threadCursor = z.object({ schema: text.optional(), among: z.enum(["archived", "live"]), after: text.optional() });
const dateCursor = z.object({ schema: text, threadId: text, lastActivity: z.coerce.date().nullable() });
/** A search reads each thread whole. Its report names this many threads that it could not read, so it names them all. */
const THREADS_PER_SEARCH = MAX_LISTED;

export function threadHandlers({ jobs }: Services): Handlers<ThreadRoute> {
  const replays = new ReplayCache();
  return {
    async threads(call) {
      const { order, limit, cursor } = call.query;
      const { threads, next, unlabelled } = order
        ? await readThreadPageByDate(call.context, selectionOf(call), {
            order,
            limit,
            after: fromCursor(dateCursor, cursor),
          })
        : await readRequestedPage(call, limit);
      return { items: threads, unlabelled, nextCursor: next && toCursor(next) };
    },

    search: searchThreadPage,
    thread: ({ context, id }) => readThreadDetails(context, id),
    verify: ({ context, id }) => verify(context, { threadIds: [id] }),

    async replay({ context, id, query, http }) {
      const { replay } = await replays.get(context, id, { generation: query.generation, reload: true });
      return verbatimReply(http, replay);
    },

    async replayStep({ context, id, query: { generation, number, from }, http }) {
      const { thread, replay } = await replays.get(context, id, { generation, reload: false });
      const step = replay.steps[number - 1];
      if (!step) throw noSuchStep(number);
      const answer: ResponseOf<"replayStep"> = { step, ...thread.stateAtStep(number, from ?? step.previous) };
      return verbatimReply(http, answer);
    },

    async restore({ context, caller, id, query, body, http }) {
      if (body.evenIfForgotten) requirePermission(caller, "read");
      const job = await jobs.restore(context, id, { ...body, wait: query.wait });
      const outcome = job && job.status !== "done" ? "queued" : job?.result?.threads ? "restored" : "live";
      const answer: Answer<"restore"> = { schema: context.settings.schema, threadId: id, outcome, job };
      return jsonReply(http, answer, outcome === "queued" ? 202 : 200);
    },
  };
}

function readRequestedPage(call: Call<"threads"> | Call<"search">, limit: number): Promise<ThreadPage> {
  return readThreadPage(call.context, selectionOf(call), limit, fromCursor(threadCursor, call.query.cursor));
}

function selectionOf({ query }: Call<"threads"> | Call<"search">): Selection {
  const { prefix, status, state, where, held, damaged } = query;
  return {
    ...{ prefix, statuses: status, states: state, held, damaged, ...periodOf(query) },
    where: where && parseWhere(where),
  };
}

async function searchThreadPage(call: Call<"search">): Promise<Answer<"search">> {
  const { context, body } = call;
  const { threads, next, unlabelled } = await readRequestedPage(call, THREADS_PER_SEARCH);
  const hits = new Map<string, SearchHit>();
  const onHit = (hit: SearchHit): void => void hits.set(threadNameKey(hit), hit);
  const totals = {
    searched: 0,
    incomplete: 0,
    incompleteThreads: [] as ThreadName[],
    failures: noUnfinishedThreads().failures,
  };
  const groups = idsBySchema(threads);
  // An empty page is searched too, so that a text which `search` refuses is refused on every page.
  for (const [schema, threadIds] of groups.length > 0 ? groups : [[undefined, []] as [undefined, string[]]]) {
    const report = await search(context, { text: body.text, tool: body.tool }, { schema, threadIds }, { onHit });
    totals.searched += report.searched;
    totals.incomplete += report.incomplete;
    totals.incompleteThreads.push(...report.incompleteThreads);
    totals.failures.push(...report.failures);
  }
  const items = threads
    .map((thread) => ({ thread, matches: hits.get(threadNameKey(thread))?.matches ?? [] }))
    .filter(({ matches }) => matches.length > 0);
  return { items, nextCursor: next && toCursor(next), unlabelled, ...totals };
}

interface LoadedReplay {
  thread: LoadedThread;
  replay: Replay;
}

/**
 * Keeps the last few replays, so that stepping through a thread reads it once. The journal records who read a thread,
 * so an entry serves only the caller who loaded it.
 */
class ReplayCache {
  private readonly entries = new LRUCache<string, { version: string; loaded: Promise<LoadedReplay> }>({
    max: 4,
    ttl: 5 * MINUTE,
    ttlAutopurge: true,
  });

  async get(
    context: Context,
    threadId: string,
    { generation, reload }: { generation: number | undefined; reload: boolean },
  ): Promise<LoadedReplay> {
    const key = JSON.stringify([context.author, context.settings.schema, threadId, generation]);
    const version = await readThreadVersion(context, threadId);
    const cached = this.entries.get(key);
    if (!reload && cached?.version === version) return cached.loaded;
    const loaded = loadThread(context, threadId, { generation }).then((thread) => ({
      thread,
      replay: thread.replay(),
    }));
    this.entries.set(key, { version, loaded });
    return loaded.catch((error: unknown) => {
      this.entries.delete(key);
      throw error;
    });
  }
}

/** A text that changes when any process archives, restores, expires or erases the thread. */
async function readThreadVersion(context: Context, threadId: string): Promise<string> {
  const { db, settings } = context;
  const digest = threadDigest((await requireStoreIdentity(context)).salt, settings.schema, threadId);
  const { epoch } = await readThread(db, settings.schema, threadId);
  return JSON.stringify([epoch, (await readTombstones(db, [digest])).get(digest)]);
}
