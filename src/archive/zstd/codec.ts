import { nativeCodec } from "./native.js";
import { wasmCodec } from "./wasm.js";

/** One zstd frame in the making or the reading. Calls must not overlap, but `close` may come at any time. */
export interface CodecStream {
  /** What `input` gave, or null if zstd refused it. The input must not change until then. */
  push(input: Buffer, last: boolean): Promise<Buffer[] | null>;
  close(): void;
}

/** Bare zstd. Its decoders do not notice a frame that is cut short: decompress.ts does. */
export interface Codec {
  /** For up to `BATCH_BYTES`. The frame declares its size. */
  compress(content: Buffer, level: number): Promise<Buffer>;
  /** For a whole frame that declares up to `BATCH_BYTES`. Null if zstd refused it. */
  decompress(frame: Buffer, size: number): Promise<Buffer | null>;
  compressor(sizeHint: number): CodecStream;
  decompressor(): CodecStream;
}

export const defaultCodec: Codec = nativeCodec ?? wasmCodec;
