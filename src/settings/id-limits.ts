// How many threads one request may take.
import { UsageError } from "../base/errors.js";

export const MAX_THREAD_IDS = 1_000_000;
/** For a request that handles all of its threads in one piece, as a receipt or a bundle's manifest does. */
export const MAX_IDS_IN_ONE_RECORD = 100_000;
/** The same, for threads chosen by label or age. A larger receipt or manifest could not be read again. */
export const MAX_THREADS_IN_ONE_RECORD = 300_000;

export function requireFewIds(
  count: number | undefined,
  { what = "A request", limit = MAX_THREAD_IDS, hint = "Split the list, or choose threads by label or age." } = {},
): void {
  if (count !== undefined && count > limit)
    throw new UsageError(`${what} takes at most ${limit.toLocaleString("en-US")} thread ids`, { hint });
}

export function requireFewThreads(count: number, what: string, limit: number): void {
  if (count <= limit) return;
  const [most, chosen] = [limit, count].map((number) => number.toLocaleString("en-US"));
  throw new UsageError(`${what} takes at most ${most} threads, and this one would take ${chosen}`, {
    hint: "Take the older threads first, with `until`.",
    cliHint: "Take the older threads first, with --until.",
  });
}
