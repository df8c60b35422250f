const COPY_DATA = "d".charCodeAt(0);
/** A message begins with its type and its length, which counts the length's own four bytes. */
const HEAD_BYTES = 5;

/**
 * Follows the messages in which Postgres sends a `COPY`. It sends one for each row, so a message's head tells where a
 * row will end before the row has arrived. The driver passes on only their content.
 */
export class CopyMessages {
  private readonly head = Buffer.alloc(HEAD_BYTES);
  private headBytes = 0;
  private left = 0;
  /** Offsets in the `COPY` file. */
  private offset = 0;
  private readonly large: { start: number; end: number }[] = [];

  /** Only messages of more than `largeBytes` are remembered. */
  constructor(readonly largeBytes: number) {}

  /** Takes everything that the connection receives, from the start of a message on. */
  add(chunk: Buffer): void {
    for (let at = 0; at < chunk.length; ) {
      if (this.left > 0) {
        const passed = Math.min(this.left, chunk.length - at);
        this.left -= passed;
        at += passed;
        continue;
      }
      this.head[this.headBytes++] = chunk[at++] as number;
      if (this.headBytes < HEAD_BYTES) continue;
      this.headBytes = 0;
      this.left = this.head.readUInt32BE(1) - 4;
      if (this.head[0] !== COPY_DATA) continue;
      if (this.left > this.largeBytes) this.large.push({ start: this.offset, end: this.offset + this.left });
      this.offset += this.left;
    }
  }

  /** How many bytes follow this offset of the file in its row, if that is a large one. Offsets may not go back. */
  restOfLargeRow(offset: number): number | undefined {
    while (this.large[0] && this.large[0].end <= offset) this.large.shift();
    const [message] = this.large;
    return message && message.start < offset ? message.end - offset : undefined;
  }
}
