import { beforeAll, expect, test } from "vitest";
import { UsageError } from "../../src/index.js";
import { emptyTables, LATER, NOON, rowWriter } from "./surveying.js";

const UUID = "919108f7-52d1-4320-9bac-f847db4148a8";
const IDS = ["42", "042", "99999999999999999999", "chat", UUID];
const TABLE = {
  name: "My threads",
  id: "Key",
  status: "status",
  updatedAt: "at",
  states: { closed: "finished", asking: "waiting" },
  unlisted: "keep",
};

let tables: Awaited<ReturnType<typeof emptyTables>>;
beforeAll(async () => {
  tables = await emptyTables();
  for (const id of IDS) await rowWriter(tables).checkpoint(id);
  await tables.query("create type mood as enum ('closed', 'asking', 'odd'); create domain thread_key as uuid");
});

async function listings(idType: string, timeType: string, rows: string, changes = {}) {
  await tables.query(`drop table if exists "My threads";
    create table "My threads" ("Key" ${idType}, status mood, at ${timeType}); insert into "My threads" values ${rows}`);
  const facts = await tables.survey(IDS, { table: { ...TABLE, ...changes } });
  return Object.fromEntries(facts.filter(({ listed }) => listed !== null).map((f) => [f.threadId, f.listed]));
}

test.each([
  ["text", "chat"],
  ["varchar(4)", "chat"],
  ["uuid", UUID],
  ["thread_key", UUID],
  ["smallint", "42"],
  ["bigint", "42"],
])("finds a thread by a %s id, and no other", async (type, id) => {
  expect(await listings(type, "timestamptz", `('${id}', 'closed', '${NOON}')`)).toEqual({
    [id]: { status: "closed", updatedAt: new Date(NOON) },
  });
});

test.each([
  ["timestamp", "2026-03-01 00:00", NOON],
  ["date", "2026-02-28", NOON],
  ["integer", Date.parse(NOON) / 1000, NOON],
  ["bigint", Date.parse(NOON), NOON],
  ["numeric", Date.parse(NOON) * 1000, NOON],
  ["float8", Date.parse(NOON) * 1e6, NOON],
  ["float8", "NaN", "9999-12-31T23:59:59.999Z"],
  ["timestamptz", "infinity", "9999-12-31T23:59:59.999Z"],
])("reads the %s %s as the latest time that it could mean", async (type, value, time) => {
  expect((await listings("text", type, `('chat', 'closed', '${value}')`)).chat.updatedAt).toEqual(new Date(time));
});

test("of several rows, takes the latest time and the status that keeps the thread longest", async () => {
  const rows = `('chat', 'closed', '${LATER}'), ('chat', 'asking', '${NOON}'), ('chat', 'closed', null),
    ('42', 'odd', null), ('42', 'asking', null)`;
  expect(await listings("text", "timestamptz", rows)).toEqual({
    chat: { status: "asking", updatedAt: new Date(LATER) },
    42: { status: "odd", updatedAt: null },
  });
});

test("status and time are optional, and so is the table", async () => {
  expect(await listings("text", "text", "('chat', 'odd', 'x')", { status: undefined, updatedAt: undefined })).toEqual({
    chat: { status: null, updatedAt: null },
  });
  expect((await tables.survey(["chat"]))[0]).not.toHaveProperty("listed");
});

test.each([
  [{ name: "my threads" }, /^policy.table.name: .* does not exist/],
  [{ schema: "app" }, /^policy.table.name: the table "app"/],
  [{ id: "key" }, /^policy.table.id: .* has no column "key"/],
  [{ id: "status" }, /^policy.table.id: .* has the type mood/],
  [{ status: "constructor" }, /^policy.table.status: .* has no column/],
  [{ updatedAt: "when" }, /^policy.table.updatedAt: .* has no column/],
  [{ updatedAt: "Key" }, /^policy.table.updatedAt: .* has the type text/],
])("names the setting that is wrong in %o", async (changes, message) => {
  const attempt = listings("text", "timestamptz", "('chat', null, null)", changes);
  await expect(attempt).rejects.toThrow(UsageError);
  await expect(attempt).rejects.toThrow(message);
});
