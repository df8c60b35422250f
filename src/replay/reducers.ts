// Works out the values that LangGraph does not store: a DeltaChannel's between its snapshots, and a channel's after
// pending writes. The rows name no reducer, so one is taken only if the writes have its form and every stored value
// that can test it agrees.

import { addToGroup } from "../base/collections.js";
import {
  entriesOf,
  field,
  fromEntries,
  isFields,
  type Message,
  sameValue,
  tagged,
  textField,
  unreadable,
  type Value,
} from "../encodings/value.js";
import { isSignal, MESSAGES } from "./channels.js";
import { itemsWritten, messageOf } from "./find-messages.js";
import {
  type Conversation,
  hasDeletedParent,
  type LinkedCheckpoint,
  runtimeStepOf,
  sourceOf,
  versionAt,
} from "./history.js";
import { isDelta, storedValue, writtenFrom } from "./stored-values.js";
import { rowKey } from "./thread-rows.js";

interface Reducer {
  /** For people: "rebuilt as …". */
  name: string;
  /** `values` are all that was ever written to the channel. */
  fits(channel: string, values: Value[]): boolean;
  reduce(base: Value | undefined, writes: Value[]): Value;
  /** Whether a stored value is what `reduce` predicted. */
  agrees(predicted: Value, stored: Value): boolean;
}

const OVERWRITE = "__overwrite__";
const REMOVE_ALL = "__remove_all__";

/** For each list that was rebuilt, at least its ids. With them, a step that only appends need not search the list. */
const idsInList = new WeakMap<Value[], Set<string | undefined>>();

/** LangGraph's reducers for messages, and that of Deep Agents: append, replace by id, remove by id, or remove all. */
const MESSAGE_LIST: Reducer = {
  name: "a list of messages",
  fits(channel, values) {
    const items = values.flatMap(itemsWritten);
    const isText = (item: Value): boolean => channel === MESSAGES && typeof item === "string";
    return items.every((item) => messageOf(item) || isText(item)) && (items.length === 0 || !items.every(isText));
  },
  reduce(base, writes) {
    const added = writes.flatMap(itemsWritten).map(toMessage);
    const before = Array.isArray(base) ? base : [];
    const known = idsInList.get(before);
    const ids = known ?? new Set(before.map((item) => toMessage(item).id));
    let onlyAppends = known !== undefined;
    for (const { id, type } of added) {
      if (type === "remove" || (id !== undefined && ids.has(id))) onlyAppends = false;
      ids.add(id);
    }
    const list = onlyAppends ? before.concat(added) : mergeMessages(before, added);
    idsInList.set(list, ids);
    return list;
  },
  // By id alone, since a node may change a message in place, which no write shows.
  agrees(predicted, stored) {
    if (!Array.isArray(predicted) || !Array.isArray(stored) || predicted.length !== stored.length) return false;
    return predicted.map(toMessage).every(({ id, type }, at) => {
      const other = messageOf(stored[at] ?? null);
      return other?.type === type && (id === undefined || id === other.id);
    });
  },
};

function mergeMessages(before: Value[], added: Message[]): Message[] {
  const cleared = added.findLastIndex(({ type, id }) => type === "remove" && id === REMOVE_ALL);
  const list: (Message | null)[] = cleared < 0 ? before.map(toMessage) : [];
  // Indexing only the ids that are written keeps a step from hashing the whole conversation into a new table.
  const indexes = new Map<string | undefined, number>(added.map(({ id }) => [id, -1]));
  for (const [at, message] of list.entries()) if (indexes.has(message?.id)) indexes.set(message?.id, at);
  for (const message of added.slice(cleared + 1)) {
    const at = message.id === undefined ? -1 : (indexes.get(message.id) ?? -1);
    if (at >= 0) list[at] = message.type === "remove" ? null : message;
    if (message.type === "remove") indexes.delete(message.id);
    else if (at < 0) indexes.set(message.id, list.push(message) - 1);
  }
  return list.filter((message) => message !== null);
}

/** The `files` of Deep Agents: a write replaces the paths that it names, and null deletes one. */
const FILES: Reducer = {
  name: "files by path",
  fits: (channel, values) => channel === "files" && values.every((value) => isFields(value) || tagged(value, "map")),
  reduce(base, writes) {
    const files = new Map(entriesOf(base));
    for (const [path, file] of writes.flatMap(entriesOf)) {
      if (file === null) files.delete(path);
      else files.set(path, file);
    }
    return fromEntries([...files]);
  },
  agrees: sameValue,
};

