// Groups a thread's rows into conversations, and links each checkpoint to its parent, children and writes.

import { addToGroup } from "../base/collections.js";
import { NotFoundError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { timeOfTs } from "../checkpoints/lineage.js";
import { entriesOf, field, isFields, tagged, textField, type Value } from "../encodings/value.js";
import { compareText } from "./channels.js";
import type { DecodeOptions, Generation } from "./model.js";
import {
  type CheckpointRow,
  type GenerationRows,
  type RowsByTable,
  rowKey,
  type StoredValue,
  type ThreadRows,
  type WriteRow,
} from "./thread-rows.js";

/** The rows of one conversation. A thread has several if its id was used again after it was archived. */
export interface Conversation extends RowsByTable {
  number: number;
  decode(stored: StoredValue): Value;
  /** By `rowKey(namespace, checkpoint id)`, whether or not that checkpoint exists. */
  writesAt: Map<string, WriteRow[]>;
  /** The checkpoints of subgraphs, by the id of the task that ran them. Read it through `subgraphOf`. */
  subgraphs: Map<string, LinkedCheckpoint[]>;
  /** The names of each namespace's DeltaChannels. */
  deltaChannels: Map<string, Set<string>>;
  /** Whether the saver overwrites its one checkpoint at each step, so that stray writes are no sign of a deletion. */
  shallow: boolean;
  /** In the order of their steps. */
  checkpoints: Map<string, LinkedCheckpoint>;
  /** The namespaces of graphs that no other graph called. */
  roots: Set<string>;
}

/** A checkpoint's row, with references to the checkpoints and writes around it. */
export interface LinkedCheckpoint extends CheckpointRow {
  /** Its step number in the replay, from 1. */
  number: number;
  conversation: Conversation;
  writes: WriteRow[];
  parent?: LinkedCheckpoint | undefined;
  children: LinkedCheckpoint[];
  /** In a subgraph: the checkpoint of the enclosing graph that it was started from. */
  caller?: LinkedCheckpoint | undefined;
  /** The checkpoints whose `caller` this is. */
  called: LinkedCheckpoint[];
  /** Its parent would have closed a cycle, so `parent` is left unset. */
  cyclic: boolean;
}

export interface History {
  conversations: Conversation[];
  /** Conversation by conversation, in the order of their steps. */
  checkpoints: LinkedCheckpoint[];
  head: LinkedCheckpoint | undefined;
}

export function readHistory(rows: ThreadRows, { aesKey }: DecodeOptions): History {
  const decode = rows.valueDecoder(aesKey);
  const checkpoints: LinkedCheckpoint[] = [];
  let head: LinkedCheckpoint | undefined;
  const conversations = groupIntoConversations(rows).map((rowsByTable, index) => {
    const conversation: Conversation = {
      blobs: rowsByTable.blobs,
      writes: rowsByTable.writes,
      number: index + 1,
      decode,
      writesAt: groupWrites(rowsByTable),
      subgraphs: new Map(),
      deltaChannels: new Map(),
      shallow: [...rowsByTable.checkpoints.values()].some((row) => row.shallowVersion),
      checkpoints: new Map(),
      roots: new Set([...rowsByTable.checkpoints.values()].filter(isOfRootGraph).map(({ namespace }) => namespace)),
    };
    const byId = [...rowsByTable.checkpoints].sort(([a, x], [b, y]) => compareText(x.id, y.id) || compareText(a, b));
    for (const [key, row] of byId) {
      const writes = conversation.writesAt.get(key) ?? [];
      // V8 is slow to add fields to a spread object, so each is named.
      const { namespace, id, parentId, generation, body, metadata, shallowVersion } = row;
      conversation.checkpoints.set(key, {
        namespace,
        id,
        parentId,
        generation,
        body,
        metadata,
        shallowVersion,
        parent: undefined,
        caller: undefined,
        number: 0,
        conversation,
        writes,
        children: [],
        called: [],
        cyclic: false,
      });
    }
    linkCheckpoints(conversation);
    const linked = [...conversation.checkpoints.values()];
    // LangGraph takes the greatest id for the latest, whatever the parents say.
    head = linked.findLast(({ namespace }) => conversation.roots.has(namespace));
    const ordered = inStepOrder(linked);
    for (const checkpoint of ordered) checkpoint.number = checkpoints.push(checkpoint);
    conversation.checkpoints = new Map(ordered.map((each) => [rowKey(each.namespace, each.id), each]));
    return conversation;
  });
  return { conversations, checkpoints, head };
}

/** Merges the generations of each conversation. The conversation with the newest generation comes last. */
function groupIntoConversations(rows: ThreadRows): RowsByTable[] {
  const conversations = new Set<RowsByTable>();
  const byGeneration = new Map<Generation | null, RowsByTable>();
  for (const [generation, added] of rows.generations) {
    if (added.checkpoints.size + added.blobs.size + added.writes.size === 0) continue;
    const continuedRows =
      added.parent === undefined
        ? [...conversations].findLast((earlier) => continuesConversation(added, earlier))
        : (byGeneration.get(added.parent) ??
          // Its parent may have been superseded, while a copy of the store has brought back an earlier generation.
          [...conversations].findLast((earlier) => added.parent !== null && sharesCheckpoint(added, earlier)));
    const conversation = continuedRows ?? { checkpoints: new Map(), blobs: new Map(), writes: new Map() };
    mergeRows(conversation, added);
    byGeneration.set(generation, conversation);
    conversations.delete(conversation);
    conversations.add(conversation);
  }
  return [...conversations];
}

function sharesCheckpoint(added: RowsByTable, earlier: RowsByTable): boolean {
  return [...added.checkpoints.keys()].some((key) => earlier.checkpoints.has(key));
}

function continuesConversation(added: GenerationRows, earlier: RowsByTable): boolean {
  const isInEarlier = (namespace: string, id: string | null): boolean =>
    id !== null && earlier.checkpoints.has(rowKey(namespace, id));
  const addedCheckpoints = [...added.checkpoints.values()];
  // Blobs alone cannot begin a conversation. Shallow rows name no parent, and merging them overwrites nothing.
  if (addedCheckpoints.length + added.writes.size === 0 || addedCheckpoints.some((row) => row.shallowVersion))
    return true;
  return (
    addedCheckpoints.some(
      ({ namespace, id, parentId }) => isInEarlier(namespace, id) || isInEarlier(namespace, parentId),
    ) || [...added.writes.values()].some(({ namespace, checkpointId }) => isInEarlier(namespace, checkpointId))
  );
}

function mergeRows(into: RowsByTable, added: RowsByTable): void {
  for (const [key, row] of added.checkpoints) {
    into.checkpoints.set(key, { ...row, generation: into.checkpoints.get(key)?.generation ?? row.generation });
  }
  for (const [key, row] of added.blobs) into.blobs.set(key, row);
  for (const [key, row] of added.writes) into.writes.set(key, row);
}

function groupWrites({ writes }: RowsByTable): Map<string, WriteRow[]> {
  const groups = new Map<string, WriteRow[]>();
  const ordered = [...writes.values()].sort(
    (a, b) => compareText(a.path ?? "", b.path ?? "") || compareText(a.taskId, b.taskId) || a.index - b.index,
  );
  for (const write of ordered) addToGroup(groups, rowKey(write.namespace, write.checkpointId), write);
  return groups;
}

/** Whether no other graph called this checkpoint's graph. It must agree with the rule in SQL that sweeps use. */
function isOfRootGraph({ namespace, metadata }: CheckpointRow): boolean {
  if (namespace === "") return true;
  const parents = field(metadata, "parents");
  const ran = ["input", "loop"].includes(textField(metadata, "source") ?? "") && field(metadata, "step") !== -2;
  return ran && isFields(parents) && Object.keys(parents).length === 0;
}

function linkCheckpoints({ checkpoints, subgraphs, deltaChannels }: Conversation): void {
  const latest = new Map<string, LinkedCheckpoint>();
  for (const checkpoint of checkpoints.values()) {
    const { namespace, parentId, metadata } = checkpoint;
    if (checkpoint.shallowVersion) checkpoint.parent = latest.get(namespace);
    else if (parentId !== null) checkpoint.parent = checkpoints.get(rowKey(namespace, parentId));
    latest.set(namespace, checkpoint);

    for (const [channel] of entriesOf(field(metadata, "counters_since_delta_snapshot"))) {
      deltaChannels.set(namespace, (deltaChannels.get(namespace) ?? new Set<string>()).add(channel));
    }
    const enclosing = entriesOf(field(metadata, "parents")).filter(([outer]) => outer.length < namespace.length);
    const [outer, id] = enclosing.sort(([a], [b]) => b.length - a.length)[0] ?? [];
    if (outer !== undefined && typeof id === "string") checkpoint.caller = checkpoints.get(rowKey(outer, id));
    checkpoint.caller?.called.push(checkpoint);
    if (namespace === "") continue;
    // A namespace is `node:task id`, joined by `|` when nested. A second call from one task adds a counter. A subgraph
    // that keeps its state from call to call has the node's name alone.
    const [node = "", taskId] = (namespace.split("|").findLast((part) => !/^\d+$/.test(part)) ?? "").split(":");
    addToGroup(subgraphs, taskId ?? rowKey(checkpoint.caller?.id ?? "", node), checkpoint);
  }
  breakCycles([...checkpoints.values()]);
  for (const checkpoint of checkpoints.values()) checkpoint.parent?.children.push(checkpoint);
}

function breakCycles(checkpoints: LinkedCheckpoint[]): void {
  const reachedFrom = new Map<LinkedCheckpoint, LinkedCheckpoint>();
  for (const start of checkpoints) {
    let checkpoint: LinkedCheckpoint | undefined = start;
    for (; checkpoint && !reachedFrom.has(checkpoint); checkpoint = checkpoint.parent)
      reachedFrom.set(checkpoint, start);
    if (checkpoint && reachedFrom.get(checkpoint) === start) [checkpoint.parent, checkpoint.cyclic] = [undefined, true];
  }
}

/**
 * Ids come from the clocks of the application's machines, which can disagree. So a checkpoint waits for what it must
 * follow: its parent, its caller, and the subgraphs whose result it holds. Ids only settle the rest.
 */
function inStepOrder(byId: LinkedCheckpoint[]): LinkedCheckpoint[] {
  const subgraphEnds = new Map<LinkedCheckpoint | undefined, LinkedCheckpoint[]>();
  const calls = new Set<string>();
  for (const start of byId) {
    const { caller, parent, namespace } = start;
    if (!caller || parent?.caller === caller || calls.has(rowKey(namespace, caller.id))) continue;
    calls.add(rowKey(namespace, caller.id));
    let end = start;
    while (end.children[0]?.caller === caller && sourceOf(end.children[0]) === "loop") end = end.children[0];
    addToGroup(
      subgraphEnds,
      caller.children.find((child) => sourceOf(child) === "loop"),
      end,
    );
  }
  const ordered = afterPrerequisites(byId, (each) => [each.parent, each.caller, ...(subgraphEnds.get(each) ?? [])]);
  // Damaged rows can make callers wait for one another. Parents cannot: their cycles have been cut.
  return ordered.length === byId.length ? ordered : afterPrerequisites(byId, ({ parent }) => [parent]);
}

/** Keeps the order, but holds each item back until its prerequisites have come. Those in a cycle are left out. */
function afterPrerequisites<T>(items: T[], prerequisitesOf: (item: T) => (T | undefined)[]): T[] {
  const placed = new Set<T>();
  const waitingFor = new Map<T, T[]>();
  for (const first of items) {
    const due = [first];
    for (let item = due.pop(); item !== undefined; item = due.pop()) {
      const missing = prerequisitesOf(item).findLast((other) => other !== undefined && !placed.has(other));
      if (missing !== undefined) addToGroup(waitingFor, missing, item);
      else {
        placed.add(item);
        for (const released of waitingFor.get(item)?.reverse() ?? []) due.push(released);
      }
    }
  }
  return [...placed];
}

/** The checkpoints of the subgraphs that a task ran itself. `from` is the checkpoint that the task started from. */
export function subgraphOf(
  { subgraphs }: Conversation,
  from: LinkedCheckpoint | undefined,
  task: { id: string; node: string | null },
): LinkedCheckpoint[] {
  return subgraphs.get(task.id) ?? (from && task.node !== null ? subgraphs.get(rowKey(from.id, task.node)) : []) ?? [];
}

/** The writes whose checkpoint is gone, checkpoint by checkpoint. */
export function strayWrites({ writesAt, checkpoints }: Conversation): WriteRow[][] {
  const keys = [...writesAt.keys()].filter((key) => !checkpoints.has(key)).sort();
  return keys.map((key) => writesAt.get(key) ?? []);
}

export function hasDeletedParent(checkpoint: LinkedCheckpoint): boolean {
  return checkpoint.parentId !== null && !checkpoint.parent && !checkpoint.cyclic;
}

export function sourceOf(checkpoint: LinkedCheckpoint): string | null {
  return textField(checkpoint.metadata, "source") ?? null;
}

/** Finds a checkpoint by its id, or by a beginning or end that only one id has. */
export function findCheckpoint({ checkpoints }: History, wanted: string): LinkedCheckpoint {
  const exact = checkpoints.findLast((checkpoint) => checkpoint.id === wanted);
  if (exact) return exact;
  const part = wanted.trim().toLowerCase().replace(/^…/, "");
  const [found, ...others] = checkpoints.filter(({ id }) => {
    const lower = id.toLowerCase();
    return part !== "" && (lower.startsWith(part) || lower.endsWith(part));
  });
  if (!found) {
    throw new NotFoundError(`This thread has no checkpoint ${quoted(wanted)}`, {
      hint: "Replay the whole thread to see its checkpoint ids.",
    });
  }
  if (others.length > 0) {
    throw new UsageError(`${others.length + 1} checkpoint ids of this thread begin or end with ${quoted(wanted)}`, {
      hint: "Give more of the id.",
    });
  }
  return found;
}

/** 0 in a root, 1 in its subgraphs, and so on. A subgraph's namespace is its caller's, then `|` and its own part. */
export function depthOf({ namespace, conversation }: LinkedCheckpoint): number {
  if (conversation.roots.has(namespace)) return 0;
  const parts = namespace.split("|");
  const root = parts.findLastIndex((_, at) => conversation.roots.has(parts.slice(0, at + 1).join("|")));
  return parts.length - 1 - root;
}

export function versionsAt(checkpoint: LinkedCheckpoint | undefined): Map<string, string> {
  const versions = entriesOf(field(checkpoint?.body, "channel_versions"));
  return new Map(versions.map(([channel, version]) => [channel, versionText(version)]));
}

export function versionAt(checkpoint: LinkedCheckpoint | undefined, channel: string): string | undefined {
  const version = field(field(checkpoint?.body, "channel_versions"), channel);
  return version === undefined ? undefined : versionText(version);
}

function versionText(version: Value): string {
  return typeof version === "object" ? (tagged(version, "number")?.text ?? "") : String(version);
}

/** LangGraph's own number for the step, which is not the replay's. NaN if the metadata has none. */
export function runtimeStepOf(checkpoint: LinkedCheckpoint): number {
  const step = field(checkpoint.metadata, "step");
  return typeof step === "number" ? step : Number.NaN;
}

/** In UTC. A time with no zone is left out, since it would read differently from one machine to the next. */
export function timeOf(checkpoint: LinkedCheckpoint): string | null {
  const stored = textField(checkpoint.body, "ts") ?? "";
  const time = /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/.test(stored) ? timeOfTs(stored) : null;
  return time?.toISOString() ?? null;
}
