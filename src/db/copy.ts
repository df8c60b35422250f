// Postgres's binary `COPY` format: checking a file's framing, splitting it into rows, and reading their fields.

import { ColdthreadError } from "../base/errors.js";

/** The signature, no flags and no extension: the only header that Postgres writes. */
export const COPY_HEADER: Buffer = Buffer.from("PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0", "latin1");
export const COPY_TRAILER: Buffer = Buffer.from([0xff, 0xff]);

/** One row of binary `COPY`, exactly as Postgres sent it: the field count, then each field. */
export interface CopyRow {
  /** More than one where the row arrived in several chunks. */
  pieces: Buffer[];
  bytes: number;
  /** Set where this is only a part of a row: how many of its bytes are in the parts that follow. */
  rest?: number;
}

/** What every row must have: this many fields, of which the one at `keyIndex` holds `key`. */
export interface ExpectedRow {
  fields: number;
  keyIndex: number;
  /** Null where no row can be right. */
  key: Buffer | null;
}

/** Follows the framing of one binary `COPY` file across any chunking, and keeps none of it. */
export class CopyScanner {
  rows = 0;
  private ended = false;
  /** The current row's fields, and how many of their lengths have been read. Both are 0 between rows. */
  private fields = 0;
  private field = 0;
  /** The bytes left of the header or of a field, and what all of it must be, where that is known. */
  private left = COPY_HEADER.length;
  private expected: Buffer | null = COPY_HEADER;
  /** A count or length, of which `numberBytes` have arrived. */
  private number = 0;
  private numberBytes = 0;

  constructor(
    private readonly makeError: (why: string) => Error,
    private readonly expectedRow?: ExpectedRow,
  ) {}

  /** `onRow` is given the offset in `chunk` at which each row ends. */
  scan(chunk: Buffer, onRow?: (end: number) => void): void {
    let at = 0;
    while (at < chunk.length) {
      if (this.ended) throw this.makeError("goes on after its trailer");
      if (this.left > 0) {
        at += this.scanContent(chunk, at);
      } else {
        const width = this.fields === 0 ? 2 : 4;
        for (; this.numberBytes < width && at < chunk.length; this.numberBytes++) {
          this.number = (this.number << 8) | (chunk[at++] as number);
        }
        if (this.numberBytes < width) return;
        if (width === 2) this.beginRow(this.number);
        else this.beginField(this.number);
        this.number = this.numberBytes = 0;
      }
      if (this.left === 0 && this.fields > 0 && this.field === this.fields) {
        this.field = this.fields = 0;
        this.rows++;
        onRow?.(at);
      }
    }
  }

  finish(): void {
    if (!this.ended) throw this.makeError("ends before its trailer");
  }

  private beginRow(fields: number): void {
    if (fields === 0xffff) this.ended = true;
    else if (this.expectedRow ? fields === this.expectedRow.fields : fields > 0 && fields < 0x8000)
      this.fields = fields;
    else throw this.makeError("has a row with the wrong number of fields");
  }

  private beginField(length: number): void {
    if (length < -1) throw this.makeError("has a field of negative length");
    const isKey = this.field++ === this.expectedRow?.keyIndex;
    if (isKey && length !== this.expectedRow?.key?.length) throw this.makeError("has a row of another thread");
    this.expected = isKey ? (this.expectedRow?.key ?? null) : null;
    this.left = Math.max(length, 0);
  }

  private scanContent(chunk: Buffer, at: number): number {
    const { expected } = this;
    const bytes = Math.min(this.left, chunk.length - at);
    if (expected) {
      const from = expected.length - this.left;
      if (expected.compare(chunk, at, at + bytes, from, from + bytes) !== 0) {
        throw this.makeError(
          expected === COPY_HEADER ? "lacks the signature of binary COPY" : "has a row of another thread",
        );
      }
    }
    this.left -= bytes;
    return bytes;
  }
}

