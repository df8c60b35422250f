import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { perTable } from "../../src/checkpoints/layout.js";
import { readArchive, writeArchive } from "../../src/format/archive.js";
import {
  blobs,
  CODECS,
  collect,
  copyFile,
  forge,
  headerFor,
  MB,
  noise,
  read,
  row,
  runsOf,
  SMALL,
  sha256,
  stream,
  THREAD,
  tarOf,
  write,
} from "./build.js";

const run = (command: string, args: string[], input: Buffer) =>
  execFileSync(command, args, { input, maxBuffer: 64 * MB });
const LARGE = blobs([1.5, 1.5, 1.5, 5, 0.1].map((size, seed) => row(noise(Math.round(size * MB), seed), THREAD)));
const SIZES = Object.entries({ small: SMALL, medium: blobs([row(noise(700_000), THREAD)]), large: LARGE });

describe.each(CODECS)("%s", (name, codec) => {
  test("any rows come back from any chunking, with the same digest", async () => {
    const values = fc.array(fc.option(fc.uint8Array({ maxLength: 600 })), { maxLength: 6 });
    const id = fc.string({ unit: "binary" }).filter((text) => !text.includes("\0"));
    const size = fc.integer({ min: 1, max: 300 });
    const property = fc.asyncProperty(fc.record(perTable(() => values)), id, size, async (tables, threadId, piece) => {
      const rows = perTable((table) => tables[table].map((value) => row(value, threadId)));
      const header = headerFor(rows, { threadId });
      const runs = runsOf(rows, piece).flatMap(({ table, rows }) => rows.map((one) => ({ table, rows: [one] })));
      const { stored, summary } = await write(rows, { header, runs, codec });
      const files = perTable(() => copyFile([]));
      const member = async (table: keyof typeof files, file: AsyncIterable<Buffer>) => {
        files[table] = Buffer.from(await collect(file));
      };
      expect(await readArchive(stream(stored, piece), { member }, { codec })).toEqual({ header, summary });
      expect(perTable((table) => sha256(files[table]))).toEqual(perTable((table) => sha256(copyFile(rows[table]))));
      const sourceBytes = Buffer.concat(Object.values(rows).flat()).length;
      expect(summary).toMatchObject({
        storedBytes: stored.length,
        sha256: sha256(stored),
        sourceBytes,
        rows: header.rows,
      });
      const again = await write(rows, { header: { ...header, generation: 2 }, codec });
      expect(again.summary.contentDigest).toBe(summary.contentDigest);
    });
    await fc.assert(property, { seed: 2, numRuns: 60 });
  });

  test("archives that are written at once keep their own rows, and a visitor may keep what it was given", async () => {
    const threads = Array.from({ length: 6 }, (_, seed) => [row(noise(200_000, seed), THREAD)]);
    const written = await Promise.all(threads.map((rows) => write(blobs(rows), { codec })));
    for (const [at, { stored }] of written.entries()) {
      const kept: Buffer[] = [];
      await read(stored, codec, {
        async member(_, file) {
          for await (const chunk of file) kept.push(chunk);
        },
      });
      expect(sha256(Buffer.concat(kept))).toBe(sha256(copyFile(threads[at])));
    }
  });

  test.each(SIZES)("a %s archive passes to and from each codec and the zstd command", async (_, rows) => {
    const { stored, summary } = await write(rows, { codec });
    for (const [, reader] of CODECS) expect((await read(stored, reader)).summary).toEqual(summary);
    const repacked = run("zstd", ["-c", "--long=23"], run("zstd", ["-dc", "--memory=8MB"], stored));
    expect((await read(repacked, codec)).summary.contentDigest).toBe(summary.contentDigest);
  });

  test("streams that are stalled hold up no other archive", async () => {
    const rows = blobs([row(Buffer.alloc(7 * MB, "slow"), THREAD)]);
    const { stored, summary } = await write(rows, { codec });
    let open = () => {};
    const gate = new Promise<void>((resolve) => (open = resolve));
    const stalled = [1, 2, 3].flatMap(() => [
      writeArchive(headerFor(rows), runsOf(rows), () => gate, 7 * MB, { codec }),
      read(stored, codec, { member: () => gate }).then((result) => result.summary),
    ]);
    await Promise.all(
      Array.from({ length: 50 }, async (_, at) => {
        const made = await write(blobs([row(noise(at === 0 ? 3 * MB : at * 5000, at), THREAD)]), { codec });
        expect((await read(made.stored, codec)).summary).toEqual(made.summary);
      }),
    );
    open();
    for (const result of await Promise.all(stalled)) expect(result.contentDigest).toBe(summary.contentDigest);
  });

  test("versions that nearly repeat one another take little more than the last", async () => {
    const text = noise(700_000);
    const versions = Array.from({ length: 20 }, (_, at) => row(text.subarray(0, 500_000 + at * 10_000), THREAD));
    // With its 1 MiB window, zstd-codec loses sight of part of the version before.
    const copies = name === "zstd-codec" ? 3 : 1.1;
    expect((await write(blobs(versions), { codec })).stored.length).toBeLessThan(copies * text.length);
  });
});

