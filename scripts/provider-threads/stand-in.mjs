// Answers as OpenAI, Anthropic, Gemini and Bedrock do on the wire, streamed and not, with the replies below.

import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text as readText } from "node:stream/consumers";
import { crc32 } from "node:zlib";

export const script = JSON.parse(readFileSync(new URL("script.json", import.meta.url), "utf8"));

const SIGNATURE = Buffer.concat([1, 2, 3].map((n) => createHash("sha512").update(`${n}`).digest())).toString("base64");
const SOURCE = { url: "https://shop.example/returns", title: "Returns policy" };
const REPLIES = {
  refund: {
    reasoning: "The receipt shows 900.",
    text: "I will refund it now.",
    call: { name: "refund", json: '{"order":7,"amount":900}' },
  },
  refunded: { text: "Your refund is on its way." },
  lookUp: { lookUp: "returns policy", text: "Returns are free for 30 days." },
  refuse: { refusal: "I cannot share that." },
  malformed: { call: { name: "wire_money", json: '{"amount": nine hundred}' } },
  speak: { spoken: "Nine hundred is coming back." },
  draw: { picture: true, text: "Here is the label." },
  summary: { text: "Order 7 was refunded." },
};

let serial = 0;
const newId = (prefix) => `${prefix}_${String(++serial).padStart(6, "0")}`;
const halves = (text) => [text.slice(0, 9), text.slice(9)];

/** The reply to whichever cue comes last in the request. Only summarisation asks without tools. */
function replyTo(body, request) {
  if (!request.tools && !request.toolConfig) return REPLIES.summary;
  const cues = Object.entries({ ...script.asks, refunded: "Refunded 900" });
  cues.sort(([, a], [, b]) => body.lastIndexOf(b) - body.lastIndexOf(a));
  return REPLIES[cues[0][0]];
}

function openAiChat({ reasoning, text, call, refusal, spoken }) {
  const head = { id: newId("chatcmpl"), created: 1, model: "gpt-5" };
  const toolCall = call && { id: newId("call"), type: "function", function: { name: call.name, arguments: call.json } };
  const audio = spoken && { id: newId("audio"), data: script.wav, transcript: spoken, expires_at: 1 };
  const finish_reason = call ? "tool_calls" : "stop";
  const message = {
    role: "assistant",
    content: text ?? null,
    refusal: refusal ?? null,
    // Not OpenAI's own: the servers that copy its protocol send it.
    reasoning_content: reasoning,
    tool_calls: call && [toolCall],
    audio,
  };
  const deltas = [
    { role: "assistant", content: "", reasoning_content: reasoning },
    ...(text ? halves(text).map((content) => ({ content })) : []),
    ...(refusal ? halves(refusal).map((part) => ({ refusal: part })) : []),
    ...(audio ? [{ audio }] : []),
    ...(call ? [{ tool_calls: [{ ...toolCall, index: 0, function: { name: call.name, arguments: "" } }] }] : []),
    ...(call ? halves(call.json).map((part) => ({ tool_calls: [{ index: 0, function: { arguments: part } }] })) : []),
  ];
  const chunk = (choice) => ({ ...head, object: "chat.completion.chunk", choices: [{ index: 0, ...choice }] });
  const usage = { prompt_tokens: 20, completion_tokens: 10, total_tokens: 30 };
  return {
    whole: { ...head, object: "chat.completion", choices: [{ index: 0, message, finish_reason }], usage },
    events: [...deltas.map((delta) => chunk({ delta })), chunk({ delta: {}, finish_reason })],
  };
}

