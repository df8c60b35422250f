// Compares a thread's archives row by row, and folds several into one. It changes nothing that exists.

import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { ColdthreadError } from "../base/errors.js";
import { type ArchiveRecord, recordOf } from "../catalog/archives.js";
import type { TableRows } from "../checkpoints/copy-out.js";
import { keyColumns, perTable, TABLE_NAMES, type TableName, type TableShape } from "../checkpoints/layout.js";
import { RowFields } from "../checkpoints/row-fields.js";
import type { Context } from "../core/context.js";
import { readVerified } from "../core/read-archive.js";
import { type CopyRow, splitRows } from "../db/copy.js";
import { keyringOf } from "../format/age.js";
import { writeArchive } from "../format/archive.js";
import type { ArchiveHeader } from "../format/header.js";

/** The rows of archives that have been read whole and checked: the SHA-256 of each, by its key. */
export class RowHashes {
  private constructor(
    readonly header: ArchiveHeader,
    private readonly hashes: Map<string, string>,
    readonly counts: Record<TableName, number>,
  ) {}

  static async read(context: Context, archive: ArchiveRecord): Promise<RowHashes> {
    const [hashes, counts] = [new Map<string, string>(), perTable(() => 0)];
    const header = await readRows(context, archive, (rows) => {
      for (const { table, key, row } of rows) {
        // Tables without a primary key can have such rows, and a fold would keep only one of them.
        if (hashes.has(key)) throw new ColdthreadError(`Two rows of ${table} in ${archive.key} have one key`);
        hashes.set(key, row.pieces.reduce((hash, piece) => hash.update(piece), createHash("sha256")).digest("base64"));
        counts[table]++;
      }
    });
    return new RowHashes(header, hashes, counts);
  }

  /** Whether every row of `other` is here, byte for byte. */
  contains(other: RowHashes): boolean {
    return this.hasColumnsOf(other) && [...other.hashes].every(([key, hash]) => this.hashes.get(key) === hash);
  }

  /** Adds the rows of `other` and returns true, unless one of them has the key of a different row here. */
  add(other: RowHashes): boolean {
    if (!this.hasColumnsOf(other)) return false;
    if ([...other.hashes].some(([key, hash]) => (this.hashes.get(key) ?? hash) !== hash)) return false;
    for (const [key, hash] of other.hashes) {
      if (!this.hashes.has(key)) this.counts[tableOfKey(key)]++;
      this.hashes.set(key, hash);
    }
    return true;
  }

  /** Equal for equal sets of rows. */
  digest(): string {
    const digest = createHash("sha256");
    for (const key of [...this.hashes.keys()].sort()) digest.update(`${key}\0${this.hashes.get(key)}\0`);
    return digest.digest("hex");
  }

  /** The same bytes are another row under other columns. */
  private hasColumnsOf(other: RowHashes): boolean {
    const columnsOf = ({ header }: RowHashes): string[][][] =>
      TABLE_NAMES.map((table) => header.tables[table].columns.map(({ name, type }) => [name, type]));
    return isDeepStrictEqual(columnsOf(this), columnsOf(other));
  }
}

/** An archive that is yet to be written, with the rows of several. */
export interface Fold {
  key: string;
  header: ArchiveHeader;
  sources: ArchiveRecord[];
  /** The `RowHashes.digest` of the sources' rows. */
  digest: string;
}

/** Uploads the fold, and returns its record once it has been read back with exactly the rows of its sources. */
export async function writeFold(context: Context, { key, header, sources, digest }: Fold): Promise<ArchiveRecord> {
  const bytes = sources.reduce((sum, { sourceBytes }) => sum + sourceBytes, 0);
  const keyring = await keyringOf(context.settings);
  const upload = (await context.store()).upload(key, 2 * bytes);
  try {
    const summary = await writeArchive(header, mergeRows(context, sources), (chunk) => upload.write(chunk), bytes, {
      keyring,
    });
    const folded = recordOf(header, summary, await upload.finish());
    if ((await RowHashes.read(context, folded)).digest() === digest) return folded;
    throw new ColdthreadError(`${key} does not have the rows that were folded into it`);
  } catch (error) {
    await upload.abort();
    throw error;
  }
}

