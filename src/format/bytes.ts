// What the tar, zstd and age code share: reading a stream by length, and the two errors for a broken rule of the
// format.

import { ColdthreadError, DamagedError } from "../base/errors.js";

/** Reads chunks by length. Not for use by two callers at once. */
export class ByteReader {
  private chunk: Buffer = Buffer.alloc(0);
  private at = 0;

  /** `what` names the stream in errors. */
  constructor(
    private readonly chunks: AsyncIterator<Buffer>,
    private readonly what: string,
  ) {}

  async atEnd(): Promise<boolean> {
    while (this.at === this.chunk.length) {
      const next = await this.chunks.next();
      if (next.done) return true;
      this.chunk = next.value;
      this.at = 0;
    }
    return false;
  }

  /** From one to `most` bytes, not copied. */
  async some(most: number): Promise<Buffer> {
    if (this.at === this.chunk.length && (await this.atEnd())) throw damaged(`${this.what} is cut short`);
    const part = this.chunk.subarray(this.at, this.at + most);
    this.at += part.length;
    return part;
  }

  /** Fewer than `bytes` only at the end. */
  async upTo(bytes: number): Promise<Buffer> {
    const parts: Buffer[] = [];
    for (let left = bytes; left > 0 && !(await this.atEnd()); ) {
      const part = await this.some(left);
      parts.push(part);
      left -= part.length;
    }
    return parts.length === 1 ? (parts[0] as Buffer) : Buffer.concat(parts);
  }

  /** `bytes` must be the last that were read. */
  putBack(bytes: Buffer): void {
    if (bytes.length > this.at) this.chunk = Buffer.concat([bytes, this.chunk.subarray(this.at)]);
    this.at = Math.max(0, this.at - bytes.length);
  }

  async exactly(bytes: number): Promise<Buffer> {
    if (this.at + bytes <= this.chunk.length) {
      this.at += bytes;
      return this.chunk.subarray(this.at - bytes, this.at);
    }
    const whole = Buffer.allocUnsafe(bytes);
    for (let filled = 0; filled < bytes; ) filled += (await this.some(bytes - filled)).copy(whole, filled);
    return whole;
  }

  /**
   * Frees the last chunk now, if it is a large one, and so empties every view of it. Left to V8, each 64 MB of such
   * chunks cost a full collection. Node 20 cannot do this.
   */
  freeLastChunk(): void {
    const memory = this.chunk.buffer as ArrayBuffer & { transfer?(bytes: number): unknown };
    // A smaller buffer may share its memory with others.
    if (this.chunk.length > Buffer.poolSize) memory.transfer?.(0);
  }
}

/** Makes the error for a broken rule. `why` is a clause that quotes nothing from the archive. */
export type MakeError = (why: string) => Error;

/** For an archive that is being read. */
export function damaged(why: string): DamagedError {
  return new DamagedError(`The archive is damaged: ${why}`, {
    hint: "Put back an intact copy of the object, from an earlier version of it or from a backup of the store.",
  });
}

/** For an archive that is being written. */
export function unwritable(why: string): ColdthreadError {
  return new ColdthreadError(`The thread cannot be archived: ${why}`, {
    hint: "Its rows stay in Postgres. Please report this if it happens again.",
  });
}