function openAiResponses({ reasoning, text, call, refusal, lookUp, picture }) {
  const item = (prefix, type, fields) => ({ id: newId(prefix), type, status: "completed", ...fields });
  const annotations = lookUp ? [{ type: "url_citation", ...SOURCE, start_index: 0, end_index: 7 }] : [];
  const said = refusal ? { type: "refusal", refusal } : { type: "output_text", text, annotations };
  const summary = [{ type: "summary_text", text: reasoning }];
  const output = [
    reasoning && item("rs", "reasoning", { summary, encrypted_content: SIGNATURE }),
    lookUp && item("ws", "web_search_call", { action: { type: "search", query: lookUp } }),
    picture && item("ig", "image_generation_call", { result: script.png, output_format: "png" }),
    (text || refusal) && item("msg", "message", { role: "assistant", content: [said] }),
    call && item("fc", "function_call", { call_id: newId("call"), name: call.name, arguments: call.json }),
  ].filter(Boolean);
  const usage = { input_tokens: 20, output_tokens: 10, total_tokens: 30 };
  const whole = {
    id: newId("resp"),
    object: "response",
    created_at: 1,
    model: "gpt-5",
    status: "completed",
    output,
    usage,
  };

  const eventsOf = (done, output_index) => {
    const event = (type, fields) => ({ type: `response.${type}`, item_id: done.id, output_index, ...fields });
    const deltas = (type, all, fields) => halves(all).map((delta) => event(`${type}.delta`, { delta, ...fields }));
    const around = (empty, ...inner) => [
      event("output_item.added", { item: { ...done, ...empty, status: "in_progress" } }),
      ...inner,
      event("output_item.done", { item: done }),
    ];
    const [inSummary, inContent] = [{ summary_index: 0 }, { content_index: 0 }];
    if (done.type === "function_call")
      return around({ arguments: "" }, ...deltas("function_call_arguments", call.json));
    if (done.type === "reasoning") {
      const added = event("reasoning_summary_part.added", { ...inSummary, part: { type: "summary_text", text: "" } });
      return around({ summary: [] }, added, ...deltas("reasoning_summary_text", reasoning, inSummary));
    }
    if (done.type !== "message") return around({ action: undefined, result: undefined });
    if (refusal)
      return around(
        { content: [] },
        ...deltas("refusal", refusal, inContent),
        event("refusal.done", { ...inContent, refusal }),
      );
    return around(
      { content: [] },
      event("content_part.added", { ...inContent, part: { type: "output_text", text: "", annotations: [] } }),
      ...deltas("output_text", text, inContent),
      ...annotations.map((annotation) =>
        event("output_text.annotation.added", { ...inContent, annotation, annotation_index: 0 }),
      ),
      event("output_text.done", { ...inContent, text }),
    );
  };
  const events = [
    { type: "response.created", response: { ...whole, status: "in_progress", output: [], usage: null } },
    ...output.flatMap(eventsOf),
    { type: "response.completed", response: whole },
  ];
  return { whole, events: events.map((event, sequence_number) => ({ ...event, sequence_number })) };
}

function anthropic({ reasoning, text, call, lookUp }) {
  const searchId = newId("srvtoolu");
  const found = [{ type: "web_search_result", ...SOURCE, encrypted_content: SIGNATURE, page_age: null }];
  const citation = { type: "web_search_result_location", ...SOURCE, encrypted_index: SIGNATURE, cited_text: "30 days" };
  const content = [
    reasoning && { type: "thinking", thinking: reasoning, signature: SIGNATURE },
    ...(lookUp
      ? [
          { type: "redacted_thinking", data: SIGNATURE },
          { type: "server_tool_use", id: searchId, name: "web_search", input: { query: lookUp } },
          { type: "web_search_tool_result", tool_use_id: searchId, content: found },
          { type: "text", text: text.slice(0, 12) },
          { type: "text", text: text.slice(12), citations: [citation] },
        ]
      : [{ type: "text", text }]),
    call && { type: "tool_use", id: newId("toolu"), name: call.name, input: JSON.parse(call.json) },
  ].filter(Boolean);
  const stop = { stop_reason: call ? "tool_use" : "end_turn", stop_sequence: null };
  const usage = { input_tokens: 20, output_tokens: 10 };
  const whole = {
    id: newId("msg"),
    type: "message",
    role: "assistant",
    model: "claude-sonnet-4-5",
    content,
    ...stop,
    usage,
  };

  const eventsOf = (block, index) => {
    const around = (empty, ...deltas) => [
      { type: "content_block_start", index, content_block: { ...block, ...empty } },
      ...deltas.map((delta) => ({ type: "content_block_delta", index, delta })),
      { type: "content_block_stop", index },
    ];
    const deltas = (type, key, all) => halves(all).map((part) => ({ type, [key]: part }));
    if (block.input)
      return around({ input: {} }, ...deltas("input_json_delta", "partial_json", JSON.stringify(block.input)));
    if (block.thinking) {
      const signed = { type: "signature_delta", signature: SIGNATURE };
      return around({ thinking: "", signature: "" }, ...deltas("thinking_delta", "thinking", block.thinking), signed);
    }
    if (!block.text) return around({});
    const cited = block.citations ? [{ type: "citations_delta", citation }] : [];
    return around(
      { text: "", citations: block.citations && [] },
      ...cited,
      ...deltas("text_delta", "text", block.text),
    );
  };
  const events = [
    { type: "message_start", message: { ...whole, content: [], stop_reason: null } },
    ...content.flatMap(eventsOf),
    { type: "message_delta", delta: stop, usage },
    { type: "message_stop" },
  ];
  return { whole, events };
}

