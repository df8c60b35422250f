// Writes and reads the one zstd frame of an archive, in batches of bounded size, on either codec.

import pLimit from "p-limit";
import { ByteReader, damaged, unwritable } from "./bytes.js";
import { MAX_WINDOW_LOG } from "./header.js";
import {
  BATCH_BYTES,
  BLOCK_BYTES,
  type Codec,
  type CodecStream,
  INLINE_BYTES,
  MAX_BATCH_BYTES,
  nativeCodec,
  wasmCodec,
} from "./zstd-codecs.js";

export const defaultCodec: Codec = nativeCodec ?? wasmCodec;

/** On a 20 KB archive, level 7 saves 7% for a tenth of a millisecond. */
function levelFor(bytes: number): number {
  return bytes <= INLINE_BYTES ? 7 : 3;
}

/** As many as Node has threads for them. More would only wait, each with a copy of its content. */
const oneShotSlots = pLimit(4);
const idleScratch: Buffer[] = [];

/**
 * Content is gathered in reused buffers, since V8 answers every 64 MB of new buffers with a full collection. They are
 * shared memory, so the WebAssembly thread reads them without a copy.
 */
function newScratch(): Buffer {
  return Buffer.from(new SharedArrayBuffer(BATCH_BYTES));
}

/** Writes one zstd frame. One batch is compressed while the next is gathered. */
export class ZstdWriter {
  private batch: Buffer[] = [];
  private bytes = 0;
  private scratch: Buffer | undefined;
  private stream: CodecStream | undefined;
  private running: Promise<Buffer[] | null> = Promise.resolve([]);

  constructor(
    private readonly codec: Codec,
    private readonly sizeHint: number,
    private readonly sink: (chunk: Buffer) => Promise<void>,
  ) {}

  async write(pieces: Buffer[]): Promise<void> {
    for (let piece of pieces) {
      while (this.bytes + piece.length > BATCH_BYTES) {
        const room = BATCH_BYTES - this.bytes;
        this.batch.push(piece.subarray(0, room));
        piece = piece.subarray(room);
        await this.compressBatch(false);
      }
      this.batch.push(piece);
      this.bytes += piece.length;
    }
  }

  async end(): Promise<void> {
    if (!this.stream) return this.sink(await this.compressWhole());
    await this.compressBatch(true);
    await this.emit(await this.running);
  }

  close(): void {
    this.stream?.close();
  }

  private compressWhole(): Promise<Buffer> {
    const level = levelFor(this.bytes);
    if (this.bytes <= INLINE_BYTES) return this.codec.compress(Buffer.concat(this.batch), level);
    return oneShotSlots(async () => {
      const scratch = idleScratch.pop() ?? newScratch();
      const frame = await this.codec.compress(this.takeBatch(scratch), level);
      idleScratch.push(scratch);
      return frame;
    });
  }

  private takeBatch(scratch: Buffer): Buffer {
    let at = 0;
    for (const piece of this.batch) at += piece.copy(scratch, at);
    this.batch = [];
    this.bytes = 0;
    return scratch.subarray(0, at);
  }

  private async compressBatch(last: boolean): Promise<void> {
    const output = await this.running;
    this.stream ??= this.codec.compressor(this.sizeHint);
    this.scratch ??= newScratch();
    this.running = this.stream.push(this.takeBatch(this.scratch), last);
    // A later await throws its error. This only keeps it from being unhandled if another error comes first.
    this.running.catch(() => {});
    await this.emit(output);
  }

  private async emit(output: Buffer[] | null): Promise<void> {
    if (!output) throw unwritable("zstd failed");
    for (const chunk of output) await this.sink(chunk);
  }
}

