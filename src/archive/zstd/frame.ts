import type { ByteReader } from "../byte-reader.js";
import { damaged } from "../faults.js";
import { MAX_WINDOW_LOG } from "../limits.js";
import { BLOCK_BYTES, MAX_BATCH_BYTES } from "./sizes.js";

const MAGIC = 0xfd2fb528;
const SINGLE_SEGMENT = 0x20;
const HAS_CHECKSUM = 0x04;
/** The unused and reserved bits, and the size of a dictionary's id. */
const NEVER_SET = 0x1b;
const RLE_BLOCK = 1;

/** Walks a zstd frame's blocks (RFC 8878) without decoding them, since neither decoder tells where a frame ends. */
export class Frame {
  ended = false;

  private constructor(
    private readonly input: ByteReader,
    /** Read, and not yet taken. */
    private pieces: Buffer[],
    private readonly hasChecksum: boolean,
    readonly contentSize: number | null,
  ) {}

  static async open(input: ByteReader): Promise<Frame> {
    const start = await input.exactly(5);
    const flags = start.readUInt8(4);
    if (start.readUInt32LE(0) !== MAGIC || flags & NEVER_SET)
      throw damaged("it does not start with a plain zstd frame");
    const windowBytes = flags & SINGLE_SEGMENT ? 0 : 1;
    const sizeBytes = flags >> 6 === 0 ? 1 - windowBytes : 1 << (flags >> 6);
    const rest = await input.exactly(windowBytes + sizeBytes);
    const contentSize = sizeIn(rest.subarray(windowBytes));
    const window = windowBytes ? windowOf(rest.readUInt8(0)) : Number(contentSize);
    if (window > 2 ** MAX_WINDOW_LOG) throw damaged(`the zstd window is over 2^${MAX_WINDOW_LOG} bytes`);
    return new Frame(input, [start, rest], (flags & HAS_CHECKSUM) !== 0, contentSize);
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

function sizeIn(field: Buffer): number | null {
  if (field.length === 0) return null;
  if (field.length === 8) return Number(field.readBigUInt64LE());
  return field.readUIntLE(0, field.length) + (field.length === 2 ? 256 : 0);
}

function windowOf(descriptor: number): number {
  return 2 ** (10 + (descriptor >> 3)) * (1 + (descriptor & 7) / 8);
}
