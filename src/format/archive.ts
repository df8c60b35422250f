// Writes and reads one archive: a header, `COPY` files and a manifest, in tar, in zstd, and in age if there are keys.

import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { type PerTable, perTable, TABLE_NAMES, type TableName, type TableShape } from "../checkpoints/layout.js";
import { asBuffer, COPY_HEADER, COPY_TRAILER, type CopyRow, CopyScanner, type ExpectedRow } from "../db/copy.js";
import { AgeWriter, decryptStream, NO_KEYS } from "./age.js";
import type { Keyring, OpenHeader } from "./age-keys.js";
import { ByteReader, damaged, type MakeError, unwritable } from "./bytes.js";
import {
  type ArchiveHeader,
  type ArchiveSummary,
  HEADER_NAME,
  MAX_HEADER_BYTES,
  MAX_MANIFEST_BYTES_PER_MEMBER,
  MAX_MEMBER_BYTES,
  MAX_MEMBERS,
  MAX_ROW_BYTES,
  parseHeader,
  parseJson,
} from "./header.js";
import { readTarEnd, readTarHeader, readTarPadding, TAR_END, tarHeader, tarPadding } from "./tar.js";
import { decompress, defaultCodec, ZstdWriter } from "./zstd.js";
import type { Codec } from "./zstd-codecs.js";

const MANIFEST_NAME = "manifest.json";
/** What a `COPY` file takes beside its rows. */
export const FRAMING_BYTES: number = COPY_HEADER.length + COPY_TRAILER.length;

const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

interface RowsToWrite {
  table: TableName;
  rows: CopyRow[];
}

interface WriteOptions {
  /** The archive is encrypted if it has recipients. */
  keyring?: Keyring;
  codec?: Codec;
}

/**
 * Writes an archive to `sink`. `rowGroups` come in the order of `TABLE_NAMES`, and `sizeHint` is roughly their bytes.
 * Only a row of more than `MAX_MEMBER_BYTES` may come in parts. `sink` is called once at a time and may keep its
 * chunks. If this throws, what `sink` was given is no archive.
 */
