import { isUtf8 } from "node:buffer";
import crypto from "node:crypto";
import type { Value } from "./value.js";

const MIB = 1024 * 1024;

export const MAX_DEPTH = 200;
/** For one stored value, before decoding. */
export const MAX_ENCODED_BYTES = 64 * MIB;
/** For one value in memory: a single stored byte can be a whole empty object. */
const MAX_DECODED_BYTES = 128 * MIB;

const MIN_SHARED_BYTES = 48;
/** Every level that is shared hashes its bytes once more. */
const MAX_SHARED_DEPTH = 12;
/** Where a channel's messages are. */
const ITEM_DEPTH = 1;
/** Rough costs in memory, in bytes. */
const MEMORY_COST = { slot: 8, text: 24, object: 56, part: 160 };

/** Ends the decoding of one value, which is then shown as unreadable. */
export class DecodeFailure extends Error {
  constructor(readonly reason: "malformed" | "too-deep" | "too-large") {
    super(reason);
  }
}

/** For one list or object that is being read: the shared part that came last in it. */
export interface Siblings {
  last?: SharedPart;
}

/**
 * What the JSON and msgpack readers have in common: the limits, and sharing. They are not a library's parsers because
 * LangGraph stores a whole list again at every step, so a library would parse and hold a thread's messages once for
 * each step. These readers guess that the item which followed last time follows again, and if the bytes agree they
 * reuse its value. With them, a 150-turn thread replays as JSON in 1.9 s and 180 MB.
 */
export abstract class ValueReader {
  /** Roughly how much memory the value holds beyond the parts that were known already. */
  weight = 0;
  protected at = 0;
  protected sharing = true;

  constructor(
    protected readonly bytes: Buffer,
    private readonly cache: PartCache,
  ) {}

  read(): Value {
    const value = this.readValue(0, {});
    this.finish();
    if (this.at !== this.bytes.length) throw new DecodeFailure("malformed");
    return value;
  }

  protected abstract parse(depth: number): Value;

  protected finish(): void {}

  protected readValue(depth: number, siblings: Siblings): Value {
    if (depth > MAX_DEPTH) throw new DecodeFailure("too-deep");
    this.countMemory(MEMORY_COST.slot);
    const guess = siblings.last?.next;
    if (guess?.bytes && depth <= guess.depth && this.#comesNext(guess.bytes)) {
      this.at += guess.bytes.length;
      siblings.last = guess;
      return guess.value;
    }

    const start = this.at;
    const recent = depth <= ITEM_DEPTH && this.sharing ? this.cache.recentAt(this.bytes, start) : undefined;
    if (recent) {
      this.at += recent.bytes.length;
      return follow(siblings, recent.part);
    }

    const weightBefore = this.weight;
    const value = this.parse(depth);
    if (typeof value === "object" && value !== null) this.countMemory(MEMORY_COST.object);
    if (this.at - start < MIN_SHARED_BYTES || depth > MAX_SHARED_DEPTH || !this.sharing) return value;
    if (!this.isSelfDelimiting()) return value;

    const part = this.cache.share(this.bytes.subarray(start, this.at), value, depth);
    this.weight = part.occurrences === 1 ? this.weight + MEMORY_COST.part : weightBefore;
    return follow(siblings, part);
  }

  /** Whether the bytes just parsed could not also be the beginning of a longer value. */
  protected isSelfDelimiting(): boolean {
    return true;
  }

  protected utf8(start: number, end: number): string {
    const text = this.bytes.toString("utf8", start, end);
    if (text.includes("\ufffd") && !isUtf8(this.bytes.subarray(start, end))) throw new DecodeFailure("malformed");
    const known = end - start < MIN_SHARED_BYTES ? this.cache.knownText(text) : undefined;
    // A string with any character past Latin-1 takes two bytes for each.
    if (known === undefined) this.countMemory(MEMORY_COST.text + text.length * (text.length === end - start ? 1 : 2));
    return known ?? text;
  }

  protected countMemory(bytes: number): void {
    this.weight += bytes;
    if (this.weight > MAX_DECODED_BYTES) throw new DecodeFailure("too-large");
  }

