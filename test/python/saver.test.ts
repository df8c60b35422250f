import { once } from "node:events";
import { readFileSync, renameSync } from "node:fs";
import { createServer, type RequestListener, request } from "node:http";
import type { AddressInfo } from "node:net";
import { beforeAll, describe, expect, test } from "vitest";
import { readThread } from "../../src/catalog/threads.js";
import { archive } from "../../src/operations/archive.js";
import type { Context } from "../../src/operations/context.js";
import { setGuard } from "../../src/operations/guard.js";
import { show } from "../../src/operations/list.js";
import { restore } from "../../src/operations/restore.js";
import { addToken } from "../../src/operations/tokens.js";
import { serve } from "../../src/server/serve.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { hold } from "../support/compliance.js";
import { expectedThreads, loadCorpus } from "../support/corpus.js";
import { pathOf } from "../support/objects.js";
import { dumpRows, type TestDatabase } from "../support/postgres.js";
import { findTool } from "../support/tools.js";
import { type Order, startApplication } from "./support.js";

const NONE = "approval: none needed";

let db: TestDatabase;
let context: Context;
let options: { url: string; token: string };
let application: ReturnType<typeof startApplication>;

async function sweep(threadId: string, mode: "archive" | "trim" = "archive") {
  expect(await archive(context, { ...EVERYTHING, mode, threadIds: [threadId] })).toMatchObject({ archived: 1 });
}

const statusOf = async (threadId: string) => (await readThread(context.db, "public", threadId)).status;

/** Something of the test's own where the wrapper expects `serve`. */
async function standIn(listener: RequestListener) {
  const server = createServer(listener);
  await once(server.listen(0, "127.0.0.1"), "listening");
  const seen = { connections: 0, requests: 0 };
  server.on("connection", () => seen.connections++).on("request", () => seen.requests++);
  const close = () => void server.close().closeAllConnections();
  onCleanup(close);
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, seen, server, close };
}

const proxy: RequestListener = (incoming, outgoing) => {
  const { method, headers } = incoming;
  const onward = request(options.url + incoming.url, { method, headers }, (answer) =>
    answer.pipe(outgoing.writeHead(answer.statusCode ?? 500, answer.headers)),
  );
  incoming.pipe(onward);
};

test("the npm package ships the file", () => {
  expect(JSON.parse(readFileSync("package.json", "utf8")).files).toContain("python/coldthread.py");
});

