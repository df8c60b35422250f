import { ExtData, encode } from "@msgpack/msgpack";
import fc from "fast-check";
import { beforeAll, expect, test } from "vitest";
import { timeOfCheckpointId } from "../../src/checkpoints/lineage.js";
import { newestValues } from "../../src/core/labels.js";
import { addLabels } from "../../src/policy/labels.js";
import { emptyTables, idAt, LATER, NOON, rowWriter } from "./surveying.js";

const CALLER = "00000000-0000-0000-0000-000000000000";
const EARLIER = "2026-02-01T12:00:00.000Z";

let tables: Awaited<ReturnType<typeof emptyTables>>;
let add: ReturnType<typeof rowWriter>;
beforeAll(async () => {
  tables = await emptyTables();
  add = rowWriter(tables);
});

const factsOf = async (id: string) => (await tables.survey([id]))[0];
const pythonSet = (...items: string[]) => new ExtData(0, encode(["builtins", "set", items]));
const encrypted = (value: unknown) => Buffer.alloc(32 + encode(value).length);

test("reads the time in a UUIDv6 and in no other id", () => {
  expect(timeOfCheckpointId("1EC9414C-232A-6B00-B3C8-9F6BDECED846")).toEqual(new Date("2022-02-22T19:22:22Z"));
  expect(timeOfCheckpointId("919108f7-52d1-4320-9bac-f847db4148a8")).toBeNull();
  expect(timeOfCheckpointId("")).toBeNull();
  fc.assert(
    fc.property(fc.integer({ min: 0, max: 4e12 }), (time) => Number(timeOfCheckpointId(idAt(time))) === time),
    { seed: 1 },
  );
});

test.each([
  ["a full join", "stopped", "join:a+b:c", "msgpack", encode(pythonSet("b", "a"))],
  ["half a join", "finished", "join:a+b:c", "msgpack", encode([pythonSet("b"), false])],
  ["a join kept as a Set", "stopped", "join:a+b:c", "json", '{"lc":2,"id":["Set"],"args":[["a","b"]]}'],
  ["a join of another shape", "unknown", "join:a+b:c", "json", '{"a":1}'],
  ["a broken join", "unknown", "join:a+b:c", "msgpack", Buffer.from("ddffffffff", "hex")],
  ["a pickled join", "unknown", "join:a+b:c", "pickle", "x"],
  ["an encrypted empty join", "finished", "join:a+b:c", "msgpack+aes", encrypted(pythonSet())],
  ["an encrypted full join", "unknown", "join:a+b:c", "msgpack+aes", encrypted(pythonSet("a", "b"))],
  ["no sends, encrypted", "finished", "__pregel_tasks", "msgpack+aes", encrypted([])],
  ["a send, encrypted", "unknown", "__pregel_tasks", "msgpack+aes", encrypted([["w", 1]])],
  ["no sends, as a pair", "finished", "__pregel_tasks", "json", "[[],[]]"],
  ["a large send", "stopped", "__pregel_tasks", "json", JSON.stringify([{ node: "w", args: "x".repeat(9000) }])],
  ["an encrypted branch", "stopped", "branch:to:a", "null+aes", Buffer.alloc(32)],
])("%s: %s", async (id, state, channel, type, blob) => {
  await add.checkpoint(id, { channel_versions: { [channel]: 1 } });
  await add.blob(id, channel, type, blob);
  expect((await factsOf(id)).state).toBe(state);
});

const branch = { channel_versions: { "branch:to:a": 1 } };

test.each([
  ["a missing trigger blob", "unknown", branch],
  ["a trigger that Python emptied", "finished", { ...branch, channel_values: {} }],
  ["an inline trigger", "stopped", { ...branch, channel_values: { "branch:to:a": null } }],
  ["an updated trigger with no value", "unknown", { ...branch, channel_values: {}, updated_channels: ["branch:to:a"] }],
  ["a missing join blob", "unknown", { channel_versions: { "join:a+b:c": 1 }, channel_values: {} }],
  [
    "a state key named as a node",
    "finished",
    {
      channel_versions: { "branch:to:a": 2, a: 2 },
      versions_seen: { a: { "branch:to:a": 1 } },
      channel_values: { a: 1 },
    },
  ],
  ["inline sends", "stopped", { v: 1, pending_sends: [{ node: "w" }] }],
  ["an input that no node took", "stopped", { versions_seen: { __input__: {} } }],
  ["channels wired by hand", "unknown", { versions_seen: { node: { inbox: 1 } } }],
  ["a future format", "unknown", { v: 5 }],
  ["a malformed ts", "unknown", { ts: "2026-13-45T00:00:00Z" }],
  ["versions in a list", "unknown", { channel_versions: [] }],
])("%s: %s", async (id, state, changes) => {
  await add.checkpoint(id, changes);
  expect(await factsOf(id)).toMatchObject({ state, lastActivity: new Date(NOON) });
});