/** The rows that each chunk completes. They are views of the chunks, which must not be written to again. */
export async function* splitRows(file: AsyncIterable<Uint8Array>): AsyncGenerator<CopyRow[]> {
  const scanner = new CopyScanner((why) => new ColdthreadError(`A COPY stream ${why}`, { hint: "Run it again." }));
  let headerLeft = COPY_HEADER.length;
  let row: CopyRow = { pieces: [], bytes: 0 };
  for await (const bytes of file) {
    const chunk = asBuffer(bytes);
    const rows: CopyRow[] = [];
    let start = Math.min(headerLeft, chunk.length);
    headerLeft -= start;
    const extendTo = (end: number): void => {
      row.pieces.push(chunk.subarray(start, end));
      row.bytes += end - start;
      start = end;
    };
    scanner.scan(chunk, (end) => {
      extendTo(end);
      rows.push(row);
      row = { pieces: [], bytes: 0 };
    });
    if (start < chunk.length) extendTo(chunk.length);
    if (rows.length > 0) yield rows;
  }
  scanner.finish();
}

/** One field of a row, or null for SQL's NULL. Only a field that lies across pieces is copied. */
export function fieldOf(row: CopyRow, index: number): Buffer | null {
  const cursor = new RowCursor(row);
  if (!(index >= 0 && index < cursor.integer(2))) throw new RangeError(`The row has no field ${index}`);
  for (let field = 0; field < index; field++) cursor.skip(Math.max(cursor.integer(4), 0));
  return cursor.field();
}

export function fieldsOf(row: CopyRow): (Buffer | null)[] {
  const cursor = new RowCursor(row);
  const fields: (Buffer | null)[] = [];
  for (let left = cursor.integer(2); left > 0; left--) fields.push(cursor.field());
  return fields;
}

class RowCursor {
  private index = 0;
  /** Counts from the start of the piece at `index`, and may lie beyond it. */
  private at = 0;

  constructor(private readonly row: CopyRow) {}

  skip(bytes: number): void {
    this.at += bytes;
  }

  integer(width: number): number {
    const piece = this.piece();
    if (this.at + width > piece.length) return this.take(width).readIntBE(0, width);
    this.at += width;
    return piece.readIntBE(this.at - width, width);
  }

  field(): Buffer | null {
    const length = this.integer(4);
    return length < 0 ? null : this.take(length);
  }

  private take(bytes: number): Buffer {
    const parts: Buffer[] = [];
    for (let left = bytes; left > 0; ) {
      const part = this.piece().subarray(this.at, this.at + left);
      parts.push(part);
      this.at += part.length;
      left -= part.length;
    }
    return parts.length === 1 ? (parts[0] as Buffer) : Buffer.concat(parts, bytes);
  }

  private piece(): Buffer {
    for (let piece = this.row.pieces[this.index]; piece; piece = this.row.pieces[++this.index]) {
      if (this.at < piece.length) return piece;
      this.at -= piece.length;
    }
    throw new RangeError("The row is shorter than its fields");
  }
}

/** A Buffer on the same memory. */
export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.isBuffer(bytes) ? bytes : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}

const JOINED_CHUNK_BYTES = 1 << 20;

/** Joins whole `COPY` files, each given in chunks, into one file. */
export function* joinCopyFiles(files: Buffer[][]): Generator<Buffer> {
  let pieces = [COPY_HEADER];
  let bytes = 0;
  for (const chunks of files) {
    const file = chunks.length === 1 && chunks[0] ? chunks[0] : Buffer.concat(chunks);
    pieces.push(file.subarray(COPY_HEADER.length, -COPY_TRAILER.length));
    bytes += file.length;
    if (bytes < JOINED_CHUNK_BYTES) continue;
    yield Buffer.concat(pieces);
    [pieces, bytes] = [[], 0];
  }
  yield Buffer.concat([...pieces, COPY_TRAILER]);
}
