import { fromArguments, fromKeywords } from "./instances.js";
import { entriesOf, type Fields, field, isFields, type Value } from "./value.js";

const CONSTRUCTOR_KEYS = new Set(["lc", "type", "id", "method", "args", "kwargs"]);

/** Reads LangChain's `lc: 1` and LangGraph's `lc: 2` records. Whatever only resembles one stays as it is. */
export function reviveJson(value: Value): Value {
  const record: Fields = isFields(value) ? value : {};
  if (record.lc !== 1 && record.lc !== 2) return value;
  const keys = Object.keys(record);
  if (record.lc === 2 && record.type === "undefined" && keys.length === 2) return { $type: "undefined" };
  if (record.lc === 2 && record.type === "delta_snapshot" && keys.length === 3) {
    const snapshot = field(record, "value");
    return snapshot === undefined ? record : snapshot;
  }

  const { id, args = [], kwargs = {} } = record;
  if (record.type !== "constructor" || !keys.every((key) => CONSTRUCTOR_KEYS.has(key))) return record;
  if (!Array.isArray(id) || !id.every((part) => typeof part === "string") || !Array.isArray(args)) return record;
  const [module, name] = [id.slice(0, -1).join("."), id.at(-1)];
  if (name === undefined) return record;
  if (args.length === 0) return fromKeywords(module, name, kwargs);
  return fromArguments(module, name, entriesOf(kwargs).length > 0 ? [...args, kwargs] : args);
}
