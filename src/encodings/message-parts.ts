// Reads what a message says, in whichever form its provider's integration stored it. It must also run in a browser.

import { type Attachment, attachmentOf, describeAttachment, splitAtBase64, withoutBase64 } from "./attachments.js";
import { plainJson } from "./fold.js";
import { entriesOf, field, isFields, type Message, type ToolCall, tagged, textField, type Value } from "./value.js";

export type Call = ToolCall & {
  /** The model's arguments could not be parsed, so no tool ran. `args` is the text that it wrote. */
  malformed?: { error: string | null };
  /** The provider ran it, and its result is in the same message. */
  builtIn?: true;
};

/** No `text` holds base64. A `value`, or a call's `args`, may: pass it through `folded` or `plainJson`. */
export type MessagePart =
  | { kind: "text" | "refusal" | "transcript" | "reasoning" | "source"; text: string }
  | { kind: "attachment"; attachment: Attachment }
  | { kind: "call"; call: Call }
  | { kind: "result"; callId: string | null; value: Value }
  | { kind: "data" | "artifact"; value: Value };

/** How the middleware began a summary before it marked its messages with `lc_source`. */
const SUMMARY_OPENING =
  /^(Here is a summary of the conversation to date:\n\n|You are in the middle of a conversation that has been summarized\.\n\n)/;
const HIDDEN_REASONING = "‹withheld by the provider›";
const TEXT_BLOCKS = new Set(["text", "input_text", "output_text", "text_delta", "text-plain"]);
const CALL_BLOCKS = new Set(["tool_use", "tool_call", "tool_call_chunk", "function_call", "custom_tool_call"]);

const partsOfMessage = new WeakMap<Message, MessagePart[]>();

/** The message's `type`, or `summary` for what summarisation wrote in the user's name. */
export function speakerOf(message: Message): string {
  const marked = isMarkedSummary(message);
  const opens =
    message.type === "human" && typeof message.content === "string" && SUMMARY_OPENING.test(message.content);
  return marked || opens ? "summary" : message.type;
}

export function isMarkedSummary({ extra }: Message): boolean {
  return field(field(extra, "additional_kwargs"), "lc_source") === "summarization";
}

/** What the message said to its reader, with a description of each file. Reasoning and tool calls are not in it. */
export function messageText(message: Message): string {
  return messageParts(message)
    .flatMap((part) => {
      if (part.kind === "text" || part.kind === "refusal" || part.kind === "transcript") return part.text;
      if (part.kind === "attachment") return describeAttachment(part.attachment);
      return part.kind === "data" ? JSON.stringify(plainJson(part.value)) : [];
    })
    .join("\n");
}

/** Every call that the message makes, once each: malformed, built-in and legacy ones too. */
export function toolCallsOf(message: Message): Call[] {
  return messageParts(message).flatMap((part) => (part.kind === "call" ? part.call : []));
}

/** All that people read of a message, in order. Ids, token counts and signatures are left out. */
export function messageParts(message: Message): MessagePart[] {
  const parts = partsOfMessage.get(message) ?? readParts(message);
  partsOfMessage.set(message, parts);
  return parts;
}

function readParts(message: Message): MessagePart[] {
  const { content, extra } = message;
  const kwargs = field(extra, "additional_kwargs");
  const blocks = Array.isArray(content) ? content : [content];
  const inContent = joinTexts(blocks.flatMap(blockParts));
  const hasReasoning = inContent.some(({ kind }) => kind === "reasoning");
  const artifact = field(extra, "artifact");
  return withoutRepeats(parsedCalls(message), [
    ...(hasReasoning ? [] : reasoningBeside(kwargs)),
    ...listOf(field(kwargs, "tool_outputs")).flatMap(blockParts),
    ...inContent,
    ...partsBeside(kwargs),
    ...(artifact === undefined ? [] : [{ kind: "artifact" as const, value: artifact }]),
  ]);
}

