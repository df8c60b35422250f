import { createHash } from "node:crypto";
import { TABLE_NAMES, type TableName } from "../checkpoints/tables.js";
import { COPY_HEADER, COPY_TRAILER } from "../db/copy-format.js";
import type { CopyRow } from "../db/copy-row.js";
import { type Keyring, NO_KEYS } from "./age/keyring.js";
import { Encryption } from "./age/payload.js";
import { Contents, FRAMING_BYTES, MANIFEST_NAME } from "./contents.js";
import { unwritable } from "./faults.js";
import { type ArchiveHeader, HEADER_NAME, parseHeader } from "./header.js";
import { MAX_HEADER_BYTES, MAX_MEMBER_BYTES } from "./limits.js";
import type { ArchiveSummary } from "./summary.js";
import { TAR_END, tarHeader, tarPadding } from "./tar.js";
import { type Codec, defaultCodec } from "./zstd/codec.js";
import { Compression } from "./zstd/compress.js";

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
 * `runs` come in the order of `TABLE_NAMES`, and `sizeHint` is roughly their bytes.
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
    for await (const { table, pieces, size } of copyFiles(runs)) {
      await output.write([tarHeader({ name: contents.nextName(table), size })]);
      const check = contents.open(table, size);
      for (const piece of pieces) check.add(piece);
      check.finish();
      pieces.push(tarPadding(size));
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

interface CopyFile {
  table: TableName;
  pieces: Buffer[];
  size: number;
}

/** Each file takes as many rows as fit, so where it ends does not depend on the runs. */
async function* copyFiles(runs: AsyncIterable<RowRun> | Iterable<RowRun>): AsyncGenerator<CopyFile> {
  let file: CopyFile | undefined;
  for await (const { table, rows } of runs) {
    for (const row of rows) {
      if (file && (file.table !== table || file.size + row.bytes > MAX_MEMBER_BYTES)) {
        if (TABLE_NAMES.indexOf(table) < TABLE_NAMES.indexOf(file.table))
          throw unwritable("its tables are out of order");
        yield ended(file);
        file = undefined;
      }
      file ??= { table, pieces: [COPY_HEADER], size: FRAMING_BYTES };
      for (const piece of row.pieces) {
        file.pieces.push(piece);
        file.size += piece.length;
      }
    }
  }
  if (file) yield ended(file);
}

function ended(file: CopyFile): CopyFile {
  file.pieces.push(COPY_TRAILER);
  return file;
}

function wholeMember(name: string, content: Buffer): Buffer[] {
  return [tarHeader({ name, size: content.length }), content, tarPadding(content.length)];
}
