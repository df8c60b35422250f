import { createHash } from "node:crypto";
import type { Value } from "./value.js";

/** A part of some stored value, decoded once however often its bytes recur. */
export interface Part {
  value: Value;
  sightings: number;
  /** The deepest place at which it was seen to fit within the nesting limit. */
  depth: number;
  /** Kept once it has recurred, so that it can be recognised without being parsed. */
  bytes?: Buffer;
  /** What followed it last time. */
  next?: Part;
}

/** A part that is stored twice is usually a write and its blob, and will not come again. */
const SIGHTINGS_TO_KEEP_BYTES = 3;
const MAX_KEPT_BYTES = 32 * 1024 * 1024;
const MAX_SHORT_TEXTS = 100_000;

/** The parts seen so far in one encoding. */
export class Pool {
  readonly #parts = new Map<string, Part>();
  readonly #shortTexts = new Map<string, string>();
  #keptBytes = 0;

  /** The part with these bytes; `value` is taken only if there is none yet. */
  share(bytes: Buffer, value: Value, depth: number): Part {
    const digest = createHash("sha256").update(bytes).digest("binary");
    const part = this.#parts.get(digest) ?? { value, sightings: 0, depth };
    this.#parts.set(digest, part);
    part.depth = Math.max(part.depth, depth);
    if (++part.sightings === SIGHTINGS_TO_KEEP_BYTES && this.#keptBytes + bytes.length <= MAX_KEPT_BYTES) {
      part.bytes = Buffer.from(bytes);
      this.#keptBytes += bytes.length;
    }
    return part;
  }

  /** An earlier copy of the text, if there is one. */
  knownText(text: string): string | undefined {
    const known = this.#shortTexts.get(text);
    if (known === undefined && this.#shortTexts.size < MAX_SHORT_TEXTS) this.#shortTexts.set(text, text);
    return known;
  }
}