export async function writeArchive(
  header: ArchiveHeader,
  rowGroups: AsyncIterable<RowsToWrite> | Iterable<RowsToWrite>,
  sink: (chunk: Uint8Array) => Promise<void>,
  sizeHint: number,
  { keyring = NO_KEYS, codec = defaultCodec }: WriteOptions = {},
): Promise<ArchiveSummary> {
  const headerBytes = Buffer.from(JSON.stringify(header));
  if (headerBytes.length > MAX_HEADER_BYTES) throw unwritable(`${HEADER_NAME} is over ${MAX_HEADER_BYTES} bytes`);
  const contents = new ContentsChecker(parseHeader(headerBytes, unwritable), headerBytes, unwritable);
  const storedHash = createHash("sha256");
  let storedBytes = 0;
  const hashAndSend = (chunk: Uint8Array): Promise<void> => {
    storedHash.update(chunk);
    storedBytes += chunk.length;
    return sink(chunk);
  };
  const encryption = keyring.recipients.length > 0 ? new AgeWriter(await keyring.newHeader(), hashAndSend) : undefined;
  const output = new ZstdWriter(codec, sizeHint, encryption ? (chunk) => encryption.write(chunk) : hashAndSend);
  try {
    await output.write(wholeMember(HEADER_NAME, headerBytes));
    let check: MemberCheck | undefined;
    let written = 0;
    for await (const { table, pieces, size, ends } of groupIntoCopyFiles(rowGroups)) {
      if (!check) await output.write([tarHeader({ name: contents.nextName(table), size })]);
      check ??= contents.startMember(table, size);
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
    return { storedBytes, sha256: storedHash.digest("hex"), sourceBytes, rows, contentDigest: manifest.contentDigest };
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
 * Each file takes as many rows as fit, so where it ends does not depend on the groups. A row that comes in parts is too
 * large to share a file, and its parts are passed on at once.
 */
async function* groupIntoCopyFiles(
  rowGroups: AsyncIterable<RowsToWrite> | Iterable<RowsToWrite>,
): AsyncGenerator<CopyFile> {
  let file: CopyFile | undefined;
  let midRow = false;
  for await (const { table, rows } of rowGroups) {
    for (const { pieces, bytes, rest = 0 } of rows) {
      const added = midRow ? 0 : bytes + rest;
      if (file && !midRow && (file.table !== table || file.size + added > MAX_MEMBER_BYTES)) {
        if (TABLE_NAMES.indexOf(table) < TABLE_NAMES.indexOf(file.table))
          throw unwritable("its tables are out of order");
        yield withTrailer(file);
        file = undefined;
      }
      file ??= { table, pieces: [COPY_HEADER], size: FRAMING_BYTES, ends: false };
      for (const piece of pieces) file.pieces.push(piece);
      file.size += added;
      midRow = rest > 0;
      if (midRow) yield { ...file, pieces: file.pieces.splice(0) };
    }
  }
  if (file) yield withTrailer(file);
}

function withTrailer(file: CopyFile): CopyFile {
  file.pieces.push(COPY_TRAILER);
  return { ...file, ends: true };
}

function wholeMember(name: string, content: Buffer): Buffer[] {
  return [tarHeader({ name, size: content.length }), content, tarPadding(content.length)];
}

/** Sees the archive before it has been checked whole: commit nothing until `readArchive` resolves. */
export interface ArchiveVisitor {
  header?(header: ArchiveHeader): void | Promise<void>;
  /** `file` is one standalone `COPY` file. It may be left unread, or read once before this returns. */
  member?(table: TableName, file: AsyncIterable<Buffer>): Promise<void>;
}

interface ReadOptions {
  /** For an encrypted archive: `headerOpenerOf(settings)`. */
  openHeader?: OpenHeader;
  codec?: Codec;
}

/** Resolves only when all of the archive has been checked. The summary is of what was read. */
export async function readArchive(
  body: AsyncIterable<Uint8Array>,
  visitor: ArchiveVisitor = {},
  { openHeader = NO_KEYS.openHeader, codec = defaultCodec }: ReadOptions = {},
): Promise<{ header: ArchiveHeader; summary: ArchiveSummary }> {
  const storedHash = createHash("sha256");
  let storedBytes = 0;
  async function* hashedBody(): AsyncGenerator<Buffer> {
    for await (const chunk of body) {
      storedHash.update(chunk);
      storedBytes += chunk.length;
      yield asBuffer(chunk);
    }
  }
  const source = hashedBody();
  const frame = decryptStream(source, openHeader);
  const plain = decompress(frame, codec);
  try {
    const tar = new ByteReader(plain, "the tar file");
    const headerBytes = await readWholeMember(tar, HEADER_NAME, MAX_HEADER_BYTES);
    const header = parseHeader(headerBytes, damaged);
    const contents = new ContentsChecker(header, headerBytes, damaged);
    await visitor.header?.(header);
    for (const table of TABLE_NAMES) {
      while (contents.expectsMoreRows(table)) await readRowsMember(tar, contents, table, visitor);
    }
    const manifest = contents.manifest();
    await checkManifest(tar, manifest);
    await readTarEnd(tar);
    // Only a visitor of members may have kept a view of the content.
    if (!visitor.member) tar.freeLastChunk();
    const { sourceBytes, rows } = contents;
    const { contentDigest } = manifest;
    return { header, summary: { storedBytes, sha256: storedHash.digest("hex"), sourceBytes, rows, contentDigest } };
  } finally {
    await plain.return();
    // The body is still open only if an error is on its way to the caller, and a failure to close the body must not
    // hide that error.
    await source.return(undefined).catch(() => {});
  }
}

async function readWholeMember(tar: ByteReader, name: string, maxBytes: number): Promise<Buffer> {
  const size = await readTarHeader(tar, name);
  if (size > maxBytes) throw damaged(`${name} is over ${maxBytes} bytes`);
  const content = await tar.exactly(size);
  await readTarPadding(tar, { name, size });
  return content;
}

async function readRowsMember(
  tar: ByteReader,
  contents: ContentsChecker,
  table: TableName,
  visitor: ArchiveVisitor,
): Promise<void> {
  const name = contents.nextName(table);
  const size = await readTarHeader(tar, name);
  const check = contents.startMember(table, size);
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
  // The first error is thrown, even if the visitor has wrapped or swallowed it.
  if (failure) throw failure.error;
  await readTarPadding(tar, { name, size });
}

async function checkManifest(tar: ByteReader, actual: Manifest): Promise<void> {
  const maxBytes = (actual.members.length + 1) * MAX_MANIFEST_BYTES_PER_MEMBER;
  const claimed = parseJson(await readWholeMember(tar, MANIFEST_NAME, maxBytes)) as
    | Partial<Manifest>
    | null
    | undefined;
  if (isDeepStrictEqual(claimed, actual)) return;
  const listed = claimed?.members;
  const differing = listed && actual.members.find((member, index) => !isDeepStrictEqual(member, listed[index]));
  throw damaged(`${MANIFEST_NAME} does not match ${differing ? differing.name : "the members"}`);
}

interface Member {
  name: string;
  rows: number;
  sha256: string;
}

interface Manifest {
  members: (Member | Omit<Member, "rows">)[];
  contentDigest: string;
}

/** Takes one member's bytes, in order. */
interface MemberCheck {
  add(chunk: Buffer): void;
  finish(): void;
}

/** Checks and tallies the members as they pass. The writer and the reader share it, so they refuse the same things. */
export class ContentsChecker {
  readonly rows: PerTable<number> = perTable(() => 0);
  sourceBytes = 0;
  private readonly members: PerTable<Member[]> = perTable(() => []);
  private memberCount = 0;

  constructor(
    private readonly header: ArchiveHeader,
    private readonly headerBytes: Buffer,
    private readonly makeError: MakeError,
  ) {}

  /** Whether the header declares rows that have not come yet. */
  expectsMoreRows(table: TableName): boolean {
    return this.rows[table] < this.header.rows[table];
  }

  nextName(table: TableName): string {
    return `${table}/${String(this.members[table].length + 1).padStart(6, "0")}.copy`;
  }

  startMember(table: TableName, size: number): MemberCheck {
    const name = this.nextName(table);
    const memberError: MakeError = (why) => this.makeError(`${name} ${why}`);
    if (++this.memberCount > MAX_MEMBERS) throw this.makeError(`there are more than ${MAX_MEMBERS} members`);
    if (size > MAX_ROW_BYTES + FRAMING_BYTES) throw memberError("is larger than any row can be");
    const scanner = new CopyScanner(memberError, expectedRowOf(this.header.tables[table], this.header.threadId));
    const hash = createHash("sha256");
    const declared = this.header.rows[table] - this.rows[table];
    return {
      add: (chunk) => {
        scanner.scan(chunk);
        if (scanner.rows > declared) throw memberError(`has more rows than ${HEADER_NAME} declares`);
        if (scanner.rows > 1 && size > MAX_MEMBER_BYTES) throw memberError("is too large for a member of several rows");
        hash.update(chunk);
      },
      finish: () => {
        scanner.finish();
        if (scanner.rows === 0) throw memberError("has no rows");
        this.members[table].push({ name, rows: scanner.rows, sha256: hash.digest("hex") });
        this.rows[table] += scanner.rows;
        this.sourceBytes += size - FRAMING_BYTES;
      },
    };
  }

  manifest(): Manifest {
    const short = TABLE_NAMES.find((table) => this.expectsMoreRows(table));
    if (short) throw this.makeError(`${short} has fewer rows than ${HEADER_NAME} declares`);
    const header = { name: HEADER_NAME, sha256: sha256(this.headerBytes) };
    return { members: [header, ...TABLE_NAMES.flatMap((table) => this.members[table])], contentDigest: this.digest() };
  }

  private digest(): string {
    let text = "";
    for (const table of TABLE_NAMES) {
      const { columns } = this.header.tables[table];
      text += `${table}\0${columns.length}\0${this.members[table].length}\0`;
      for (const { name, type } of columns) text += `${name}\0${type}\0`;
      for (const member of this.members[table]) text += `${member.sha256}\0`;
    }
    return sha256(text);
  }
}

function expectedRowOf({ columns }: TableShape, threadId: string): ExpectedRow {
  const keyIndex = columns.findIndex((column) => column.name === "thread_id");
  const rule = { fields: columns.length, keyIndex };
  if (columns[keyIndex]?.type !== "uuid") return { ...rule, key: Buffer.from(threadId) };
  return { ...rule, key: UUID.test(threadId) ? Buffer.from(threadId.replaceAll("-", ""), "hex") : null };
}

function sha256(data: Buffer | string): string {
  return createHash("sha256").update(data).digest("hex");
}
