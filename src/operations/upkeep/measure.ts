import { countArchiveGroups, type Figures, recordMeasurement } from "../../catalog/measurements.js";
import { readArchiveTotals } from "../../catalog/totals.js";
import { findLayout } from "../../checkpoints/layout.js";
import { DAY } from "../../settings/duration.js";
import { THREAD_STATES } from "../../settings/settings.js";
import type { Context } from "../context.js";
import { schemasOf } from "../schemas.js";
import { stats } from "../stats.js";

/** Takes the overview's costly figures, in one pass over the live threads and two over the catalog, and records them. */
export async function measure(context: Context, signal?: AbortSignal): Promise<void> {
  const { db, settings } = context;
  const { prices, scrub } = settings;
  const schemas = await schemasOf(context);
  const started = performance.now();
  // A database that was rebuilt from the store may have no checkpoint tables yet.
  const present: string[] = [];
  for (const schema of schemas) if (await findLayout(db, schema)) present.push(schema);
  const narrowed = { ...context, settings: { ...settings, schemas: present } };
  const live = present.length > 0 ? await stats(narrowed, () => signal?.throwIfAborted()) : null;
  const archived = (present.length === schemas.length && live?.archived) || (await readArchiveTotals(db, schemas));
  const verifiedWithinDays = scrub.every === "never" ? 30 : Math.ceil(scrub.every / DAY);
  const byState = THREAD_STATES.map((state) => [state, { live: live?.byState[state].threads ?? 0, archived: 0 }]);
  const figures: Figures = {
    hotBytes: live?.bytesOnDisk ?? 0,
    coldBytes: archived.storedBytes,
    sourceBytes: archived.sourceBytes,
    coldSourceBytes: archived.coldSourceBytes,
    archives: archived.archives,
    verifiedArchives: 0,
    verifiedWithinDays,
    threadsByStatus: { live: live?.total.threads ?? 0, archived: 0, trimmed: 0, forgotten: 0 },
    threadsByState: Object.fromEntries(byState),
    monthlySavings: (archived.coldSourceBytes * prices.postgres - archived.storedBytes * prices.store) / 1e9,
  };
  for (const { status, state, threads, verified } of await countArchiveGroups(db, schemas, verifiedWithinDays)) {
    figures.verifiedArchives += verified;
    if (status === "live") continue;
    figures.threadsByStatus[status] += threads;
    // A trimmed thread has rows, so it has been counted among the live ones.
    if (status === "trimmed") figures.threadsByStatus.live = Math.max(0, figures.threadsByStatus.live - threads);
    else figures.threadsByState[state].archived += threads;
  }
  await recordMeasurement(db, settings.schemas, figures, performance.now() - started);
}
