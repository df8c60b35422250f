// Deletes a thread's history, and keeps all that its newest state needs to load.

import { literal, objectOrNull, type Sql } from "../db/database.js";
import { fingerprintThreads } from "./copy-out.js";
import type { RemoveRows } from "./delete.js";
import { isShallow, type Layout, type PerTable, rowsOf, TABLE_NAMES, tableOf } from "./layout.js";
import { showsRootSql } from "./lineage.js";
import { measureRows, type ThreadSize } from "./measure.js";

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

type TrimPreview = { unsafe: string } | { removesCheckpoints: boolean; removed: ThreadSize };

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

/** The relation `oldest_kept`, and for each table the condition on a row `r` that is deleted, given its namespace's `h`. */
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
export async function threadsNeedingTrimmedHistory(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
): Promise<Set<string>> {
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

/*
 * A trim keeps each namespace from one checkpoint on, in id order, and every checkpoint that it keeps must load as it
 * did before. For most graphs that is the head alone. A DeltaChannel stores its value only at snapshots: in between,
 * the saver walks the parent links back to a stored value, and the runtime applies the writes on the way.
 */

type TrimPlan =
  | {
      /** By namespace: the oldest checkpoint that stays. */
      keepFrom: Map<string, string>;
      removesCheckpoints: boolean;
    }
  | { unsafe: string };

interface Namespace {
  threadId: string;
  name: string;
  oldest: string;
  head: string;
  /** Whether the head's format is one that these rules know. */
  readable: boolean;
  /** The channels whose value may lie in the history. */
  channels: string[];
  /** The newest checkpoint that shows it to be a root. Without that one, it would pass for a subgraph's. */
  rootAt: string | null;
}

interface Checkpoint {
  id: string;
  parentId: string | null;
  /** Python's saver keeps simple values, and a mark for each snapshot, inside the checkpoint. */
  python: boolean;
  /** Those of its namespace's `channels`. */
  channels: Record<string, Channel>;
}

interface Channel {
  version: string | null;
  /** The JSON type of what the checkpoint itself holds for it. */
  inline: string | null;
  blob: boolean;
  /** Whether a task that started from this checkpoint wrote to it. */
  written: boolean;
  /** Whether the checkpoint's metadata lists it as a DeltaChannel. */
  listed: boolean;
}

const DELTA_COUNTERS = "r.metadata::jsonb->'counters_since_delta_snapshot'";
/** The runtime's own channels, which are never rebuilt from writes. */
const RUNTIME_CHANNELS = "'^(__start__|__end__$|__pregel_|branch:|join:|start:)'";

/** Threads with no checkpoint are left out. Not for the shallow layout. */
async function planTrims(sql: Sql, layout: Layout, threadIds: string[]): Promise<Map<string, TrimPlan>> {
  const namespaces = await readNamespaces(sql, layout, threadIds);
  const histories = await readHistories(sql, layout, namespaces.filter(needsHistory));
  const plans = new Map<string, TrimPlan>();
  for (const namespace of namespaces) {
    const { threadId, name } = namespace;
    const plan = plans.get(threadId) ?? { keepFrom: new Map<string, string>(), removesCheckpoints: false };
    if ("unsafe" in plan) continue;
    const history = histories.get(keyOf(threadId, name));
    const first = history ? oldestToKeep(namespace, history) : namespace.head;
    if (!namespace.readable) plans.set(threadId, { unsafe: "its newest checkpoint has a format that is not known" });
    else if (first === null) plans.set(threadId, { unsafe: "the history that its newest state needs has a gap" });
    else {
      const removesCheckpoints = plan.removesCheckpoints || first !== namespace.oldest;
      plans.set(threadId, { keepFrom: plan.keepFrom.set(name, first), removesCheckpoints });
    }
  }
  return plans;
}

function needsHistory({ oldest, head, readable, channels, rootAt }: Namespace): boolean {
  return readable && oldest !== head && (channels.length > 0 || (rootAt !== null && rootAt !== head));
}

/** The newest checkpoint that needs none before it, and that no later one reaches past. Null if a parent is missing. */
function oldestToKeep({ channels, rootAt }: Namespace, history: Checkpoint[]): string | null {
  const dependent = new Set(channels.flatMap((channel) => [...checkpointsNeedingHistory(channel, history)]));
  const needed = new Set(rootAt === null ? [] : [rootAt]);
  const kept = new Set<string>();
  for (const { id, parentId } of history.toReversed()) {
    needed.delete(id);
    kept.add(id);
    if (needed.size === 0 && (!dependent.has(id) || kept.size === history.length)) return id;
    if (parentId !== null && !kept.has(parentId)) needed.add(parentId);
  }
  return null;
}

/**
 * The checkpoints at which this channel's value depends on earlier ones. Besides the metadata, which an edit by an early
 * runtime leaves out, the rows show it: a write that was applied and left no value. A cleared channel had a value first.
 */
function checkpointsNeedingHistory(name: string, history: Checkpoint[]): Set<string> {
  const lastListed = history.findLastIndex(({ channels }) => channels[name]?.listed);
  const delta = lastListed >= 0;
  const isInline = ({ inline }: Channel): boolean => inline !== null && !(delta && inline === "null");
  const indexById = new Map(history.map(({ id }, at) => [id, at]));
  const rebuilt = new Set<string>();
  const isRebuilt = ({ parentId, python, channels }: Checkpoint, at: number): boolean => {
    const own = channels[name];
    if (!own || isInline(own)) return false;
    const parentAt = indexById.get(parentId ?? "") ?? -1;
    const parent = history[parentAt]?.channels[name];
    // A clock that went back gives a parent the greater id, so that this loop has not come to it yet.
    const inherited = parentAt > at || rebuilt.has(parentId ?? "");
    const unchanged = parent?.version === own.version;
    if (parent && unchanged && (inherited || isInline(parent))) return true;
    // Python's savers 3.1.0 and 3.1.1 walk past a blob unless its checkpoint has the mark.
    if (own.blob) return python && at <= lastListed;
    if (delta && own.version !== null) return true;
    return inherited || (parent?.written === true && (delta || !unchanged));
  };
  for (const [at, checkpoint] of history.entries()) if (isRebuilt(checkpoint, at)) rebuilt.add(checkpoint.id);
  return rebuilt;
}

async function readNamespaces(sql: Sql, layout: Layout, threadIds: string[]): Promise<Namespace[]> {
  // No runtime that writes a format before 4 has a DeltaChannel. A checkpoint that a run did not write may not list it.
  const channelsWithoutValue = `select v.key from jsonb_each_text(h.body->'channel_versions') v
    where v.key !~ ${RUNTIME_CHANNELS} and not coalesce(h.body->'channel_values' ? v.key, false)
      and (h.source is distinct from 'loop' or (select true from ${tableOf(layout, "checkpoint_blobs")} b
        where b.thread_id = n.thread_id and b.checkpoint_ns = n.checkpoint_ns and b.channel = v.key
          and b.version = v.value and b.type <> 'empty' limit 1) is null)`;
  return sql.query<Namespace>(
    `select n.thread_id::text as "threadId", n.checkpoint_ns as name, oldest, head, "rootAt", readable,
        case when readable and h.body->>'v' = '4' then array(${channelsWithoutValue} union select unnest(listed)) else '{}' end
          as channels
      from (select thread_id, checkpoint_ns, min(checkpoint_id::text) as oldest, max(checkpoint_id::text) as head,
            max(checkpoint_id::text) filter (where ${showsRootSql("r")}) as "rootAt",
            array_agg(distinct delta.name) filter (where delta.name is not null) as listed
          from (select * ${rowsOf(layout, "checkpoints", threadIds)}) r
            left join jsonb_object_keys(${objectOrNull(DELTA_COUNTERS)}) delta(name) on true
          group by 1, 2) n,
        lateral (select checkpoint::jsonb #> '{}' as body, metadata::jsonb->>'source' as source
          from (select * from ${tableOf(layout, "checkpoints")}
            where thread_id = n.thread_id and checkpoint_ns = n.checkpoint_ns order by checkpoint_id desc limit 1) newest
          offset 0) h,
        lateral (select coalesce(jsonb_typeof(h.body->'channel_versions') = 'object'
          and h.body->>'v' in ('1', '2', '3', '4'), false) as readable) format`,
  );
}

/** By `keyOf` the thread and namespace, each in id order. */
async function readHistories(sql: Sql, layout: Layout, namespaces: Namespace[]): Promise<Map<string, Checkpoint[]>> {
  const histories = new Map(namespaces.map(({ threadId, name }) => [keyOf(threadId, name), [] as Checkpoint[]]));
  if (namespaces.length === 0) return histories;
  const threadIds = [...new Set(namespaces.map(({ threadId }) => threadId))];
  const wanted = new Map(threadIds.map((id) => [id, Object.create(null) as Record<string, string[]>]));
  for (const { threadId, name, channels } of namespaces)
    Object.assign(wanted.get(threadId) ?? {}, { [name]: channels });
  const of = (table: "checkpoints" | "checkpoint_blobs" | "checkpoint_writes"): string =>
    `(select *, $1::jsonb #> array[thread_id::text, checkpoint_ns] as wanted ${rowsOf(layout, table, threadIds)}) r`;
  const read = <Row>(text: string): Promise<(Row & { threadId: string; namespace: string })[]> =>
    sql.query(`select thread_id::text as "threadId", checkpoint_ns as namespace, ${text}`, [
      JSON.stringify(Object.fromEntries(wanted)),
    ]);
  // Joined here, since Postgres would plan a join for a thread of the usual size, and take quadratic time on a long one.
  const keys = async (text: string): Promise<Set<string>> => {
    const rows = await read<{ channel: string; place: string }>(`channel, ${text} and wanted ? channel`);
    return new Set(rows.map((row) => keyOf(row.threadId, row.namespace, row.channel, row.place)));
  };
  const blobs = await keys(`version::text as place from ${of("checkpoint_blobs")} where type <> 'empty'`);
  const writes = await keys(`checkpoint_id::text as place from ${of("checkpoint_writes")} where true`);
  const checkpoints = await read<Checkpoint>(
    `checkpoint_id::text as id, parent_checkpoint_id::text as "parentId", body ? 'channel_values' as python,
        (select coalesce(json_object_agg(name, json_build_object('version', body->'channel_versions'->>name,
            'inline', jsonb_typeof(body->'channel_values'->name), 'listed', coalesce(${DELTA_COUNTERS} ? name, false))), '{}')
          from jsonb_array_elements_text(wanted) name) as channels
      from ${of("checkpoints")}, lateral (select checkpoint::jsonb #> '{}' as body offset 0) opened
      where wanted is not null order by checkpoint_id`,
  );
  for (const { threadId, namespace, ...checkpoint } of checkpoints) {
    for (const [name, channel] of Object.entries(checkpoint.channels)) {
      channel.blob = channel.version !== null && blobs.has(keyOf(threadId, namespace, name, channel.version));
      channel.written = writes.has(keyOf(threadId, namespace, name, checkpoint.id));
    }
    histories.get(keyOf(threadId, namespace))?.push(checkpoint);
  }
  return histories;
}

function keyOf(...parts: string[]): string {
  return parts.join("\0");
}
