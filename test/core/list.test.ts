import { beforeAll, describe, expect, test } from "vitest";
import type { Context } from "../../src/index.js";
import { archive, list, rebuild, reindex, search, show } from "../../src/index.js";
import { addGenerations, clearArchiveLabels, clearArchiveMetadata, setArchiveTimes } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { pathOf, RUINS } from "../support/objects.js";
import type { TestDatabase } from "../support/postgres.js";
import { createDatabase } from "../support/postgres.js";
import { catalogOf, onStoreOf } from "../support/recovery.js";

type ArchiveFilter = Parameters<typeof list>[1];

const ids = async (context: Context, filter: ArchiveFilter) =>
  (await collect(list(context, filter))).map(({ threadId }) => threadId);

/** `say` puts metadata on the checkpoints of its turn. */
async function withMetadata(...threadIds: string[]) {
  const { db, agent } = await databaseWith(...threadIds);
  const say = async (threadId: string, text: string, metadata: object) => {
    const [{ last }] = await db.query("select coalesce(max(checkpoint_id), '') as last from checkpoints");
    await agent.say(threadId, text);
    await db.query("update checkpoints set metadata = metadata || $2 where checkpoint_id > $1", [last, metadata]);
  };
  return { db, agent, say };
}

describe("list", () => {
  let db: TestDatabase;
  let context: Context;
  beforeAll(async () => {
    const made = await withMetadata();
    const { agent, say } = made;
    db = made.db;
    await say("a%1", "hello", { user: 7, tenant: "acme" });
    await say("a_2", "a refund, please", { user: "8", tenant: "acme" });
    await say("ab3", "hello", { user: "7" });
    await agent.say("timeless", "hello");
    context = testContext(db, { index: ["user", "tenant"] });
    await archive(context, EVERYTHING);
    const active = (id: string, firstActivity: Date | null, lastActivity = firstActivity) =>
      setArchiveTimes(db, { firstActivity, lastActivity }, [id]);
    await active("a%1", day("01-01"), day("01-10"));
    await active("a_2", day("01-10"));
    await active("ab3", day("01-05"), day("03-01"));
    await active("timeless", null);
  });

  const day = (text: string) => new Date(`2025-${text}`);
  test.for<[ArchiveFilter, string[]]>([
    [{}, ["a%1", "a_2", "ab3", "timeless"]],
    [{ prefix: "a%" }, ["a%1"]],
    [{ prefix: "a_" }, ["a_2"]],
    [{ prefix: "A" }, []],
    [{ states: ["waiting", "failed"] }, ["a_2"]],
    [{ since: day("01-10") }, ["a%1", "a_2", "ab3"]],
    [{ since: day("01-11") }, ["ab3"]],
    [{ until: day("01-10") }, ["a%1", "ab3"]],
    [{ since: day("02-01"), until: day("02-02") }, ["ab3"]],

    [{ where: { user: "7" } }, ["a%1", "ab3"]],
    [{ where: { user: "7", tenant: "acme" } }, ["a%1"]],
    [{ where: { user: "nobody" } }, []],
    [{ where: { tenant: "acme" }, states: ["finished"], prefix: "a", until: day("02-01") }, ["a%1"]],
  ])("%j", async ([filter, expected]) => {
    expect(await ids(context, filter)).toEqual(expected);
  });

  test("a period that ends before it starts is refused", async () => {
    await expect(ids(context, { since: day("02-02"), until: day("02-01") })).rejects.toMatchObject({ exitCode: 2 });
  });

  test("a key that is not indexed is an error, even where the other filters select nothing", async () => {
    for (const prefix of ["a", "none"]) {
      await expect(ids(context, { prefix, where: { plan: "pro" } })).rejects.toMatchObject({ exitCode: 2 });
    }
  });

  test("pages skip and repeat nothing, also between the generations of one thread", async () => {
    await addGenerations(db, ["a%1", "ab3"], 600);
    for (const schemas of [["public"], ["public", "other"]]) {
      const listed = await collect(list(context, { schemas, where: { user: "7" } }));
      expect(listed.map(({ generation }) => generation)).toEqual(Array.from({ length: 1200 }, (_, n) => (n % 600) + 1));
    }
  });
});

describe("reindex", () => {
  test("adds a key that a filter was refused for, and a rebuild adds it again", async () => {
    const { db, agent, say } = await withMetadata("none");
    await say("moved", "hello", { user: "old" });
    await say("moved", "hello", { user: "new" });
    await agent.say("moved", "hello");
    const before = testContext(db);
    await archive(before, EVERYTHING);
    const context = onStoreOf(before, db, { index: ["user"] });
    await say("later", "hello", { user: "new" });
    await archive(context, EVERYTHING);
    const where = { user: "new" };
    await expect(ids(before, { where })).rejects.toThrow("not all indexed");
    await expect(search(before, "hello", { where }, { onHit() {} })).rejects.toThrow("not all indexed");
    expect(await ids(context, { where, prefix: "l" })).toEqual(["later"]);

    const { code, stdout, stderr } = await runCli(["reindex", "user"], envOf(context));
    expect([code, stdout]).toEqual([0, expect.stringMatching(/^Indexed 2 archives .* by "user"/)]);
    expect(stderr).toContain('Add "user" to `index`');
    expect(await ids(context, { where })).toEqual(["later", "moved"]);
    expect(await reindex(context)).toMatchObject({ indexed: 0 });

    const rebuilt = onStoreOf(context, await createDatabase(), { index: ["user"] });
    expect(await rebuild(rebuilt)).toMatchObject({ reindexed: 2, problems: [] });
    expect(await catalogOf(rebuilt)).toEqual(await catalogOf(context));
  });

  test.for(["python", "python-shallow"] as const)(
    "gives the %s corpus the values that archiving does",
    async (name) => {
      const db = await loadCorpus(name);
      await db.query(
        `update checkpoints set metadata = metadata || '{"big": 12345678901234567890.10, "o": {"a": [1]}}'`,
      );
      const context = testContext(db, { index: ["step", "source", "big", "o", "__proto__"] });
      await archive(context, EVERYTHING);
      const expected = await catalogOf(context);
      await clearArchiveMetadata(db);
      await clearArchiveLabels(db);
      expect(await reindex(context)).toMatchObject({ indexed: expected.length, failed: 0 });
      expect(await catalogOf(context)).toEqual(expected);
    },
  );

  test("a damaged archive stops no other, and keeps the filter an error", async () => {
    const { db } = await databaseWith("a", "b");
    const context = testContext(db, { index: [] });
    await archive(context, EVERYTHING);
    RUINS["a flipped byte"](pathOf(context, (await show(context, "a")).key));
    await expect(reindex(context)).rejects.toMatchObject({ exitCode: 2 });
    const report = await reindex(context, { keys: ["user"] });
    expect(report).toMatchObject({ indexed: 1, failures: [{ threadId: "a", exitCode: 5 }] });
    await expect(ids(context, { where: { user: "1" } })).rejects.toThrow("not all indexed");
  });
});
