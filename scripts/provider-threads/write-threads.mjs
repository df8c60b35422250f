// Writes the JavaScript integrations' threads, then runs write_threads.py for Python's. See README.md.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { BedrockRuntimeClient } from "@aws-sdk/client-bedrock-runtime";
import { ChatAnthropic } from "@langchain/anthropic";
import { ChatBedrockConverse } from "@langchain/aws";
import { ChatGoogle } from "@langchain/google";
import { ChatGoogleGenerativeAI } from "@langchain/google-genai";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { ChatOpenAI } from "@langchain/openai";
import { NodeHttpHandler } from "@smithy/node-http-handler";
import { createDeepAgent, createSummarizationMiddleware, StateBackend } from "deepagents";
import { createAgent, HumanMessage, summarizationMiddleware, tool } from "langchain";
import { z } from "zod";
import { script, startStandIn } from "./stand-in.mjs";

const [databaseUrl, python] = process.argv.slice(2);
const standIn = await startStandIn();
const { url } = standIn;
const apiKey = "made-up-secret-key";

const plainFetch = fetch;
globalThis.fetch = async (target, options) => {
  const { origin } = new URL(target.url ?? target);
  if (origin !== url) throw new Error(`Refused to contact ${origin}`);
  return plainFetch(target, options);
};

/** ChatOpenAI would download a tokenizer to count a streamed answer. */
class OfflineChatOpenAI extends ChatOpenAI {
  async getNumTokens() {
    return 1;
  }
}

const openAi = (fields) =>
  new OfflineChatOpenAI({ model: "gpt-5", apiKey, configuration: { baseURL: url }, ...fields });
const MODELS = {
  "openai-chat": (fields) => openAi({ ...fields, model: "gpt-4o", useResponsesApi: false }),
  "openai-responses": (fields) => openAi({ ...fields, useResponsesApi: true }),
  anthropic: (fields) => new ChatAnthropic({ model: "claude-sonnet-4-5", apiKey, anthropicApiUrl: url, ...fields }),
  gemini: (fields) => new ChatGoogleGenerativeAI({ model: "gemini-3-pro-preview", apiKey, baseUrl: url, ...fields }),
  "gemini.google": (fields) => new ChatGoogle({ model: "gemini-3-pro-preview", apiKey, endpoint: url, ...fields }),
  bedrock: (fields) => {
    const account = { region: "us-east-1", credentials: { accessKeyId: "made-up", secretAccessKey: apiKey } };
    const client = new BedrockRuntimeClient({ ...account, endpoint: url, requestHandler: new NodeHttpHandler() });
    return new ChatBedrockConverse({ model: "anthropic.claude-sonnet-4-5", ...account, client, ...fields });
  },
};

const picture = { type: "image_url", image_url: { url: `data:image/png;base64,${script.png}` } };
const pdf = {
  type: "file",
  source_type: "base64",
  mime_type: "application/pdf",
  data: script.pdf,
  metadata: { filename: "invoice.pdf", name: "invoice" },
};
const refund = tool(
  ({ order, amount }) => [
    `Refunded ${amount} for order ${order}.`,
    { slip: `data:image/png;base64,${script.png}`, embedding: Array.from({ length: 64 }, (_, at) => Math.sin(at)) },
  ],
  {
    name: "refund",
    description: "Refunds an order.",
    schema: z.object({ order: z.number(), amount: z.number() }),
    responseFormat: "content_and_artifact",
  },
);

const checkpointer = PostgresSaver.fromConnString(databaseUrl, { schema: "js" });
await checkpointer.setup();

async function converse(threadId, agent, turns, streamed) {
  const config = { configurable: { thread_id: threadId } };
  for (const turn of turns) {
    const text = script.asks[turn];
    const input = {
      messages: [new HumanMessage({ content: turn === "refund" ? [{ type: "text", text }, picture, pdf] : text })],
    };
    if (streamed) for await (const _ of await agent.stream(input, { ...config, streamMode: "messages" }));
    else await agent.invoke(input, config);
  }
}

for (const [name, model] of Object.entries(MODELS)) {
  for (const form of ["whole", "streamed", "v1"]) {
    const fields = { maxRetries: 0, ...(form === "v1" && { outputVersion: "v1" }) };
    const agent = createAgent({ model: model(fields), tools: [refund], checkpointer });
    await converse(`${name}/${form}`, agent, script.turns[name.split(".")[0]], form === "streamed");
  }
}

const model = MODELS["openai-chat"]({});
const base = { model, tools: [refund], checkpointer };
const middleware = summarizationMiddleware({ model, trigger: { messages: 5 }, keep: { messages: 1 } });
await converse("summary/middleware", createAgent({ ...base, middleware: [middleware] }), ["refund", "lookUp"]);
const deep = createSummarizationMiddleware({
  model,
  backend: new StateBackend(),
  trigger: { type: "messages", value: 5 },
  keep: { type: "messages", value: 1 },
});
await converse("summary/deep-agent", createDeepAgent({ ...base, middleware: [deep] }), ["refund", "lookUp"]);
await checkpointer.end();

[process.exitCode] = await once(spawn(python, ["write_threads.py", databaseUrl, url], { stdio: "inherit" }), "exit");
standIn.close();
