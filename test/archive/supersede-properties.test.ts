import { Command } from "@langchain/langgraph";
import fc from "fast-check";
import { expect, test } from "vitest";
import { archive, extend, replay, restore, verify } from "../../src/index.js";
import { DAY, EVERYTHING, testContext } from "../support/coldthread.js";
import { rebuiltElsewhere } from "../support/compliance.js";
import { openSaver } from "../support/conversations.js";
import { entriesOf } from "../support/journal.js";
import { archiveKeys } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { catalogOf } from "../support/recovery.js";
import { chat, generationsOf } from "../support/returning.js";

const ROUNDS = 5;
const KEYS = {
  checkpoints: "thread_id, checkpoint_ns, checkpoint_id",
  checkpoint_blobs: "thread_id, checkpoint_ns, channel, version",
  checkpoint_writes: "thread_id, checkpoint_ns, checkpoint_id, task_id, idx",
};

/** In each round the user does one thing, and a sweep takes the thread in one way. */
const round = fc.record({
  act: fc.constantFrom("say", "say", "say", "ask", "ask", "prune", "extend"),
  restores: fc.constantFrom(false, false, true),
  mode: fc.constantFrom("archive", "trim", "trim", "trim", "copy"),
});
const history = fc.record({ delta: fc.boolean(), rounds: fc.array(round, { minLength: ROUNDS, maxLength: ROUNDS }) });

test("whatever users do between sweeps, every archived row stays as long as it should, and restores are exact", async () => {
  const threads = fc.sample(history, { seed: 18, numRuns: 10 }).map((each, at) => ({ ...each, id: `t${at}` }));
  const db = await createDatabase();
  const [saver, context] = [await openSaver(db), testContext(db)];
  const agents = { plain: chat(saver, () => "Hello"), delta: chat(saver, () => "Hello", 3) };
  // `expected` has what each thread would have in Postgres if coldthread had never run.
  await openSaver(db, "expected");
  const forEachTable = (sql: (table: string, key: string) => string) =>
    db.query(
      Object.entries(KEYS)
        .map(([table, key]) => `${sql(table, key)};`)
        .join(""),
    );
  /** Each row that was ever archived, and the date to which it was promised. */
  const promised = new Map<string, number>();
  const rowsIn = async (schema: string, id: string) => Object.values(await dumpRows(db, schema, id)).flat();
  const promise = (rows: string[], until: number) => {
    for (const row of rows) promised.set(row, Math.max(promised.get(row) ?? 0, until));
  };

  for (let at = 0; at < ROUNDS; at++) {
    for (const { id, delta, rounds } of threads) {
      const { act, restores } = rounds[at];
      const { graph, config, say } = delta ? agents.delta : agents.plain;
      const prunes = act === "prune" && at > 0 && !delta;
      if (at > 0 && (restores || prunes || rounds[at - 1].mode === "archive"))
        await restore(context, { threadIds: [id] });
      if (act === "extend" && at > 0) {
        const until = new Date(Date.now() + (9000 + at) * DAY);
        await extend(context, { threadIds: [id], until, reason: "audit" });
        promise(
          [...promised.keys()].filter((row) => row.startsWith(`(${id},`)),
          until.getTime(),
        );
      }
      const waiting = (await graph.getState(config(id))).tasks.length > 0;
      await (waiting ? graph.invoke(new Command({ resume: "yes" }), config(id)) : say(id, act));
      for (const schema of prunes ? ["public", "expected"] : []) {
        await db.query(
          `delete from ${schema}.checkpoint_writes where thread_id = $1 and checkpoint_id =
          (select min(checkpoint_id) from checkpoints where thread_id = $1)`,
          [id],
        );
      }
    }
    await forEachTable(
      (table, key) => `delete from expected.${table} where (${key}) in (select ${key} from ${table});
      insert into expected.${table} table ${table}`,
    );
    const live = await Promise.all(threads.map(({ id }) => rowsIn("public", id)));
    for (const mode of ["archive", "trim", "copy"] as const) {
      const threadIds = threads.filter(({ rounds }) => rounds[at].mode === mode).map(({ id }) => id);
      if (threadIds.length === 0) continue;
      const how = mode === "trim" ? ({ remove: "history" } as const) : { mode };
      expect(await archive(context, { ...EVERYTHING, ...how, threadIds })).toMatchObject({
        archived: threadIds.length,
      });
    }
    const newest = new Map(
      (await catalogOf(context)).sort((a, b) => a.generation - b.generation).map((each) => [each.threadId, each]),
    );
    for (const [index, { id }] of threads.entries()) promise(live[index], newest.get(id).retainUntil.getTime());
  }

  await restore(context, { all: true, toSchema: "restored" });
  expect(await dumpRows(db, "restored")).toEqual(await dumpRows(db, "expected"));

  const kept = new Map<string, number>();
  for (const { id } of threads) {
    for (const { generation, retainUntil } of await generationsOf(context, id)) {
      await restore(context, { threadIds: [id], generation, toSchema: `generation_${generation}` });
      for (const row of await rowsIn(`generation_${generation}`, id))
        kept.set(row, Math.max(kept.get(row) ?? 0, retainUntil.getTime()));
    }
    expect(new Set((await replay(context, id)).steps.map(({ conversation }) => conversation)).size).toBe(1);
  }
  expect([...promised].filter(([row, until]) => (kept.get(row) ?? 0) < until)).toEqual([]);

  // The histories are of both kinds: in some an older archive had to stay.
  const catalog = await catalogOf(context);
  expect((await entriesOf(context, "fold")).length).toBeGreaterThan(5);
  expect(catalog.length).toBeGreaterThan(threads.length);
  expect(catalog.length).toBeLessThan(threads.length * (ROUNDS - 2));
  expect((await archiveKeys(context)).sort()).toEqual(catalog.map(({ key }) => key).sort());
  expect(await verify(context)).toMatchObject({ damaged: 0, failed: 0 });

  const rebuilt = await rebuiltElsewhere(context);
  expect(rebuilt.report).toMatchObject({ adopted: catalog.length, damaged: 0, problems: [] });
  await restore(rebuilt.context, { all: true });
  expect(await dumpRows(rebuilt.db)).toEqual(await dumpRows(db, "expected"));
}, 120_000);
