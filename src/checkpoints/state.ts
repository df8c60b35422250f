// Tells each thread's state and age from its rows: one query reads the inputs, and the rest classifies them.

import { decode, ExtData } from "@msgpack/msgpack";
import { groupBy } from "../base/collections.js";
import type { Sql } from "../db/database.js";
import type { ApplicationTable, ThreadState } from "../settings/settings.js";
import { type PolicyTableRow, readPolicyTable } from "./application-tables.js";
import {
  ASKED_THREADS,
  askedRows,
  askedValues,
  hasColumn,
  idType,
  isShallow,
  type Layout,
  refuseSharedIds,
  type TableShape,
} from "./layout.js";
import { earliest, latest, namedRootsSql, timeOfTs, timesOf } from "./lineage.js";

export interface ReadStateOptions {
  table?: ApplicationTable;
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
  listed?: PolicyTableRow | null;
}

/** What the query returns for one root of a thread, with its subgraphs: just enough to tell its state and age. */
interface StateInputs {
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

/** A channel of the head checkpoint that may start a node. */
interface Trigger {
  channel: string;
  /** The type and size of its blob. Null where there is no such row. */
  type: string | null;
  size: number | null;
  /** The blob itself, where it is small and not the thread's input. */
  hex: string | null;
  /** Whether the checkpoint holds the value itself. Null where the saver never keeps values there. */
  inline: boolean | null;
  /** Whether the checkpoint lists it in `updated_channels`. */
  updated: boolean | null;
}

/** Whether a trigger will start a node: it will, it will not, or its stored value does not say. */
type TriggerState = "pending" | "idle" | "unclear";

/** The facts of those threads that have any row, in the order given. Call it inside a snapshot. */
export async function readThreadStates(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  options: ReadStateOptions = {},
): Promise<ThreadFacts[]> {
  const inputs = await readStateInputs(sql, layout, threadIds);
  const roots = groupBy(inputs, ({ threadId }) => threadId);
  const found = new Map([...roots].map(([threadId, ofThread]) => [threadId, toFacts(threadId, ofThread)]));
  const facts = [...new Set(threadIds)].flatMap((id) => found.get(id) ?? []);
  if (!options.table) return facts;
  const policyRows = await readPolicyTable(sql, options.table, layout.schema, [...found.keys()]);
  return facts.map((thread) => ({ ...thread, listed: policyRows.get(thread.threadId) ?? null }));
}

function toFacts(threadId: string, roots: StateInputs[]): ThreadFacts {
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

/** Keys of `versions_seen` that are not nodes. */
const NOT_NODES = ["__input__", "__interrupt__"];

const MOST_CAUTIOUS_FIRST: ThreadState[] = ["waiting", "unknown", "stopped", "failed", "finished"];

/** The state of a thread, over all of its roots. It is finished only when nothing says otherwise. */
function classify(roots: StateInputs[]): ThreadState {
  const withHead = roots.filter(({ headId }) => headId !== null);
  const states = withHead.map(classifyRoot);
  const endOf = (some: StateInputs[]): number | undefined => latest(some.flatMap(activityOf))?.getTime();
  const state = MOST_CAUTIOUS_FIRST.find((each) => states.includes(each)) ?? "unknown";
  // Rows under no root that has a head may be a run that is only starting.
  return state === "finished" && endOf(roots) !== endOf(withHead) ? "unknown" : state;
}

/** Some times at which the root was active, among them its first and last. */
function activityOf(root: StateInputs): Date[] {
  return timesOf(
    [root.firstId, root.lastId, root.firstWriteId, root.lastWriteId],
    [root.headTs, ...(root.otherTs ?? [])],
  );
}

function classifyRoot(root: StateInputs): ThreadState {
  if (root.interrupted) return "waiting";
  if (root.format === null || timeOfTs(root.headTs ?? "") === null) return "unknown";
  if (root.errored) return "failed";
  const triggerStates = classifyChannels(root);
  if (root.midStep || root.parentSends || triggerStates.includes("pending")) return "stopped";
  if (triggerStates.includes("unclear")) return "unknown";
  const headTime = latest(timesOf([root.headId], [root.headTs]));
  return latest(activityOf(root))?.getTime() === headTime?.getTime() ? "finished" : "unknown";
}

function classifyChannels({ triggers, versionsSeen }: StateInputs): TriggerState[] {
  const filled = triggers ?? [];
  const states = filled.filter(({ channel }) => isTriggerName(channel)).map(classifyTrigger);
  if (!versionsSeen) return states;
  const nodeChannels = filled.filter(({ channel }) => !isTriggerName(channel));
  return [...states, ...classifyOlderRouting(nodeChannels, versionsSeen)];
}

/** For graphs that may not route through `branch:to:` channels: early runtimes, `Graph` and a bare `Pregel`. */
function classifyOlderRouting(nodeChannels: Trigger[], versionsSeen: Record<string, unknown>): TriggerState[] {
  const nodes = Object.keys(versionsSeen).filter((name) => !NOT_NODES.includes(name));
  if (nodes.length === 0 && "__input__" in versionsSeen) return ["pending"];
  const followed = nodes.flatMap((node) => Object.keys(versionsSeen[node] ?? {}));
  const states = nodeChannels.map((trigger) => classifyNodeChannel(trigger, followed));
  const wiredByHand = followed.some((channel) => !isTriggerName(channel) && !Object.hasOwn(versionsSeen, channel));
  return wiredByHand ? [...states, "unclear"] : states;
}

/** A node that has just run fills its own channel, whether or not an edge leads on from it. */
function classifyNodeChannel(trigger: Trigger, followed: string[]): TriggerState {
  const state = classifyTrigger(trigger);
  if (state !== "pending" || followed.includes(trigger.channel)) return state;
  // A plain edge would have been followed in the same step as the node's conditional one.
  // `branch:to:` names where an edge leads, so it says nothing of a node called "to".
  const branched = trigger.channel !== "to" && followed.some((name) => name.startsWith(`branch:${trigger.channel}:`));
  return branched ? "idle" : "unclear";
}

const SENDS_CHANNEL = "__pregel_tasks";
const TRIGGER_PREFIXES = ["branch:", "__start__", "start:", "join:", SENDS_CHANNEL];

/** An emptied trigger is smaller in every encoding. */
const MAX_EMPTY_TRIGGER_BYTES = 128;
const MAX_JOIN_BYTES = 4096;

/** What the JS runtime leaves in a deferred node's trigger once the node has run. */
const JS_UNDEFINED_HEX = Buffer.from('{"lc":2,"type":"undefined"}').toString("hex");

/** Python's encrypted serializer adds a nonce and a tag, and keeps the length. */
const AES_OVERHEAD = 32;
/** `set()` in Python's msgpack. */
const EMPTY_SET_BYTES = 18;

function isTriggerName(channel: string): boolean {
  return TRIGGER_PREFIXES.some((prefix) => channel.startsWith(prefix));
}

/** Whether a trigger that is not known to be empty will start a node. */
function classifyTrigger(trigger: Trigger): TriggerState {
  if (trigger.inline) return "pending";
  const isJoin = trigger.channel.startsWith("join:");
  if (trigger.type === null) {
    // A saver that keeps values inline writes no row for an emptied channel. Joins and sends always have a value.
    const emptied = trigger.inline === false && !trigger.updated && !isJoin && trigger.channel !== SENDS_CHANNEL;
    return emptied ? "idle" : "unclear";
  }
  if (trigger.type === "json" && trigger.hex === JS_UNDEFINED_HEX) return "idle";
  if (isJoin) return classifyJoin(trigger);
  return trigger.channel === SENDS_CHANNEL ? classifySends(trigger) : "pending";
}

function classifySends(trigger: Trigger): TriggerState {
  if (trigger.type === "msgpack+aes" && trigger.size === AES_OVERHEAD + 1) return "idle";
  if ((trigger.size ?? 0) > MAX_EMPTY_TRIGGER_BYTES) return "pending";
  const sends = itemsOf(trigger);
  if (!sends) return "unclear";
  return sends.length > 0 ? "pending" : "idle";
}

/** `join:a+b:c` starts c once it has heard from a and b. Names that hold `+` or `:` err towards pending. */
function classifyJoin(trigger: Trigger): TriggerState {
  const sources = trigger.channel.split(":")[1] ?? "";
  if (trigger.type === "msgpack+aes") {
    const leastWhenFull = AES_OVERHEAD + EMPTY_SET_BYTES + Buffer.byteLength(sources);
    return trigger.size !== null && trigger.size < leastWhenFull ? "idle" : "unclear";
  }
  // A deferred node's join also holds a flag.
  const names = itemsOf(trigger)?.filter((item) => typeof item !== "boolean");
  if (!names?.every((name) => typeof name === "string")) return "unclear";
  const heard = new Set(names.flatMap((name) => name.split(/[+:]/)));
  return sources.split("+").every((source) => heard.has(source)) ? "pending" : "idle";
}

/** What a blob's nested lists and sets hold. Null where it cannot be read. */
function itemsOf({ type, hex }: Trigger): unknown[] | null {
  if (hex === null) return null;
  const blob = Buffer.from(hex, "hex");
  try {
    if (type === "json") return flatten(JSON.parse(blob.toString()));
    return type === "msgpack" ? flatten(decodeMsgpack(blob)) : null;
  } catch {
    // The blob is not valid in its encoding. Null makes the trigger unclear, so the thread never counts as finished.
    return null;
  }
}

function flatten(value: unknown): unknown[] {
  if (Array.isArray(value)) return value.flatMap(flatten);
  if (value instanceof ExtData && value.data instanceof Uint8Array) {
    // A constructor call: module, class, arguments.
    const call = decodeMsgpack(value.data);
    return Array.isArray(call) && call[0] === "builtins" ? flatten(call[2]) : [value];
  }
  const isConstructor = typeof value === "object" && value !== null && "lc" in value && "args" in value;
  return isConstructor ? flatten(value.args) : [value];
}

/** Limits arrays, since the library allocates whatever length one claims. */
function decodeMsgpack(bytes: Uint8Array): unknown {
  return decode(bytes, { maxArrayLength: bytes.length });
}

const ZERO_UUID = "'00000000-0000-0000-0000-000000000000'";
const UUID_V6_PATTERN = "'________-____-6___-____-____________'";
/** What a task writes without having finished. */
const UNFINISHED_TASK_CHANNELS = "('__interrupt__', '__error__', '__resume__', '__error_source_node__')";
/** A subgraph's namespace begins with its root's and `|`. Whatever lies under no named root belongs to `''`. */
const UNDER_ROOT = `(named.names = '{}' or root.ns = coalesce((select name from unnest(named.names) name
  where starts_with(r.checkpoint_ns || '|', name || '|') order by length(name) desc limit 1), ''))`;

/** A row for each root, from one statement. It casts nothing that a row holds, so that no row can make it fail. */
async function readStateInputs(sql: Sql, layout: Layout, threadIds: string[]): Promise<StateInputs[]> {
  await refuseSharedIds(sql, layout);
  const query = `
    select asked.as_text as "threadId", head.id as "headId", head.body->>'ts' as "headTs", head.format,
      channels.triggers,
      case when head.format < 4 or channels.routed is not true then head.body->'versions_seen' end as "versionsSeen",
      case when head.format < 4 then ${parentSendsSql(layout)} else false end as "parentSends",
      writes.*, history."firstId", history."lastId", history."otherTs"
    from ${ASKED_THREADS}
    cross join lateral (
      select ${namedRootsSql(layout, `asked.as_${idType(layout.tables.checkpoints)}`)} as names offset 0) named
    cross join lateral unnest(named.names || ''::text) root(ns)
    left join lateral (${headSql(layout)}) head on true
    cross join lateral (${historySql(layout)}) history
    cross join lateral (${channelsSql(layout)}) channels
    cross join lateral (${writesSql(layout)}) writes
    where case when history.checkpoints > 0 then true else
      (select true ${askedRows(layout, "checkpoint_writes")} order by r.thread_id limit 1)
      or (select true ${askedRows(layout, "checkpoint_blobs")} order by r.thread_id limit 1) end`;
  return sql.query<StateInputs>(query, askedValues(layout, threadIds));
}

/** `#> '{}'` decompresses the checkpoint once, and `offset 0` keeps the planner from repeating it at each use. */
function headSql(layout: Layout): string {
  const hasParent = hasColumn(layout.tables.checkpoints, "parent_checkpoint_id");
  return `
    select *, case when jsonb_typeof(body->'channel_versions') = 'object'
      and jsonb_typeof(body->'versions_seen') = 'object' and body->>'v' in ('1', '2', '3', '4')
      then (body->>'v')::int end as format
    from (
      select id, parent_id, checkpoint::jsonb #> '{}' as body
      from (
        select ${checkpointIdSql(layout)} collate "default" as id, r.checkpoint,
          ${hasParent ? "r.parent_checkpoint_id" : "null"}::text collate "default" as parent_id
        ${askedRows(layout, "checkpoints")} and r.checkpoint_ns = root.ns ${newestFirstSql(layout)} limit 1
      ) newest offset 0
    ) opened offset 0`;
}

function historySql(layout: Layout): string {
  return `
    select count(*) as checkpoints,
      min(id) filter (where timed) as "firstId", max(id) filter (where timed) as "lastId",
      json_agg(checkpoint::jsonb->>'ts') filter (where timed is not true or head.id is null or id > head.id) as "otherTs"
    from (
      select r.checkpoint, ${checkpointIdSql(layout)} collate "C" as id,
        ${checkpointIdSql(layout)} collate "C" like ${UUID_V6_PATTERN} as timed
      ${askedRows(layout, "checkpoints")} and ${UNDER_ROOT}
    ) checkpoints`;
}

/** A channel named after a node is a trigger in early runtimes. */
function channelsSql(layout: Layout): string {
  const versioned = hasColumn(layout.tables.checkpoint_blobs, "version");
  return `
    select bool_or(starts_with(c.name, 'branch:to:')) as routed,
      json_agg(json_build_object(
        'channel', c.name, 'type', stored.type, 'size', octet_length(stored.blob),
        'hex', case when octet_length(stored.blob) <= case
            when starts_with(c.name, 'join:') then ${MAX_JOIN_BYTES}
            when starts_with(c.name, 'branch:') or c.name = '${SENDS_CHANNEL}' then ${MAX_EMPTY_TRIGGER_BYTES} end
          then encode(stored.blob, 'hex') end,
        'inline', head.body->'channel_values' ? c.name,
        'updated', head.body->'updated_channels' ? c.name
      )) filter (where stored.type is distinct from 'empty' or head.body->'channel_values' ? c.name) as triggers
    from jsonb_each_text(case when head.format is not null then head.body->'channel_versions' end) c(name, version)
    left join lateral (
      select r.type, r.blob ${askedRows(layout, "checkpoint_blobs")}
        and r.checkpoint_ns = root.ns and r.channel = c.name ${versioned ? "and r.version::text = c.version" : ""} limit 1
    ) stored on true
    where ${isTriggerSql("c.name")} or head.body->'versions_seen' ? c.name`;
}

/** The all-zero task is the caller's `Command`: an answer alone starts nothing, but a `goto` does. */
function writesSql(layout: Layout): string {
  const id = writeIdSql(layout);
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
      min(id) filter (where id like ${UUID_V6_PATTERN}) as "firstWriteId",
      max(id) filter (where id like ${UUID_V6_PATTERN}) as "lastWriteId"
    from (
      select root, id, task, bool_or(channel = '__interrupt__') as interrupted,
        bool_or(channel = '__error__') as errored, bool_or(channel not in ${UNFINISHED_TASK_CHANNELS}) as produced,
        bool_or(${isTriggerSql("channel")}) as triggered
      from (${pending}) pending group by root, id, task
    ) tasks`;
}

/** The shallow saver records no parent, and keeps only the parent's writes besides the head's. */
function parentSendsSql(layout: Layout): string {
  const id = writeIdSql(layout);
  const ofParent = isShallow(layout.tables) ? "true" : `${id.column} = ${id.cast("head.parent_id")}`;
  return `coalesce(head.body->'pending_sends' not in ('[]', 'null'), false)
    or (select count(*) > 0 ${askedRows(layout, "checkpoint_writes")}
      and r.checkpoint_ns = root.ns and ${ofParent} and r.channel = '${SENDS_CHANNEL}')`;
}

function isTriggerSql(name: string): string {
  return `(${TRIGGER_PREFIXES.map((prefix) => `starts_with(${name}, '${prefix}')`).join(" or ")})`;
}

function checkpointIdSql(layout: Layout): string {
  return isShallow(layout.tables) ? "(r.checkpoint::jsonb->>'id')" : "r.checkpoint_id::text";
}

function newestFirstSql(layout: Layout): string {
  return isShallow(layout.tables) ? "" : "order by r.checkpoint_id desc";
}

/** How to compare a write's checkpoint id with one of the head's: as uuids only where that cannot fail. */
function writeIdSql({ tables }: Layout): { column: string; cast: (text: string) => string } {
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
