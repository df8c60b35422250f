import { decode, ExtData } from "@msgpack/msgpack";

/** A channel of the head checkpoint that may start a node. */
export interface Trigger {
  channel: string;
  /** Of its blob. Null where there is no such row. */
  type: string | null;
  size: number | null;
  /** The blob itself, where it is small and not the thread's input. */
  hex: string | null;
  /** Whether the checkpoint holds the value itself. Null where the saver never keeps values there. */
  inline: boolean | null;
  /** Whether the checkpoint lists it in `updated_channels`. */
  updated: boolean | null;
}

export type Reading = "pending" | "idle" | "unclear";

export const SENDS = "__pregel_tasks";
export const TRIGGER_PREFIXES = ["branch:", "__start__", "start:", "join:", SENDS];

/** Bytes. An emptied trigger is smaller in every encoding. */
export const LARGEST_EMPTY = 128;
export const LARGEST_JOIN = 4096;

/** What the JS runtime leaves in a deferred node's trigger once the node has run. */
const UNDEFINED = Buffer.from('{"lc":2,"type":"undefined"}').toString("hex");

/** Python's encrypted serializer adds a nonce and a tag, and keeps the length. */
const AES_OVERHEAD = 32;
/** `set()` in Python's msgpack. */
const EMPTY_SET_BYTES = 18;

export function isTriggerName(channel: string): boolean {
  return TRIGGER_PREFIXES.some((prefix) => channel.startsWith(prefix));
}

/** Whether a trigger that is not known to be empty will start a node. */
export function readTrigger(trigger: Trigger): Reading {
  if (trigger.inline) return "pending";
  const isJoin = trigger.channel.startsWith("join:");
  if (trigger.type === null) {
    // A saver that keeps values inline writes no row for an emptied channel. Joins and sends always have a value.
    const emptied = trigger.inline === false && !trigger.updated && !isJoin && trigger.channel !== SENDS;
    return emptied ? "idle" : "unclear";
  }
  if (trigger.type === "json" && trigger.hex === UNDEFINED) return "idle";
  if (isJoin) return readJoin(trigger);
  return trigger.channel === SENDS ? readSends(trigger) : "pending";
}

function readSends(trigger: Trigger): Reading {
  if (trigger.type === "msgpack+aes" && trigger.size === AES_OVERHEAD + 1) return "idle";
  if ((trigger.size ?? 0) > LARGEST_EMPTY) return "pending";
  const sends = itemsOf(trigger);
  if (!sends) return "unclear";
  return sends.length > 0 ? "pending" : "idle";
}

/** `join:a+b:c` starts c once it has heard from a and b. Names that hold `+` or `:` err towards pending. */
function readJoin(trigger: Trigger): Reading {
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
    return type === "msgpack" ? flatten(unpack(blob)) : null;
  } catch {
    return null;
  }
}

function flatten(value: unknown): unknown[] {
  if (Array.isArray(value)) return value.flatMap(flatten);
  if (value instanceof ExtData && value.data instanceof Uint8Array) {
    // A constructor call: module, class, arguments.
    const call = unpack(value.data);
    return Array.isArray(call) && call[0] === "builtins" ? flatten(call[2]) : [value];
  }
  const isConstructor = typeof value === "object" && value !== null && "lc" in value && "args" in value;
  return isConstructor ? flatten(value.args) : [value];
}

/** The decoder allocates whatever length an array claims. */
function unpack(bytes: Uint8Array): unknown {
  return decode(bytes, { maxArrayLength: bytes.length });
}
