import { groupBy } from "../base/chunks.js";
import type { Sql } from "../db/sql.js";
import type { ApplicationTable, ThreadState } from "../settings/settings.js";
import { type Listing, readListings } from "./application-tables.js";
import { hasColumn, idType, isShallow, type Layout, type TableShape } from "./layout.js";
import { refuseSharedIds } from "./shared-ids.js";
import {
  ASKED_THREADS,
  askedRows,
  askedValues,
  earliest,
  latest,
  namedRoots,
  timeOfTs,
  timesOf,
} from "./thread-sql.js";
import {
  isTriggerName,
  LARGEST_EMPTY,
  LARGEST_JOIN,
  type Reading,
  readTrigger,
  SENDS,
  TRIGGER_PREFIXES,
  type Trigger,
} from "./triggers.js";

export interface SurveyOptions {
  table?: ApplicationTable;
}

/** The facts of those threads that have any row, in the order given. Call it inside a snapshot. */
export async function surveyThreads(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  options: SurveyOptions = {},
): Promise<ThreadFacts[]> {
  const evidence = await readEvidence(sql, layout, threadIds);
  const roots = groupBy(evidence, ({ threadId }) => threadId);
  const found = new Map([...roots].map(([threadId, own]) => [threadId, toFacts(threadId, own)]));
  const facts = [...new Set(threadIds)].flatMap((id) => found.get(id) ?? []);
  if (!options.table) return facts;
  const listings = await readListings(sql, options.table, layout.schema, [...found.keys()]);
  return facts.map((thread) => ({ ...thread, listed: listings.get(thread.threadId) ?? null }));
}

function toFacts(threadId: string, roots: Evidence[]): ThreadFacts {
  const times = roots.flatMap(activityOf);
  const newest = roots.reduce((a, b) => ((b.headId ?? "") > (a.headId ?? "") ? b : a));
  return {
    threadId,
    state: classify(roots),
    firstActivity: earliest(times),
    lastActivity: latest(times),
    headCheckpointId: newest.headId,
  };
}

/** What a thread's rows say about it. */
export interface ThreadFacts {
  threadId: string;
  state: ThreadState;
  /** Null where no row has a time. */
  firstActivity: Date | null;
  lastActivity: Date | null;
  /** The newest checkpoint of any root namespace. */
  headCheckpointId: string | null;
  /** The row in `policy.table`: null if it lists no such thread, absent if there is no such table. */
  listed?: Listing | null;
}

/** Keys of `versions_seen` that are not nodes. */
const NOT_NODES = ["__input__", "__interrupt__"];

const MOST_CAUTIOUS_FIRST: ThreadState[] = ["waiting", "unknown", "stopped", "failed", "finished"];

/** The rules of docs/states.md, for all of a thread's roots. It is finished only when nothing says otherwise. */
function classify(roots: Evidence[]): ThreadState {
  const headed = roots.filter(({ headId }) => headId !== null);
  const states = headed.map(classifyRoot);
  const endOf = (some: Evidence[]): number | undefined => latest(some.flatMap(activityOf))?.getTime();
  const state = MOST_CAUTIOUS_FIRST.find((each) => states.includes(each)) ?? "unknown";
  // Rows under no root that has a head may be a run that is only starting.
  return state === "finished" && endOf(roots) !== endOf(headed) ? "unknown" : state;
}

/** Among these times are the root's first and last. */
function activityOf(evidence: Evidence): Date[] {
  return timesOf(
    [evidence.firstId, evidence.lastId, evidence.firstWriteId, evidence.lastWriteId],
    [evidence.headTs, ...(evidence.otherTs ?? [])],
  );
}

function classifyRoot(evidence: Evidence): ThreadState {
  if (evidence.interrupted) return "waiting";
  if (evidence.format === null || timeOfTs(evidence.headTs ?? "") === null) return "unknown";
  if (evidence.errored) return "failed";
  const readings = readChannels(evidence);
  if (evidence.midStep || evidence.parentSends || readings.includes("pending")) return "stopped";
  if (readings.includes("unclear")) return "unknown";
  const headTime = latest(timesOf([evidence.headId], [evidence.headTs]));
  return latest(activityOf(evidence))?.getTime() === headTime?.getTime() ? "finished" : "unknown";
}

function readChannels({ triggers, versionsSeen }: Evidence): Reading[] {
  const held = triggers ?? [];
  const readings = held.filter(({ channel }) => isTriggerName(channel)).map(readTrigger);
  if (!versionsSeen) return readings;
  const nodeChannels = held.filter(({ channel }) => !isTriggerName(channel));
  return [...readings, ...readOtherWiring(nodeChannels, versionsSeen)];
}

/** For graphs that may not route through `branch:to:` channels: early runtimes, `Graph` and a bare `Pregel`. */
function readOtherWiring(nodeChannels: Trigger[], versionsSeen: Record<string, unknown>): Reading[] {
  const nodes = Object.keys(versionsSeen).filter((name) => !NOT_NODES.includes(name));
  if (nodes.length === 0 && "__input__" in versionsSeen) return ["pending"];
  const followed = nodes.flatMap((node) => Object.keys(versionsSeen[node] ?? {}));
  const readings = nodeChannels.map((trigger) => readNodeChannel(trigger, followed));
  const wiredByHand = followed.some((channel) => !isTriggerName(channel) && !Object.hasOwn(versionsSeen, channel));
  return wiredByHand ? [...readings, "unclear"] : readings;
}

