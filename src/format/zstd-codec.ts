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

/** The most that one block of a frame holds. */
export const BLOCK_BYTES: number = 128 * 1024;
/** The most content that goes through a codec in one call. An archive that fits is coded in one shot. */
export const BATCH_BYTES: number = 16 * BLOCK_BYTES;
/** The most that a batch takes in a frame, or that a decoder gives back with what it had held over. */
export const MAX_BATCH_BYTES: number = BATCH_BYTES + 2 * BLOCK_BYTES;
/** Up to here, handing work to another thread costs about as much as doing it. */
export const INLINE_BYTES: number = 128 * 1024;
