import { parse } from "csv-parse/sync";
import { expect, test } from "vitest";
import { AttachedCsv, csvRow, MAX_ATTACHED_BYTES } from "../../src/compliance/report-files.js";

test("a CSV that is too large for the page is left out whole", () => {
  const attached = new AttachedCsv();
  const line = { section: "read", at: "2026-01-02T03:04:05Z", details: "x".repeat(MAX_ATTACHED_BYTES / 20) };
  for (let added = 0; added < 21; added++) attached.add(line);
  expect(attached.text).toBeNull();
});

test.each([
  ["=HYPERLINK(1)", "'=HYPERLINK(1)"],
  ["+1", "'+1"],
  ["-1", "'-1"],
  ["@x", "'@x"],
  ["  =1", "'  =1"],
  ["\t=1", "\\t=1"],
  ["＝1", "'＝1"],
  ['a;"=1', `a;'"=1`],
  ["a\r\n=1", "a\\r\\n=1"],
  ["007", "'007"],
  ["1e5", "'1e5"],
  ["'x", "''x"],
  ['1f0c-2a, "b"', '1f0c-2a, "b"'],
])("the CSV keeps %j as text", (text, cell) => {
  const line = { section: "read", at: "2026-01-02T03:04:05.6Z", action: "replay", digest: null, entry: 1 } as const;
  const [row] = parse(csvRow({ ...line, schema: text, threadId: text, actor: text, case: text, details: text }));
  expect(row).toEqual(["read", "2026-01-02 03:04:05", "replay", ...Array(5).fill(cell), "1", ""]);
});
