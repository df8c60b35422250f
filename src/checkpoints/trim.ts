import { literal, objectOrNull, type Sql } from "../db/sql.js";
import type { RemoveRows } from "./delete.js";
import { fingerprintThreads } from "./fingerprint.js";
import { type Layout, rowsOf, tableOf } from "./layout.js";
import type { ThreadSize } from "./measure.js";
import { measureRows } from "./measure.js";
import type { PerTable } from "./tables.js";
import { isShallow, TABLE_NAMES } from "./tables.js";
import type { TrimPlan } from "./trim-plan.js";
import { planTrims } from "./trim-plan.js";

export const NOTHING_TO_TRIM = "it has no history that its newest state can do without";

const SAME_NAMESPACE = "r.thread_id = h.thread_id and r.checkpoint_ns = h.checkpoint_ns";

/**
 * Deletes the checkpoints before those that the plan keeps, with their writes and blobs. One statement both deletes and
 * takes the fingerprint, so the two see the same rows; whatever is committed meanwhile stays.
 */
export const trimThreads: RemoveRows = async (sql, layout, threadIds) => {
  const { safeIds, oldestKept, removed } = trimSql(layout, await planTrims(sql, layout, threadIds));
  const deletes = TABLE_NAMES.map(
    (table) => `old_${table} as (delete from ${tableOf(layout, table)} r using oldest_kept h where ${removed[table]})`,
  );
  return fingerprintThreads(sql, layout, safeIds, `with ${oldestKept}, ${deletes.join(", ")}`);
};

export type TrimPreview = { unsafe: string } | { removesCheckpoints: boolean; removed: ThreadSize };

/** What `trimThreads` would do to each thread that has a checkpoint. */
export async function previewTrims(sql: Sql, layout: Layout, threadIds: string[]): Promise<Map<string, TrimPreview>> {
  if (threadIds.length === 0 || isShallow(layout.tables)) return new Map();
  const plans = await planTrims(sql, layout, threadIds);
  const { oldestKept, removed } = trimSql(layout, plans);
  const sizeOf = await measureRows(
    sql,
    layout,
    `with ${oldestKept}`,
    (table) => `oldest_kept h, ${tableOf(layout, table)} r where ${removed[table]}`,
  );
  return new Map(
    [...plans].map(([id, plan]) => [
      id,
      "unsafe" in plan ? plan : { removesCheckpoints: plan.removesCheckpoints, removed: sizeOf(id) },
    ]),
  );
}

/** The relation `oldest_kept`, and for each table the condition on a row `r` that goes, given its namespace's `h`. */
function trimSql(
  layout: Layout,
  plans: Map<string, TrimPlan>,
): { safeIds: string[]; oldestKept: string; removed: PerTable<string> } {
  const safe = [...plans].flatMap(([id, plan]) =>
    "unsafe" in plan ? [] : [[id, Object.fromEntries(plan.keepFrom)] as const],
  );
  const safeIds = safe.map(([id]) => id);
  const keepFrom = `${literal(JSON.stringify(Object.fromEntries(safe)))}::jsonb`;
  // Before format 4, a checkpoint's pending `Send`s are in its parent's writes.
  const oldestKept = `oldest_kept as materialized (
    select thread_id, checkpoint_ns, checkpoint_id,
      case when checkpoint::jsonb->>'v' is distinct from '4' then parent_checkpoint_id end as sends_at,
      (select coalesce(jsonb_object_agg(array[key, value]::text, true), '{}')
        from ${tableOf(layout, "checkpoints")} r, jsonb_each_text(${objectOrNull("r.checkpoint::jsonb->'channel_versions'")})
        where ${SAME_NAMESPACE} and r.checkpoint_id >= h.checkpoint_id) as versions
    from (select * ${rowsOf(layout, "checkpoints", safeIds)}) h
    where checkpoint_id::text = ${keepFrom} #>> array[thread_id::text, checkpoint_ns])`;
  const older = `${SAME_NAMESPACE} and r.checkpoint_id < h.checkpoint_id`;
  const removed = {
    checkpoints: older,
    checkpoint_blobs: `${SAME_NAMESPACE} and not h.versions ? array[r.channel::text, r.version::text]::text`,
    checkpoint_writes: `${older} and (r.channel <> '__pregel_tasks' or r.checkpoint_id is distinct from h.sends_at)`,
  };
  return { safeIds, oldestKept, removed };
}

/** Those of the trimmed threads in which a row has since been written that points into the removed history. */
export async function danglingThreads(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  if (threadIds.length === 0 || isShallow(layout.tables)) return new Set();
  const sibling = (condition: string): string =>
    `exists (select from ${tableOf(layout, "checkpoints")} h where ${SAME_NAMESPACE} and ${condition})`;
  // The oldest checkpoint of each namespace lost its parent to the trim itself.
  const rows = await sql.query<{ id: string }>(
    `select thread_id::text as id from (select * ${rowsOf(layout, "checkpoints", threadIds)}) r
        where parent_checkpoint_id is not null and not ${sibling("h.checkpoint_id = r.parent_checkpoint_id")}
          and ${sibling("h.checkpoint_id < r.checkpoint_id")}
      union select thread_id::text from (select * ${rowsOf(layout, "checkpoint_writes", threadIds)}) r
        where channel <> '__pregel_tasks' and not ${sibling("h.checkpoint_id <= r.checkpoint_id")}
          and ${sibling("true")}`,
  );
  return new Set(rows.map((row) => row.id));
}
