import { maskIfMetadata } from "./credentials.js";
import { fromArguments, fromKeywords } from "./instances.js";
import { DecodeFailure, type Siblings, ValueReader } from "./reader.js";
import { bytesValue, fromEntries, sha256, tagged, unreadable, type Value } from "./value.js";

/** Reads the msgpack in which the Python runtime stores values. */
export class MsgpackReader extends ValueReader {
  protected parse(depth: number): Value {
    const code = this.#unsigned(1);
    if (code < 0x80) return code;
    if (code < 0x90) return this.#map(code - 0x80, depth);
    if (code < 0xa0) return this.#list(code - 0x90, depth);
    if (code < 0xc0) return this.#string(code - 0xa0);
    if (code === 0xc0) return null;
    if (code === 0xc1) throw new DecodeFailure("malformed");
    if (code <= 0xc3) return code === 0xc3;
    if (code <= 0xc6) return this.#binary(this.#unsigned(1 << (code - 0xc4)));
    if (code <= 0xc9) return this.#extension(this.#unsigned(1 << (code - 0xc7)), depth);
    if (code === 0xca) return float(this.bytes.readFloatBE(this.#skip(4)));
    if (code === 0xcb) return float(this.bytes.readDoubleBE(this.#skip(8)));
    if (code <= 0xce) return this.#unsigned(1 << (code - 0xcc));
    if (code === 0xcf) return integer(this.bytes.readBigUInt64BE(this.#skip(8)));
    if (code <= 0xd2) return this.#signed(1 << (code - 0xd0));
    if (code === 0xd3) return integer(this.bytes.readBigInt64BE(this.#skip(8)));
    if (code <= 0xd8) return this.#extension(1 << (code - 0xd4), depth);
    if (code <= 0xdb) return this.#string(this.#unsigned(1 << (code - 0xd9)));
    if (code <= 0xdd) return this.#list(this.#unsigned(2 << (code - 0xdc)), depth);
    if (code <= 0xdf) return this.#map(this.#unsigned(2 << (code - 0xde)), depth);
    return code - 0x100;
  }

  /** Nothing is allocated for the declared length, which damaged input can make huge. */
  #list(length: number, depth: number): Value[] {
    const items: Value[] = [];
    const siblings: Siblings = {};
    while (items.length < length) items.push(this.readValue(depth + 1, siblings));
    return items;
  }

  #map(length: number, depth: number): Value {
    const entries: [Value, Value][] = [];
    const siblings: Siblings = {};
    while (entries.length < length) {
      const key = this.readValue(depth + 1, siblings);
      if (typeof key !== "string") this.countMemory(64);
      entries.push([key, maskIfMetadata(key, this.readValue(depth + 1, siblings))]);
    }
    return fromEntries(entries);
  }

  #string(length: number): string {
    return this.utf8(this.#skip(length), this.at);
  }

  #binary(length: number): Value {
    const start = this.#skip(length);
    this.countMemory(Math.ceil((length * 4) / 3));
    return bytesValue(this.bytes.subarray(start, this.at));
  }

  /** The payload of each of LangGraph's extensions is msgpack again. */
  #extension(length: number, depth: number): Value {
    const type = this.#unsigned(1);
    const start = this.#skip(length);
    const end = this.at;
    if (type > LAST_EXTENSION) {
      this.countMemory(128);
      return unreadable("unknown-encoding", this.bytes.subarray(start, end));
    }
    this.at = start;
    const payload = this.readValue(depth + 1, {});
    if (this.at !== end) throw new DecodeFailure("malformed");
    const value = reviveExtension(type, payload);
    return value === undefined ? unreadable("malformed", this.bytes.subarray(start, end)) : value;
  }

  #unsigned(width: number): number {
    return this.bytes.readUIntBE(this.#skip(width), width);
  }

  #signed(width: number): number {
    return this.bytes.readIntBE(this.#skip(width), width);
  }

  /** Returns where the skipped bytes begin. */
  #skip(length: number): number {
    if (this.at + length > this.bytes.length) throw new DecodeFailure("malformed");
    this.at += length;
    return this.at - length;
  }
}

function integer(value: bigint): Value {
  return Number.isSafeInteger(Number(value)) ? Number(value) : { $type: "number", text: String(value) };
}

/** Negative zero becomes zero, as in JSON. */
function float(value: number): Value {
  return Number.isFinite(value) ? value || 0 : { $type: "number", text: String(value) };
}

const [ONE_ARGUMENT, ARGUMENTS, KEYWORDS, METHOD, PYDANTIC_1, PYDANTIC_2, NUMPY, DELTA_SNAPSHOT] = [
  0, 1, 2, 3, 4, 5, 6, 7,
];
const LAST_EXTENSION = DELTA_SNAPSHOT;

/** The value of one of Python LangGraph's extension types; undefined if the payload is not of its form. */
function reviveExtension(type: number, payload: Value): Value | undefined {
  if (type === DELTA_SNAPSHOT) return payload;
  if (!Array.isArray(payload)) return undefined;
  if (type === NUMPY) return numpyArray(payload);

  const [module, name, given] = payload;
  if (typeof module !== "string" || typeof name !== "string" || given === undefined) return undefined;
  if (type === ONE_ARGUMENT || type === METHOD) return fromArguments(module, name, [given]);
  if (type === KEYWORDS || type === PYDANTIC_1 || type === PYDANTIC_2) return fromKeywords(module, name, given);
  return type === ARGUMENTS && Array.isArray(given) ? fromArguments(module, name, given) : undefined;
}

function numpyArray([dtype, shape, _order, data]: Value[]): Value | undefined {
  const bytes = tagged(data, "bytes");
  if (typeof dtype !== "string" || !Array.isArray(shape) || !bytes) return undefined;
  return { $type: "ndarray", dtype, shape, sha256: sha256(Buffer.from(bytes.base64, "base64")) };
}