function blockParts(block: Value): MessagePart[] {
  if (typeof block === "string") return proseParts(block);
  if (block === null || tagged(block, "undefined")) return [];
  const attachment = attachmentOf(block);
  if (attachment) {
    const transcript = textField(block, "transcript") ?? textField(field(block, "extras"), "transcript");
    return [{ kind: "attachment", attachment }, ...textPart("transcript", transcript)];
  }
  const type = textField(block, "type") ?? "";
  const text = textField(block, "text");
  if (text !== undefined && field(block, "thought") === true) return textPart("reasoning", text);
  if (text !== undefined && (TEXT_BLOCKS.has(type) || entriesOf(block).length === 1))
    return [...proseParts(text), ...sourceParts(block)];
  if (type === "refusal") return textPart("refusal", textField(block, "refusal"));
  if (/^(redacted_)?(thinking|reasoning)(_content)?$/.test(type)) return reasoningParts(block);
  if (type === "non_standard") return blockParts(field(block, "value") ?? null);
  return toolParts(block, type) ?? [{ kind: "data", value: block }];
}

function proseParts(text: string): MessagePart[] {
  if (text === "") return [];
  return splitAtBase64(text).map((piece) =>
    typeof piece === "string" ? { kind: "text", text: piece } : { kind: "attachment", attachment: piece },
  );
}

function textPart(kind: Extract<MessagePart, { text: string }>["kind"], text: string | undefined): MessagePart[] {
  return text ? [{ kind, text: withoutBase64(text) }] : [];
}

function sourceParts(block: Value): MessagePart[] {
  return [...listOf(field(block, "citations")), ...listOf(field(block, "annotations"))].flatMap((source) => {
    const facts = ["title", "document_title", "filename", "url", "cited_text", "citedText"];
    return textPart("source", facts.flatMap((key) => textField(source, key) || []).join(" · "));
  });
}

function reasoningParts(block: Value): MessagePart[] {
  const inner = field(block, "reasoning_content") ?? field(block, "reasoningText");
  const texts = [
    ...["thinking", "reasoning", "text"].map((key) => textField(block, key)),
    ...[inner, ...listOf(field(block, "summary")), ...listOf(field(block, "content"))].map((it) =>
      textField(it, "text"),
    ),
  ];
  return textPart("reasoning", [...new Set(texts.filter(Boolean))].join("\n\n") || HIDDEN_REASONING);
}

function toolParts(block: Value, type: string): MessagePart[] | undefined {
  const gemini = field(block, "functionCall");
  if (CALL_BLOCKS.has(type) || gemini) return callPart(gemini ?? block);
  if (type === "invalid_tool_call") return [{ kind: "call", call: malformedCall(block) }];
  const callId = textField(block, "tool_use_id") ?? textField(block, "tool_call_id") ?? null;
  if (/_result$|^codeExecutionResult$/.test(type)) {
    const value = ["content", "output", type].map((key) => field(block, key)).find((found) => found !== undefined);
    return [{ kind: "result", callId, value: value ?? block }];
  }
  if (!/_tool_use$|_call$|^executable_?code$/i.test(type)) return undefined;
  const id = textField(block, "id") ?? null;
  const name = textField(block, "name") ?? (type.endsWith("_call") ? type.slice(0, -5) : "code_execution");
  const args = argumentsOf(block) ?? firstOf(block, ["action", "queries", "code", type]) ?? null;
  const value = firstOf(block, ["output", "outputs", "results", "error"]);
  return [
    { kind: "call", call: { id, name, args, builtIn: true } },
    ...(value === undefined ? [] : [{ kind: "result" as const, callId: id, value }]),
  ];
}

function callPart(call: Value | undefined, id = textField(call, "call_id") ?? textField(call, "id")): MessagePart[] {
  const name = textField(call, "name");
  if (name === undefined) return [];
  return [{ kind: "call", call: { id: id ?? null, name, args: argumentsOf(call) ?? null } }];
}

