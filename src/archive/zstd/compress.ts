import { unwritable } from "../faults.js";
import type { Codec, CodecStream } from "./codec.js";
import { BATCH_BYTES, INLINE_BYTES } from "./sizes.js";

/** On a 20 KB archive, level 7 saves 7% for a tenth of a millisecond. */
function levelFor(bytes: number): number {
  return bytes <= INLINE_BYTES ? 7 : 3;
}

/** Writes one zstd frame. One batch is compressed while the next is gathered. */
export class Compression {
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
        await this.send(false);
      }
      this.batch.push(piece);
      this.bytes += piece.length;
    }
  }

  async end(): Promise<void> {
    if (!this.stream) {
      const content = Buffer.concat(this.batch);
      return this.sink(await this.codec.compress(content, levelFor(content.length)));
    }
    await this.send(true);
    await this.emit(await this.running);
  }

  close(): void {
    this.stream?.close();
  }

  /** V8 answers every 64 MB of new buffers with a full collection, so a stream has one. A thread can share it. */
  private take(): Buffer {
    this.scratch ??= Buffer.from(new SharedArrayBuffer(BATCH_BYTES));
    let at = 0;
    for (const piece of this.batch) at += piece.copy(this.scratch, at);
    this.batch = [];
    this.bytes = 0;
    return this.scratch.subarray(0, at);
  }

  private async send(last: boolean): Promise<void> {
    const output = await this.running;
    this.stream ??= this.codec.compressor(this.sizeHint);
    this.running = this.stream.push(this.take(), last);
    // It is awaited later, or never if something else fails first.
    this.running.catch(() => {});
    await this.emit(output);
  }

  private async emit(output: Buffer[] | null): Promise<void> {
    if (!output) throw unwritable("zstd failed");
    for (const chunk of output) await this.sink(chunk);
  }
}
