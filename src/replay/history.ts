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

export interface Conversation extends RowsByTable {
  number: number;
  decode(stored: StoredValue): Value;
  /** By `keyOf(namespace, checkpoint id)`, whether or not that checkpoint exists. */
  writesAt: Map<string, WriteRow[]>;
  /** The checkpoints of subgraphs, by the id of the task that ran them. */
  subgraphs: Map<string, LinkedCheckpoint[]>;
  /** By `keyOf(namespace, channel)`. */
  deltaChannels: Set<string>;
  links: Map<string, LinkedCheckpoint>;
  /** The namespaces of graphs that no other graph called. */
  roots: Set<string>;
}

/** A checkpoint in its place among the others. */
export interface LinkedCheckpoint extends CheckpointRow {
  number: number;
  conversation: Conversation;
  writes: WriteRow[];
  parent?: LinkedCheckpoint | undefined;
  children: LinkedCheckpoint[];
  /** In a subgraph: the checkpoint of the enclosing graph that it was started from. */
  caller?: LinkedCheckpoint | undefined;
  /** Its parent link closed a cycle, and was dropped. */
  cyclic: boolean;
}

export interface History {
  conversations: Conversation[];
  /** Conversation by conversation, oldest first. */
  links: LinkedCheckpoint[];
  head: LinkedCheckpoint | undefined;
}

export function readHistory(rows: ThreadRows, { aesKey }: DecodeOptions): History {
  const open = rows.valueDecoder(aesKey);
  const links: LinkedCheckpoint[] = [];
  const conversations = groupIntoConversations(rows).map((tables, index) => {
    const conversation: Conversation = {
      ...tables,
      number: index + 1,
      decode: open,
      writesAt: groupWrites(tables),
      subgraphs: new Map(),
      deltaChannels: new Set(),
      links: new Map(),
      roots: new Set([...tables.checkpoints.values()].filter(isOfRootGraph).map(({ namespace }) => namespace)),
    };
    const ordered = [...tables.checkpoints].sort(([a, x], [b, y]) => compareText(x.id, y.id) || compareText(a, b));
    for (const [key, row] of ordered) {
      const writes = conversation.writesAt.get(key) ?? [];
      const link: LinkedCheckpoint = {
        ...row,
        number: links.length + 1,
        conversation,
        writes,
        children: [],
        cyclic: false,
      };
      links.push(link);
      conversation.links.set(key, link);
    }
    linkCheckpoints(conversation);
    return conversation;
  });
  const newest = conversations.at(-1);
  return { conversations, links, head: newest && headOf(newest) };
}

function headOf(conversation: Conversation): LinkedCheckpoint | undefined {
  return [...conversation.links.values()].findLast((link) => conversation.roots.has(link.namespace));
}

/** The rule of src/checkpoints/lineage.ts, on a decoded row. */
function isOfRootGraph({ namespace, metadata }: CheckpointRow): boolean {
  if (namespace === "") return true;
  const parents = field(metadata, "parents");
  const ran = ["input", "loop"].includes(textField(metadata, "source") ?? "") && field(metadata, "step") !== -2;
  return ran && isFields(parents) && Object.keys(parents).length === 0;
}

/** 0 in a root, 1 in its subgraphs, and so on. A subgraph's namespace is its caller's, then `|` and its own part. */
export function depthOf({ namespace, conversation }: LinkedCheckpoint): number {
  if (conversation.roots.has(namespace)) return 0;
  const parts = namespace.split("|");
  const root = parts.findLastIndex((_, at) => conversation.roots.has(parts.slice(0, at + 1).join("|")));
  return parts.length - 1 - root;
}

function groupWrites({ writes }: RowsByTable): Map<string, WriteRow[]> {
  const groups = new Map<string, WriteRow[]>();
  const ordered = [...writes.values()].sort(
    (a, b) => compareText(a.path ?? "", b.path ?? "") || compareText(a.taskId, b.taskId) || a.index - b.index,
  );
  for (const write of ordered) addToGroup(groups, rowKey(write.namespace, write.checkpointId), write);
  return groups;
}

export function addToGroup<K, V>(groups: Map<K, V[]>, key: K, item: V): void {
  const group = groups.get(key);
  if (group) group.push(item);
  else groups.set(key, [item]);
}

