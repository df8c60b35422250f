import { join } from "node:path";
import { Readable } from "node:stream";
import fc from "fast-check";
import { expect, it, onTestFinished, vi } from "vitest";
import { MAX_LIST_BYTES, parseThreadList, readThreadList } from "../../src/settings/thread-list.js";
import { folderWith, refusal, savedAs, savedUnreadably } from "./support.js";

const read = (content: string | Buffer) => readThreadList(join(folderWith({ list: content }), "list"));

function standardInput(chunks: Iterable<Buffer>) {
  const spy = vi.spyOn(process, "stdin", "get").mockReturnValue(Readable.from(chunks) as typeof process.stdin);
  onTestFinished(() => spy.mockRestore());
}

it.each(savedAs)("reads a list and a CSV saved with %s", async (_name, save) => {
  expect(await read(save("a\n\nzoë\na\n"))).toEqual(["a", "zoë"]);
  expect(await read(save('Closed chats;;\n\nUser;Thread ID;Cost\nAnn;a;1,5\n;;\nBo;"b;2";2\n'))).toEqual(["a", "b;2"]);
});

it.each(savedUnreadably)("says how to save a list that is in %s", async (_name, save) => {
  expect(await refusal(() => read(save("a\nzoë\n")))).toMatch(/list:\d: the file is not text in UTF-8.*Save it as/);
});

it.each([
  ["thread_id,title\na,\ufffd", ["a"]],
  [" a \n007\nauth0|1\nthread|2\nchat 7\nit's 5\"", ["a", "007", "auth0|1", "thread|2", "chat 7", "it's 5\""]],
  ['"a,b"\n" c "\n"say ""hi"""', ["a,b", " c ", 'say "hi"']],
  ["thread_id\na,b\nc;d", ["a,b", "c;d"]],
  ["id,threadId\n1,a", ["a"]],
  ["id,thread\n1,a", ["a"]],
  ["ID,name\na,thread", ["a"]],
  ["id\na\nid", ["a", "id"]],
  ["sep=;\nx,y;thread_id\n1;a,b", ["a,b"]],
  ["x\tthread_id\ty\n\ta\t\n1\t b", ["a", "b"]],
  ['note,thread_id\n"two\nlines",a', ["a"]],
  ["Threads to archive\nthread_id\na", ["a"]],
  ["thread_id,n\na,1\n\ufeffthread_id,n\nb,2", ["a", "b"]],
  ['thread_id\n="007"', ["007"]],
])("reads %j", async (text, ids) => expect(await read(text)).toEqual(ids));

it.each([
  ["", "lists no thread ids"],
  [" \n\n", "lists no thread ids"],
  ["thread_id,user\n,\n", "lists no thread ids"],
  ["a\nb,c", "list:2: the line could be several columns"],
  ['"a","b"', "several columns"],
  ["conversation;user\na;b", "no header names"],
  ["thread_id,Thread ID\na,b", "columns 1 and 2"],
  ["id,thread_uuid\n1,a", "columns 1 and 2"],
  ["a\nid\nb", "list:2: this looks like a header"],
  ["a,1\nthread_id,n\nz,2", "lines above it could be thread ids"],
  ["Sorted by,thread_id\nthread_id,user\na,ann", "list:2: this looks like another header"],
  ["thread_id,n\n\na,1\n\nb,c,2", "list:5: the row has 3 cells"],
  ["n,thread_id\n1,", "list:2: the row has no thread id"],
  ['a\n\n"b\nc', "list:3: a quote is not closed"],
  ['thread_id\n"a\nb"', "several lines"],
  ["thread_id;n\n1,23E+15;1", "spreadsheet has rounded"],
  ["1.23E+15", "spreadsheet has rounded"],
  ["#N/A", "spreadsheet error"],
  ["“a”", "curly quotes"],
  ["a\u200b", "invisible"],
  [" thread_id\n-----\n a\n(1 row)", "psql"],
  ['["a"]', "JSON"],
  [Buffer.from("a\nzoë", "latin1"), "list:2: the file is not text in UTF-8"],
  [Buffer.from("\ufeffab", "utf16le").subarray(0, 5), "not text in UTF-8, or in UTF-16"],
  [Buffer.from("PK\x03\x04\x14\x00rest"), ".xlsx"],
  ["{\\rtf1\\ansi\n{\\fonttbl\\f0 Helvetica;}\na\\\nb}", "no header names"],
])("refuses %j", async (content, cause) => expect(await refusal(() => read(content))).toContain(cause));

it("names a missing file", async () => {
  expect(await refusal(() => readThreadList(join(folderWith({}), "gone")))).toContain("gone: there is no such file");
});

it("reads standard input", async () => {
  standardInput([Buffer.from("a\nb"), Buffer.from("c\n")]);
  expect(await readThreadList("-")).toEqual(["a", "bc"]);
});

it("stops reading at the size limit", async () => {
  const chunk = Buffer.alloc(MAX_LIST_BYTES / 10, "a");
  standardInput(Array.from({ length: 2000 }, () => chunk));
  expect(await refusal(() => readThreadList("-"))).toContain("standard input is larger than the limit of 50 MB");
});

it("refuses six million ids without parsing them, and does not count blank lines", () => {
  // The first line would be refused too, if it were parsed.
  expect(() => parseThreadList(`a,b\n${"7\n".repeat(6_000_000)}`, "list")).toThrow(
    "list has more than 1,000,000 lines",
  );
  expect(parseThreadList(`a${"\n".repeat(1_100_000)}b`, "list")).toEqual(["a", "b"]);
});

it("returns any ids that were quoted as CSV", () => {
  const id = fc
    .string({ unit: fc.constantFrom(...'ab0é,;"\t |\\😀'), minLength: 1 })
    .filter((text) => text.trim() !== "");
  const roundTrip = fc.property(fc.array(id, { minLength: 1 }), fc.constantFrom(",", ";", "\t"), (ids, separator) => {
    const quoted = ids.map((text) => `"${text.replaceAll('"', '""')}"`);
    const table = [`n${separator}thread_id`, ...quoted.map((cell, n) => `${n}${separator}${cell}`)];
    expect(parseThreadList(table.join("\n"), "list")).toEqual([...new Set(ids)]);
    expect(parseThreadList(quoted.join("\n"), "list")).toEqual([...new Set(ids)]);
  });
  fc.assert(roundTrip, { seed: 1, numRuns: 500 });
});