test("the writer makes what the format describes", async () => {
  expect(sha256(run("zstd", ["-dc"], (await write(SMALL)).stored))).toBe(sha256(tarOf(forge())));
});

test("tar reads the members, which are bounded unless one row is larger", async () => {
  const tar = run("zstd", ["-dc"], (await write(LARGE)).stored);
  const names = [1, 2, 3, 4].map((number) => `checkpoint_blobs/00000${number}.copy`);
  expect(run("tar", ["-tf", "-"], tar).toString()).toBe(["header.json", ...names, "manifest.json\n"].join("\n"));
  const third = run("tar", ["-xOf", "-", "checkpoint_blobs/000003.copy"], tar);
  expect(sha256(third)).toBe(sha256(copyFile(LARGE.checkpoint_blobs.slice(3, 4))));
});

test("a uuid id is matched as 16 bytes", async () => {
  const threadId = "0b9f4a52-6c1e-4d0a-9f3b-7a1c2d3e4f50";
  const rows = blobs([row("x", Buffer.from(threadId.replaceAll("-", ""), "hex"))]);
  const { stored, summary } = await write(rows, { header: headerFor(rows, { threadId }, "uuid") });
  expect((await read(stored)).summary).toEqual(summary);
  await expect(write(rows, { header: headerFor(rows, {}, "uuid") })).rejects.toThrow("another thread");
});

test("the writer takes rows no faster than the sink takes bytes", async () => {
  const bytes = row(noise(MB), THREAD);
  let taken = 0;
  function* runs() {
    for (; taken < 40; taken++) yield* runsOf(blobs([bytes]));
  }
  const full = new Error("full");
  const header = headerFor(blobs(Array(40).fill(bytes)));
  const sink = () => sleep(100).then(() => Promise.reject(full));
  await expect(writeArchive(header, runs(), sink, 40 * MB)).rejects.toBe(full);
  expect(taken).toBeLessThan(12);
});

test.each([
  ["fewer rows", { header: headerFor(SMALL, { rows: perTable(() => 3) }) }],
  ["more rows", { header: headerFor(SMALL, { rows: perTable(() => 1) }) }],
  ["out of order", { runs: runsOf(SMALL).reverse() }],
  ["another thread", { header: headerFor(SMALL, { threadId: "other" }) }],
  ["no valid schema", { header: headerFor(SMALL, { schema: "" }) }],
  ["header.json is over", { header: headerFor(SMALL, { metadata: { big: "x".repeat(4 * MB) } }) }],
])("the writer refuses: %s", async (why, options) => {
  await expect(write(SMALL, options)).rejects.toThrow(why);
});