/** A node that has just run fills its own channel, whether or not an edge leads on from it. */
function readNodeChannel(trigger: Trigger, followed: string[]): Reading {
  const reading = readTrigger(trigger);
  if (reading !== "pending" || followed.includes(trigger.channel)) return reading;
  // A plain edge would have been followed in the same step as the node's conditional one.
  // `branch:to:` names where an edge leads, so it says nothing of a node called "to".
  const branched = trigger.channel !== "to" && followed.some((name) => name.startsWith(`branch:${trigger.channel}:`));
  return branched ? "idle" : "unclear";
}

/** The little that must leave the database to tell the state and age of one root of a thread, with its subgraphs. */
interface Evidence {
  threadId: string;
  /** Null where the root has no checkpoint, which only `''` can be without. */
  headId: string | null;
  headTs: string | null;
  /** The head's `v`. Null unless it is a small whole number and the head has maps of versions. */
  format: number | null;
  /** The head's trigger channels, without those known to be empty. */
  triggers: Trigger[] | null;
  /** The head's `versions_seen`, unless the graph routes through `branch:to:` channels alone. */
  versionsSeen: Record<string, unknown> | null;
  /** Before format 4, a `Send` waits in the parent's writes. */
  parentSends: boolean;
  /** These three are about writes that no root checkpoint has taken up yet. */
  interrupted: boolean;
  errored: boolean;
  midStep: boolean;
  /** The least and greatest UUIDv6 among the checkpoints, and among those writes. */
  firstId: string | null;
  lastId: string | null;
  firstWriteId: string | null;
  lastWriteId: string | null;
  /** The `ts` of each checkpoint that is newer than the head or whose id has no time. */
  otherTs: (string | null)[] | null;
}

const ZERO_UUID = "'00000000-0000-0000-0000-000000000000'";
const TIMED_ID = "'________-____-6___-____-____________'";
/** What a task writes without having finished. */
const BOOKKEEPING = "('__interrupt__', '__error__', '__resume__', '__error_source_node__')";
/** A subgraph's namespace begins with its root's and `|`. Whatever lies under no named root belongs to `''`. */
const UNDER_ROOT = `(named.names = '{}' or root.ns = coalesce((select name from unnest(named.names) name
  where starts_with(r.checkpoint_ns || '|', name || '|') order by length(name) desc limit 1), ''))`;

/** A row for each root, from one statement. It casts nothing that a row holds, so that no row can make it fail. */
async function readEvidence(sql: Sql, layout: Layout, threadIds: string[]): Promise<Evidence[]> {
  await refuseSharedIds(sql, layout);
  const query = `
    select asked.as_text as "threadId", head.id as "headId", head.body->>'ts' as "headTs", head.format,
      channels.triggers,
      case when head.format < 4 or channels.routed is not true then head.body->'versions_seen' end as "versionsSeen",
      case when head.format < 4 then ${parentSends(layout)} else false end as "parentSends",
      writes.*, history."firstId", history."lastId", history."otherTs"
    from ${ASKED_THREADS}
    cross join lateral (
      select ${namedRoots(layout, `asked.as_${idType(layout.tables.checkpoints)}`)} as names offset 0) named
    cross join lateral unnest(named.names || ''::text) root(ns)
    left join lateral (${head(layout)}) head on true
    cross join lateral (${history(layout)}) history
    cross join lateral (${channels(layout)}) channels
    cross join lateral (${writes(layout)}) writes
    where case when history.checkpoints > 0 then true else
      (select true ${askedRows(layout, "checkpoint_writes")} order by r.thread_id limit 1)
      or (select true ${askedRows(layout, "checkpoint_blobs")} order by r.thread_id limit 1) end`;
  return sql.query<Evidence>(query, askedValues(layout, threadIds));
}

/** `#> '{}'` decompresses the checkpoint once, and `offset 0` keeps the planner from repeating it at each use. */
function head(layout: Layout): string {
  const hasParent = hasColumn(layout.tables.checkpoints, "parent_checkpoint_id");
  return `
    select *, case when jsonb_typeof(body->'channel_versions') = 'object'
      and jsonb_typeof(body->'versions_seen') = 'object' and body->>'v' in ('1', '2', '3', '4')
      then (body->>'v')::int end as format
    from (
      select id, parent_id, checkpoint::jsonb #> '{}' as body
      from (
        select ${checkpointId(layout)} collate "default" as id, r.checkpoint,
          ${hasParent ? "r.parent_checkpoint_id" : "null"}::text collate "default" as parent_id
        ${askedRows(layout, "checkpoints")} and r.checkpoint_ns = root.ns ${newestFirst(layout)} limit 1
      ) newest offset 0
    ) opened offset 0`;
}

