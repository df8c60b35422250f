import type { Sql } from "../db/sql.js";
import type { Removal } from "./delete.js";
import { fingerprintThreads } from "./fingerprint.js";
import { type Layout, rowsOf, tableOf } from "./layout.js";
import { isShallow } from "./tables.js";

/** The newest checkpoint of each namespace, which is the one that the saver loads. */
function heads(layout: Layout, threadIds: string[]): string {
  return `heads as materialized (
    select distinct on (thread_id, checkpoint_ns) thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint
    ${rowsOf(layout, "checkpoints", threadIds)} order by thread_id, checkpoint_ns, checkpoint_id desc)`;
}

const OF_HEAD = "r.thread_id = h.thread_id and r.checkpoint_ns = h.checkpoint_ns";
/** From this checkpoint format on, pending `Send`s are in a channel and not in the parent's writes. */
const MODERN = `coalesce(jsonb_typeof(h.checkpoint->'v') = 'number' and h.checkpoint->'v' >= '4', false)`;

/**
 * Deletes all but each namespace's newest checkpoint, with its writes and blobs. One statement both deletes and takes
 * the fingerprint, so the two see the same rows; whatever is committed meanwhile stays.
 */
export const trimThreads: Removal = (sql, layout, threadIds) =>
  fingerprintThreads(
    sql,
    layout,
    threadIds,
    `with ${heads(layout, threadIds)},
      old_checkpoints as (delete from ${tableOf(layout, "checkpoints")} r using heads h
        where ${OF_HEAD} and r.checkpoint_id < h.checkpoint_id),
      old_writes as (delete from ${tableOf(layout, "checkpoint_writes")} r using heads h
        where ${OF_HEAD} and r.checkpoint_id < h.checkpoint_id
          and (${MODERN} or r.channel <> '__pregel_tasks' or r.checkpoint_id is distinct from h.parent_checkpoint_id)),
      old_blobs as (delete from ${tableOf(layout, "checkpoint_blobs")} r using heads h
        where ${OF_HEAD} and r.version is distinct from h.checkpoint->'channel_versions'->>r.channel)`,
  );

interface Findings {
  threadId: string;
  delta: boolean;
  history: boolean;
  unexplained: boolean;
}

/** Why each thread that must not be trimmed must not. */
export async function reasonsNotToTrim(sql: Sql, layout: Layout, threadIds: string[]): Promise<Map<string, string>> {
  if (isShallow(layout.tables)) return new Map(threadIds.map((id) => [id, "the shallow saver keeps no history"]));
  // A DeltaChannel has a version but no stored value. So has a channel that was cleared, and the rows cannot say which.
  const valueless = `select from jsonb_each_text(h.checkpoint->'channel_versions') v
    where v.key !~ '^(__|branch:|join:|start:)' and not coalesce(h.checkpoint->'channel_values' ? v.key, false)
      and not exists (select from ${tableOf(layout, "checkpoint_blobs")} r
        where ${OF_HEAD} and r.channel = v.key and r.version = v.value and (r.type <> 'empty' or not ${MODERN}))`;
  const found = await sql.query<Findings>(
    `with ${heads(layout, threadIds)}
      select thread_id::text as "threadId", delta, history, unexplained
      from (select thread_id, count(*) > count(distinct checkpoint_ns) as history,
          bool_or(metadata ?| array['counters_since_delta_snapshot', 'delta_writes_versioned']) as delta
        ${rowsOf(layout, "checkpoints", threadIds)} group by 1) threads
      join (select thread_id, bool_or(case when jsonb_typeof(h.checkpoint->'channel_versions') = 'object'
          then exists (${valueless}) else true end) as unexplained from heads h group by 1) newest using (thread_id)`,
  );
  const reasons = new Map(threadIds.map((id) => [id, "it has no history to trim"]));
  for (const { threadId, delta, history, unexplained } of found) {
    if (delta) reasons.set(threadId, "it uses a DeltaChannel, whose value is its history");
    else if (unexplained) reasons.set(threadId, "a channel has no stored value, so it may use a DeltaChannel");
    else if (history) reasons.delete(threadId);
  }
  return reasons;
}

/** Those of the trimmed threads in which a row has since been written that points into the removed history. */
export async function danglingThreads(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  if (threadIds.length === 0 || isShallow(layout.tables)) return new Set();
  const sibling = (condition: string): string =>
    `exists (select from ${tableOf(layout, "checkpoints")} h where ${OF_HEAD} and ${condition})`;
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
