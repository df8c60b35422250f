import fc from "fast-check";
import { expect, test } from "vitest";
import { fieldOf, fieldsOf, splitRows } from "../../src/db/copy.js";
import { copyFile, row, stream } from "./build.js";

async function split(chunks: AsyncIterable<Uint8Array>) {
  const all = [];
  for await (const rows of splitRows(chunks)) all.push(...rows);
  return all;
}

test("any rows come back from any chunking", async () => {
  const field = fc.option(fc.uint8Array({ maxLength: 40 }).map((bytes) => Buffer.from(bytes)));
  const tables = fc.array(fc.array(field, { minLength: 1, maxLength: 5 }));
  const property = fc.asyncProperty(tables, fc.integer({ min: 1, max: 90 }), async (table, size) => {
    const sent = table.map((fields) => row(...fields));
    const rows = await split(stream(copyFile(sent), size));
    expect(rows.map((it) => [Buffer.concat(it.pieces), it.bytes])).toEqual(sent.map((it) => [it, it.length]));
    expect(rows.map(fieldsOf)).toEqual(table);
    expect(rows.map((it, at) => table[at]?.map((_, index) => fieldOf(it, index)))).toEqual(table);
  });
  await fc.assert(property, { seed: 1 });
});

test("rows are views of the chunks", async () => {
  const file = copyFile([row(Buffer.alloc(200_000))]);
  const [only] = await split(stream(file));
  expect(only?.pieces.map((piece) => piece.buffer === file.buffer)).toEqual([true, true, true, true]);
  expect(() => only && fieldOf(only, 1)).toThrow("no field 1");
});

test("a file that is cut anywhere, goes on, or is not COPY is refused", async () => {
  const file = copyFile([row("a", null), row("b", "")]);
  for (let size = 0; size < file.length; size++) {
    await expect(split(stream(file.subarray(0, size)))).rejects.toThrow("ends before its trailer");
  }
  await expect(split(stream(Buffer.concat([file, Buffer.alloc(1)])))).rejects.toThrow("after its trailer");
  await expect(split(stream(file.subarray(1)))).rejects.toThrow("signature");
  await expect(split(stream(copyFile([Buffer.from("0001fffffffe", "hex")])))).rejects.toThrow("negative");
});
