import { tooLarge } from "./thread-rows.js";

const MAX_OUTPUT_MIB = 128;

/** Values are shared in memory and spelled out in the output, so a thread that fits may still be too much to print. */
export class OutputLimit {
  #left = MAX_OUTPUT_MIB * 1024 * 1024;

  /** Counts roughly the characters of the part's JSON, and returns the part. */
  count<T>(part: T): T {
    this.#left -= typeof part === "string" ? part.length + 3 : 4;
    if (this.#left < 0) throw tooLarge(`would print more than ${MAX_OUTPUT_MIB} MiB`);
    if (Array.isArray(part)) for (const item of part) this.count(item);
    else if (typeof part === "object" && part !== null) for (const entry of Object.entries(part)) this.count(entry);
    return part;
  }
}
