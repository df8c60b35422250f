import { expect, test } from "vitest";
import { archive, type DrillReport, drill, show } from "../../src/index.js";
import { miscountCheckpoints, threadRecords } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { expectedThreads, loadCorpus } from "../support/corpus.js";
import { damageRecorded } from "../support/internals.js";
import { entriesOf } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows, type TestDatabase } from "../support/postgres.js";

const COPY = { ...EVERYTHING, mode: "copy" } as const;

async function copied(...threadIds: string[]) {
  const { db, agent } = await databaseWith(...threadIds);
  const context = testContext(db);
  await archive(context, COPY);
  return { db, agent, context };
}

const verdicts = ({ threads }: DrillReport) => Object.fromEntries(threads.map((t) => [t.threadId, t.verdict]));

function traces(db: TestDatabase) {
  return Promise.all([dumpRows(db), threadRecords(db), db.admin("select nspname from pg_namespace order by 1")]);
}

test.each(["python", "python-shallow"] as const)(
  "a sample of %s is identical, and leaves only journal entries",
  async (name) => {
    const db = await loadCorpus(name);
    const threads = expectedThreads(name)
      .filter(({ schema }, at) => schema === "public" && at % 4 === 0)
      .slice(0, 12);
    const context = testContext(db);
    const { rows } = await archive(context, { ...COPY, threadIds: threads.map((thread) => thread.thread_id) });
    const before = await traces(db);
    expect(await drill(context)).toMatchObject({ passed: true, identical: threads.length, matchedRows: rows });
    expect(await traces(db)).toEqual(before);
    expect(await entriesOf(context, "drill")).toHaveLength(threads.length);
  },
);

test("what the runtime and coldthread do after the copy is no failure", async () => {
  const { db, agent, saver } = await databaseWith("still", "talked", "restarted", "deleted", "trimmed", "retried");
  await agent.say("answered", "a refund");
  agent.hooks.draft = () => Promise.reject(new Error("first"));
  await agent.say("retried", "again").catch(() => {});
  const context = testContext(db);
  await archive(context, COPY);
  agent.hooks.draft = () => Promise.reject(new Error("second"));
  await agent.graph.invoke(null, agent.config("retried")).catch(() => {});
  agent.hooks.draft = undefined;
  await agent.say("talked", "more");
  await agent.answer("answered", "yes");
  for (const id of ["restarted", "deleted"]) await saver.deleteThread(id);
  await agent.say("restarted", "a new conversation");
  await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["trimmed"] });

  const report = await drill(context);
  const moved = { talked: "movedOn", answered: "movedOn", restarted: "movedOn", retried: "movedOn" };
  expect(verdicts(report)).toEqual({ still: "identical", deleted: "countsOnly", ...moved });
  expect(report.passed).toBe(true);
  expect(verdicts(await drill(context, { threadIds: ["trimmed"] }))).toEqual({ trimmed: "movedOn" });
  await db.query("alter table checkpoints add column tenant text");
  expect((await drill(context, { threadIds: ["still"] })).threads[0]?.detail).toContain("checkpoints.tenant");
});

test("an edited, extra or lacking row is a difference, even in a thread that has moved on", async () => {
  const { db, agent } = await databaseWith(
    "blob",
    "metadata",
    "extra",
    "lacks-write",
    "lacks-blob",
    "lacks-checkpoint",
  );
  const first = "checkpoint_id in (select checkpoint_id from checkpoints where parent_checkpoint_id is null)";
  const hidden = {
    checkpoint_writes: `thread_id = 'lacks-write' and ${first}`,
    checkpoint_blobs: "thread_id = 'lacks-blob' and channel = 'notes'",
    checkpoints: `thread_id = 'lacks-checkpoint' and ${first}`,
  };
  for (const [table, rows] of Object.entries(hidden)) {
    await db.query(
      `create table hid_${table} as select * from ${table} where ${rows}; delete from ${table} where ${rows}`,
    );
  }
  const context = testContext(db);
  await archive(context, COPY);
  for (const table of Object.keys(hidden)) await db.query(`insert into ${table} table hid_${table}`);
  for (const id of ["metadata", "lacks-checkpoint"]) await agent.say(id, "more");
  await db.query(`update checkpoint_blobs set blob = null where thread_id = 'blob' and channel = 'notes';
    update checkpoints set metadata = metadata || '{"x": 1}' where thread_id = 'metadata' and ${first};
    delete from checkpoint_writes where thread_id = 'extra'`);

  const report = await drill(context);
  expect(report).toMatchObject({ passed: false, different: 6 });
  expect(report.threads[0]?.detail).toBe("checkpoint_blobs: 1 row with another blob");
});

test("a damaged archive or a wrong count fails its thread alone, and leaves only the mark", async () => {
  const { db, context } = await copied("a", "b", "c");
  const { key } = await show(context, "a");
  RUINS["a flipped byte"](pathOf(context, key));
  await miscountCheckpoints(db, "b");
  const [rows, records, schemas] = await traces(db);
  expect(verdicts(await drill(context))).toEqual({ a: "damaged", b: "different", c: "identical" });
  await damageRecorded(context);
  const marked = expect.stringMatching(/The archive is damaged/);
  expect(await traces(db)).toEqual([rows, records.map((row) => (row.includes(key) ? marked : row)), schemas]);
});

test("it samples, falls back to archived threads, and never passes on nothing", async () => {
  const { db } = await databaseWith("a", "b", "c");
  const context = testContext(db);
  const nothing = { exitCode: 3, hint: expect.stringContaining("--keep-rows") };
  await expect(drill(context)).rejects.toMatchObject(nothing);
  await archive(context);
  await expect(drill(context)).rejects.toMatchObject(nothing);
  await archive(context, EVERYTHING);
  await expect(drill(context, { threadIds: ["a", "typo"] })).rejects.toThrow(/"typo" has no archive/);
  expect(await drill(context, { sample: { share: 0.05 } })).toMatchObject({ population: 3, countsOnly: 1 });
  expect(await drill(context, { sample: { count: 2 } })).toMatchObject({ countsOnly: 2, passed: true });
  const stop = new AbortController();
  const stopped = await drill(context, {}, { signal: stop.signal, onProgress: () => stop.abort() });
  expect(stopped).toMatchObject({ drilled: 1, passed: false });
  await db.admin(`revoke create on database ${db.name} from archiver`);
  await expect(drill(context)).rejects.toMatchObject({ hint: expect.stringContaining("GRANT CREATE") });
});
