// Reads the rows of a binary `COPY` straight from a connection's socket. The driver and pg-copy-streams each copy every
// byte on its way, and neither tells where a row will end before all of it has arrived.

import { Readable } from "node:stream";
import type pg from "pg";
import { COPY_HEADER, COPY_TRAILER, type CopyRow } from "./copy.js";

const COPY_DATA = "d".charCodeAt(0);
/** The answer that opens a `COPY`, and the notices, parameters and notifications that may come at any time. */
const IGNORED_MESSAGES = new Set(Buffer.from("HNSA"));
/** A message begins with its type and its length, which counts the length's own four bytes. */
const MESSAGE_HEAD_BYTES = 5;

/**
 * Finds the rows in the messages of one `COPY`. Postgres sends a message for each row, with the file's header in the
 * first, and one more for the trailer. What is in a row is not checked here.
 */
export class CopyMessages {
  /** What the connection received from the first message on that is not the `COPY`'s: its end, or an error. */
  after: Buffer | undefined;
  private headBytes = 0;
  private type = 0;
  private length = 0;
  /** Of the current message: the bytes to pass over, and then those of its row. */
  private toSkip = 0;
  private toTake = 0;
  private headerBytes = COPY_HEADER.length;
  private row: CopyRow = { pieces: [], bytes: 0 };
  private inParts = false;

  /** A row of more than `partsAbove` bytes is passed on in parts, as they arrive. */
  constructor(private readonly partsAbove = Infinity) {}

  /** The rows that this chunk completes. They are views of the chunks, which must not be written to again. */
  add(chunk: Buffer): CopyRow[] {
    const rows: CopyRow[] = [];
    for (let at = 0; at < chunk.length && !this.after; ) {
      if (this.toSkip > 0) {
        const skipped = Math.min(this.toSkip, chunk.length - at);
        this.toSkip -= skipped;
        at += skipped;
      } else if (this.toTake > 0) {
        const piece = chunk.subarray(at, at + this.toTake);
        at += piece.length;
        this.take(piece, rows);
      } else {
        if (!this.readHead(chunk[at] as number)) this.after = chunk.subarray(at);
        at++;
      }
    }
    return rows;
  }

  /** False if the byte begins a message that is not the `COPY`'s. */
  private readHead(byte: number): boolean {
    if (this.headBytes++ === 0) {
      this.type = byte;
      this.length = 0;
      return byte === COPY_DATA || IGNORED_MESSAGES.has(byte);
    }
    this.length = 256 * this.length + byte;
    if (this.headBytes < MESSAGE_HEAD_BYTES) return true;
    this.headBytes = 0;
    this.toSkip = this.length - 4;
    if (this.type !== COPY_DATA) return true;
    const rowBytes = this.toSkip - this.headerBytes;
    this.headerBytes = 0;
    if (rowBytes <= COPY_TRAILER.length) return true;
    this.toSkip -= rowBytes;
    this.toTake = rowBytes;
    this.inParts = rowBytes > this.partsAbove;
    return true;
  }

  private take(piece: Buffer, rows: CopyRow[]): void {
    this.toTake -= piece.length;
    this.row.pieces.push(piece);
    this.row.bytes += piece.length;
    if (this.inParts) this.row.rest = this.toTake;
    else if (this.toTake > 0) return;
    rows.push(this.row);
    this.row = { pieces: [], bytes: 0 };
  }
}

/** A query for the driver, and a stream of lists of rows. It has the socket to itself until the rows end. */
export class CopyReader extends Readable implements pg.Submittable {
  private socket: Readable | undefined;

  constructor(
    private readonly text: string,
    private readonly messages: CopyMessages,
  ) {
    super({ objectMode: true });
  }

  submit(connection: pg.Connection): void {
    const socket = connection.stream;
    const [driver] = socket.listeners("data") as [(chunk: Buffer) => void];
    const onData = (chunk: Buffer): void => {
      const rows = this.messages.add(chunk);
      const wantsMore = rows.length === 0 || this.push(rows);
      if (this.messages.after) {
        this.socket = undefined;
        socket.off("data", onData).on("data", driver);
        driver(this.messages.after);
      } else if (!wantsMore) {
        socket.pause();
      }
    };
    this.socket = socket.off("data", driver).on("data", onData);
    connection.query(this.text);
  }

  override _read(): void {
    this.socket?.resume();
  }

  handleCommandComplete(): void {}

  /** The driver calls this only if the statement succeeded. */
  handleReadyForQuery(): void {
    this.push(null);
  }

  handleError(error: Error): void {
    this.destroy(error);
  }
}