interface KeyedRow {
  table: TableName;
  key: string;
  row: CopyRow;
}

/** Each of the archives' rows once, in archive order. It streams, since a long thread's rows may not fit in memory. */
async function* mergeRows(context: Context, archives: ArchiveRecord[]): AsyncGenerator<TableRows> {
  const streams = archives.map((archive) => streamRows(context, archive));
  const next = async (stream: AsyncGenerator<KeyedRow, void>): Promise<[KeyedRow, typeof stream][]> => {
    const { value } = await stream.next();
    return value ? [[value, stream]] : [];
  };
  // Rows that are out of order only compress worse: this set, not the order, keeps a row from coming twice.
  const written = new Set<string>();
  try {
    const heads = (await Promise.all(streams.map(next))).flat();
    for (;;) {
      const [first] = heads.sort(([a], [b]) => (a.key < b.key ? -1 : 1)).splice(0, 1);
      if (!first) return;
      const [{ table, key, row }, stream] = first;
      if (!written.has(key)) yield { table, rows: [row] };
      written.add(key);
      heads.push(...(await next(stream)));
    }
  } finally {
    await Promise.all(streams.map((stream) => stream.return()));
  }
}

/** The download goes only as fast as the rows are taken, and ends if the caller stops taking them. */
async function* streamRows(context: Context, archive: ArchiveRecord): AsyncGenerator<KeyedRow, void> {
  const { readable, writable } = new TransformStream<KeyedRow[], KeyedRow[]>();
  const writer = writable.getWriter();
  // Closing fails only if the caller has stopped.
  const reading = readRows(context, archive, (rows) => writer.write(rows))
    .then(() => writer.close())
    .catch((error: unknown) => writer.abort(error));
  try {
    for await (const rows of readable) yield* rows;
  } finally {
    await reading;
  }
}

async function readRows(
  context: Context,
  archive: ArchiveRecord,
  take: (rows: KeyedRow[]) => void | Promise<void>,
): Promise<ArchiveHeader> {
  let found: ArchiveHeader | undefined;
  const header = (): ArchiveHeader => {
    if (!found) throw new Error("An archive was read without its header");
    return found;
  };
  await readVerified(context, archive, {
    header(read) {
      found = read;
    },
    async member(table, file) {
      const keyOf = keyReader(table, header().tables[table]);
      for await (const rows of splitRows(file)) await take(rows.map((row) => ({ table, key: keyOf(row), row })));
    },
  });
  return header();
}

/** A row's table and primary key, as text that sorts as `archiveOrder` sorts rows. Postgres text has no zero byte. */
function keyReader(table: TableName, shape: TableShape): (row: CopyRow) => string {
  const key = keyColumns(table, shape);
  const columns = table === "checkpoint_blobs" ? ["channel", ...key.filter((name) => name !== "channel")] : key;
  const padded = (number: number): string => String(number).padStart(10, "0");
  return (row) => {
    const fields = new RowFields(table, shape, row);
    const terms = columns.flatMap((name) => {
      const text = fields.text(name) ?? "";
      if (name === "idx") return [padded(Number(text) + 2 ** 31), text];
      if (name !== "version") return text;
      const number = text.replace(/\..*/s, "").replace(/^0+/, "");
      return [padded(number.length), number, text];
    });
    return [TABLE_NAMES.indexOf(table), ...terms].join("\0");
  };
}

function tableOfKey(key: string): TableName {
  const table = TABLE_NAMES[Number.parseInt(key, 10)];
  if (!table) throw new Error("A row's key names no table");
  return table;
}
