import pLimit from "p-limit";
import { chunksOf } from "../base/chunks.js";
import { appendJournal } from "../catalog/journal.js";
import type { Context } from "../core/context.js";
import { addShortfall, failed, noShortfall, type Shortfall, stopsEveryThread, type Watch } from "../core/outcomes.js";
import type { LabelCoverage, SchemaSelection, Selection } from "../core/select.js";
import { openSelection, selectedPages } from "../core/select.js";
import type { Source } from "../core/source.js";
import { type SearchResult, searchRows } from "./find-text.js";
import { gatherRows } from "./read-thread.js";
import { ThreadRows } from "./thread-rows.js";

export interface SearchHit extends SearchResult {
  schema: string;
  threadId: string;
}

export interface SearchReport extends Pick<Shortfall, "failed" | "failures">, LabelCoverage {
  searched: number;
  found: number;
  /** Threads with a value that could not be read, where the text may be unseen. */
  incomplete: number;
}

export interface SearchOptions extends Watch {
  /** Called for each thread that has the text, in a fixed order, once the reading is in the journal. */
  onHit(hit: SearchHit): void | Promise<void>;
}

/** Each thread in progress is held decoded in memory. */
const AT_ONCE = 4;
/** Threads between one output and the next. */
const STRIDE = 32;
const MATCHES_A_THREAD = 5;

/** Looks for a text, in any letter case, in the live and archived threads that the filter selects. */
export async function search(
  context: Context,
  text: string,
  selection: Selection,
  { onHit, onProgress, signal }: SearchOptions,
): Promise<SearchReport> {
  const { db, settings } = context;
  const look = (rows: ThreadRows): SearchResult =>
    searchRows(rows, text, { aesKey: settings.langgraphAesKey, limit: MATCHES_A_THREAD });
  // Refuses a bad text or key before any thread is read.
  look(new ThreadRows());
  const parts = await openSelection(context, selection);
  const hasCatalog = parts.some(({ source }) => source.hasCatalog);
  if (hasCatalog) {
    // The text itself may be a quotation, and the catalog keeps none.
    await appendJournal(db, context.author, [{ action: "search" }]);
  }

  const shortfall = noShortfall();
  const counts = { searched: 0, found: 0, incomplete: 0, unlabelled: 0 };
  let fatal = false;
  const searchThread = async (source: Source, threadId: string): Promise<SearchHit[]> => {
    if (fatal || signal?.aborted) return [];
    try {
      const result = look(await gatherRows(context, source, threadId));
      counts.searched++;
      counts.incomplete += Number(!result.complete);
      return result.matches.length > 0 ? [{ threadId, schema: source.schema, ...result }] : [];
    } catch (error) {
      addShortfall(shortfall, source.schema, failed(threadId, error));
      fatal ||= await stopsEveryThread(context, error);
      return [];
    } finally {
      onProgress?.({ done: counts.searched + shortfall.failed, total: null, bytes: 0 });
    }
  };
  for await (const { source, threadIds } of strides(context, parts, counts)) {
    const hits = (await pLimit(AT_ONCE).map(threadIds, (threadId) => searchThread(source, threadId))).flat();
    const entries = hits.map(({ schema, threadId }) => ({ action: "search-hit", thread: { schema, threadId } }));
    if (hasCatalog) await appendJournal(db, context.author, entries);
    counts.found += hits.length;
    for (const hit of hits) await onHit(hit);
    if (fatal || signal?.aborted) break;
  }
  return { ...counts, failed: shortfall.failed, failures: shortfall.failures };
}

async function* strides(
  context: Context,
  parts: SchemaSelection[],
  coverage: LabelCoverage,
): AsyncGenerator<{ source: Source; threadIds: string[] }> {
  for (const part of parts) {
    for await (const page of selectedPages(context, [part], coverage)) {
      for (const threads of chunksOf(page, STRIDE))
        yield { source: part.source, threadIds: threads.map(({ threadId }) => threadId) };
    }
  }
}
