import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";
import { expect, test } from "vitest";
import { TABLE_NAMES } from "../../src/checkpoints/layout.js";
import { CORPUS_NAMES, type ExpectedThread, expectedThreads, loadCorpus } from "../support/corpus.js";
import { createDatabase, otherCollation } from "../support/postgres.js";
import { readersOf } from "./surveying.js";

const STATES = {
  finished: "finished",
  waiting_dynamic: "waiting",
  waiting_static: "stopped",
  failed: "failed",
  unfinished: "stopped",
  pending_after_update: "stopped",
  no_checkpoint: "unknown",
};

function stateOf({ status, tasks }: ExpectedThread) {
  const asksToo = status === "failed" && tasks.some((task) => task.interrupts.length > 0);
  return asksToo ? "waiting" : STATES[status];
}

async function expectAgreement(readers: ReturnType<typeof readersOf>, threads: ExpectedThread[]) {
  const ids = threads.map((thread) => thread.thread_id);
  expect((await readers.pages({ pageSize: 7 })).flat().sort()).toEqual(ids.toSorted());
  const facts = await readers.survey(["absent", "nul\0", ...ids]);
  const sizes = await readers.measure(ids);
  expect(facts.map((thread) => thread.threadId)).toEqual(ids);
  for (const [at, thread] of threads.entries()) {
    const { state, headCheckpointId, firstActivity, lastActivity } = facts[at];
    expect({ state, headCheckpointId, rows: sizes.get(thread.thread_id)?.rows }, thread.scenario).toEqual({
      state: stateOf(thread),
      headCheckpointId: thread.head_checkpoint_id,
      rows: thread.rows,
    });
    expect(Number(firstActivity)).toBeLessThanOrEqual(Number(lastActivity));
    if (!thread.newest_ts) continue;
    const lead = Number(lastActivity) - Date.parse(thread.newest_ts);
    expect(lead, thread.scenario).toBeGreaterThanOrEqual(0);
    expect(lead, thread.scenario).toBeLessThan(100);
  }
}

test.each(CORPUS_NAMES)("agrees with the runtime on every thread of %s", async (name) => {
  const database = await loadCorpus(name);
  const threads = expectedThreads(name);
  for (const schema of new Set(threads.map((thread) => thread.schema))) {
    const ofSchema = threads.filter((thread) => thread.schema === schema);
    await expectAgreement(readersOf(database, schema), ofSchema);
  }
});

const each = (statement: (table: string) => string) => TABLE_NAMES.map(statement).join(";");
const toUuid = (table: string, ...columns: string[]) =>
  `alter table ${table} ${columns.map((column) => `alter ${column} type uuid using ${column}::uuid`).join(", ")};`;
const UUID_IDS = `${each((table) => `update ${table} set thread_id = md5(thread_id)::uuid`)};`;
const uuidOf = (id: string) =>
  createHash("md5")
    .update(id)
    .digest("hex")
    .replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");

const CHANGES = {
  "uuid columns":
    UUID_IDS +
    toUuid("checkpoints", "thread_id", "checkpoint_id", "parent_checkpoint_id") +
    toUuid("checkpoint_blobs", "thread_id") +
    toUuid("checkpoint_writes", "thread_id", "checkpoint_id", "task_id"),
  "uuid columns in one table only": UUID_IDS + toUuid("checkpoint_writes", "thread_id", "checkpoint_id"),
  "added columns": each(
    (table) => `alter table ${table} add created_at timestamptz default now(), add id serial, add "a ""name" text`,
  ),
  "varchar ids under ICU": each((table) => `alter table ${table} alter thread_id type varchar collate "en-x-icu"`),
  "a collation for each table": `
    alter table checkpoints alter thread_id type text collate "en-x-icu", alter checkpoint_id type text collate "en-x-icu";
    alter table checkpoint_writes alter thread_id type text collate "C", alter checkpoint_id type text collate "C"`,
  partitions: each(
    (table) => `alter table ${table} rename to old_${table};
      create table ${table} (like old_${table} including all) partition by hash (thread_id);
      create table ${table}_0 partition of ${table} for values with (modulus 2, remainder 0);
      create table ${table}_1 partition of ${table} for values with (modulus 2, remainder 1);
      insert into ${table} select * from old_${table}`,
  ),
};

test.each(Object.entries(CHANGES))("gives the same answers with %s", async (change, statements) => {
  const database = await loadCorpus("js-legacy");
  await database.query(statements.replaceAll("en-x-icu", await otherCollation(database)));
  const threads = expectedThreads("js-legacy")
    .filter(({ schema }) => schema === "public")
    .map((thread) => (change.startsWith("uuid") ? { ...thread, thread_id: uuidOf(thread.thread_id) } : thread));
  await expectAgreement(readersOf(database), threads);
});

// The dump was written by the runtimes named in its thread ids, with saver 0.0.5.
test("reads the triggers of early JS runtimes, and says unknown where they do not tell", async () => {
  const database = await createDatabase();
  await database.query(gunzipSync(readFileSync(new URL("early-runtimes.sql.gz", import.meta.url))).toString());
  const expected = {};
  for (const version of ["0.2.40", "0.2.63", "0.3.12"]) {
    const unlessEarly = (state: string) => (version.startsWith("0.2") ? "unknown" : state);
    const states = {
      asked: "waiting",
      threw: "failed",
      "before first": "stopped",
      "before branch": "stopped",
      "before send": "stopped",
      "second turn": "stopped",
      "finished loop": "finished",
      "before second": unlessEarly("stopped"),
      "after tools": unlessEarly("stopped"),
      "finished line": unlessEarly("finished"),
      "finished send": unlessEarly("finished"),
    };
    for (const [name, state] of Object.entries(states)) expected[`${version} ${name}`] = state;
  }
  expect(await readersOf(database).states()).toEqual(expected);
});