function gemini({ reasoning, text, call, lookUp, picture }) {
  const parts = (texts) =>
    [
      reasoning && { text: reasoning, thought: true },
      lookUp && { executableCode: { language: "PYTHON", code: `print(find("${lookUp}"))` } },
      lookUp && { codeExecutionResult: { outcome: "OUTCOME_OK", output: SOURCE.title } },
      ...texts.map((part, at) => ({
        text: part,
        ...(!call && at === texts.length - 1 && { thoughtSignature: SIGNATURE }),
      })),
      picture && { inlineData: { mimeType: "image/png", data: script.png } },
      call && { functionCall: { name: call.name, args: JSON.parse(call.json) }, thoughtSignature: SIGNATURE },
    ].filter(Boolean);
  const responseId = newId("response");
  const answer = (some, last) => ({
    candidates: [{ index: 0, content: { role: "model", parts: some }, ...(last && { finishReason: "STOP" }) }],
    usageMetadata: { promptTokenCount: 20, candidatesTokenCount: 10, totalTokenCount: 30 },
    modelVersion: "gemini-3-pro-preview",
    responseId,
  });
  return {
    whole: answer(parts([text]), true),
    events: parts(halves(text)).map((part, at, all) => answer([part], at === all.length - 1)),
  };
}

function bedrock({ reasoning, text, call }) {
  const tool = call && { toolUseId: newId("tooluse"), name: call.name };
  const blocks = [
    reasoning && {
      whole: { reasoningContent: { reasoningText: { text: reasoning, signature: SIGNATURE } } },
      deltas: [...halves(reasoning).map((part) => ({ text: part })), { signature: SIGNATURE }].map(
        (reasoningContent) => ({ reasoningContent }),
      ),
    },
    { whole: { text }, deltas: halves(text).map((part) => ({ text: part })) },
    call && {
      whole: { toolUse: { ...tool, input: JSON.parse(call.json) } },
      start: { toolUse: tool },
      deltas: halves(call.json).map((input) => ({ toolUse: { input } })),
    },
  ].filter(Boolean);
  const stopReason = call ? "tool_use" : "end_turn";
  const metadata = { usage: { inputTokens: 20, outputTokens: 10, totalTokens: 30 }, metrics: { latencyMs: 1 } };
  return {
    whole: {
      output: { message: { role: "assistant", content: blocks.map(({ whole }) => whole) } },
      stopReason,
      ...metadata,
    },
    events: [
      ["messageStart", { role: "assistant" }],
      ...blocks.flatMap(({ start, deltas }, contentBlockIndex) => [
        ...(start ? [["contentBlockStart", { contentBlockIndex, start }]] : []),
        ...deltas.map((delta) => ["contentBlockDelta", { contentBlockIndex, delta }]),
        ["contentBlockStop", { contentBlockIndex }],
      ]),
      ["messageStop", { stopReason }],
      ["metadata", metadata],
    ],
  };
}

/** One message of AWS's binary event stream. */
function awsFrame([type, payload]) {
  const uint32 = (number) => Buffer.from(number.toString(16).padStart(8, "0"), "hex");
  const withChecksum = (...parts) => Buffer.concat([...parts, uint32(crc32(Buffer.concat(parts)))]);
  const fields = { ":message-type": "event", ":event-type": type, ":content-type": "application/json" };
  const headers = Buffer.concat(
    Object.entries(fields).map(([name, value]) =>
      Buffer.from([name.length, ...Buffer.from(name), 7, 0, value.length, ...Buffer.from(value)]),
    ),
  );
  const body = Buffer.from(JSON.stringify(payload));
  return withChecksum(withChecksum(uint32(16 + headers.length + body.length), uint32(headers.length)), headers, body);
}

const serverSentEvent = (event) => `${event.type ? `event: ${event.type}\n` : ""}data: ${JSON.stringify(event)}\n\n`;

const ROUTES = [
  [/\/chat\/completions/, openAiChat],
  [/\/responses/, openAiResponses],
  [/\/messages/, anthropic],
  [/generateContent/i, gemini],
  [/\/converse/, bedrock],
];

export async function startStandIn() {
  const server = createServer(async (incoming, response) => {
    const body = await readText(incoming);
    const provider = ROUTES.find(([path]) => path.test(incoming.url))?.[1];
    if (!provider) return response.writeHead(404).end();
    const request = JSON.parse(body);
    const { whole, events } = provider(replyTo(body, request));
    const send = (type, chunks) => {
      response.writeHead(200, { "content-type": type, "set-cookie": "visit=made-up-secret-cookie" });
      for (const chunk of chunks) response.write(chunk);
      response.end();
    };
    if (!request.stream && !/stream/i.test(incoming.url)) send("application/json", [JSON.stringify(whole)]);
    else if (provider === bedrock) send("application/vnd.amazon.eventstream", events.map(awsFrame));
    else send("text/event-stream", events.map(serverSentEvent));
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return { url: `http://127.0.0.1:${server.address().port}`, close: () => server.close().closeAllConnections() };
}