/** The content of the one zstd frame that `stored` must be. It ends without an error only if the frame was whole. */
export async function* decompress(stored: AsyncIterator<Buffer>, codec: Codec): AsyncGenerator<Buffer, void, void> {
  const frame = await FrameReader.open(new ByteReader(stored, "the zstd frame"));
  const declared = frame.contentSize;
  let size = 0;
  function countOutput(output: Buffer[] | null): Buffer[] {
    if (!output) throw damaged("the zstd frame cannot be decoded");
    for (const chunk of output) size += chunk.length;
    return output;
  }

  if (declared !== null && declared <= BATCH_BYTES) {
    const content = await codec.decompress(await frame.take(Number.POSITIVE_INFINITY), declared);
    yield* countOutput(content && [content]);
  } else {
    const stream = codec.decompressor();
    try {
      let running: Promise<Buffer[] | null> = Promise.resolve([]);
      while (!frame.ended) {
        // Counting blocks bounds the output of each call, however well they compress.
        const blocks = await frame.take(BATCH_BYTES / BLOCK_BYTES);
        const output = countOutput(await running);
        running = stream.push(blocks, frame.ended);
        // A later await throws its error. This only keeps it from being unhandled if another error comes first.
        running.catch(() => {});
        yield* output;
      }
      yield* countOutput(await running);
    } finally {
      stream.close();
    }
  }
  if (declared !== null && size !== declared) throw damaged("the zstd frame is not of the size that it declares");
}

const MAGIC = 0xfd2fb528;
const SINGLE_SEGMENT = 0x20;
const HAS_CHECKSUM = 0x04;
/** The unused and reserved bits, and the size of a dictionary's id. */
const NEVER_SET = 0x1b;
const RLE_BLOCK = 1;

/** Walks a zstd frame's blocks (RFC 8878) without decoding them, since neither decoder tells where a frame ends. */
class FrameReader {
  ended = false;

  private constructor(
    private readonly input: ByteReader,
    /** Read, and not yet taken. */
    private pieces: Buffer[],
    private readonly hasChecksum: boolean,
    readonly contentSize: number | null,
  ) {}

  static async open(input: ByteReader): Promise<FrameReader> {
    const start = await input.exactly(5);
    const flags = start.readUInt8(4);
    if (start.readUInt32LE(0) !== MAGIC || flags & NEVER_SET)
      throw damaged("it does not start with a plain zstd frame");
    const windowBytes = flags & SINGLE_SEGMENT ? 0 : 1;
    const sizeBytes = flags >> 6 === 0 ? 1 - windowBytes : 1 << (flags >> 6);
    const rest = await input.exactly(windowBytes + sizeBytes);
    const contentSize = contentSizeOf(rest.subarray(windowBytes));
    const window = windowBytes ? windowSizeOf(rest.readUInt8(0)) : Number(contentSize);
    if (window > 2 ** MAX_WINDOW_LOG) throw damaged(`the zstd window is over 2^${MAX_WINDOW_LOG} bytes`);
    return new FrameReader(input, [start, rest], (flags & HAS_CHECKSUM) !== 0, contentSize);
  }

  /** The frame's next bytes, up to the end of so many blocks. */
  async take(blocks: number): Promise<Buffer> {
    let bytes = 0;
    for (let block = 0; block < blocks && !this.ended; block++) {
      const header = await this.input.exactly(3);
      const bits = header.readUIntLE(0, 3);
      const size = bits >> 3;
      this.ended = (bits & 1) === 1;
      if (size > BLOCK_BYTES || (size === 0 && !this.ended)) throw damaged("a zstd block has an impossible size");
      const content = await this.input.exactly(((bits >> 1) & 3) === RLE_BLOCK ? 1 : size);
      this.pieces.push(header, content);
      bytes += header.length + content.length;
      if (bytes > MAX_BATCH_BYTES - BLOCK_BYTES) throw damaged("the zstd frame is larger than its content");
    }
    if (this.ended) {
      if (this.hasChecksum) this.pieces.push(await this.input.exactly(4));
      if (!(await this.input.atEnd())) throw damaged("bytes follow the zstd frame");
    }
    const taken = Buffer.concat(this.pieces);
    this.pieces = [];
    return taken;
  }
}

function contentSizeOf(field: Buffer): number | null {
  if (field.length === 0) return null;
  if (field.length === 8) return Number(field.readBigUInt64LE());
  return field.readUIntLE(0, field.length) + (field.length === 2 ? 256 : 0);
}

function windowSizeOf(descriptor: number): number {
  return 2 ** (10 + (descriptor >> 3)) * (1 + (descriptor & 7) / 8);
}
