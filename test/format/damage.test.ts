import { Readable } from "node:stream";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { DamagedError, RefusedError } from "../../src/base/errors.js";
import { perTable } from "../../src/checkpoints/layout.js";
import { ContentsChecker, readArchive } from "../../src/format/archive.js";
import { damaged } from "../../src/format/bytes.js";
import { tarHeader } from "../../src/format/tar.js";
import {
  blobs,
  blockHeader,
  CODECS,
  collect,
  copyFile,
  forge,
  frameOf,
  headerFor,
  MB,
  type Members,
  noise,
  read,
  row,
  SMALL,
  stream,
  THREAD,
  tarOf,
  write,
} from "./build.js";

const GOOD = forge();
const TAR = tarOf(GOOD);
const join = (...parts: Buffer[]) => Buffer.concat(parts);
const pack = (members: Members) => frameOf(tarOf(members));
const renamed = (name: string) => pack(GOOD.map(([old, bytes], at) => [at === 1 ? name : old, bytes]));
const withRows = (rows: Buffer[]) => pack(forge(blobs(rows)));
const afterHeader = tarOf(GOOD.slice(0, 1)).subarray(0, -1024);

function edited(index: number, from: string | RegExp, to: string) {
  const edit = (bytes: Buffer) => Buffer.from(bytes.toString("latin1").replace(from, to), "latin1");
  return pack(GOOD.map(([name, bytes], at) => [name, at === index ? edit(bytes) : bytes]));
}

function patched(bytes: Buffer, changes: Record<number, number>) {
  return Object.assign(Buffer.from(bytes), changes);
}

async function expectDamage(reading: Promise<unknown>, why = "") {
  const error = await reading.catch((thrown) => thrown);
  expect(error).toBeInstanceOf(DamagedError);
  expect(error.message).toContain(why);
  expect(error.message).not.toMatch(/secret/);
}

// Changes to a tar header come in pairs that keep its checksum.
const CASES: [what: string, why: string, stored: Buffer][] = [
  ["not zstd", "plain zstd frame", TAR],
  ["a second frame", "bytes follow", join(frameOf(TAR), frameOf(TAR))],
  ["a 2^24 window", "window", patched(frameOf(TAR), { 5: 14 << 3 })],
  [
    "an oversized block",
    "impossible size",
    join(frameOf(TAR).subarray(0, 10), blockHeader(MB, true), Buffer.alloc(MB)),
  ],
  ["blocks past the declared size", "larger than its content", patched(frameOf(Buffer.alloc(3 * MB)), { 8: 1 })],
  ["a tar cut short", "cut short", frameOf(TAR.subarray(0, -512))],
  ["a member after the manifest", "goes on after", pack([...GOOD, ["secret", Buffer.alloc(1)]])],
  ["bytes after the tar", "goes on after", frameOf(join(TAR, Buffer.alloc(512, 1)))],
  ["endless zeros after the tar", "goes on after", frameOf(join(TAR, Buffer.alloc(MB)))],
  ["bytes in the padding", "hidden", frameOf(patched(TAR, { [afterHeader.length - 1]: 1 }))],
  ["a tar checksum", "tar header", frameOf(patched(TAR, { 101: 0x31 }))],
  ["a link", "not a plain file", frameOf(patched(TAR, { 156: 0x32, 104: 0x34 }))],
  ["a name prefix", "another member", frameOf(patched(TAR, { 345: 2, 104: 0x34 }))],
  ["a path upwards", "another member", renamed("../secret")],
  ["a skipped number", "another member", renamed("checkpoints/000002.copy")],
  ["a missing member", "another member", pack(GOOD.toSpliced(2, 1))],
  ["no manifest", "manifest.json is missing", pack(GOOD.slice(0, -1))],
  ["a changed row", "does not match checkpoints/000001.copy", edited(1, "secret c", "secret d")],
  ["a changed header", "does not match header.json", edited(0, "2027", "2026")],
  ["a header that is not JSON", "not JSON", edited(0, '"secret-thread"', "secret")],
  ["a header that is not UTF-8", "not JSON", edited(0, "public", "\xff")],
  ["a manifest's row count", "does not match", edited(4, '"rows":2', '"rows":3')],
  ["a manifest's digest", "does not match", edited(4, /Digest":"./, 'Digest":"x')],
  ["a huge manifest", "manifest.json is over", edited(4, "{", `{${" ".repeat(9000)}`)],
  ["a huge header", "header.json is over", frameOf(tarHeader({ name: "header.json", size: 4 * MB + 1 }))],
  [
    "a huge member",
    "larger than any row",
    frameOf(join(afterHeader, tarHeader({ name: "checkpoints/000001.copy", size: 2 ** 31 }))),
  ],
  ["a large member of two rows", "too large", withRows([row(Buffer.alloc(4 * MB), THREAD), row("", THREAD)])],
  ["an empty member", "has no rows", pack(forge(SMALL, headerFor(SMALL), () => copyFile([])))],
  ["no trailer", "before its trailer", pack(forge(SMALL, headerFor(SMALL), (rows) => copyFile(rows).subarray(0, -2)))],
  ["undeclared rows", "more rows", pack(forge(SMALL, headerFor(SMALL, { rows: perTable(() => 1) })))],
  ["missing rows", "another member", pack(forge(SMALL, headerFor(SMALL, { rows: perTable(() => 3) })))],
  ["an extra field", "number of fields", withRows([row("", THREAD, "")])],
  ["another thread's row", "another thread", withRows([row("", THREAD), row("", "secret-threat")])],
  ["a row whose id ends the same", "another thread", withRows([row("", "thread")])],
  ["a row with no id", "another thread", withRows([row("", null)])],
];

test.each(CASES)("refuses %s", (_, why, stored) => expectDamage(read(stored), why));

