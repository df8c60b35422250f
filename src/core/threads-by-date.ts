// Lists the selected threads in order of last activity, live and archived together.

import { archivedThreadsByActivity } from "../catalog/listing.js";
import type { Context } from "./context.js";
import type { ThreadSummary } from "./describe-threads.js";
import { livePages, matchThreads, openSelection, type SchemaSelection, type Selection } from "./select.js";

export type DateOrder = "newest" | "oldest";

/** A thread's place in the order. Threads with no time come last either way. */
export type DateCursor = Pick<ThreadSummary, "schema" | "threadId" | "lastActivity">;

export interface DatePage {
  threads: ThreadSummary[];
  /** Null at the end. */
  next: DateCursor | null;
  /** Of the whole selection, and given with its first page only. */
  unlabelled: number | null;
}

const ARCHIVED_AT_ONCE = 500;

/** No index knows when a live thread was last active, so each page takes a pass over them. It keeps only the best. */
export async function readThreadPageByDate(
  context: Context,
  selection: Selection,
  { order, limit, after }: { order: DateOrder; limit: number; after?: DateCursor | undefined },
): Promise<DatePage> {
  const parts = await openSelection(context, selection, { anyKey: after !== undefined });
  const first = new FirstThreads(order, limit + 1, after);
  const count = { unlabelled: 0 };
  for (const part of parts) for await (const threads of livePages(context, part, count)) first.add(threads);
  for (const part of parts) if (part.source.hasCatalog) await addArchived(context, part, first);
  const threads = first.threads.slice(0, limit);
  const last = first.threads.length > limit ? threads.at(-1) : undefined;
  return {
    threads,
    next: last ? { schema: last.schema, threadId: last.threadId, lastActivity: last.lastActivity } : null,
    unlabelled: after ? null : count.unlabelled,
  };
}

/** Reads the catalog in order, until the rest of it can no longer be among the first. */
async function addArchived(context: Context, part: SchemaSelection, first: FirstThreads): Promise<void> {
  const { schema } = part.source;
  for (let after = first.after; ; ) {
    const range = { order: first.order, after, limit: ARCHIVED_AT_ONCE };
    const places = await archivedThreadsByActivity(context.db, schema, part.archives, range);
    const ids = places.filter((place) => first.hasRoomFor(place)).map(({ threadId }) => threadId);
    first.add((await matchThreads(context, part, ids)).selected);
    after = places[ARCHIVED_AT_ONCE - 1];
    if (!after || !first.hasRoomFor(after)) return;
  }
}

/** The first `size` threads after a cursor, of all that it has been given. */
class FirstThreads {
  threads: ThreadSummary[] = [];

  constructor(
    readonly order: DateOrder,
    private readonly size: number,
    readonly after: DateCursor | undefined,
  ) {}

  add(threads: ThreadSummary[]): void {
    // A thread that has both rows and an archive is given twice.
    const isNew = (thread: ThreadSummary): boolean =>
      !this.threads.some(({ schema, threadId }) => schema === thread.schema && threadId === thread.threadId);
    const wanted = threads.filter(
      (thread) => (!this.after || this.compare(thread, this.after) > 0) && this.hasRoomFor(thread) && isNew(thread),
    );
    this.threads = [...this.threads, ...wanted].sort((a, b) => this.compare(a, b)).slice(0, this.size);
  }

  hasRoomFor(place: DateCursor): boolean {
    const last = this.threads[this.size - 1];
    return !last || this.compare(place, last) < 0;
  }

  /** Ties go by the names' bytes, as they do in the catalog. */
  private compare(a: DateCursor, b: DateCursor): number {
    const rank = ({ lastActivity }: DateCursor): number =>
      lastActivity ? (this.order === "newest" ? -1 : 1) * lastActivity.getTime() : Number.MAX_SAFE_INTEGER;
    const name = ({ schema, threadId }: DateCursor): Buffer => Buffer.from(`${schema}\0${threadId}`);
    return rank(a) - rank(b) || Buffer.compare(name(a), name(b));
  }
}
