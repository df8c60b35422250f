import { createHash } from "node:crypto";
import { TABLE_NAMES, type TableName } from "../checkpoints/layout.js";
import type { CopyRow } from "../db/copy.js";
import { COPY_HEADER, COPY_TRAILER } from "../db/copy.js";
import { Encryption } from "./age.js";
import { type Keyring, NO_KEYS } from "./age-keys.js";
import { unwritable } from "./bytes.js";
import type { ArchiveSummary } from "./header.js";
import { type ArchiveHeader, HEADER_NAME, MAX_HEADER_BYTES, MAX_MEMBER_BYTES, parseHeader } from "./header.js";
import { Contents, FRAMING_BYTES, MANIFEST_NAME, type MemberCheck } from "./read.js";
import { TAR_END, tarHeader, tarPadding } from "./tar.js";
import { Compression, defaultCodec } from "./zstd.js";
import type { Codec } from "./zstd-codec.js";

export interface RowRun {
  table: TableName;
  rows: CopyRow[];
}

export interface WriteOptions {
  /** The archive is encrypted if it has recipients. */
  keyring?: Keyring;
  codec?: Codec;
}

/**
 * `runs` come in the order of `TABLE_NAMES`, and `sizeHint` is roughly their bytes. Only a row of more than
 * `MAX_MEMBER_BYTES` may come in parts.
 * `sink` is called once at a time and may keep its chunks. If this throws, what it was given is no archive.
 */
export async function writeArchive(
  header: ArchiveHeader,
  runs: AsyncIterable<RowRun> | Iterable<RowRun>,
  sink: (chunk: Uint8Array) => Promise<void>,
  sizeHint: number,
  { keyring = NO_KEYS, codec = defaultCodec }: WriteOptions = {},
): Promise<ArchiveSummary> {
  const headerBytes = Buffer.from(JSON.stringify(header));
  if (headerBytes.length > MAX_HEADER_BYTES) throw unwritable(`${HEADER_NAME} is over ${MAX_HEADER_BYTES} bytes`);
  const contents = new Contents(parseHeader(headerBytes, unwritable), headerBytes, unwritable);
  const stored = createHash("sha256");
  let storedBytes = 0;
  const measured = (chunk: Uint8Array): Promise<void> => {
    stored.update(chunk);
    storedBytes += chunk.length;
    return sink(chunk);
  };
  const encryption = keyring.recipients.length > 0 ? new Encryption(await keyring.newHeader(), measured) : undefined;
  const output = new Compression(codec, sizeHint, encryption ? (chunk) => encryption.write(chunk) : measured);
  try {
    await output.write(wholeMember(HEADER_NAME, headerBytes));
    let check: MemberCheck | undefined;
    let written = 0;
    for await (const { table, pieces, size, ends } of copyFiles(runs)) {
      if (!check) await output.write([tarHeader({ name: contents.nextName(table), size })]);
      check ??= contents.open(table, size);
      for (const piece of pieces) {
        check.add(piece);
        written += piece.length;
      }
      if (ends) {
        if (written !== size) throw unwritable("a row is not of the size that was announced");
        check.finish();
        pieces.push(tarPadding(size));
        [check, written] = [undefined, 0];
      }
      await output.write(pieces);
    }
    const manifest = contents.manifest();
    await output.write([...wholeMember(MANIFEST_NAME, Buffer.from(JSON.stringify(manifest))), TAR_END]);
    await output.end();
    await encryption?.end();
    const { sourceBytes, rows } = contents;
    return { storedBytes, sha256: stored.digest("hex"), sourceBytes, rows, contentDigest: manifest.contentDigest };
  } finally {
    output.close();
  }
}

/** A `COPY` file, or the next part of one. */
interface CopyFile {
  table: TableName;
  pieces: Buffer[];
  /** Of the whole file. */
  size: number;
  ends: boolean;
}

/**
 * Each file takes as many rows as fit, so where it ends does not depend on the runs. A row that comes in parts is too
 * large to share a file, and its parts are passed on at once.
 */
async function* copyFiles(runs: AsyncIterable<RowRun> | Iterable<RowRun>): AsyncGenerator<CopyFile> {
  let file: CopyFile | undefined;
  let midRow = false;
  for await (const { table, rows } of runs) {
    for (const { pieces, bytes, rest = 0 } of rows) {
      const added = midRow ? 0 : bytes + rest;
      if (file && !midRow && (file.table !== table || file.size + added > MAX_MEMBER_BYTES)) {
        if (TABLE_NAMES.indexOf(table) < TABLE_NAMES.indexOf(file.table))
          throw unwritable("its tables are out of order");
        yield ended(file);
        file = undefined;
      }
      file ??= { table, pieces: [COPY_HEADER], size: FRAMING_BYTES, ends: false };
      for (const piece of pieces) file.pieces.push(piece);
      file.size += added;
      midRow = rest > 0;
      if (midRow) yield { ...file, pieces: file.pieces.splice(0) };
    }
  }
  if (file) yield ended(file);
}

function ended(file: CopyFile): CopyFile {
  file.pieces.push(COPY_TRAILER);
  return { ...file, ends: true };
}

function wholeMember(name: string, content: Buffer): Buffer[] {
  return [tarHeader({ name, size: content.length }), content, tarPadding(content.length)];
}