/** The message that a reducer makes of an item. */
export function toMessage(item: Value): Message {
  return messageOf(item) ?? { $type: "message", type: typeof item === "string" ? "human" : "unknown", content: item };
}

/** What an `Overwrite` puts in place of the channel's value; undefined for any other write. */
export function overwriteOf(write: Value): Value | undefined {
  const typed = textField(write, "type") === OVERWRITE || textField(write, "$class") === "Overwrite";
  return field(write, typed ? "value" : OVERWRITE);
}

/** Without a reducer, only an overwrite gives a value. What cannot be read makes the result unreadable too. */
function apply(reducer: Reducer | undefined, base: Value | undefined, writes: Value[]): Value | undefined {
  const last = writes.findLastIndex((write) => overwriteOf(write) !== undefined);
  const start = last < 0 ? base : (overwriteOf(writes[last] ?? null) ?? reducer?.reduce(undefined, []));
  const rest = writes.slice(last + 1);
  if (rest.length === 0 && (last < 0 || start !== undefined)) return start;
  const hidden = [start, ...rest].map((value) => tagged(value, "unreadable")).find((value) => value !== undefined);
  if (hidden) return unreadable(hidden.reason);
  return reducer ? reducer.reduce(start, rest) : unreadable("delta-channel");
}

/**
 * A DeltaChannel's value, as LangGraph loads it: the nearest stored value among the ancestors, and every write since.
 * Undefined if it was never written. The walk also ends at a checkpoint whose state is `known`.
 */
export function deltaValue(
  checkpoint: LinkedCheckpoint,
  channel: string,
  known: ReadonlyMap<LinkedCheckpoint, ReadonlyMap<string, Value>>,
): Value | undefined {
  const isVersioned = (at: LinkedCheckpoint): boolean => versionAt(at, channel) !== undefined;
  if (!isVersioned(checkpoint) && field(checkpoint.metadata, "delta_writes_versioned") === true) return undefined;
  const steps: Value[][] = [];
  let [at, base]: [LinkedCheckpoint, Value | undefined] = [checkpoint, undefined];
  while (base === undefined && at.parent && !at.shallowVersion) {
    at = at.parent;
    steps.push(writtenFrom(at, channel));
    base = known.get(at)?.get(channel) ?? storedValue(at, channel);
    // Both walks ended alike, so the ancestors wrote nothing.
    if (known.has(at) && base === undefined && isVersionedAlike(at, checkpoint)) break;
  }
  if (base === undefined && isVersioned(at) && (at.shallowVersion || at.cyclic || hasDeletedParent(at)))
    base = unreadable("missing-blob");
  const writes = steps.reverse().flat();
  const value = apply(writes.length > 0 ? judge(checkpoint, channel)?.reducer : undefined, base, writes);
  return value === undefined && isVersioned(checkpoint) && !checkpoint.parent ? unreadable("missing-blob") : value;
}

function isVersionedAlike(a: LinkedCheckpoint, b: LinkedCheckpoint): boolean {
  return field(a.metadata, "delta_writes_versioned") === field(b.metadata, "delta_writes_versioned");
}

/** The channel's value once the head's own writes are merged into it; undefined if the reducer is not known. */
export function withPendingWrites(head: LinkedCheckpoint, channel: string, base: Value | undefined): Value | undefined {
  const { reducer, confirmed } = judge(head, channel) ?? {};
  // Most channels have no reducer, so the form of the writes is not enough. LangGraph's gives every message an id.
  const hasIds = Array.isArray(base) && base.every((item) => messageOf(item)?.id !== undefined);
  if (!reducer || !(confirmed || hasIds || base === undefined || isDelta(head, channel))) return undefined;
  const value = apply(reducer, base, writtenFrom(head, channel));
  return tagged(value, "unreadable") ? undefined : value;
}

export function hasMessageReducer(checkpoint: LinkedCheckpoint, channel: string): boolean {
  return judge(checkpoint, channel)?.reducer === MESSAGE_LIST;
}

export interface RebuiltChannel {
  channel: string;
  /** The reducer's name. */
  as: string;
  /** Only the form of the writes speaks for that reducer. */
  assumed: boolean;
}

