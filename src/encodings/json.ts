import { maskIfMetadata } from "./credentials.js";
import { fromArguments, fromKeywords } from "./instances.js";
import { DecodeFailure, type Siblings, ValueReader } from "./reader.js";
import { entriesOf, type Fields, field, fromEntries, isFields, type Value } from "./value.js";

const [QUOTE, BACKSLASH, COMMA, COLON, ZERO] = [0x22, 0x5c, 0x2c, 0x3a, 0x30];
const [OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT] = [0x5b, 0x5d, 0x7b, 0x7d];
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
/** Python's `json` writes the last three. */
const WORDS = new Map<string, Value>([
  ["null", null],
  ["true", true],
  ["false", false],
  ...["NaN", "Infinity", "-Infinity"].map((text): [string, Value] => [text, { $type: "number", text }]),
]);
/** LangChain wraps in this key any user data that would pass for one of its own records. */
const ESCAPED = "__lc_escaped__";

/** Reads the JSON in which the JS runtime, and early Python ones, store values. */
export class JsonReader extends ValueReader {
  #escaped = false;

  protected parse(depth: number): Value {
    const first = this.#peek();
    if (first === QUOTE) return this.#string();
    if (first === OPEN_LIST) return this.#list(depth);
    return first === OPEN_OBJECT ? this.#object(depth) : this.#word();
  }

  protected override finish(): void {
    this.#peek();
  }

  protected override isSelfDelimiting(): boolean {
    const last = this.bytes[this.at - 1];
    return last === QUOTE || last === CLOSE_LIST || last === CLOSE_OBJECT;
  }

  #list(depth: number): Value[] {
    const items: Value[] = [];
    const siblings: Siblings = {};
    this.at++;
    if (this.#take(CLOSE_LIST)) return items;
    do items.push(this.readValue(depth + 1, siblings));
    while (this.#take(COMMA));
    this.#expect(CLOSE_LIST);
    return items;
  }

  #object(depth: number): Value {
    const entries: [string, Value][] = [];
    const siblings: Siblings = {};
    this.at++;
    if (this.#take(CLOSE_OBJECT)) return {};
    do {
      if (this.#peek() !== QUOTE) throw new DecodeFailure("malformed");
      const key = this.#string();
      this.#expect(COLON);
      const escapes = key === ESCAPED && !this.#escaped;
      const value = escapes ? this.#plainData(depth + 1) : this.readValue(depth + 1, siblings);
      entries.push([key, maskIfMetadata(key, value)]);
    } while (this.#take(COMMA));
    this.#expect(CLOSE_OBJECT);

    if (this.#escaped) return fromEntries(entries);
    if (entries.length === 1 && entries[0]?.[0] === ESCAPED) return entries[0][1];
    return reviveJson(fromEntries(entries));
  }

  /** Inside `__lc_escaped__` the same bytes mean plain data, so they stay out of the cache of shared parts. */
  #plainData(depth: number): Value {
    [this.#escaped, this.sharing] = [true, false];
    const value = this.readValue(depth, {});
    [this.#escaped, this.sharing] = [false, true];
    return value;
  }

  #string(): string {
    const start = this.at + 1;
    let end = this.bytes.indexOf(QUOTE, start);
    while (end !== -1 && this.#isEscaped(end)) end = this.bytes.indexOf(QUOTE, end + 1);
    if (end === -1) throw new DecodeFailure("malformed");
    this.at = end + 1;
    const text = this.utf8(start, end);
    if (!text.includes("\\")) return text;
    try {
      return JSON.parse(`"${text}"`) as string;
    } catch {
      throw new DecodeFailure("malformed");
    }
  }

  #isEscaped(quote: number): boolean {
    let before = quote - 1;
    while (this.bytes[before] === BACKSLASH) before--;
    return (quote - before) % 2 === 0;
  }

  #word(): Value {
    const start = this.at;
    while (isWordByte(this.bytes[this.at])) this.at++;
    // A checkpoint is mostly versions of one digit.
    const digit = (this.bytes[start] ?? 0) - ZERO;
    if (this.at === start + 1 && digit >= 0 && digit <= 9) return digit;
    const text = this.bytes.toString("latin1", start, this.at);
    const word = WORDS.get(text);
    if (word !== undefined) return word;
    if (!NUMBER.test(text)) throw new DecodeFailure("malformed");
    const number = Number(text);
    if (String(number) === text || holdsExactly(number, text)) return number || 0;
    this.countMemory(text.length);
    return { $type: "number", text };
  }

  #peek(): number | undefined {
    let byte = this.bytes[this.at];
    while (byte === 0x20 || byte === 0x0a || byte === 0x0d || byte === 0x09) byte = this.bytes[++this.at];
    return byte;
  }

  #take(byte: number): boolean {
    if (this.#peek() !== byte) return false;
    this.at++;
    return true;
  }

  #expect(byte: number): void {
    if (!this.#take(byte)) throw new DecodeFailure("malformed");
  }
}

function isWordByte(byte: number | undefined): boolean {
  return byte !== undefined && byte > 0x20 && byte !== COMMA && byte !== CLOSE_LIST && byte !== CLOSE_OBJECT;
}

/** Whether the number prints with the digits that were stored, if in another notation, as `1.0` and `1` do. */
function holdsExactly(number: number, text: string): boolean {
  if (!Number.isFinite(number) || (!/[.eE]/.test(text) && number !== 0)) return false;
  return significantDigits(String(number)) === significantDigits(text);
}

function significantDigits(text: string): string {
  const digits = text.replace(/[eE].*/, "").replace(/^[-0.]+|\./g, "");
  let end = digits.length;
  while (digits[end - 1] === "0") end--;
  return digits.slice(0, end);
}

const CONSTRUCTOR_KEYS = new Set(["lc", "type", "id", "method", "args", "kwargs"]);

/** Reads LangChain's `lc: 1` and LangGraph's `lc: 2` records. Whatever only resembles one stays as it is. */
function reviveJson(value: Value): Value {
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