function history(layout: Layout): string {
  return `
    select count(*) as checkpoints,
      min(id) filter (where timed) as "firstId", max(id) filter (where timed) as "lastId",
      json_agg(checkpoint::jsonb->>'ts') filter (where timed is not true or head.id is null or id > head.id) as "otherTs"
    from (
      select r.checkpoint, ${checkpointId(layout)} collate "C" as id,
        ${checkpointId(layout)} collate "C" like ${TIMED_ID} as timed
      ${askedRows(layout, "checkpoints")} and ${UNDER_ROOT}
    ) checkpoints`;
}

/** A channel named after a node is a trigger in early runtimes. */
function channels(layout: Layout): string {
  const versioned = hasColumn(layout.tables.checkpoint_blobs, "version");
  return `
    select bool_or(starts_with(c.name, 'branch:to:')) as routed,
      json_agg(json_build_object(
        'channel', c.name, 'type', stored.type, 'size', octet_length(stored.blob),
        'hex', case when octet_length(stored.blob) <= case
            when starts_with(c.name, 'join:') then ${LARGEST_JOIN}
            when starts_with(c.name, 'branch:') or c.name = '${SENDS}' then ${LARGEST_EMPTY} end
          then encode(stored.blob, 'hex') end,
        'inline', head.body->'channel_values' ? c.name,
        'updated', head.body->'updated_channels' ? c.name
      )) filter (where stored.type is distinct from 'empty' or head.body->'channel_values' ? c.name) as triggers
    from jsonb_each_text(case when head.format is not null then head.body->'channel_versions' end) c(name, version)
    left join lateral (
      select r.type, r.blob ${askedRows(layout, "checkpoint_blobs")}
        and r.checkpoint_ns = root.ns and r.channel = c.name ${versioned ? "and r.version::text = c.version" : ""} limit 1
    ) stored on true
    where ${isTrigger("c.name")} or head.body->'versions_seen' ? c.name`;
}

/** The all-zero task is the caller's `Command`: an answer alone starts nothing, but a `goto` does. */
function writes(layout: Layout): string {
  const id = writeId(layout);
  const headId = id.cast(`coalesce(head.id, ${ZERO_UUID})`);
  // The row comparison adds nothing but a place for the index scan to start.
  const pending = `
    select r.checkpoint_ns = root.ns as root, r.checkpoint_id::text collate "C" as id, r.task_id::text collate "C" as task,
      r.channel
    ${askedRows(layout, "checkpoint_writes")} and ${UNDER_ROOT}
      and (r.checkpoint_ns, ${id.column}) >= ('', ${headId}) and ${id.column} >= ${headId}`;
  return `
    select coalesce(bool_or(task <> ${ZERO_UUID} and interrupted and (errored or not produced)), false) as interrupted,
      coalesce(bool_or(root and errored), false) as errored,
      coalesce(bool_or(root and (task <> ${ZERO_UUID} or triggered)), false) as "midStep",
      min(id) filter (where id like ${TIMED_ID}) as "firstWriteId",
      max(id) filter (where id like ${TIMED_ID}) as "lastWriteId"
    from (
      select root, id, task, bool_or(channel = '__interrupt__') as interrupted,
        bool_or(channel = '__error__') as errored, bool_or(channel not in ${BOOKKEEPING}) as produced,
        bool_or(${isTrigger("channel")}) as triggered
      from (${pending}) pending group by root, id, task
    ) tasks`;
}

/** The shallow saver records no parent, and keeps only the parent's writes besides the head's. */
function parentSends(layout: Layout): string {
  const id = writeId(layout);
  const ofParent = isShallow(layout.tables) ? "true" : `${id.column} = ${id.cast("head.parent_id")}`;
  return `coalesce(head.body->'pending_sends' not in ('[]', 'null'), false)
    or (select count(*) > 0 ${askedRows(layout, "checkpoint_writes")}
      and r.checkpoint_ns = root.ns and ${ofParent} and r.channel = '${SENDS}')`;
}

function isTrigger(name: string): string {
  return `(${TRIGGER_PREFIXES.map((prefix) => `starts_with(${name}, '${prefix}')`).join(" or ")})`;
}

function checkpointId(layout: Layout): string {
  return isShallow(layout.tables) ? "(r.checkpoint::jsonb->>'id')" : "r.checkpoint_id::text";
}

function newestFirst(layout: Layout): string {
  return isShallow(layout.tables) ? "" : "order by r.checkpoint_id desc";
}

/** How to compare a write's checkpoint id with one of the head's: as uuids only where that cannot fail. */
function writeId({ tables }: Layout): { column: string; cast: (text: string) => string } {
  const isUuid = (shape: TableShape, name: string): boolean =>
    shape.columns.some((column) => column.name === name && column.type === "uuid");
  const allUuids =
    isUuid(tables.checkpoint_writes, "checkpoint_id") &&
    isUuid(tables.checkpoints, "checkpoint_id") &&
    isUuid(tables.checkpoints, "parent_checkpoint_id");
  return allUuids
    ? { column: "r.checkpoint_id", cast: (text) => `${text}::uuid` }
    : { column: "r.checkpoint_id::text", cast: (text) => text };
}