/** OpenAI's arguments, and any that were streamed, are JSON text. */
function argumentsOf(call: Value | undefined): Value | undefined {
  const args = firstOf(call, ["partial_json", "args", "arguments", "input"]);
  return args === undefined ? undefined : parsedArguments(args);
}

function parsedArguments(args: Value): Value {
  if (typeof args !== "string" || !/^\s*\{/.test(args) || /"\$(type|class)"/.test(args)) return args;
  try {
    return JSON.parse(args) as Value;
  } catch {
    return args;
  }
}

function malformedCall(call: Value): Call {
  return {
    id: textField(call, "id") ?? null,
    name: textField(call, "name") ?? "",
    args: field(call, "args") ?? null,
    malformed: { error: textField(call, "error") ?? null },
  };
}

/** The calls as LangChain parsed them, which are those that the graph acts on. */
function parsedCalls({ toolCalls = [], extra }: Message): Call[] {
  return [
    ...toolCalls.map((call) => ({ ...call, args: parsedArguments(call.args) })),
    ...listOf(field(extra, "invalid_tool_calls")).map(malformedCall),
  ];
}

function reasoningBeside(kwargs: Value | undefined): MessagePart[] {
  const reasoning = field(kwargs, "reasoning_content") ?? field(kwargs, "reasoning");
  return isFields(reasoning)
    ? reasoningParts(reasoning)
    : textPart("reasoning", textField({ reasoning: reasoning ?? null }, "reasoning"));
}

/** What OpenAI's integration, and those modelled on it, keep outside `content`. */
function partsBeside(kwargs: Value | undefined): MessagePart[] {
  const audio = field(kwargs, "audio");
  return [
    ...textPart("refusal", textField(kwargs, "refusal")),
    ...(textField(audio, "data") ? blockParts({ type: "audio", data: field(audio, "data") ?? null }) : []),
    ...textPart("transcript", textField(audio, "transcript")),
    ...listOf(field(kwargs, "tool_calls")).flatMap((call) => callPart(field(call, "function"), textField(call, "id"))),
    ...callPart(field(kwargs, "function_call")),
  ];
}

/** Providers cut one answer into several blocks, at each citation or streamed piece. */
function joinTexts(parts: MessagePart[]): MessagePart[] {
  const joined: MessagePart[] = [];
  for (const part of parts) {
    if (part.kind === "source") continue;
    const last = joined.at(-1);
    if (last?.kind === "text" && part.kind === "text") {
      const continues = /\s$/.test(last.text.slice(-1)) || /^[\s.,;:!?)]/.test(part.text);
      joined[joined.length - 1] = { kind: "text", text: `${last.text}${continues ? "" : "\n"}${part.text}` };
    } else joined.push(part);
  }
  return [...joined, ...parts.filter(({ kind }) => kind === "source")];
}

/** An integration keeps the provider's own form of a call or a refusal beside LangChain's. */
function withoutRepeats(parsed: Call[], parts: MessagePart[]): MessagePart[] {
  const ids = new Set(parsed.map(({ id }) => id));
  const names = new Set(parsed.map(({ name }) => name));
  const said = new Set<string>();
  const kept = parts.filter((part) => {
    if (part.kind === "call") {
      const { id, name, builtIn } = part.call;
      if (id === null) return builtIn || parsed.length === 0 || (names.has(name) ? false : parsed.length === 1);
      return !ids.has(id) && ids.add(id);
    }
    if (part.kind !== "refusal" && part.kind !== "source" && part.kind !== "transcript") return true;
    return !said.has(part.text) && said.add(part.text);
  });
  return [...kept, ...parsed.map((call): MessagePart => ({ kind: "call", call }))];
}

function firstOf(value: Value | undefined, keys: string[]): Value | undefined {
  return keys.map((key) => field(value, key)).find((found) => found !== undefined && found !== null && found !== "");
}

function listOf(value: Value | undefined): Value[] {
  return Array.isArray(value) ? value : [];
}
