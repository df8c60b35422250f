import { MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { expect, test, vi } from "vitest";
import { init, restore } from "../../src/index.js";
import { standings } from "../support/catalog.js";
import { idleSweep } from "../support/coldthread.js";
import { mustFire } from "../support/must-fire.js";
import { dumpRows } from "../support/postgres.js";
import { applicationWith, take } from "./support.js";

test.each(["saver", "sweep"])(
  "a subgraph that was archived before its root landed is put back by the %s",
  async (by) => {
    const { db, saver, wrapped, context } = await applicationWith();
    await init(context);
    let land = () => {};
    const swept = new Promise<void>((resolve) => (land = resolve));
    const delayed = mustFire("a root's checkpoint");
    const put = saver.put.bind(saver);
    vi.spyOn(saver, "put").mockImplementation(async (config, ...rest) => {
      if (!config.configurable?.checkpoint_ns) await swept.then(delayed.fire);
      return put(config, ...rest);
    });
    let archived: unknown[] = [];
    const inner = new StateGraph(MessagesAnnotation)
      .addNode("work", async () => {
        const landed = () => db.query("select checkpoint_id from checkpoints where thread_id = 'a'");
        await vi.waitUntil(async () => (await landed()).length === 2, { timeout: 20_000 });
        archived = await landed();
        await vi.waitUntil(() => take(context, ["a"]), { timeout: 20_000 });
        land();
        return {};
      })
      .addEdge(START, "work");
    const outer = new StateGraph(MessagesAnnotation).addNode("inner", inner.compile()).addEdge(START, "inner");
    await outer.compile({ checkpointer: saver }).invoke({ messages: ["hello"] }, { configurable: { thread_id: "a" } });

    if (by === "saver") await wrapped.getTuple({ configurable: { thread_id: "a" } });
    else await idleSweep(context);
    expect(await standings(context)).toEqual({ a: "live@1" });
    expect(await db.query("select checkpoint_id from checkpoints")).toEqual(expect.arrayContaining(archived));
  },
);

test("an archive of late writes alone does not take its parent into a new conversation", async () => {
  const { db, plain, context } = await applicationWith("a");
  await init(context);
  await db.query("create table late as select * from checkpoint_writes limit 1");
  await take(context, ["a"]);
  await db.query("insert into checkpoint_writes select * from late");
  await take(context, ["a"]);
  expect(await standings(context)).toEqual({ a: "archived@2" });
  await plain.say("a", "someone else");
  const rows = await dumpRows(db);
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ failures: [{ exitCode: 4 }] });
  expect(await dumpRows(db)).toEqual(rows);
});