/** The DeltaChannels whose values have been rebuilt so far. */
export function rebuiltChannels(conversation: Conversation): RebuiltChannel[] {
  const found = findings.get(conversation);
  const isOfDeepAgent = [...conversation.checkpoints.values()].some(
    ({ metadata }) => textField(metadata, "ls_integration") === "deepagents",
  );
  const rebuilt = [...conversation.deltaChannels].flatMap(([namespace, channels]) =>
    [...channels].flatMap((channel) => {
      const verdict = found?.verdicts.get(rowKey(namespace, channel));
      return verdict ? { channel, ...verdict } : [];
    }),
  );
  // A subgraph is mostly too short for a snapshot, and shares its caller's reducer.
  const known = new Set(rebuilt.flatMap(({ channel, confirmed }) => (confirmed ? channel : [])));
  if (isOfDeepAgent) known.add(MESSAGES).add("files");
  return rebuilt.map(({ channel, reducer }) => ({ channel, as: reducer.name, assumed: !known.has(channel) }));
}

interface Verdict {
  reducer: Reducer;
  /** A stored value shows that this reducer merged a write into an earlier value. */
  confirmed: boolean;
}

interface Findings {
  byNamespace: Map<string, LinkedCheckpoint[]>;
  /** By `rowKey(namespace, channel)`. */
  verdicts: Map<string, Verdict | undefined>;
}

const findings = new WeakMap<Conversation, Findings>();

/** The known reducer that a channel of this checkpoint's graph has, if the rows allow one. */
function judge({ conversation, namespace }: LinkedCheckpoint, channel: string): Verdict | undefined {
  let found = findings.get(conversation);
  if (!found) {
    found = { byNamespace: new Map(), verdicts: new Map() };
    for (const each of conversation.checkpoints.values()) addToGroup(found.byNamespace, each.namespace, each);
    findings.set(conversation, found);
  }
  const key = rowKey(namespace, channel);
  if (!found.verdicts.has(key)) found.verdicts.set(key, findReducer(found.byNamespace.get(namespace) ?? [], channel));
  return found.verdicts.get(key);
}

function findReducer(checkpoints: LinkedCheckpoint[], channel: string): Verdict | undefined {
  const written = checkpoints
    .flatMap((checkpoint) => writtenFrom(checkpoint, channel))
    .filter((value) => overwriteOf(value) === undefined && !tagged(value, "unreadable"));
  const reducer = [FILES, MESSAGE_LIST].find((each) => each.fits(channel, written));
  if (!reducer) return undefined;
  let confirmed = false;
  for (const checkpoint of checkpoints) {
    const stored = storedValue(checkpoint, channel);
    if (stored === undefined || tagged(stored, "unreadable")) continue;
    const inputs = inputsOfStoredValue(checkpoint, channel);
    const predicted = inputs && apply(reducer, inputs.base, inputs.writes);
    if (predicted === undefined || tagged(predicted, "unreadable")) continue;
    if (!reducer.agrees(predicted, stored)) return undefined;
    confirmed ||= !reducer.agrees(reducer.reduce(undefined, inputs?.writes ?? []), stored);
  }
  return { reducer, confirmed };
}

/**
 * The earlier value and the writes from which the runtime made this checkpoint's. Undefined unless they are surely all
 * stored, and were all applied: a fork, an edit, a retry or a step that was not saved can break either.
 */
function inputsOfStoredValue(
  checkpoint: LinkedCheckpoint,
  channel: string,
): { base: Value | undefined; writes: Value[] } | undefined {
  const steps: Value[][] = [];
  let base: Value | undefined;
  for (let at = checkpoint; base === undefined; ) {
    const { parent } = at;
    if (!parent) {
      // Without a parent there was no value before, unless the checkpoint shows one.
      if (at === checkpoint || at.parentId !== null || !isDelta(at, channel)) return undefined;
      break;
    }
    const writes = writtenFrom(parent, channel);
    const changed = versionAt(at, channel) !== versionAt(parent, channel);
    if (at.shallowVersion || changed !== writes.length > 0 || (at === checkpoint && !changed)) return undefined;
    if (changed && !followsPlainly(at, parent, at === checkpoint)) return undefined;
    steps.push(writes);
    base = storedValue(parent, channel);
    // An ordinary channel may begin with a default, which is not stored.
    if (base === undefined && !isDelta(at, channel)) return undefined;
    at = parent;
  }
  return { base, writes: steps.reverse().flat() };
}

/** `stores`: the checkpoint has the value. A runtime stores one just when the writes of a resumed step are in doubt. */
function followsPlainly(checkpoint: LinkedCheckpoint, parent: LinkedCheckpoint, stores: boolean): boolean {
  if (parent.children.length > 1 || sourceOf(checkpoint) !== "loop") return false;
  if (stores && parent.writes.some(({ channel }) => isSignal(channel))) return false;
  return runtimeStepOf(checkpoint) === runtimeStepOf(parent) + 1;
}
