// A search on the workers: its caller selects the threads, and submits a job for each batch of them.
import { deleteJobs, readJob } from "../src/catalog/jobs.js";
import type { Context } from "../src/core/context.js";
import { ERASED } from "../src/core/erase-from-jobs.js";
import { openSource } from "../src/core/find-threads.js";
import { submitJob } from "../src/core/jobs.js";
import type { Selection } from "../src/core/select.js";
import { decryptBytes, encryptBytes } from "../src/format/age.js";
import type { OpenHeader } from "../src/format/age-keys.js";
import type { Queues } from "../src/queue/queues.js";
import {
  type BatchResult,
  openSearcher,
  type SearchHit,
  type SearchOptions,
  type SearchReport,
  SearchTally,
  searchBatch,
  searchBatches,
} from "../src/replay/search.js";
import type { SearchQuery } from "../src/replay/search-rows.js";
import { JobGoneError, openOwnQueues, waitForResult, warningIfNoWorker } from "./requests.js";
import { type JobRunner, tryAgain } from "./worker-context.js";

/** Threads are named in the fields that an erasure looks for. The request is dropped however the job ends. */
interface SearchJob {
  request: { query: SearchQuery; schema: string; threadIds: string[]; recipient: string };
  state: null;
  result: Pick<BatchResult, "searched" | "failures" | "stopped"> & {
    schema: string;
    incomplete: { threadIds: string[] };
    found: { threadId: string }[];
    /**
     * The hit of each thread that was `found`, encrypted to the request's `recipient`. Only the caller has that key, so
     * no conversation text goes to Postgres, its backups or its replicas.
     */
    hits: string;
  };
}

interface Submitted {
  id: string;
  request: SearchJob["request"];
}

/** Enough for eight workers. */
const JOBS_AT_ONCE = 16;
export const SEARCH_RETRIES = 3;

/** `search`, done by the workers with their keys. It has the same hits, in the same order. */
export async function searchOnQueue(
  context: Context,
  textOrQuery: string | SearchQuery,
  selection: Selection,
  options: SearchOptions,
): Promise<SearchReport> {
  const { db, log } = context;
  const { signal } = options;
  const { text, tool } = typeof textOrQuery === "string" ? { text: textOrQuery, tool: undefined } : textOrQuery;
  openSearcher(context, { text, tool });
  const { recipient, openHeader } = await (await import("../src/format/age-keys.js")).temporaryKey();
  const queues = await openOwnQueues(context);
  const tally = new SearchTally(options);
  const submitted: Submitted[] = [];
  const collectUntil = async (left: number): Promise<void> => {
    for (let job = submitted[0]; job && submitted.length > left && !tally.report.stopped; job = submitted[0]) {
      const result = await collect(context, queues, job, signal);
      await deleteJobs(db, [job.id]);
      submitted.shift();
      await tally.add(result.schema, await batchOf(result, openHeader));
    }
  };
  try {
    await warningIfNoWorker(context, queues, async () => {
      for await (const { source, threadIds } of searchBatches(context, selection, tally.report)) {
        const request = { query: { text, tool }, schema: source.schema, threadIds, recipient };
        submitted.push({ id: await submitJob(context, { kind: "search", request }, queues), request });
        await collectUntil(JOBS_AT_ONCE - 1);
        if (tally.report.stopped) break;
      }
      await collectUntil(0);
    });
  } catch (error) {
    if (!signal?.aborted || error !== signal.reason) throw error;
    tally.report.stopped = true;
  } finally {
    // A worker that has one of them stops at its next heartbeat.
    const ids = submitted.map(({ id }) => id);
    await deleteJobs(db, ids).catch(() => log.warn({}, "The search's jobs stay on record until a worker ends them"));
    await queues.close();
  }
  return tally.report;
}

/**
 * It asks again if the job's record has gone: an erasure deletes unfinished searches, and a result is kept for only so
 * long, which a caller that is piped into a pager can outlast.
 */
async function collect(
  context: Context,
  queues: Queues,
  job: Submitted,
  signal: AbortSignal | undefined,
): Promise<SearchJob["result"]> {
  for (;;) {
    signal?.throwIfAborted();
    const record = await readJob<SearchJob>(context.db, job.id);
    if (!record) job.id = await submitJob(context, { kind: "search", request: job.request }, queues);
    try {
      return record?.result ?? (await waitForResult<SearchJob>(context, queues, job.id, { abandon: signal }));
    } catch (error) {
      if (!(error instanceof JobGoneError)) throw error;
    }
  }
}

async function batchOf(result: SearchJob["result"], openHeader: OpenHeader): Promise<BatchResult> {
  const { searched, failures, stopped, incomplete, found } = result;
  const all: SearchHit[] = JSON.parse(String(await decryptBytes(Buffer.from(result.hits, "base64"), openHeader)));
  const hits = all.filter(({ threadId }, at) => found[at]?.threadId !== ERASED || threadId === ERASED);
  return { searched, failures, stopped, hits, incomplete: incomplete.threadIds };
}

export const runSearchJob: JobRunner<SearchJob> = async (worker, job, request, signal) => {
  const { context } = job;
  const { query, schema, threadIds, recipient } = request;
  const source = await openSource(context, schema);
  const { hits, incomplete, ...batch } = await searchBatch(
    context,
    source,
    threadIds,
    openSearcher(context, query),
    signal,
  );
  if (batch.stopped && worker.closing.aborted) return { status: "waiting", later: 0 };
  const retry = batch.failures.some(({ problem }) => problem.retryable) && tryAgain(worker, job, SEARCH_RETRIES);
  if (retry) return retry;
  const keyring = (await import("../src/format/age-keys.js")).keyringFor(recipient);
  const result = {
    ...{ ...batch, schema, incomplete: { threadIds: incomplete } },
    found: hits.map(({ threadId }) => ({ threadId })),
    hits: (await encryptBytes(Buffer.from(JSON.stringify(hits)), keyring)).toString("base64"),
  };
  return { status: "done", result };
};
