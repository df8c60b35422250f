import { holdPages, readFilterHolds } from "../../catalog/holds.js";
import type { Layout } from "../../checkpoints/layout.js";
import type { Context } from "../context.js";
import { addShortfall, type Shortfall } from "../results/outcomes.js";
import { copyLiveThreads } from "./copies.js";
import { holdMatches } from "./place.js";

/** A sweep's part in holds: takes in threads that filters now match, and copies held threads that have changed. */
export async function refreshHolds(
  context: Context,
  layouts: Layout[],
  report: Shortfall & { heldCopies: number },
  signal: AbortSignal,
): Promise<void> {
  for (const layout of layouts) {
    for (const filter of await readFilterHolds(context.db, layout.schema)) await holdMatches(context, filter);
    for await (const holds of holdPages(context.db, { schemas: [layout.schema] })) {
      const threadIds = holds.flatMap(({ threadId }) => threadId ?? []);
      for (const outcome of await copyLiveThreads(context, layout, threadIds, signal)) {
        if (outcome.result === "failed") addShortfall(report, layout.schema, outcome);
        else report.heldCopies += Number(!outcome.reused);
      }
    }
  }
}