test.each([
  ["a step whose checkpoint has not landed", "stopped", NOON, [["messages", {}]]],
  ["a write ahead of its checkpoint", "stopped", LATER, [["messages", { id: idAt(LATER) }]]],
  ["a question ahead of its checkpoint", "waiting", LATER, [["__interrupt__", { id: idAt(LATER) }]]],
  ["a subgraph that writes after the head", "unknown", LATER, [["messages", { id: idAt(LATER), ns: "sub" }]]],
  ["an old question", "finished", NOON, [["__interrupt__", { id: idAt(EARLIER) }]]],
  ["an old question in a subgraph", "finished", NOON, [["__interrupt__", { id: idAt(EARLIER), ns: "sub" }]]],
  ["the caller's goto", "stopped", NOON, [["branch:to:a", { task: CALLER }]]],
  ["the caller's answer", "finished", NOON, [["__resume__", { task: CALLER }]]],
  [
    "a question on retrying a task that wrote and failed",
    "waiting",
    NOON,
    ["messages", "__error__", "__interrupt__"].map((channel, idx) => [channel, { idx }]),
  ],
])("%s: %s", async (id, state, time, writes) => {
  await add.checkpoint(id);
  for (const [channel, place] of writes) await add.write(id, channel, place);
  expect(await factsOf(id)).toMatchObject({ state, lastActivity: new Date(time) });
});

test("a thread with no root checkpoint is unknown, and takes its time from any row that has one", async () => {
  await add.blob("blobs only", "messages", "json", "[]");
  await add.write("writes only", "messages", { id: idAt(LATER) });
  await add.checkpoint("subgraph only", {}, { ns: "sub" });
  expect(await tables.survey(["writes only", "blobs only", "none", "subgraph only"])).toMatchObject([
    { state: "unknown", headCheckpointId: null, firstActivity: new Date(LATER), lastActivity: new Date(LATER) },
    { state: "unknown", headCheckpointId: null, firstActivity: null, lastActivity: null },
    { state: "unknown", headCheckpointId: null, lastActivity: new Date(NOON) },
  ]);
});

test("the later of the id's time and ts is the last activity", async () => {
  await add.checkpoint("ts later", { ts: "2026-03-02T17:30:00.000123+05:30" });
  await add.checkpoint("id later", { ts: EARLIER });
  expect(await tables.survey(["ts later", "id later"])).toMatchObject([
    { state: "finished", lastActivity: new Date(LATER) },
    { state: "finished", lastActivity: new Date(NOON) },
  ]);
});

test("ids with no time fall back to ts, and a head that is not the newest is unknown", async () => {
  await add.checkpoint("ordered", { ts: EARLIER }, { id: "a" });
  await add.checkpoint("ordered", { ts: "2026-03-01T12:00:00" }, { id: "b" });
  await add.checkpoint("random", { ts: LATER }, { id: "a" });
  await add.checkpoint("random", {}, { id: "b" });
  expect(await tables.survey(["ordered", "random"])).toMatchObject([
    { state: "finished", firstActivity: new Date(EARLIER), lastActivity: new Date(NOON) },
    { state: "unknown", lastActivity: new Date(LATER), headCheckpointId: "b" },
  ]);
});

test("labels come from every checkpoint and namespace, and the newest value from the root", async () => {
  const odd = "it's $1";
  await add.checkpoint("meta", {}, { id: idAt(EARLIER), metadata: { tenant: "old", plan: "old", [odd]: 1.5 } });
  await add.checkpoint("meta", {}, { metadata: { tenant: "acme", plan: "free" } });
  await add.checkpoint("meta", {}, { id: idAt(LATER), metadata: { plan: "paid", tenant: null } });
  await add.checkpoint("meta", {}, { id: idAt(LATER), ns: "sub", metadata: { tenant: "sub", absent: "sub" } });
  const found = await tables.labels("meta", ["tenant", "plan", odd, "absent"]);
  expect(newestValues(found)).toEqual({ tenant: "acme", plan: "paid", [odd]: "1.5" });
  expect(addLabels(undefined, found, ["tenant", "plan", odd, "absent", "none"]).labels).toEqual({
    tenant: ["old", "acme", "sub"],
    plan: ["old", "free", "paid"],
    [odd]: ["1.5"],
    absent: ["sub"],
    none: [],
  });
});

test("no JSON in a checkpoint fails its page", async () => {
  const json = fc.jsonValue({ maxDepth: 2 });
  const map = fc.oneof(json, fc.dictionary(fc.constantFrom("a", "branch:to:a", "join:a+b:c", "__start__"), json));
  const fields = { ts: json, channel_values: map, updated_channels: json, pending_sends: json };
  const body = fc.record({
    v: fc.oneof(fc.constantFrom(1, 4), json),
    channel_versions: map,
    versions_seen: map,
    ...fields,
  });
  const bodies = fc.sample(fc.oneof(json, body, body), { seed: 2, numRuns: 500 }).map((value) => JSON.stringify(value));
  await tables.query(
    `insert into checkpoints (thread_id, checkpoint_id, checkpoint, metadata)
     select 'odd ' || n, $2, body, body from unnest($1::jsonb[]) with ordinality t(body, n)`,
    [bodies, idAt(NOON)],
  );
  const ids = bodies.map((_, at) => `odd ${at + 1}`);
  expect((await tables.survey(ids)).map(({ state }) => state)).toEqual(ids.map(() => "unknown"));
  await tables.query(
    `update checkpoints set checkpoint = checkpoint || jsonb_build_object('ts', $1::text) where thread_id like 'odd %'`,
    [NOON],
  );
  expect(await tables.survey(ids)).toHaveLength(ids.length);
});