function linkCheckpoints({ links, subgraphs, deltaChannels }: Conversation): void {
  const latest = new Map<string, LinkedCheckpoint>();
  for (const link of links.values()) {
    const { namespace, parentId, metadata } = link;
    if (link.shallowVersion) link.parent = latest.get(namespace);
    else if (parentId !== null) link.parent = links.get(rowKey(namespace, parentId));
    latest.set(namespace, link);

    for (const [channel] of entriesOf(field(metadata, "counters_since_delta_snapshot"))) {
      deltaChannels.add(rowKey(namespace, channel));
    }
    // A namespace is `node:task id`, joined by `|` when nested. A second call from one task adds a counter.
    addToGroup(subgraphs, namespace.slice(namespace.lastIndexOf(":") + 1).replace(/\|.*/s, ""), link);
    const enclosing = entriesOf(field(metadata, "parents")).filter(([outer]) => outer.length < namespace.length);
    const [outer, id] = enclosing.sort(([a], [b]) => b.length - a.length)[0] ?? [];
    if (outer !== undefined && typeof id === "string") link.caller = links.get(rowKey(outer, id));
  }
  breakCycles([...links.values()]);
  for (const link of links.values()) link.parent?.children.push(link);
}

function breakCycles(links: LinkedCheckpoint[]): void {
  const reachedFrom = new Map<LinkedCheckpoint, LinkedCheckpoint>();
  for (const start of links) {
    let link: LinkedCheckpoint | undefined = start;
    for (; link && !reachedFrom.has(link); link = link.parent) reachedFrom.set(link, start);
    if (link && reachedFrom.get(link) === start) [link.parent, link.cyclic] = [undefined, true];
  }
}

export function versionsAt(link: LinkedCheckpoint | undefined): Map<string, string> {
  const versions = entriesOf(field(link?.body, "channel_versions"));
  return new Map(versions.map(([channel, version]) => [channel, versionText(version)]));
}

function versionText(version: Value): string {
  return typeof version === "object" ? (tagged(version, "number")?.text ?? "") : String(version);
}

/** LangGraph's own count of steps. */
export function runtimeStepOf(link: LinkedCheckpoint): number {
  const step = field(link.metadata, "step");
  return typeof step === "number" ? step : Number.NaN;
}

/** In UTC. A time with no zone is left out, since it would read differently from one machine to the next. */
export function timeOf(link: LinkedCheckpoint): string | null {
  const stored = textField(link.body, "ts") ?? "";
  const time = /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/.test(stored) ? timeOfTs(stored) : null;
  return time?.toISOString() ?? null;
}

/** By its id, or by a beginning or end that only one id has. */
export function findCheckpoint({ links }: History, wanted: string): LinkedCheckpoint {
  const exact = links.findLast((link) => link.id === wanted);
  if (exact) return exact;
  const part = wanted.trim().toLowerCase().replace(/^…/, "");
  const [found, ...others] = links.filter(({ id }) => {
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

/** Merges the generations of each conversation. The conversation with the newest generation comes last. */
function groupIntoConversations(rows: ThreadRows): RowsByTable[] {
  const conversations = new Set<RowsByTable>();
  const byGeneration = new Map<Generation | null, RowsByTable>();
  for (const [generation, added] of rows.generations) {
    if (added.checkpoints.size + added.blobs.size + added.writes.size === 0) continue;
    const continued =
      added.parent === undefined
        ? [...conversations].findLast((earlier) => continuesConversation(added, earlier))
        : byGeneration.get(added.parent);
    const conversation = continued ?? { checkpoints: new Map(), blobs: new Map(), writes: new Map() };
    mergeRows(conversation, added);
    byGeneration.set(generation, conversation);
    conversations.delete(conversation);
    conversations.add(conversation);
  }
  return [...conversations];
}

function continuesConversation(added: GenerationRows, earlier: RowsByTable): boolean {
  const known = (namespace: string, id: string | null): boolean =>
    id !== null && earlier.checkpoints.has(rowKey(namespace, id));
  const checkpoints = [...added.checkpoints.values()];
  // Blobs alone are no conversation. Shallow rows never tell, and cannot collide.
  if (checkpoints.length + added.writes.size === 0 || checkpoints.some((row) => row.shallowVersion)) return true;
  return (
    checkpoints.some(({ namespace, id, parentId }) => known(namespace, id) || known(namespace, parentId)) ||
    [...added.writes.values()].some(({ namespace, checkpointId }) => known(namespace, checkpointId))
  );
}

function mergeRows(into: RowsByTable, added: RowsByTable): void {
  for (const [key, row] of added.checkpoints) {
    into.checkpoints.set(key, { ...row, generation: into.checkpoints.get(key)?.generation ?? row.generation });
  }
  for (const [key, row] of added.blobs) into.blobs.set(key, row);
  for (const [key, row] of added.writes) into.writes.set(key, row);
}
