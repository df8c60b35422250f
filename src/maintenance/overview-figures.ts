// The figures of the console's overview. They are costly to take, so `serve` records them in the catalog.
import type { ThreadStatus } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import type { Context } from "../core/context.js";
import { resolveSchemas } from "../core/find-threads.js";
import type { Sql } from "../db/database.js";
import { estimateReclaim } from "../reclaim/estimate.js";
import { THREAD_STATES, type ThreadState } from "../settings/settings.js";
import { DAY } from "../settings/units.js";
import { readArchiveTotals, stats } from "./stats.js";

interface OverviewFigures {
  hotBytes: number;
  /** Older measurements lack it. */
  reclaimableBytes?: number;
  coldBytes: number;
  sourceBytes: number;
  coldSourceBytes: number;
  archives: number;
  verifiedArchives: number;
  verifiedWithinDays: number;
  threadsByStatus: Record<ThreadStatus, number>;
  threadsByState: Record<ThreadState, { live: number; archived: number }>;
  monthlySavings: number;
}

export interface RecordedMeasurement {
  at: Date;
  /** Both in milliseconds. */
  took: number;
  age: number;
  figures: OverviewFigures;
}

interface SizeAt extends Pick<OverviewFigures, "hotBytes" | "coldBytes"> {
  at: Date;
}

interface ArchiveGroup {
  status: ThreadStatus;
  state: ThreadState;
  threads: number;
  /** Archives of any generation. */
  verified: number;
}

/** Takes the figures, in one pass over the live threads and two over the catalog, and records them. */
export async function measureOverview(context: Context, signal?: AbortSignal): Promise<void> {
  const { db, settings } = context;
  const { prices, scrub } = settings;
  const schemas = await resolveSchemas(context);
  const started = performance.now();
  // A database that was rebuilt from the store may have no checkpoint tables yet.
  const present: string[] = [];
  for (const schema of schemas) if (await findLayout(db, schema)) present.push(schema);
  const presentOnly = { ...context, settings: { ...settings, schemas: present } };
  const live = present.length > 0 ? await stats(presentOnly, () => signal?.throwIfAborted()) : null;
  const archived = (present.length === schemas.length && live?.archived) || (await readArchiveTotals(db, schemas));
  const verifiedWithinDays = scrub.every === "never" ? 30 : Math.ceil(scrub.every / DAY);
  const byState = THREAD_STATES.map((state) => [state, { live: live?.byState[state].threads ?? 0, archived: 0 }]);
  const figures: OverviewFigures = {
    hotBytes: live?.bytesOnDisk ?? 0,
    reclaimableBytes: await estimateReclaim(db, present),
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

async function recordMeasurement(sql: Sql, schemas: string[], figures: OverviewFigures, took: number): Promise<void> {
  await sql.query(
    `with old as (delete from coldthread.measurements where hour < now() - interval '400 days')
      insert into coldthread.measurements values ($1, date_trunc('hour', now()), now(), $2, $3)
      on conflict (schemas, hour) do update set at = now(), took_ms = $2, figures = $3`,
    [schemas, took, JSON.stringify(figures)],
  );
}

export async function lastMeasurement(sql: Sql, schemas: string[]): Promise<RecordedMeasurement | undefined> {
  const [last] = await sql.query<RecordedMeasurement>(
    `select at, took_ms as took, 1000 * extract(epoch from now() - at)::float8 as age, figures
      from coldthread.measurements where schemas = $1 order by hour desc limit 1`,
    [schemas],
  );
  return last;
}

/** Oldest first: one for each hour of the last two days, and for each day before those. */
export function readSizeHistory(sql: Sql, schemas: string[]): Promise<SizeAt[]> {
  const period = "case when hour > now() - interval '2 days' then hour else date_trunc('day', hour) end";
  return sql.query<SizeAt>(
    `select distinct on (${period}) at, figures->'hotBytes' as "hotBytes", figures->'coldBytes' as "coldBytes"
      from coldthread.measurements where schemas = $1 order by ${period}, at desc`,
    [schemas],
  );
}

function countArchiveGroups(sql: Sql, schemas: string[], verifiedWithinDays: number): Promise<ArchiveGroup[]> {
  return sql.query<ArchiveGroup>(
    `select status, state, count(*) filter (where a.generation = t.generation)::int as threads,
        count(*) filter (where damage is null and checked_at > now() - $2 * interval '1 day')::int as verified
      from coldthread.archives a join coldthread.threads t using (schema_name, thread_id)
      where schema_name = any($1) group by 1, 2`,
    [schemas, verifiedWithinDays],
  );
}
