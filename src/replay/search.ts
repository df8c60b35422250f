// Searches a selection's threads: selects them, searches them in batches, and adds up the results.

import { chunksOf } from "../base/collections.js";
import type { Problem } from "../base/errors.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import type { Context } from "../core/context.js";
import type { ThreadSource } from "../core/find-threads.js";
import {
  addUnfinishedThread,
  type Failed,
  MAX_LISTED,
  noUnfinishedThreads,
  type UnfinishedThreads,
  type Watch,
} from "../core/outcomes.js";
import { openSelection, type Selection, selectedPages, type UnlabelledCount } from "../core/select.js";
import { readEachThread } from "./read-threads.js";
import { createSearcher, type Searcher, type SearchQuery, type SearchResult } from "./search-rows.js";
import { ThreadRows } from "./thread-rows.js";

export interface SearchHit extends SearchResult, ThreadName {}

export interface SearchReport extends Pick<UnfinishedThreads, "failed" | "failures">, UnlabelledCount {
  searched: number;
  found: number;
  /** Threads with a value that could not be read, where the text may be unseen. */
  incomplete: number;
  /** The first `MAX_LISTED` of them. */
  incompleteThreads: ThreadName[];
  /** It was aborted, or the database or the store failed: selected threads may be left that no count includes. */
  stopped: boolean;
}

export interface SearchOptions extends Watch {
  /** Called for each thread that has a match, in a fixed order, once the hit is in the journal. */
  onHit(hit: SearchHit): void | Promise<void>;
}

/** What became of one batch of one schema's threads, as plain JSON. */
export interface BatchResult {
  searched: number;
  hits: SearchHit[];
  incomplete: string[];
  failures: Failed[];
  stopped: boolean;
}

const THREADS_PER_BATCH = 250;
const MATCHES_PER_THREAD = 5;

/** Looks for a text, or for calls of a tool, in the live and archived threads that are selected. */
export async function search(
  context: Context,
  query: string | SearchQuery,
  selection: Selection,
  options: SearchOptions,
): Promise<SearchReport> {
  const searcher = openSearcher(context, typeof query === "string" ? { text: query } : query);
  const tally = new SearchTally(options);
  for await (const { source, threadIds } of searchBatches(context, selection, tally.report)) {
    await tally.add(source.schema, await searchBatch(context, source, threadIds, searcher, options.signal));
    if (tally.report.stopped) break;
  }
  return tally.report;
}

/** Refuses a bad query or key before any thread is read. */
export function openSearcher({ settings }: Context, query: SearchQuery): Searcher {
  const searcher = createSearcher(query, { aesKey: settings.langgraphAesKey, limit: MATCHES_PER_THREAD });
  searcher(new ThreadRows());
  return searcher;
}

/** Journals the search, then gives the selected threads. `count` gains those that lack a label. */
export async function* searchBatches(
  context: Context,
  selection: Selection,
  count: UnlabelledCount,
): AsyncGenerator<{ source: ThreadSource; threadIds: string[] }> {
  const parts = await openSelection(context, selection);
  // The text itself may be a quotation, and the journal keeps no conversation text.
  if (parts.some(({ source }) => source.hasCatalog))
    await appendJournal(context.db, context.author, [{ action: "search" }]);
  for (const part of parts) {
    for await (const page of selectedPages(context, [part], count)) {
      for (const threads of chunksOf(page, THREADS_PER_BATCH))
        yield { source: part.source, threadIds: threads.map(({ threadId }) => threadId) };
    }
  }
}

/** Each hit is in the journal before this returns. */
export async function searchBatch(
  context: Context,
  source: ThreadSource,
  threadIds: string[],
  searcher: Searcher,
  signal?: AbortSignal,
): Promise<BatchResult> {
  const batch: BatchResult = { searched: 0, hits: [], incomplete: [], failures: [], stopped: false };
  const entry = ({ matches }: SearchResult) => (matches.length > 0 ? { action: "search-hit" } : null);
  const untried = new Set(threadIds);
  let fatal: Problem | undefined;
  for await (const outcomes of readEachThread(context, source, threadIds, { take: searcher, entry, signal })) {
    for (const outcome of outcomes) {
      const { threadId } = outcome;
      untried.delete(threadId);
      if (outcome.result === "failed") {
        batch.failures.push({ result: "failed", threadId, problem: outcome.problem });
        if (outcome.fatal) fatal = outcome.problem;
      } else if (outcome.result === "read") {
        batch.searched++;
        if (!outcome.value.complete) batch.incomplete.push(threadId);
        if (outcome.value.matches.length > 0) batch.hits.push({ threadId, schema: source.schema, ...outcome.value });
      }
    }
  }
  // A caller that goes on to its next page must not take these for threads without a match.
  if (fatal) for (const threadId of untried) batch.failures.push({ result: "failed", threadId, problem: fatal });
  return { ...batch, stopped: fatal !== undefined || untried.size > 0 };
}

/** Adds up the batches, and hands on their hits. */
export class SearchTally {
  readonly #unfinished = noUnfinishedThreads();
  readonly report: SearchReport = {
    ...{ searched: 0, found: 0, incomplete: 0, unlabelled: 0, failed: 0 },
    ...{ incompleteThreads: [], failures: this.#unfinished.failures, stopped: false },
  };

  constructor(private readonly options: SearchOptions) {}

  async add(schema: string, { searched, hits, incomplete, failures, stopped }: BatchResult): Promise<void> {
    const { report, options } = this;
    report.searched += searched;
    report.found += hits.length;
    report.failed += failures.length;
    report.stopped ||= stopped;
    for (const failure of failures) addUnfinishedThread(this.#unfinished, schema, failure);
    for (const threadId of incomplete)
      if (report.incomplete++ < MAX_LISTED) report.incompleteThreads.push({ schema, threadId });
    for (const hit of hits) await options.onHit(hit);
    options.onProgress?.({ done: report.searched + report.failed, total: null, bytes: 0 });
  }
}
