import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage, type BaseMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import { createDeepAgent } from "deepagents";
import { expect, test, vi } from "vitest";
import { z } from "zod";
import { site, sweep } from "../support/people.js";
import { dumpRows } from "../support/postgres.js";

/** Looks something up, writes a file if the message is a path, and answers with all that its user has ever said. */
class ScriptedModel extends BaseChatModel {
  override bindTools = () => this;

  _llmType() {
    return "scripted";
  }

  async _generate(messages: BaseMessage[]) {
    const said = messages.filter(({ type }) => type === "human").map(({ text }) => text);
    const last = said.at(-1) ?? "";
    const calls = { look_up: {}, ...(last.startsWith("/") && { write_file: { file_path: last, content: "text" } }) };
    const tool_calls = Object.entries(calls).map(([name, args]) => ({ name, args, id: name + last }));
    const message = new AIMessage(messages.at(-1)?.type === "human" ? { content: "", tool_calls } : said.join(" "));
    return { generations: [{ text: message.text, message }] };
  }
}

test("an unwrapped Deep Agent has its conversation and files after a default sweep, also in mid-turn", async () => {
  const { db, context, app } = await site();
  const { saver } = await app();
  const trim = () => vi.waitUntil(async () => (await sweep(context)).trimmed === 1, 30_000);
  const inTool: (typeof trim)[] = [];
  const lookUp = tool(async () => `found ${await inTool.pop()?.()}`, { name: "look_up", schema: z.object({}) });
  const agent = createDeepAgent({ model: new ScriptedModel({}), tools: [lookUp], checkpointer: saver });
  const said: string[] = [];
  const say = async (content: string) => {
    said.push(content);
    const config = { configurable: { thread_id: "t" } };
    const state = await agent.invoke({ messages: [{ role: "user", content }] }, config);
    expect([state.messages.at(-1)?.text, inTool]).toEqual([said.join(" "), []]);
    return state;
  };

  await say("/a");
  const before = (await dumpRows(db)).checkpoints.length;
  await trim();
  expect((await dumpRows(db)).checkpoints.length).toBeLessThan(before);
  inTool.push(trim);
  await say("/b");
  await trim();
  const { files, messages } = await say("last");
  expect([Object.keys(files), messages.length]).toEqual([["/a", "/b"], 4 * said.length + 2]);
});
