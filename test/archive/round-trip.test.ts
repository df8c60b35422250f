import { randomBytes } from "node:crypto";
import fc from "fast-check";
import pg from "pg";
import { expect, test } from "vitest";
import { archive, restore } from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { beforeEachQuery, connect } from "../support/interference.js";
import { eachBatch } from "../support/internals.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { startStoreProxy } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";

const text = fc.oneof(
  fc.string({ unit: "binary", maxLength: 12 }).map((value) => value.replaceAll("\0", "")),
  fc.constantFrom("", "'", "\\", "a", "A", "{a,b}", "NULL", "../..", "10", "2", "é", "e\u0301", "\n"),
);
const json = fc.oneof(
  fc.json({ maxDepth: 2 }).filter((value) => !value.includes("\\u0000")),
  fc.constantFrom("1.0", "1e400", '{"v":4,"ts":"never","channel_versions":7}', "[123456789012345678901234567890]"),
);
const VALUES = {
  text,
  uuid: fc.uuid(),
  jsonb: json,
  int: fc.integer(),
  bytea: fc.uint8Array({ maxLength: 3000 }).map((bytes) => Buffer.from(bytes)),
  timestamptz: fc.constantFrom("infinity", "2026-03-01 02:30:00.123456+05:30", "0044-03-15 BC"),
  numeric: fc.constantFrom("NaN", "1.500", "-0.000000000000000000001"),
  "text[]": fc.array(text, { maxLength: 3 }),
};

const layouts = fc.record({
  shallow: fc.boolean(),
  taskPath: fc.boolean(),
  idType: fc.constantFrom("text", "text", "uuid"),
  added: fc.subarray(["timestamptz", "numeric", "text[]", "bytea"]),
  reversed: fc.boolean(),
});

/** Each table's columns as [name, type, is part of the key]. */
function tablesOf({ shallow, taskPath, idType, added, reversed }) {
  const full = (...columns) => (shallow ? [] : columns);
  const shared = [
    ["thread_id", idType, true],
    ["checkpoint_ns", "text", true],
    ...added.map((type) => [`Added "${type}"`, type]),
  ];
  const own = {
    checkpoints: [
      ...full(["checkpoint_id", idType, true], ["parent_checkpoint_id", idType]),
      ["type", "text"],
      ["checkpoint", "jsonb"],
      ["metadata", "jsonb"],
    ],
    checkpoint_blobs: [
      ["channel", "text", true],
      ...full(["version", "text", true]),
      ["type", "text"],
      ["blob", "bytea"],
    ],
    checkpoint_writes: [
      ...[
        ["checkpoint_id", idType, true],
        ["task_id", idType, true],
        ["idx", "int", true],
      ],
      ...[["channel", "text"], ["type", "text"], ["blob", "bytea"], ...(taskPath ? [["task_path", "text"]] : [])],
    ],
  };
  return Object.entries(own).map(([name, columns]) => ({
    name,
    columns: reversed ? [...shared, ...columns].reverse() : [...shared, ...columns],
  }));
}

const databases = layouts.chain((layout) =>
  fc.uniqueArray(VALUES[layout.idType], { minLength: 1, maxLength: 4 }).chain((ids) => {
    const value = ([name, type, key]) =>
      name === "thread_id" ? fc.constantFrom(...ids) : key ? VALUES[type] : fc.option(VALUES[type]);
    const filled = tablesOf(layout).map((table) =>
      fc.array(fc.tuple(...table.columns.map(value)), { maxLength: 8 }).map((rows) => ({ ...table, rows })),
    );
    return fc.tuple(...filled);
  }),
);

test("any rows, of any layout, come back exactly: in place, and into new tables", async () => {
  const db = await createDatabase();
  const owner = await connect(db.ownerUrl);
  const context = testContext(db, { limits: { batchThreads: 3 } });
  let count = 0;
  const property = fc.asyncProperty(databases, async (tables) => {
    const schema = `s${count++}`;
    await owner.query(`create schema ${schema}`);
    for (const { name, columns, rows } of tables) {
      const definitions = columns.map(([column, type]) => `${pg.escapeIdentifier(column)} ${type}`);
      const key = columns.filter((column) => column[2]).map(([column]) => column);
      await owner.query(`create table ${schema}.${name} (${definitions}, primary key (${key}))`);
      const insert = `insert into ${schema}.${name} values (${columns.map((_, at) => `$${at + 1}`)}) on conflict do nothing`;
      for (const row of rows) await owner.query(insert, row);
    }
    const before = await dumpRows(db, schema);
    const report = await archive(context, { ...EVERYTHING, schemas: [schema] });
    expect(report).toMatchObject({ failures: [], skips: [], error: null, rows: Object.values(before).flat().length });
    expect(Object.values(await dumpRows(db, schema)).flat()).toEqual([]);
    if (report.archived === 0) return;
    for (const toSchema of [`${schema}_copy`, schema]) {
      expect(await restore(context, { schema, all: true, toSchema })).toMatchObject({
        restored: report.archived,
        failures: [],
      });
      expect(await dumpRows(db, toSchema)).toEqual(before);
    }
  });
  await fc.assert(property, { seed: 20261225, numRuns: Number(process.env.ROUND_TRIPS ?? 25), endOnFailure: true });
}, 600_000);

const DIGESTS = "select thread_id, channel, version, md5(blob) from checkpoint_blobs order by 1, 2, 3";

test.skipIf(!hasServer("seaweedfs"))("a large thread goes alone, as a multipart upload of equal parts", async () => {
  const { db } = await databaseWith("a", "large", "z");
  const insert = "insert into checkpoint_blobs values ('large', '', 'file', $1, 'bytes', $2)";
  for (let version = 0; version < 5; version++)
    await db.query(insert, [version, randomBytes(version === 2 ? 9e6 : 3e6)]);
  const before = await db.query(DIGESTS);
  const target = s3Target();
  const parts: number[] = [];
  const proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL, (request) => {
    if (request.operation === "UploadPart") parts.push(Number(request.headers["content-length"]));
  });
  const context = testContext(
    db,
    { limits: { batchBytes: "8MB" }, store: target.url },
    { ...target.env, AWS_ENDPOINT_URL: proxy.url },
  );
  const batches: string[][] = [];
  const noting = eachBatch(context, (run, { threadIds }) => batches.push(threadIds) && run());

  expect(await archive(context, EVERYTHING, noting)).toMatchObject({ archived: 3 });
  expect(batches).toEqual([["a"], ["large"], ["z"]]);
  parts.sort((a, b) => b - a);
  expect(parts.length).toBeGreaterThan(2);
  expect(new Set(parts.slice(0, -1)).size).toBe(1);
  await restore(context, { all: true });
  expect(await db.query(DIGESTS)).toEqual(before);
  await proxy.close();
});

test("a batch that is far larger than its estimate is streamed a thread at a time", async () => {
  const { db } = await databaseWith("a", "b");
  await db.query("update checkpoints set metadata = metadata || jsonb_build_object('padding', repeat('x', 500000))");
  const before = await dumpRows(db);
  const context = testContext(db, { limits: { batchBytes: "200KB" } });
  const uploadsPlanned: number[] = [];
  beforeEachQuery(context, STATEMENT.recordIntents, ([keys]) => uploadsPlanned.push(keys.length));
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2, failures: [] });
  expect(uploadsPlanned).toEqual([2, 1, 1]);
  await restore(context, { all: true });
  expect(await dumpRows(db)).toEqual(before);
});
