// How many threads one request may name by id.
import { UsageError } from "../base/errors.js";

export const MAX_THREAD_IDS = 1_000_000;
/** For a request that handles all of its threads in one piece, as a receipt or a bundle's manifest does. */
export const MAX_IDS_IN_ONE_RECORD = 100_000;

export function requireFewIds(
  count: number | undefined,
  { what = "A request", limit = MAX_THREAD_IDS, hint = "Split the list, or choose threads by label or age." } = {},
): void {
  if (count !== undefined && count > limit)
    throw new UsageError(`${what} takes at most ${limit.toLocaleString("en-US")} thread ids`, { hint });
}
