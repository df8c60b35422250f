// The catalog SQL behind the metrics. Times are seconds since the epoch, and every figure is of all schemas together.

import { LAST_LOOK } from "../catalog/migrations/007-cold-archives.js";
import type { Sql } from "../db/database.js";

interface HealthFigures {
  createdAt: number;
  paused: boolean;
  rebuilding: boolean;
  damaged: number;
  pendingErasures: number;
  oldestErasureAt: number | null;
  unsealedEntries: number;
}

/** Reads only indexes and small tables, however many archives there are. */
export async function readHealthFigures(sql: Sql): Promise<HealthFigures> {
  const [figures] = await sql.query<HealthFigures>(
    `select (select date_part('epoch', min(applied_at)) from coldthread.migrations) as "createdAt",
        exists (select from coldthread.pauses) as paused, rebuilding or rebuild is not null as rebuilding,
        (select count(*)::int from coldthread.archives where damage is not null) as damaged,
        (select coalesce(sum(entries), 0)::int from coldthread.journal where seq is null) as "unsealedEntries", erasures.*
      from coldthread.control, (select -- A request may be waiting for the long-term store alone.
          greatest(count(*), (select count(*) from coldthread.receipts where pending_id is not null))::int as "pendingErasures",
          date_part('epoch', min(at)) as "oldestErasureAt"
        from (select requested_at as at from coldthread.erasure_requests
          union all select erased_at from coldthread.tombstones where finished_at is null) pending) erasures`,
  );
  if (!figures) throw new Error("coldthread.control has no row");
  return figures;
}

export interface CatalogCounts {
  takenAt: number;
  archives: number;
  sourceBytes: number;
  storedBytes: number;
  oldestCheckAt: number | null;
  holds: number;
  threads: Record<"archived" | "trimmed" | "forgotten", number>;
}

/** Reads every row of the catalog's two large tables. */
export async function countCatalog(sql: Sql): Promise<CatalogCounts> {
  const [counts] = await sql.query<CatalogCounts>(
    `select date_part('epoch', now()) as "takenAt", count(*)::int as archives, date_part('epoch', min(${LAST_LOOK})) as "oldestCheckAt",
        coalesce(sum(source_bytes), 0)::float8 as "sourceBytes", coalesce(sum(stored_bytes), 0)::float8 as "storedBytes",
        (select count(*)::int from coldthread.holds where released_at is null and filter_id is null) as holds,
        (select json_build_object('archived', count(*) filter (where status = 'archived'),
          'trimmed', count(*) filter (where status = 'trimmed'),
          'forgotten', count(*) filter (where status = 'forgotten')) from coldthread.threads) as threads
      from coldthread.archives`,
  );
  if (!counts) throw new Error("An aggregate returned no row");
  return counts;
}
