// Recognises chat messages among decoded values, and gives them one form.

import {
  entriesOf,
  type Fields,
  field,
  isFields,
  type Message,
  sameValue,
  type ToolCall,
  tagged,
  textField,
  type Value,
} from "./value.js";

const MESSAGE_CLASS = /^(Human|AI|Tool|System|Function|Chat|Remove)Message(?:Chunk)?$/;
const TYPE_OF_ROLE = new Map([
  ["human", "human"],
  ["user", "human"],
  ["ai", "ai"],
  ["assistant", "ai"],
  ["tool", "tool"],
  ["system", "system"],
  ["developer", "system"],
  ["function", "function"],
  ["remove", "remove"],
]);

/** A JavaScript message that was made from `contentBlocks` is stored without `content`. */
const CONTENT_KEYS = ["content", "content_blocks", "contentBlocks"];
/** The `lc_` fields are LangChain.js's own bookkeeping, and hold another copy of the whole message. */
const NOT_EXTRA = new Set(["content", "type", "role", "lc_kwargs", "lc_namespace", "lc_serializable"]);

/** One of LangChain's message classes, or an application's subclass of one. */
export function messageOfClass(module: string, name: string, fields: Fields): Message | undefined {
  const kind = module.startsWith("langchain") ? MESSAGE_CLASS.exec(name)?.[1]?.toLowerCase() : undefined;
  if (kind === "chat") {
    const role = textField(fields, "role") ?? "unknown";
    return toMessage(TYPE_OF_ROLE.get(role) ?? role, fields);
  }
  const inherited = "additional_kwargs" in fields && "content" in fields ? textField(fields, "type") : undefined;
  const type = TYPE_OF_ROLE.get(kind ?? inherited ?? "");
  return type === undefined ? undefined : toMessage(type, fields);
}

/** A message, also in the shorthands that graphs accept: `{ role, content }` and `[role, text]`. */
export function asMessage(value: Value): Message | undefined {
  if (Array.isArray(value)) {
    const type = value.length === 2 && typeof value[0] === "string" ? TYPE_OF_ROLE.get(value[0]) : undefined;
    return type === undefined ? undefined : toMessage(type, { content: value[1] ?? "" });
  }
  if (!isFields(value)) return tagged(value, "message");
  const type = TYPE_OF_ROLE.get(textField(value, "role") ?? textField(value, "type") ?? "");
  return type !== undefined && [...CONTENT_KEYS, "tool_calls"].some((key) => key in value)
    ? toMessage(type, value)
    : undefined;
}

function toMessage(type: string, fields: Fields): Message {
  const contents = CONTENT_KEYS.map((key) => withoutUndefined(fields[key] ?? null));
  const content = contents.find((given) => given !== null && !tagged(given, "undefined")) ?? "";
  const message: Message = { $type: "message", type, content };
  const extra: [string, Value][] = [];
  for (const [key, stored] of Object.entries(fields)) {
    if (NOT_EXTRA.has(key)) continue;
    const value = withoutUndefined(stored);
    if (isEmpty(value) || (CONTENT_KEYS.includes(key) && sameValue(value, content))) continue;
    const calls = key === "tool_calls" ? toolCalls(value) : undefined;
    if (calls) message.toolCalls = calls;
    else if ((key === "id" || key === "name") && typeof value === "string") message[key] = value;
    else if (key === "tool_call_id" && typeof value === "string") message.toolCallId = value;
    else extra.push([key, value]);
  }
  if (extra.length > 0) message.extra = Object.fromEntries(extra);
  return message;
}

/** In LangChain's form or OpenAI's. If one is in neither, all are left as they were stored. */
function toolCalls(value: Value): ToolCall[] | undefined {
  if (!Array.isArray(value)) return undefined;
  const calls: ToolCall[] = [];
  for (const call of value) {
    const target = field(call, "function") ?? call;
    const name = textField(target, "name");
    if (name === undefined) return undefined;
    const args = field(target, "args") ?? field(target, "arguments") ?? null;
    calls.push({ id: textField(call, "id") ?? null, name, args });
  }
  return calls;
}

/** JavaScript stores a new message's undefined fields, and loses them at the next turn; that is no change. */
function withoutUndefined(value: Value): Value {
  if (Array.isArray(value)) {
    const items = value.map(withoutUndefined);
    return items.every((item, at) => item === value[at]) ? value : items;
  }
  if (!isFields(value)) return value;
  const entries = Object.entries(value);
  const kept = entries.flatMap(([key, part]) =>
    tagged(part, "undefined") ? [] : [[key, withoutUndefined(part)] as const],
  );
  const same = kept.length === entries.length && kept.every(([key, part]) => part === (value as Fields)[key]);
  return same ? value : Object.fromEntries(kept);
}

/** The runtimes add and drop empty fields when they store a message again; that is no change. */
function isEmpty(value: Value): boolean {
  if (Array.isArray(value)) return value.length === 0;
  if (isFields(value)) return entriesOf(value).length === 0;
  return value === null || tagged(value, "undefined") !== undefined;
}
