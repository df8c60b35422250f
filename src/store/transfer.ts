// What the S3 and Azure stores share of a transfer: an upload in parts, and a download that resumes.
import { createHash } from "node:crypto";
import type { Readable } from "node:stream";
import { ColdthreadError, toProblem, UnavailableError } from "../base/errors.js";
import { networkError } from "./http.js";
import { type ObjectRef, type StoreLog, type Upload, withRelease } from "./store.js";

const MIB = 1024 * 1024;
const MAX_PARTS = 10_000;
const PARTS_IN_FLIGHT = 2;

/** One part of an object, or the whole of a small one. */
export interface Part {
  bytes: Uint8Array;
  md5: Buffer;
}

/** One object's requests, as a provider takes them. `put` and `complete` return the version, if it has one. */
export interface UploadRequests {
  put(body: Part): Promise<string | null>;
  /** Comes before the first part. */
  begin(): Promise<void>;
  /** Parts are numbered from 1, and may arrive out of order. */
  putPart(number: number, body: Part): Promise<void>;
  complete(parts: number, bytes: number): Promise<string | null>;
  /** Drops the parts. */
  abort(): Promise<unknown>;
}

/** Leaves room for an object twice as large as expected. */
export function partSizeFor(expectedBytes = 0): number {
  return Math.min(Math.max(8, Math.ceil((2 * expectedBytes) / MAX_PARTS / MIB) || 0), 1024) * MIB;
}

/** One PUT for an object that fits a part. Otherwise parts of equal size, which R2 insists on. */
export class MultipartUpload implements Upload {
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
    private readonly log?: StoreLog,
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
    const finished = this.step(() => (this.parts === 0 ? this.requests.put(this.takePart()) : this.complete()));
    this.ended = true;
    return { key: this.key, versionId: await finished };
  }

  async abort(): Promise<void> {
    this.ended = true;
    // A step that failed has thrown to its own caller.
    await Promise.allSettled([this.steps]);
    // A part that arrives after the abort would be kept, and billed.
    await Promise.allSettled(this.inFlight.splice(0));
    this.chunks = [];
    if (this.parts === 0) return;
    this.parts = 0;
    await this.requests
      .abort()
      .catch((error: unknown) =>
        this.log?.warn({ key: this.key, error: toProblem(error).message }, "Could not remove an unfinished upload"),
      );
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
    const sent = this.requests.putPart(++this.parts, this.takePart());
    // The step that next waits for this part throws its failure. Until then Node must not take it for unhandled.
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

  private takePart(): Part {
    const bytes = this.chunks.length === 1 ? (this.chunks[0] as Uint8Array) : Buffer.concat(this.chunks, this.buffered);
    this.chunks = [];
    this.buffered = 0;
    return { bytes, md5: createHash("md5").update(bytes).digest() };
  }
}

/** One answer to a request for an object, or for the rest of it. */
export interface ResponsePart {
  body: Readable;
  etag: string | undefined;
  length: number | undefined;
  /** The `Content-Range` header. */
  range: string | undefined;
}

interface DownloadSource {
  /** The object and its store, for messages. */
  name: string;
  /** How long a body may make no progress. */
  timeout: number;
  /** Null if the object has gone. */
  from(offset: number): Promise<ResponsePart | null>;
  /** Waits before the next attempt, or throws if there should be none. */
  waitOrThrow(error: unknown, attempt: number): Promise<void>;
}

/** A download that got this much further since it last broke has all its attempts again. */
const BYTES_TO_RESET_ATTEMPTS = 1024 * 1024;

/** The whole object, asking for the rest each time a body breaks off. */
export function resumableBody(first: ResponsePart, source: DownloadSource): AsyncIterable<Uint8Array> {
  return withRelease(resumedChunks(first, source), () => first.body.destroy());
}

async function* resumedChunks(first: ResponsePart, source: DownloadSource): AsyncGenerator<Uint8Array, void> {
  let response = first;
  let delivered = 0;
  for (let attempt = 1; ; attempt++) {
    const before = delivered;
    // A server that ignores Range starts again from the first byte.
    let position = Number(/^bytes (\d+)-/.exec(response.range ?? "")?.[1] ?? 0);
    try {
      if (response.etag !== first.etag || position > delivered) throw changedWhileRead(source);
      for await (const chunk of withStallTimeout(response.body, source.timeout)) {
        const fresh = chunk.subarray(delivered - position);
        position += chunk.length;
        delivered += fresh.length;
        if (fresh.length > 0) yield fresh;
      }
      if (delivered === (first.length ?? position)) return;
      throw networkError("ECONNRESET");
    } catch (error) {
      if (delivered - before >= BYTES_TO_RESET_ATTEMPTS) attempt = 1;
      await source.waitOrThrow(error, attempt);
    } finally {
      response.body.destroy();
    }
    const rest = await source.from(delivered);
    if (!rest) throw changedWhileRead(source);
    response = rest;
  }
}

/** The clock runs only while a chunk is wanted, so a slow reader is not taken for a stalled store. */
async function* withStallTimeout(body: Readable, timeout: number): AsyncGenerator<Buffer, void> {
  const chunks: AsyncIterator<Buffer> = body[Symbol.asyncIterator]();
  for (;;) {
    const timer = setTimeout(() => body.destroy(networkError("ETIMEDOUT")), timeout);
    const next = await chunks.next().finally(() => clearTimeout(timer));
    if (next.done) return;
    yield next.value;
  }
}

function changedWhileRead({ name }: DownloadSource): UnavailableError {
  return new UnavailableError(`${name} changed while it was being read`, { hint: "Run it again." });
}