test("the forged archive is sound until it is changed, also filled up as tar fills it", async () => {
  const filled = join(TAR, Buffer.alloc(10_240 - (TAR.length % 10_240)));
  for (const tar of [TAR, filled]) expect((await read(frameOf(tar))).header).toEqual(headerFor(SMALL));
});

test("the members are limited in number", () => {
  const contents = new ContentsChecker(headerFor(SMALL), Buffer.alloc(0), damaged);
  for (let member = 0; member < 100_000; member++) contents.startMember("checkpoints", 100);
  expect(() => contents.startMember("checkpoints", 100)).toThrow("more than 100000 members");
});

test("a later version is refused by name, not as damage", async () => {
  const error = await read(edited(0, /"version":1.*/, '"version":7}')).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(RefusedError);
  expect(error).toMatchObject({ message: expect.stringContaining("version 7"), hint: "Upgrade coldthread." });
});

describe("the visitor and the body", () => {
  const own = new Error("their own");

  test("a visitor cannot hide damage by stopping early, swallowing it or wrapping it", async () => {
    const stored = withRows([row(noise(3 * MB), THREAD), row("", "secret-threat")]);
    const visitors = [
      async (file: AsyncIterable<Buffer>) => {
        for await (const _ of file) break;
      },
      (file: AsyncIterable<Buffer>) => collect(file).catch(() => {}),
      (file: AsyncIterable<Buffer>) => collect(file).catch(() => Promise.reject(own)),
    ];
    for (const visit of visitors) {
      await expectDamage(
        read(stored, undefined, { member: async (_, file) => void (await visit(file)) }),
        "another thread",
      );
    }
  });

  test("their errors pass unchanged, and the body is released", async () => {
    const stored = withRows([row(noise(9 * MB), THREAD)]);
    for (const visitor of [{ header: () => Promise.reject(own) }, { member: () => Promise.reject(own) }]) {
      const body = Readable.from(stream(stored));
      await expect(readArchive(body, visitor)).rejects.toBe(own);
      expect(body.destroyed).toBe(true);
    }
    for (const size of [0, 8 * MB, stored.length]) {
      async function* breaking() {
        yield stored.subarray(0, size);
        throw own;
      }
      await expect(readArchive(breaking())).rejects.toBe(own);
    }
  });
});

describe.each(CODECS)("%s", (_, codec) => {
  test("an archive cut at any length is damaged", async () => {
    const { stored } = await write(SMALL, { codec });
    for (let size = 0; size < stored.length; size++)
      await expectDamage(read(stored.subarray(0, size), codec), "cut short");
    const large = (await write(blobs([row(noise(3 * MB), THREAD)]), { codec })).stored;
    for (const lost of [1, 4, MB]) await expectDamage(read(large.subarray(0, -lost), codec), "cut short");
  });

  test("a frame that lies about its size is damaged", async () => {
    for (const change of [-1, 1, 3 * MB]) {
      const stored = frameOf(TAR);
      stored.writeUInt32LE(TAR.length + change, 6);
      await expectDamage(read(stored, codec), "zstd frame");
      // A streaming decoder skips its own check when the last block is empty.
      const unended = patched(stored, { 10: stored.readUInt8(10) & ~1 });
      await expectDamage(read(join(unended, blockHeader(0, true)), codec), "zstd frame");
    }
  });

  test("an endless bomb is refused within its first blocks", async () => {
    let blocks = 0;
    async function* bomb() {
      yield patched(frameOf(TAR, false), { 6: (TAR.length << 3) & 0xff });
      for (; ; blocks++) yield join(blockHeader(2 ** 17, false, 1), Buffer.alloc(1));
    }
    await expectDamage(readArchive(bomb(), {}, { codec }), "goes on after");
    expect(blocks).toBeLessThan(40);
  });

  const mutations = fc.array(fc.tuple(fc.nat(), fc.nat(2), fc.uint8Array({ minLength: 1, maxLength: 4 })), {
    minLength: 1,
    maxLength: 3,
  });
  function mutate(original: Buffer, changes: [number, number, Uint8Array][]) {
    return changes.reduce((bytes, [place, kind, fresh]) => {
      const at = place % bytes.length;
      return join(
        bytes.subarray(0, at),
        Buffer.from(kind === 2 ? [] : fresh),
        bytes.subarray(kind === 1 ? at : at + fresh.length),
      );
    }, original);
  }

  async function streamed() {
    const stream = codec.compressor(0);
    const output = [
      ...((await stream.push(TAR, false)) ?? []),
      ...((await stream.push(Buffer.alloc(512), true)) ?? []),
    ];
    stream.close();
    return join(...output);
  }

  test.each([
    ["compressed bytes", 1000, async () => (await write(SMALL, { codec })).stored, (bytes: Buffer) => bytes],
    ["compressed bytes of a stream", 60, streamed, (bytes: Buffer) => bytes],
    ["tar", 1000, async () => TAR, frameOf],
  ])("fuzzing the %s gives the true content or damage, and harms no later read", async (_, numRuns, make, wrap) => {
    const original = await make();
    const { header, summary } = await read(wrap(original), codec);
    let refused = 0;
    const property = fc.asyncProperty(mutations, async (changes) => {
      const result = await read(wrap(mutate(original, changes)), codec).catch((error) => error);
      if (result instanceof DamagedError || result instanceof RefusedError) refused++;
      else expect(result).toMatchObject({ header, summary: { contentDigest: summary.contentDigest } });
    });
    await fc.assert(property, { seed: 3, numRuns, unbiased: true });
    expect(refused).toBeGreaterThan(numRuns * 0.9);
    expect((await read(wrap(original), codec)).summary).toEqual(summary);
  });
});
