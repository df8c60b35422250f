import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { RemoveMessage } from "@langchain/core/messages";
import { MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { createDeepAgent } from "deepagents";
import fc from "fast-check";
import { createAgent, humanInTheLoopMiddleware } from "langchain";
import { expect, test } from "vitest";
import { decodeTable, encodeTable, FORMATS } from "../../src/extract/formats.js";
import { toJson } from "../../src/extract/tables.js";
import { extract } from "../../src/index.js";
import { runCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { eraseNow } from "../support/compliance.js";
import { expectedThreads, loadCorpus } from "../support/corpus.js";
import { archiveKeys, pathOf, RUINS } from "../support/objects.js";
import { site, sweep, trim } from "../support/people.js";
import { startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";
import { refundParts } from "./refunds.js";
import { duckDb, idsIn, newFolder } from "./support.js";

test("the manual's questions, on what agents, Deep Agents and subgraphs wrote", async () => {
  const { context, app } = await site();
  const { wrapped: checkpointer } = await app();
  const { parts } = refundParts();
  const agents = {
    plain: createAgent({ ...parts, checkpointer }),
    deep: createDeepAgent({ ...parts, checkpointer }),
    careful: createAgent({
      ...parts,
      checkpointer,
      middleware: [humanInTheLoopMiddleware({ interruptOn: { refund: true } })],
    }),
    nested: new StateGraph(MessagesAnnotation)
      .addNode("billing", createAgent(parts).graph)
      .addEdge(START, "billing")
      .compile({ checkpointer }),
  };
  const say = (agent: keyof typeof agents, thread_id: string, user_id: string, content: string) =>
    agents[agent].invoke({ messages: [{ role: "user", content }] }, { configurable: { thread_id, user_id } });

  await say("plain", "broken", "nobody", "refund 1");
  await sweep(context);
  RUINS["a flipped byte"](pathOf(context, (await archiveKeys(context))[0]));
  await say("plain", "archived", "alice", "refund 900 or I ask for a Chargeback");
  await say("plain", "archived", "manager", "refund 500");
  await sweep(context, "archived");
  await say("deep", "deep", "bob", "refund 800");
  await trim(context, "deep");
  await say("deep", "deep", "bob", "delegate refund 750, no chargeback");
  await say("nested", "nested", "carol", "refund 700");
  await say("plain", "failed", "dave", "refund 666");
  await say("careful", "waiting", "erin", "refund 600");
  const { messages } = await say("plain", "cleared", "frank", "refund 550");
  const removals = messages.map(({ id }) => new RemoveMessage({ id }));
  await agents.plain.graph.updateState({ configurable: { thread_id: "cleared" } }, { messages: removals });

  const out = newFolder();
  const run = await runCli(["extract", "--out", out, "--json"], envOf(context));
  expect([run.code, run.json()]).toMatchObject([1, { threads: 7, toolCalls: 9, failed: 1, incomplete: 1 }]);
  expect(run.stderr).toContain('"broken"');
  const manual = readFileSync("docs/sql.md", "utf8");
  const [views, ...questions] = [...manual.matchAll(/```sql\n(.*?)```/gs)].map(([, sql]) => sql);
  const ask = async (folder: string, format: string) => {
    const query = await duckDb(dirname(folder));
    await query(views.replaceAll("parquet", format));
    return { query, answers: [await query(questions[0]), await query(questions[1]), await query(questions[2])] };
  };
  const { query, answers } = await ask(out, "parquet");
  const at = expect.any(Date);
  expect(answers).toEqual([
    [
      { customer: "alice", thread_id: "archived", at, amount: 900, outcome: "success" },
      { customer: "bob", thread_id: "deep", at, amount: 800, outcome: "success" },
      { customer: "bob", thread_id: "deep", at, amount: 750, outcome: "success" },
      { customer: "carol", thread_id: "nested", at, amount: 700, outcome: "success" },
      { customer: "dave", thread_id: "failed", at, amount: 666, outcome: "error" },
      { customer: "erin", thread_id: "waiting", at, amount: 600, outcome: "unanswered" },
      { customer: "frank", thread_id: "cleared", at, amount: 550, outcome: "success" },
    ],
    ["alice", "bob"].map((customer) => ({ customer, threads: 1n, first_time: at })),
    [{ schema: "public", thread_id: "broken", reasons: '["not-read"]' }],
  ]);
  expect(await query("select type, text from messages where thread_id = 'nested' order by position")).toEqual([
    { type: "human", text: "refund 700" },
    { type: "ai", text: "" },
    { type: "tool", text: "paid 700" },
    { type: "ai", text: "Done \ufffd\0." },
  ]);
  expect(await query("select args ->> 'note' as note, result from tool_calls where thread_id = 'nested'")).toEqual([
    { note: "half \ufffd, \\ud83d and \0", result: "paid 700" },
  ]);

  // The download has the same rows, here as JSON Lines, and stays on the receipt.
  const { admin } = await startServer(context);
  const downloaded = async (body: object) => {
    const cwd = newFolder();
    const { bytes } = await admin.post("/api/v1/extracts", { format: "jsonl", ...body });
    execFileSync("tar", ["-x", `--one-top-level=${cwd}`], { input: bytes, cwd: dirname(cwd) });
    return { cwd, report: JSON.parse(readFileSync(join(cwd, "report.json"), "utf8")) };
  };
  const whole = await downloaded({});
  const withoutTimes = (rows: object[][]) => rows.flat().map((row) => ({ ...row, at: null, first_time: null }));
  expect(withoutTimes((await ask(whole.cwd, "jsonl")).answers)).toEqual(withoutTimes(answers));
  expect(whole.report).toMatchObject({ threads: 7, failed: 1, failures: [{ threadId: "broken", code: "damaged" }] });
  expect(idsIn((await downloaded({ states: ["waiting"] })).cwd)).toEqual(["waiting"]);
  expect((await admin.post("/api/v1/extracts", { threadIds: ["unknown"] })).status).toBe(404);
  const [{ remains }] = await eraseNow(context, "nested");
  expect(remains.extracts).toMatchObject([
    { id: run.json().extract, folder: expect.stringContaining(out) },
    { id: whole.report.extract, folder: null },
  ]);
});

test("each thread of the Python corpus has the runtime's messages, or is not complete", async () => {
  const context = testContext(await loadCorpus("python"));
  const out = newFolder();
  const expected = expectedThreads("python").filter(({ rows }) => rows.checkpoints > 0);
  expect(await extract(context, { out })).toMatchObject({ failed: 0 });
  const query = await duckDb(out);
  const rows = await query(`select thread_id, complete, coalesce((select list(type order by position)
    from 'messages/*.parquet' m where m.thread_id = t.thread_id and final), []) as types from 'threads/*.parquet' t`);
  for (const { thread_id, scenario, traits, messages, sql_edited } of expected) {
    const row = rows.find((row) => row.thread_id === thread_id);
    if (traits.includes("encrypted")) expect(row, scenario).toMatchObject({ complete: false });
    else if (!traits.includes("pickle") && !sql_edited)
      expect(row, scenario).toEqual({ thread_id, complete: true, types: (messages ?? []).map(({ type }) => type) });
  }

  // The application's key opens more, and a later run that lacks it takes nothing away.
  const locked = expected.filter(({ traits }) => traits.includes("encrypted"));
  const settings = { ...context.settings, langgraphAesKey: locked[0].aes_key_utf8 };
  const opened = await extract({ ...context, settings }, { out });
  expect(opened.read).toBe(locked.length);
  expect(await extract(context, { out })).toMatchObject({ read: 0, messages: opened.messages });
  await sweep(context, locked[0].thread_id);
  const lacking = await extract(context, { out });
  expect(lacking).toMatchObject({ messages: opened.messages, failures: [{ code: "key" }] });

  const empty = newFolder();
  expect(await extract(context, { out: empty, prefix: "no such id" })).toMatchObject({ threads: 0, finished: true });
  for (const table of ["threads", "messages", "tool_calls"]) {
    const columns = (folder: string) => query(`describe from '${folder}/${table}/*.parquet'`);
    expect(await columns(empty)).toEqual(await columns(out));
  }
});

test("any rows come back from a file as they were, for DuckDB and for the next run", async () => {
  const query = await duckDb();
  const folder = temporaryFolder();
  const awkward = fc.constantFrom("\ufeff", "\0", "\n", "\u2028", '"', "\\", "😀", "é", "a".repeat(70));
  const text = fc.oneof(fc.string({ unit: awkward }), fc.string({ unit: "binary" }));
  const row = fc.record({
    schema: text,
    thread_id: text,
    position: fc.integer({ min: 1 }),
    at: fc.option(fc.date({ min: new Date("0001-01-01"), max: new Date("9999-12-31"), noInvalidDate: true })),
    type: fc.constantFrom("human", "ai"),
    text: fc.option(text),
    name: fc.constant(null),
    namespace: text,
    final: fc.boolean(),
    superseded: fc.boolean(),
  });
  let files = 0;
  await fc.assert(
    fc.asyncProperty(fc.array(row, { maxLength: 40, size: "max" }), async (rows) => {
      for (const format of FORMATS)
        expect(await decodeTable(format, "messages", encodeTable(format, "messages", rows))).toEqual(rows);
      const file = join(folder, `${files++}.parquet`);
      writeFileSync(file, encodeTable("parquet", "messages", rows));
      const inHex = rows.map((row) => ({
        at: row.at,
        final: row.final,
        text: row.text === null ? null : Buffer.from(row.text).toString("hex"),
      }));
      expect(await query(`select "at", final, lower(hex(text)) as text from '${file}'`)).toEqual(inHex);
    }),
    { seed: 1, numRuns: 25 },
  );
  const halves = fc.string({ unit: fc.constantFrom("\ud83d", "\ude00", "\\", "ud83d", '"') });
  fc.assert(
    fc.property(halves, (text) => JSON.parse(toJson(text)) === Buffer.from(text).toString()),
    { seed: 1 },
  );
});
