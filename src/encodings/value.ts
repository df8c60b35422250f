import { createHash } from "node:crypto";

/**
 * Whatever LangGraph stored, from either language, as plain JSON. What JSON cannot hold is an object with a `$type`.
 * Values are shared between checkpoints: never change one.
 */
export type Value = null | boolean | number | string | Value[] | Fields | Tagged;

/** An object, or with `$class` a pydantic model or dataclass. Users' own `$type` and `$class` keys make it a `map`. */
export type Fields = { [key: string]: Value };

export type Tagged =
  | Message
  | Unreadable
  | Repeat
  | { $type: "undefined" }
  | { $type: "number"; text: string }
  | { $type: "date"; text: string }
  | { $type: "bytes"; length: number; base64: string }
  | { $type: "set"; items: Value[] }
  | { $type: "map"; entries: [Value, Value][] }
  | { $type: "instance"; class: string; args: Value[] }
  | { $type: "ndarray"; dtype: string; shape: Value[]; sha256: string };

export type ToolCall = { id: string | null; name: string; args: Value };

export type Message = {
  $type: "message";
  /** `human`, `ai`, `tool` or `system`; rarely `function`, `remove`, `unknown` or an application's own role. */
  type: string;
  /** Text, or a list of content blocks. */
  content: Value;
  id?: string;
  name?: string;
  toolCalls?: ToolCall[];
  toolCallId?: string;
  /** Every other field that is not empty, such as `response_metadata`. */
  extra?: Value;
};

export type UnreadableReason =
  | "pickle"
  | "encrypted"
  | "wrong-key"
  | "malformed"
  | "unknown-encoding"
  | "too-deep"
  | "too-large"
  | "missing-blob"
  | "delta-channel";

/** The digest tells one unreadable value from another. `encoding` is the row's name for one that is not known. */
type Unreadable = {
  $type: "unreadable";
  reason: UnreadableReason;
  length?: number;
  sha256?: string;
  encoding?: string;
};

/** Made by replay, never by a decoder: a channel's value at an earlier step, or in a list its first `count` items. */
export type Repeat = { $type: "repeat"; step: number; channel: string; count: number | null };

export function isObject(value: Value | undefined): value is Fields | Tagged {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function isTagged(value: Value | undefined): value is Tagged {
  return isObject(value) && Object.hasOwn(value, "$type");
}

export function isFields(value: Value | undefined): value is Fields {
  return isObject(value) && !Object.hasOwn(value, "$type");
}

export function tagged<T extends Tagged["$type"]>(
  value: Value | undefined,
  type: T,
): Extract<Tagged, { $type: T }> | undefined {
  return isTagged(value) && value.$type === type ? (value as Extract<Tagged, { $type: T }>) : undefined;
}

/** An object if that keeps every key as data, else a `map`. */
export function fromEntries(entries: [Value, Value][]): Value {
  const fields: Fields = {};
  for (const entry of entries) {
    const key = entry[0];
    if (typeof key !== "string" || key === "$type" || key === "$class") return { $type: "map", entries };
    // Assigning is several times as fast as defining, but would take `__proto__` for the prototype.
    if (!(key in Object.prototype)) fields[key] = entry[1];
    else Object.defineProperty(fields, key, { value: entry[1], enumerable: true, writable: true, configurable: true });
  }
  return fields;
}

/** The entries with text keys of an object or a `map`; none for any other value. */
export function entriesOf(value: Value | undefined): [string, Value][] {
  if (isFields(value)) return Object.entries(value);
  const entries = tagged(value, "map")?.entries ?? [];
  return entries.filter((entry): entry is [string, Value] => typeof entry[0] === "string");
}

export function field(value: Value | undefined, key: string): Value | undefined {
  if (isFields(value)) return Object.hasOwn(value, key) ? (value as Fields)[key] : undefined;
  return tagged(value, "map")?.entries.find(([name]) => name === key)?.[1];
}

export function textField(value: Value | undefined, key: string): string | undefined {
  const found = field(value, key);
  return typeof found === "string" ? found : undefined;
}

export function bytesValue(bytes: Buffer): Value {
  return { $type: "bytes", length: bytes.length, base64: bytes.toString("base64") };
}

export function unreadable(reason: UnreadableReason, bytes?: Buffer): Unreadable {
  if (!bytes) return { $type: "unreadable", reason };
  return { $type: "unreadable", reason, length: bytes.length, sha256: sha256(bytes) };
}

export function sha256(bytes: Buffer): string {
  return createHash("sha256").update(bytes).digest("hex");
}

/** Equal in content, whatever the order of keys. */
export function sameValue(a: Value | undefined, b: Value | undefined): boolean {
  if (a === b) return true;
  if (Array.isArray(a)) {
    return Array.isArray(b) && a.length === b.length && a.every((item, index) => sameValue(item, b[index]));
  }
  if (!isObject(a) || !isObject(b)) return false;
  const [left, right] = [a as Fields, b as Fields];
  const keys = Object.keys(left);
  if (keys.length !== Object.keys(right).length) return false;
  return keys.every((key) => Object.hasOwn(right, key) && sameValue(left[key], right[key]));
}
