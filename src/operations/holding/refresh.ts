import { holdPages, readFilterHolds } from "../../catalog/holds.js";
import { archivedThreadIds } from "../../catalog/listing.js";
import { readThreads } from "../../catalog/threads.js";
import { fingerprintText, fingerprintThreads } from "../../checkpoints/fingerprint.js";
import type { Layout } from "../../checkpoints/layout.js";
import type { Context } from "../context.js";
import { recordListedForLive } from "../reindex.js";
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
    const { schema } = layout;
    const filters = await readFilterHolds(context.db, schema);
    if (filters.length > 0) {
      // The guard cannot read the application's table, so it needs those labels in the catalog.
      await recordListedForLive(context, { schema, layout, hasCatalog: true }, signal);
      await holdMatches(context, filters, schema);
    }
    for await (const holds of holdPages(context.db, { schemas: [layout.schema] })) {
      const threadIds = await changedSinceCopy(context, layout, [
        ...new Set(holds.flatMap(({ threadId }) => threadId ?? [])),
      ]);
      for (const outcome of await copyLiveThreads(context, layout, threadIds, signal)) {
        if (outcome.result === "failed") addShortfall(report, layout.schema, outcome);
        else report.heldCopies += Number(!outcome.reused);
      }
    }
  }
}

/** Also those whose copy has been found damaged. */
function changedSinceCopy({ db }: Context, layout: Layout, threadIds: string[]): Promise<string[]> {
  const { schema } = layout;
  return db.transaction(
    async (tx) => {
      const fingerprints = await fingerprintThreads(tx, layout, threadIds);
      const recordOf = await readThreads(tx, schema, threadIds);
      const damaged = await archivedThreadIds(
        tx,
        schema,
        { threadIds, damaged: true, current: true },
        { limit: threadIds.length },
      );
      return [...fingerprints]
        .filter(([id, now]) => damaged.includes(id) || recordOf(id).copiedFingerprint !== fingerprintText(now))
        .map(([id]) => id);
    },
    { snapshot: true, byIndex: true },
  );
}
