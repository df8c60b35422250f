import type { Readable } from "node:stream";
import { UnavailableError } from "../base/errors.js";
import { releasing } from "./releasing.js";
import { networkError } from "./transport.js";

/** One answer to a request for an object, or for the rest of it. */
export interface Portion {
  body: Readable;
  etag: string | undefined;
  length: number | undefined;
  /** The `Content-Range` header. */
  range: string | undefined;
}

export interface Source {
  /** The object and its store, for messages. */
  name: string;
  /** How long a body may make no progress. */
  timeout: number;
  /** Null if the object has gone. */
  from(offset: number): Promise<Portion | null>;
  /** Waits before the next attempt, or throws if there should be none. */
  pauseOrThrow(error: unknown, attempt: number): Promise<void>;
}

/** A download that got this much further since it last broke has all its attempts again. */
const REAL_PROGRESS = 1024 * 1024;

/** The whole object, asking for the rest each time a body breaks off. */
export function resuming(first: Portion, source: Source): AsyncIterable<Uint8Array> {
  return releasing(chunksOf(first, source), () => first.body.destroy());
}

async function* chunksOf(first: Portion, source: Source): AsyncGenerator<Uint8Array, void> {
  let portion = first;
  let delivered = 0;
  for (let attempt = 1; ; attempt++) {
    const before = delivered;
    // A server that ignores Range starts again from the first byte.
    let position = Number(/^bytes (\d+)-/.exec(portion.range ?? "")?.[1] ?? 0);
    try {
      if (portion.etag !== first.etag || position > delivered) throw changed(source);
      for await (const chunk of timed(portion.body, source.timeout)) {
        const fresh = chunk.subarray(delivered - position);
        position += chunk.length;
        delivered += fresh.length;
        if (fresh.length > 0) yield fresh;
      }
      if (delivered === (first.length ?? position)) return;
      throw networkError("ECONNRESET");
    } catch (error) {
      if (delivered - before >= REAL_PROGRESS) attempt = 1;
      await source.pauseOrThrow(error, attempt);
    } finally {
      portion.body.destroy();
    }
    const rest = await source.from(delivered);
    if (!rest) throw changed(source);
    portion = rest;
  }
}

/** The clock runs only while a chunk is wanted, so a slow reader is not taken for a stalled store. */
async function* timed(body: Readable, timeout: number): AsyncGenerator<Buffer, void> {
  const chunks: AsyncIterator<Buffer> = body[Symbol.asyncIterator]();
  for (;;) {
    const timer = setTimeout(() => body.destroy(networkError("ETIMEDOUT")), timeout);
    const next = await chunks.next().finally(() => clearTimeout(timer));
    if (next.done) return;
    yield next.value;
  }
}

function changed({ name }: Source): UnavailableError {
  return new UnavailableError(`${name} changed while it was being read`, { hint: "Run it again." });
}
