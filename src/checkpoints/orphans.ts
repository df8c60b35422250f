import type { Sql } from "../db/sql.js";
import { ASKED_THREADS, askedRows, askedValues } from "./asked-threads.js";
import type { Layout } from "./layout.js";
import { hasColumn, isShallow } from "./tables.js";

/** Rows that no checkpoint leads to, as a clean-up that deleted from `checkpoints` alone leaves them. */
export interface Orphans {
  blobs: number;
  writes: number;
}

export async function countOrphans(sql: Sql, layout: Layout, threadIds: string[]): Promise<Orphans> {
  const [orphans] = await sql.query<Orphans>(
    `select coalesce(sum((${blobs(layout)})), 0)::float8 as blobs, coalesce(sum((${writes(layout)})), 0)::float8 as writes
      from ${ASKED_THREADS}`,
    askedValues(layout, threadIds),
  );
  return orphans ?? { blobs: 0, writes: 0 };
}

function blobs(layout: Layout): string {
  const versioned = hasColumn(layout.tables.checkpoint_blobs, "version");
  return unmatched(
    `select r.checkpoint_ns::text as ns, r.channel::text as name, ${versioned ? "r.version::text" : "''"} as version
      ${askedRows(layout, "checkpoint_blobs")}`,
    `select ns, key, ${versioned ? "value" : "''"}
      from (select r.checkpoint_ns::text as ns, r.checkpoint::jsonb->'channel_versions' as versions
        ${askedRows(layout, "checkpoints")} offset 0) c,
      jsonb_each_text(case when jsonb_typeof(versions) = 'object' then versions end)`,
  );
}

/** The shallow saver keeps the writes of a parent that it has overwritten, so there only the namespace must match. */
function writes(layout: Layout): string {
  const id = isShallow(layout.tables) ? "''" : "r.checkpoint_id::text";
  const key = `select r.checkpoint_ns::text as ns, ${id} as name, '' as version`;
  return unmatched(`${key} ${askedRows(layout, "checkpoint_writes")}`, `${key} ${askedRows(layout, "checkpoints")}`);
}

/** Grouping cannot turn quadratic on a long thread, as an anti-join planned for a short one would. */
function unmatched(rows: string, references: string): string {
  return `select sum(held) from (
      select sum(own) as held from (select *, 1 as own from (${rows}) a union all select *, 0 from (${references}) b) keys
      group by ns collate "C", name collate "C", version collate "C" having min(own) = 1) groups`;
}