describe.skipIf(!findTool("python"))("the Python wrapper, against a real `serve`", () => {
  beforeAll(async () => {
    db = await loadCorpus("python");
    application = startApplication(db.ownerUrl);
    context = testContext(db);
    const server = await serve(context, { workers: false });
    onCleanup(() => server.close());
    options = { url: server.url, token: (await addToken(context, { name: "bot", roles: ["application"] })).token };
  });

  describe.each([false, true])("async: %s", (async) => {
    /** Orders on a thread of the test's own, whose id no URL path could carry. */
    const chat = (name: string, laidOver: object = {}) => {
      const thread = `../${name} ${async}?é#%`;
      const order = (what: Order["do"], more: Partial<Order> = {}, meanwhile?: () => Promise<unknown>) =>
        application({ do: what, thread, async, options: { ...options, ...laidOver }, ...more }, meanwhile);
      const say = (text: string, more: Partial<Order> = {}, meanwhile?: () => Promise<unknown>) =>
        order("say", { text, ...more }, meanwhile);
      return { thread, order, say };
    };
    const twoTurns = { messages: ["one", NONE, "two", NONE], notes: { first: "one" } };

    test("resumes an approval that was archived inside a subgraph", async () => {
      const { thread, order, say } = chat("approval");
      await say("a refund");
      await sweep(thread);
      expect((await dumpRows(db, "public", thread)).checkpoints).toEqual([]);
      expect(await order("answer", { text: "yes" })).toMatchObject({ value: ["a refund", "approval: yes"] });
      const [entry] = await db.admin("select actor from coldthread.journal where action = 'restore' order by id desc");
      expect(entry).toEqual({ actor: "bot" });
    });

    test("lists the history of a thread that Python's own saver wrote", async () => {
      const threads = expectedThreads("python").filter((each) => each.status === "finished" && !each.traits.length);
      const { thread_id: thread = "", root_history = [] } = threads[Number(async)] ?? {};
      await sweep(thread);
      expect(await chat("").order("history", { thread })).toMatchObject({ value: root_history.length });
    });

    test("leaves a trimmed thread trimmed until its history, or an old checkpoint, is wanted", async () => {
      const { thread, order, say } = chat("trimmed");
      await say("one");
      const [oldest] = await db.query("select min(checkpoint_id) as id from checkpoints where thread_id = $1", [
        thread,
      ]);
      await sweep(thread, "trim");
      await say("two");
      expect(await statusOf(thread)).toBe("trimmed");
      expect(await order("history")).toMatchObject({ value: 8 });
      await sweep(thread, "trim");
      expect((await order("state", { checkpoint: oldest?.id })).value).toEqual({ messages: [] });
      expect(await statusOf(thread)).toBe("live");
    });

    test.each(["read", "node"] as const)("loses nothing to a sweep just after a %s", async (pause) => {
      const { thread, order, say } = chat(pause);
      await say("one");
      await say("two", { pause }, () => sweep(thread));
      expect(await statusOf(thread)).toBe("live");
      expect((await order("state")).value).toEqual(twoTurns);
    });

    test("reads again if another process restored the thread just after an empty read", async () => {
      const { thread, order, say } = chat("epoch");
      await say("one");
      await sweep(thread);
      await say("two", { pause: "read" }, () => restore(context, { threadIds: [thread] }));
      expect((await order("state")).value).toEqual(twoTurns);
    });

    test("restores before a first checkpoint, which would hide the archive", async () => {
      const { thread, order, say } = chat("first");
      await say("one");
      await sweep(thread);
      await order("put");
      expect(await statusOf(thread)).toBe("live");
    });

    test("fails, and writes nothing, if the archive cannot be read", async () => {
      const { thread, say } = chat("damaged");
      await say("one");
      await sweep(thread);
      const path = pathOf(context, (await show(context, thread)).key);
      renameSync(path, `${path}.away`);
      expect(await say("two")).toMatchObject({ error: { code: "damaged", retryable: false } });
      expect((await dumpRows(db, "public", thread)).checkpoints).toEqual([]);
      renameSync(`${path}.away`, path);
      expect(await say("two")).toMatchObject({ value: twoTurns.messages });
    });

    test("forgets a deleted thread, whose id can then start anew, also if it is held", async () => {
      const { thread, order, say } = chat("deleted");
      expect(await order("delete")).toMatchObject({ value: null });
      await say("one");
      await order("delete");
      expect(await statusOf(thread)).toBe("forgotten");
      expect((await order("state")).value).toEqual({});
      expect(await say("again")).toMatchObject({ value: ["again", NONE] });
      await hold(context, thread);
      await order("delete");
      expect(await statusOf(thread)).toBe("forgotten");
    });

    test("does not claim to have deleted a thread that `serve` cannot see", async () => {
      const { order, say } = chat("in memory");
      expect(await say("one", { inMemory: true })).toMatchObject({ value: ["one", NONE] });
      expect(await order("delete", { inMemory: true })).toMatchObject({ error: { code: "usage" } });
    });

    test("costs a live thread one request a call, on connections that are kept, replaced, and not shared with a fork", async () => {
      const { url, seen, server } = await standIn(proxy);
      const { order, say } = chat("cost", { url });
      await say("one");
      seen.requests = 0;
      const { calls } = await say("two");
      expect(seen.requests).toBe(calls);
      expect(seen.connections).toBeLessThan(seen.requests);
      server.closeAllConnections();
      expect(await order("state")).toEqual({ value: twoTurns, calls: 1 });
      seen.connections = 0;
      expect(await order("state", { fork: true })).toMatchObject({ value: true });
      expect(seen.connections).toBe(1);
    });

    test("with `serve` down it fails, or if told to, lets only live threads go on", async () => {
      const { url, close } = await standIn(proxy);
      close();
      const { thread, order, say } = chat("down");
      await say("one");
      const unreachable = { error: { code: "unreachable", retryable: true } };
      expect(await say("two", { options: { ...options, url } })).toMatchObject(unreachable);
      const lenient = { options: { ...options, url, continue_when_down: true } };
      expect(await say("two", lenient)).toMatchObject({ value: twoTurns.messages });
      expect(await order("history", lenient)).toMatchObject(unreachable);
      expect(await order("delete", lenient)).toMatchObject(unreachable);
      await sweep(thread);
      expect(await say("three", lenient)).toMatchObject(unreachable);
      expect((await dumpRows(db, "public", thread)).checkpoints).toEqual([]);
    });
  });

  test("nothing but coldthread's own answer lets a read stand, and no error shows the token", async () => {
    const page = await standIn((_request, response) => response.end("<html>Sign in</html>"));
    const silent = await standIn(() => {});
    const cases = {
      failed: { url: page.url },
      unavailable: { url: silent.url, timeout: 0.05 },
      unauthenticated: { token: "ct_secret" },
      usage: { token: "secret\nsecret" },
    };
    const { thread_id: thread = "" } = expectedThreads("python").findLast(({ traits }) => !traits.length) ?? {};
    for (const [code, laidOver] of Object.entries(cases)) {
      const given = { ...options, ...laidOver, continue_when_down: true };
      const { error } = await application({ do: "state", thread, async: false, options: given });
      expect(error).toEqual({
        code,
        retryable: code === "unavailable",
        message: expect.not.stringContaining("secret"),
      });
    }
  });

  // Last, since the guard stays on.
  test.each([false, true])("a write that the guard refuses is made again after a restore; async: %s", async (async) => {
    await db.query(`grant trigger on checkpoints, checkpoint_blobs, checkpoint_writes to ${new URL(db.url).username}`);
    await setGuard(context, "on");
    const order = { do: "say", thread: `guarded ${async}`, async, options } as const;
    await application({ ...order, text: "one" });
    const reply = await application({ ...order, text: "two", pause: "node" }, () => sweep(order.thread));
    expect(reply).toMatchObject({ value: ["one", NONE, "two", NONE] });
  });
});
