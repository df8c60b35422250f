import { createHash } from "node:crypto";
import { ColdthreadError } from "../base/errors.js";
import type { ObjectRef, Upload } from "./store.js";

const MIB = 1024 * 1024;
const MAX_PARTS = 10_000;
const PARTS_IN_FLIGHT = 2;

export interface Body {
  bytes: Uint8Array;
  md5: Buffer;
}

/** One object's requests, as a provider takes them. `put` and `complete` return the version, if it has one. */
export interface UploadRequests {
  put(body: Body): Promise<string | null>;
  /** Comes before the first part. */
  begin(): Promise<void>;
  /** Parts are numbered from 1, and may arrive out of order. */
  putPart(number: number, body: Body): Promise<void>;
  complete(parts: number, bytes: number): Promise<string | null>;
  /** Drops the parts. */
  abort(): Promise<unknown>;
}

/** Leaves room for an object twice as large as expected. */
export function partSizeFor(expectedBytes = 0): number {
  return Math.min(Math.max(8, Math.ceil((2 * expectedBytes) / MAX_PARTS / MIB) || 0), 1024) * MIB;
}

/** One PUT for an object that fits a part. Otherwise parts of equal size, which R2 insists on. */
export class PartedUpload implements Upload {
  private readonly partSize: number;
  private chunks: Uint8Array[] = [];
  private buffered = 0;
  private written = 0;
  /** How many have been begun, of an object that is not yet complete. */
  private parts = 0;
  private readonly inFlight: Promise<void>[] = [];
  /** Steps run in order, and after one has failed so does every later one. */
  private steps: Promise<unknown> = Promise.resolve();
  private ended = false;

  constructor(
    private readonly key: string,
    expectedBytes: number | undefined,
    private readonly requests: UploadRequests,
  ) {
    this.partSize = partSizeFor(expectedBytes);
  }

  write(chunk: Uint8Array): Promise<void> {
    return this.step(async () => {
      for (let offset = 0; offset < chunk.length; ) {
        if (this.buffered === this.partSize) await this.startPart();
        const piece = chunk.subarray(offset, offset + this.partSize - this.buffered);
        this.chunks.push(piece);
        this.buffered += piece.length;
        this.written += piece.length;
        offset += piece.length;
      }
    });
  }

  async finish(): Promise<ObjectRef> {
    const finished = this.step(() => (this.parts === 0 ? this.requests.put(this.takeBody()) : this.complete()));
    this.ended = true;
    return { key: this.key, versionId: await finished };
  }

  async abort(): Promise<void> {
    this.ended = true;
    await this.steps.catch(() => {});
    // A part that arrives after the abort would be kept, and billed.
    await Promise.allSettled(this.inFlight.splice(0));
    this.chunks = [];
    if (this.parts === 0) return;
    this.parts = 0;
    await this.requests.abort().catch(() => {});
  }

  private step<T>(work: () => Promise<T>): Promise<T> {
    if (this.ended) return this.steps.then(() => Promise.reject(new Error("The upload has ended")));
    const step = this.steps.then(work);
    this.steps = step;
    return step;
  }

  private async startPart(): Promise<void> {
    if (this.parts === 0) await this.requests.begin();
    if (this.parts === MAX_PARTS) {
      throw new ColdthreadError(`${this.key} is far larger than expected and needs more than ${MAX_PARTS} parts`);
    }
    if (this.inFlight.length === PARTS_IN_FLIGHT) await this.inFlight.shift();
    const sent = this.requests.putPart(++this.parts, this.takeBody());
    // Its failure is thrown by whichever step next waits for it.
    sent.catch(() => {});
    this.inFlight.push(sent);
  }

  private async complete(): Promise<string | null> {
    await this.startPart();
    await Promise.all(this.inFlight);
    const versionId = await this.requests.complete(this.parts, this.written);
    this.parts = 0;
    return versionId;
  }

  private takeBody(): Body {
    const bytes = this.chunks.length === 1 ? (this.chunks[0] as Uint8Array) : Buffer.concat(this.chunks, this.buffered);
    this.chunks = [];
    this.buffered = 0;
    return { bytes, md5: createHash("md5").update(bytes).digest() };
  }
}
