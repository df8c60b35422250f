// Turns a stored constructor call into a value. It is only described: no class is looked up, and nothing is called.

import { MASK } from "./credentials.js";
import { messageOfClass } from "./messages.js";
import { bytesValue, isFields, type Value } from "./value.js";

export function fromKeywords(module: string, name: string, fields: Value): Value {
  if (!isFields(fields) || Object.hasOwn(fields, "$class")) return { $type: "instance", class: name, args: [fields] };
  return messageOfClass(module, name, fields) ?? { $class: name, ...fields };
}

export function fromArguments(module: string, name: string, args: Value[]): Value {
  return fromKnownClass(module === "" ? name : `${module}.${name}`, args) ?? { $type: "instance", class: name, args };
}

function fromKnownClass(name: string, args: Value[]): Value | undefined {
  const only = args.length === 1 ? args[0] : undefined;
  switch (name) {
    case "Set":
    case "builtins.set":
    case "builtins.frozenset":
      return Array.isArray(only) ? { $type: "set", items: only } : undefined;
    case "pydantic.types.SecretStr":
    case "pydantic.types.SecretBytes":
    case "pydantic.v1.types.SecretStr":
      return MASK;
    case "collections.deque":
      return Array.isArray(only) ? only : undefined;
    case "Map":
      return Array.isArray(only) && only.every(isPair) ? { $type: "map", entries: only } : undefined;
    case "Uint8Array":
      return Array.isArray(only) && only.every(isByte) ? bytesValue(Buffer.from(only)) : undefined;
    case "builtins.bytes":
    case "builtins.bytearray":
      return isHex(only) ? bytesValue(Buffer.from(only, "hex")) : undefined;
    case "decimal.Decimal":
      return typeof only === "string" ? { $type: "number", text: only } : undefined;
    case "datetime.datetime":
      return typeof only === "string" ? { $type: "date", text: only } : undefined;
    case "datetime.date":
      if (args.length !== 3 || !args.every(Number.isInteger)) return undefined;
      return { $type: "date", text: args.map((part, at) => String(part).padStart(at === 0 ? 4 : 2, "0")).join("-") };
    case "uuid.UUID":
      if (!isHex(only) || only.length !== 32) return undefined;
      return only.replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
    case "langgraph.types.Send":
    case "langgraph.constants.Send":
      return args.length === 2 || args.length === 3 ? asSend(args) : undefined;
    default:
      return undefined;
  }
}

/** A Python `Send`, in the form in which the JS runtime stores one. */
function asSend([node = null, args = null, timeout]: Value[]): Value {
  return timeout === undefined ? { node, args } : { node, args, timeout };
}

function isPair(value: Value): value is [Value, Value] {
  return Array.isArray(value) && value.length === 2;
}

function isByte(value: Value): value is number {
  return typeof value === "number" && (value & 0xff) === value;
}

function isHex(value: Value | undefined): value is string {
  return typeof value === "string" && value.length % 2 === 0 && !/[^0-9a-f]/i.test(value);
}