  #comesNext(expected: Buffer): boolean {
    const end = this.at + expected.length;
    return end <= this.bytes.length && expected.compare(this.bytes, this.at, end) === 0;
  }
}

function follow(siblings: Siblings, part: SharedPart): Value {
  if (siblings.last) siblings.last.next = part;
  siblings.last = part;
  return part.value;
}

/** A part of some stored value, decoded once however often its bytes recur. */
interface SharedPart {
  value: Value;
  occurrences: number;
  /** The deepest place at which it was seen to fit within the nesting limit. */
  depth: number;
  /** Kept once it has recurred, so that it can be recognised without being parsed. */
  bytes?: Buffer;
  /** What followed it last time. */
  next?: SharedPart;
}

/** A part that is stored twice is usually a write and its blob, and will not come again. */
const OCCURRENCES_TO_KEEP_BYTES = 3;
const MAX_KEPT_BYTES = 32 * 1024 * 1024;
const MAX_SHORT_TEXTS = 100_000;
const RECENT = { items: 12, maxBytes: 16 * 1024 };
/** A part this small is its own key. It is longer than any digest, since it has `MIN_SHARED_BYTES`. */
const MAX_UNHASHED_BYTES = 128;

/** Most parts are so small that making a `Hash` costs more than hashing them. Node has `hash` from 20.12 on. */
const digestOf: (bytes: Buffer) => string =
  typeof crypto.hash === "function"
    ? (bytes) => crypto.hash("sha256", bytes, "base64")
    : (bytes) => crypto.createHash("sha256").update(bytes).digest("base64");

/**
 * The parts seen so far in one encoding of one thread. Nothing is evicted: the decoded values hold on to them anyway.
 */
export class PartCache {
  readonly #parts = new Map<string, SharedPart>();
  readonly #shortTexts = new Map<string, string>();
  readonly #recent: { part: SharedPart; bytes: Buffer }[] = [];
  #keptBytes = 0;

  /** The part with these bytes; `value` is taken only if there is none yet. */
  share(bytes: Buffer, value: Value, depth: number): SharedPart {
    const key = bytes.length <= MAX_UNHASHED_BYTES ? bytes.toString("latin1") : digestOf(bytes);
    const part = this.#parts.get(key) ?? { value, occurrences: 0, depth };
    this.#parts.set(key, part);
    part.depth = Math.max(part.depth, depth);
    this.#countOccurrence(part, bytes);
    if (depth === ITEM_DEPTH && bytes.length > MAX_UNHASHED_BYTES && bytes.length <= RECENT.maxBytes) {
      if (this.#recent.push({ part, bytes: part.bytes ?? Buffer.from(bytes) }) > RECENT.items) this.#recent.shift();
    }
    return part;
  }

  /**
   * The recent item whose bytes come at that place. A short thread ends before its items have recurred often enough to
   * be guessed, and would otherwise have each parsed three times.
   */
  recentAt(source: Buffer, at: number): { part: SharedPart; bytes: Buffer } | undefined {
    for (const recent of this.#recent) {
      const { bytes } = recent;
      const { length } = bytes;
      // A few bytes rule out most, at far less cost than a call into Node.
      if (at + length > source.length || source[at] !== bytes[0] || source[at + length - 1] !== bytes[length - 1])
        continue;
      if (bytes.compare(source, at, at + length) !== 0) continue;
      this.#countOccurrence(recent.part, bytes);
      return recent;
    }
    return undefined;
  }

  #countOccurrence(part: SharedPart, bytes: Buffer): void {
    if (++part.occurrences === OCCURRENCES_TO_KEEP_BYTES && this.#keptBytes + bytes.length <= MAX_KEPT_BYTES) {
      part.bytes = Buffer.from(bytes);
      this.#keptBytes += bytes.length;
    }
  }

  /** An earlier copy of the text, if there is one. */
  knownText(text: string): string | undefined {
    const known = this.#shortTexts.get(text);
    if (known === undefined && this.#shortTexts.size < MAX_SHORT_TEXTS) this.#shortTexts.set(text, text);
    return known;
  }
}
