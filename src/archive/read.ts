import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { TABLE_NAMES, type TableName } from "../checkpoints/tables.js";
import { asBuffer } from "../db/copy-format.js";
import { decrypted } from "./age/decrypt.js";
import { NO_KEYS, type OpenHeader } from "./age/keyring.js";
import { ByteReader } from "./byte-reader.js";
import { Contents, MANIFEST_NAME, type Manifest } from "./contents.js";
import { damaged } from "./faults.js";
import { type ArchiveHeader, HEADER_NAME, parseHeader } from "./header.js";
import { parseJson } from "./json.js";
import { MAX_HEADER_BYTES, MAX_MANIFEST_BYTES_PER_MEMBER } from "./limits.js";
import type { ArchiveSummary } from "./summary.js";
import { readTarEnd, readTarHeader, readTarPadding } from "./tar.js";
import { type Codec, defaultCodec } from "./zstd/codec.js";
import { decompress } from "./zstd/decompress.js";

/** Sees the archive before it has been checked whole: commit nothing until `readArchive` resolves. */
export interface ArchiveVisitor {
  header?(header: ArchiveHeader): void | Promise<void>;
  /** `file` is one standalone `COPY` file. It may be left unread, or read once before this returns. */
  member?(table: TableName, file: AsyncIterable<Buffer>): Promise<void>;
}

export interface ReadOptions {
  /** For an encrypted archive: `openerOf(settings)`. */
  openHeader?: OpenHeader;
  codec?: Codec;
}

/** Resolves only when all of the archive has been checked. The summary is of what was read. */
export async function readArchive(
  body: AsyncIterable<Uint8Array>,
  visitor: ArchiveVisitor = {},
  { openHeader = NO_KEYS.openHeader, codec = defaultCodec }: ReadOptions = {},
): Promise<{ header: ArchiveHeader; summary: ArchiveSummary }> {
  const stored = createHash("sha256");
  let storedBytes = 0;
  async function* measured(): AsyncGenerator<Buffer> {
    for await (const chunk of body) {
      stored.update(chunk);
      storedBytes += chunk.length;
      yield asBuffer(chunk);
    }
  }
  const source = measured();
  const frame = decrypted(source, openHeader);
  const plain = decompress(frame, codec);
  try {
    const tar = new ByteReader(plain, "the tar file");
    const headerBytes = await readWhole(tar, HEADER_NAME, MAX_HEADER_BYTES);
    const header = parseHeader(headerBytes, damaged);
    const contents = new Contents(header, headerBytes, damaged);
    await visitor.header?.(header);
    for (const table of TABLE_NAMES) {
      while (contents.awaits(table)) await readRows(tar, contents, table, visitor);
    }
    const manifest = contents.manifest();
    await checkManifest(tar, manifest);
    await readTarEnd(tar);
    const { sourceBytes, rows } = contents;
    const { contentDigest } = manifest;
    return { header, summary: { storedBytes, sha256: stored.digest("hex"), sourceBytes, rows, contentDigest } };
  } finally {
    await plain.return();
    // A body that is still open was left for an error, which one from closing it must not hide.
    await source.return(undefined).catch(() => {});
  }
}

async function readWhole(tar: ByteReader, name: string, most: number): Promise<Buffer> {
  const size = await readTarHeader(tar, name);
  if (size > most) throw damaged(`${name} is over ${most} bytes`);
  const content = await tar.exactly(size);
  await readTarPadding(tar, { name, size });
  return content;
}

async function readRows(tar: ByteReader, contents: Contents, table: TableName, visitor: ArchiveVisitor): Promise<void> {
  const name = contents.nextName(table);
  const size = await readTarHeader(tar, name);
  const check = contents.open(table, size);
  let failure: { error: unknown } | undefined;
  async function* checked(): AsyncGenerator<Buffer> {
    try {
      for (let left = size; left > 0; ) {
        const chunk = await tar.some(left);
        left -= chunk.length;
        check.add(chunk);
        yield chunk;
      }
      check.finish();
    } catch (error) {
      failure = { error };
      throw error;
    }
  }
  const chunks = checked();
  try {
    // Without `return`, a visitor that stops early cannot stop the check.
    await visitor.member?.(table, { [Symbol.asyncIterator]: () => ({ next: () => chunks.next() }) });
    while (!(await chunks.next()).done);
  } catch (error) {
    failure ??= { error };
  }
  // The first error stands, though the visitor may have wrapped or swallowed it.
  if (failure) throw failure.error;
  await readTarPadding(tar, { name, size });
}

async function checkManifest(tar: ByteReader, actual: Manifest): Promise<void> {
  const most = (actual.members.length + 1) * MAX_MANIFEST_BYTES_PER_MEMBER;
  const claimed = parseJson(await readWhole(tar, MANIFEST_NAME, most)) as Partial<Manifest> | null | undefined;
  if (isDeepStrictEqual(claimed, actual)) return;
  const listed = claimed?.members;
  const differing = listed && actual.members.find((member, index) => !isDeepStrictEqual(member, listed[index]));
  throw damaged(`${MANIFEST_NAME} does not match ${differing ? differing.name : "the members"}`);
}
