import { AIMessage, ToolMessage } from "@langchain/core/messages";
import { Command } from "@langchain/langgraph";
import { createAgent, humanInTheLoopMiddleware } from "langchain";
import { expect, test } from "vitest";
import { type Context, extract } from "../../src/index.js";
import { startPython } from "../python/support.js";
import { collect } from "../support/coldthread.js";
import { site, trim } from "../support/people.js";
import { findTool } from "../support/tools.js";
import { refundParts } from "./refunds.js";
import { newFolder, rowsOf } from "./support.js";

/** Each thread's calls in words. It first checks them against the refunds that the tool itself counted. */
async function extractedCalls(context: Context, paid: string[]) {
  const out = newFolder();
  await extract(context, { out, format: "jsonl" });
  const [ran, calls]: [string[], Record<string, string[]>] = [[], {}];
  for (const { thread_id, args, edited_from, outcome, result_count, superseded } of rowsOf(out, "tool_calls")) {
    const { amount } = JSON.parse(args);
    if (outcome === "success") ran.push(...Array(result_count).fill(`${thread_id} ${amount}`));
    const words = [
      amount,
      edited_from && `from ${JSON.parse(edited_from).amount}`,
      outcome !== "success" && outcome,
      result_count > 1 && `${result_count} times`,
      superseded && "superseded",
    ];
    calls[thread_id] = [...(calls[thread_id] ?? []), words.filter(Boolean).join(" ")];
  }
  expect(ran.sort()).toEqual(paid.sort());
  return calls;
}

test("a call is there once, as it ran, whatever was edited, forked or trimmed", async () => {
  const { context, app } = await site();
  const { parts, paid } = refundParts();
  const { wrapped: checkpointer } = await app();
  const plain = createAgent({ ...parts, checkpointer }).graph;
  const middleware = [humanInTheLoopMiddleware({ interruptOn: { refund: true } })];
  const careful = createAgent({ ...parts, checkpointer, middleware }).graph;
  const thread = (thread_id: string) => ({ configurable: { thread_id } });
  const say = (content: string) => ({ messages: [{ role: "user", content }] });
  const decide = (...decisions: object[]) => new Command({ resume: { decisions } });
  const edit = { type: "edit", editedAction: { name: "refund", args: { amount: 600 } } };

  await careful.invoke(say("900 800"), thread("reviewed"));
  await trim(context, "reviewed");
  for (const turn of [decide(edit, { type: "approve" }), say("700"), decide({ type: "reject" }), say("700")])
    await careful.invoke(turn, thread("reviewed"));

  /** Runs a turn, and returns the moment before its tools ran, with an edit of the first call. */
  const run = async (id: string) => {
    const { messages } = await plain.invoke(say("900 700"), thread(id));
    const { config } = (await collect(plain.getStateHistory(thread(id)))).find(({ next }) => next.includes("tools"));
    const [first, second] = messages[1].tool_calls;
    const tool_calls = [{ ...first, args: { amount: 600 } }, second];
    return { config, messages, edited: new AIMessage({ id: messages[1].id, content: "", tool_calls }) };
  };
  await plain.invoke(null, (await run("run-again")).config);
  const forked = await run("forked");
  await plain.invoke(null, await plain.updateState(forked.config, { messages: [forked.edited] }));
  const waiting = await run("forked-waiting");
  await plain.updateState(waiting.config, { messages: [waiting.edited] });
  const { edited, messages } = await run("edited-later");
  const redacted = new ToolMessage({ id: messages[2].id, tool_call_id: messages[2].tool_call_id, content: "redacted" });
  await plain.updateState(thread("edited-later"), { messages: [edited, redacted] });

  expect(await extractedCalls(context, paid)).toEqual({
    reviewed: ["600 from 900", "800", "700 error", "700 unanswered"],
    "run-again": ["900 2 times", "700 2 times"],
    forked: ["900 superseded", "600 from 900", "700 2 times"],
    "forked-waiting": ["900 superseded", "600 from 900 unanswered", "700"],
    "edited-later": ["900", "700"],
  });
});

test.skipIf(!findTool("python"))("a Python reviewer's edit, which no message has, is what ran", async () => {
  const { db, context } = await site();
  const paid = await startPython(new URL("reviewers.py", import.meta.url), { databaseUrl: db.ownerUrl })({});
  expect(await extractedCalls(context, paid)).toEqual({
    edited: ["600 from 900", "800", "700"],
    "answered-twice": ["900 superseded", "600 from 900"],
    "per-call": ["600 from 900", "800"],
    "per-call-waiting": ["600 from 900", "800 unanswered"],
  });
});
