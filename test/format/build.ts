import { createHash } from "node:crypto";
import { type PerTable, perTable, TABLE_NAMES } from "../../src/checkpoints/layout.js";
import { COPY_HEADER, COPY_TRAILER } from "../../src/db/copy.js";
import { type ArchiveVisitor, readArchive, writeArchive } from "../../src/format/archive.js";
import type { ArchiveHeader } from "../../src/format/header.js";
import { TAR_END, tarHeader, tarPadding } from "../../src/format/tar.js";
import { defaultCodec } from "../../src/format/zstd.js";
import type { Codec } from "../../src/format/zstd-codecs.js";
import { nativeCodec, wasmCodec } from "../../src/format/zstd-codecs.js";

export const CODECS = Object.entries({ "zstd-codec": wasmCodec, ...(nativeCodec && { "node:zlib": nativeCodec }) });
export const THREAD = "secret-thread";
export const MB = 2 ** 20;

export type Rows = PerTable<Buffer[]>;
export type Members = [name: string, content: Buffer][];

export const sha256 = (bytes: Buffer | string) => createHash("sha256").update(bytes).digest("hex");
/** Incompressible, and the same for the same seed. */
export const noise = (bytes: number, seed = 0) =>
  createHash("shake128", { outputLength: bytes }).update(String(seed)).digest();
export const copyFile = (rows: Buffer[]) => Buffer.concat([COPY_HEADER, ...rows, COPY_TRAILER]);
export const blobs = (rows: Buffer[]): Rows => ({ checkpoints: [], checkpoint_blobs: rows, checkpoint_writes: [] });
export const SMALL: Rows = perTable((table) => [row(`secret ${table}`, THREAD), row(null, THREAD)]);

export function row(...fields: (Uint8Array | string | null)[]) {
  const parts = fields.flatMap((field) => {
    const bytes = Buffer.from(field ?? "");
    const length = Buffer.alloc(4);
    length.writeInt32BE(field === null ? -1 : bytes.length);
    return [length, bytes];
  });
  return Buffer.concat([Buffer.from([0, fields.length]), ...parts]);
}

export function headerFor(rows: Rows, changes: Partial<ArchiveHeader> = {}, idType = "text"): ArchiveHeader {
  const columns = () => [
    { name: "blob", type: "bytea", notNull: false, default: null },
    { name: "thread_id", type: idType, notNull: true, default: null },
  ];
  return {
    format: "coldthread",
    version: 1,
    threadId: THREAD,
    schema: "public",
    generation: 1,
    parent: null,
    needsParent: false,
    kind: "whole",
    state: "finished",
    headCheckpointId: null,
    firstActivity: null,
    lastActivity: "2026-01-01T00:00:00.000Z",
    archivedAt: "2026-02-01T00:00:00.000Z",
    retainUntil: "2027-01-01T00:00:00.000Z",
    metadata: {},
    rows: perTable((table) => rows[table].length),
    tables: perTable(() => ({ columns: columns(), primaryKey: [], indexes: [] })),
    migrations: [0, 1],
    ...changes,
  };
}

export function cut(bytes: Buffer, size: number) {
  return Array.from({ length: Math.ceil(bytes.length / size) }, (_, at) => bytes.subarray(at * size, (at + 1) * size));
}

export async function* stream(bytes: Buffer, size = 65_536) {
  yield* cut(bytes, size);
}

export async function collect(chunks: AsyncIterable<Buffer>) {
  const all = [];
  for await (const chunk of chunks) all.push(chunk);
  return Buffer.concat(all);
}

export function runsOf(rows: Rows, piece = 65_536) {
  return TABLE_NAMES.map((table) => ({
    table,
    rows: rows[table].map((bytes) => ({ pieces: cut(bytes, piece), bytes: bytes.length })),
  }));
}

export async function write(rows: Rows, { header = headerFor(rows), runs = runsOf(rows), codec = defaultCodec } = {}) {
  const chunks: Uint8Array[] = [];
  const size = Object.values(rows).reduce((sum, list) => list.reduce((bytes, one) => bytes + one.length, sum), 0);
  const summary = await writeArchive(header, runs, async (chunk) => void chunks.push(chunk), size, { codec });
  return { stored: Buffer.concat(chunks), summary };
}

export function read(stored: Buffer, codec: Codec = defaultCodec, visitor: ArchiveVisitor = {}) {
  return readArchive(stream(stored), visitor, { codec });
}

/** A frame of raw blocks, with no checksum to catch a change before the reader does. */
export function frameOf(content: Buffer, declareSize = true) {
  const start = Buffer.from([0x28, 0xb5, 0x2f, 0xfd, declareSize ? 0x80 : 0, 13 << 3, 0, 0, 0, 0]);
  start.writeUInt32LE(content.length, 6);
  const blocks = cut(content, 2 ** 17).flatMap((part, at, all) => [
    blockHeader(part.length, at === all.length - 1),
    part,
  ]);
  return Buffer.concat([start.subarray(0, declareSize ? 10 : 6), ...blocks]);
}

export function blockHeader(size: number, last: boolean, type = 0) {
  const header = Buffer.alloc(3);
  header.writeUIntLE((size << 3) | (type << 1) | Number(last), 0, 3);
  return header;
}

export function tarOf(members: Members) {
  const parts = members.map(([name, bytes]) => [
    tarHeader({ name, size: bytes.length }),
    bytes,
    tarPadding(bytes.length),
  ]);
  return Buffer.concat([...parts.flat(), TAR_END]);
}

/** Members as docs/format.md describes them, with a manifest that is true to them whatever they hold. */
export function forge(rows: Rows = SMALL, header = headerFor(rows), file = copyFile): Members {
  const headerBytes = Buffer.from(JSON.stringify(header));
  const members: Members = [["header.json", headerBytes]];
  const listed: object[] = [{ name: "header.json", sha256: sha256(headerBytes) }];
  const words: (string | number)[] = [];
  for (const table of TABLE_NAMES) {
    const { columns } = header.tables[table];
    words.push(table, columns.length, Math.min(rows[table].length, 1), ...columns.flatMap((it) => [it.name, it.type]));
    if (rows[table].length === 0) continue;
    const [name, content] = [`${table}/000001.copy`, file(rows[table])];
    members.push([name, content]);
    listed.push({ name, rows: rows[table].length, sha256: sha256(content) });
    words.push(sha256(content));
  }
  const manifest = { members: listed, contentDigest: sha256(`${words.join("\0")}\0`) };
  return [...members, ["manifest.json", Buffer.from(JSON.stringify(manifest))]];
}
