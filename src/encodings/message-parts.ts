// Reads what a message says, in whichever form its provider's integration stored it. It must also run in a browser.

import { type Attachment, attachmentOf, describeAttachment, otherFields, splitAtBase64 } from "./attachments.js";
import { foldedText, plainJson } from "./fold.js";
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
const STOP_KEYS = ["finish_reason", "finishReason", "stop_reason", "stopReason", "reason", "normalized_finish_reason"];
const REFUSING_STOP =
  /^(refusal|content_filter(ed)?|guardrail_intervened|(image_)?safety|prohibited_content|blocklist|recitation|spii)$/i;

const partsOfMessage = new WeakMap<Message, MessagePart[]>();

/** The message's `type`, except that what middleware wrote in the user's name is `summary` or `system`. */
export function speakerOf(message: Message): string {
  const { type, content } = message;
  const middleware = middlewareOf(message);
  if (middleware === "summarization") return "summary";
  if (type !== "human") return type;
  if (middleware !== undefined) return "system";
  return typeof content === "string" && SUMMARY_OPENING.test(content) ? "summary" : type;
}

/** The middleware that wrote the message, if it left its mark. */
export function middlewareOf({ extra }: Message): string | undefined {
  return textField(field(extra, "additional_kwargs"), "lc_source");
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
  const { type, content, extra } = message;
  const kwargs = field(extra, "additional_kwargs");
  const inContent = (Array.isArray(content) ? content : [content]).flatMap(blockParts);
  const artifact = field(extra, "artifact");
  if (type !== "ai") {
    const calls = parsedCalls(message).map((call): MessagePart => ({ kind: "call", call }));
    return [
      ...inContent,
      ...calls,
      ...(artifact === undefined ? [] : [{ kind: "artifact" as const, value: artifact }]),
    ];
  }
  const has = (kind: MessagePart["kind"]): boolean => inContent.some((part) => part.kind === kind);
  const parts = withoutRepeats(parsedCalls(message), [
    ...(has("reasoning") ? [] : reasoningBeside(kwargs)),
    ...(has("result") ? [] : listOf(field(kwargs, "tool_outputs")).flatMap(blockParts)),
    ...joinPieces(inContent),
    ...partsBeside(kwargs),
  ]);
  return parts.some(({ kind }) => kind === "refusal") ? parts : [...parts, ...stoppedByProvider(extra)];
}

function blockParts(block: Value): MessagePart[] {
  if (typeof block === "string") return proseParts(block);
  if (block === null || tagged(block, "undefined")) return [];
  const attachment = attachmentOf(block);
  if (attachment) {
    const transcript = textField(block, "transcript") ?? textField(field(block, "extras"), "transcript");
    // Such as a caption. The other fields are settings, of one word each.
    const prose = otherFields(block).filter(
      ([key, part]) => key !== "transcript" && typeof part === "string" && part.includes(" "),
    );
    return [
      { kind: "attachment", attachment },
      ...(prose.length > 0 ? [{ kind: "data" as const, value: Object.fromEntries(prose) }] : []),
      ...textPart("transcript", transcript),
    ];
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
    typeof piece === "string" ? { kind: "text", text: foldedText(piece) } : { kind: "attachment", attachment: piece },
  );
}

function textPart(kind: Extract<MessagePart, { text: string }>["kind"], text: string | undefined): MessagePart[] {
  return text ? [{ kind, text: foldedText(text) }] : [];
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
  if (/_result$|^codeExecutionResult$/.test(type)) {
    const callId = ["tool_use_id", "tool_call_id", "toolCallId"].map((key) => textField(block, key)).find(Boolean);
    return [
      { kind: "result", callId: callId ?? null, value: firstOf(block, ["content", "output", type, "status"]) ?? block },
    ];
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
  const reasoning = firstOf(kwargs, ["reasoning_content", "reasoning"]);
  if (typeof reasoning === "string") return textPart("reasoning", reasoning);
  return isFields(reasoning) ? reasoningParts(reasoning) : [];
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

/** A filter leaves no words, and some integrations drop those of a refusal that is streamed. */
function stoppedByProvider(extra: Value | undefined): MessagePart[] {
  const metadata = field(extra, "response_metadata");
  const holders = [
    metadata,
    field(metadata, "messageStop"),
    field(metadata, "incomplete_details"),
    field(extra, "additional_kwargs"),
  ];
  const reasons = holders.flatMap((holder) => STOP_KEYS.flatMap((key) => textField(holder, key) ?? []));
  const reason = reasons.find((candidate) => REFUSING_STOP.test(candidate));
  return textPart("refusal", reason && `‹no words are stored, only the reason: ${reason}›`);
}

/** Providers cut one answer into blocks at each citation or streamed piece, also within a word. */
function joinPieces(parts: MessagePart[]): MessagePart[] {
  const joined: MessagePart[] = [];
  let ending = "";
  for (const part of parts) {
    if (part.kind === "source") continue;
    const last = joined.at(-1);
    if ((part.kind === "text" || part.kind === "reasoning") && last?.kind === part.kind) {
      const newSentence = /[.!?:›]/.test(ending) && /^[\p{Lu}‹]/u.test(part.text);
      joined[joined.length - 1] = { kind: part.kind, text: `${last.text}${newSentence ? "\n" : ""}${part.text}` };
    } else joined.push(part);
    ending = "text" in part ? part.text.slice(-1) : "";
  }
  return [...joined, ...parts.filter(({ kind }) => kind === "source")];
}

/** An integration keeps the provider's own form of a call, a refusal or a picture beside LangChain's. */
function withoutRepeats(parsed: Call[], parts: MessagePart[]): MessagePart[] {
  const seen = new Set(parsed.map(({ id }) => id));
  const names = new Set(parsed.map(({ name }) => name));
  const isFirst = (identity: string | undefined): boolean =>
    identity === undefined || seen.size < seen.add(identity).size;
  const kept = parts.filter((part) => {
    if (part.kind === "attachment") return isFirst(part.attachment.base64);
    if (part.kind === "refusal" || part.kind === "source" || part.kind === "transcript") return isFirst(part.text);
    if (part.kind !== "call") return true;
    const { id, name, builtIn } = part.call;
    // Gemini's calls have no id, and in `function_call` the names of several are run together.
    return id === null ? builtIn || !(names.has(name) || parsed.length > 1) : isFirst(id);
  });
  // Streaming takes the arguments of a built-in tool for those of a call without a name.
  const hasBuiltIn = kept.some((part) => part.kind === "call" && part.call.builtIn);
  const calls = parsed.filter(({ name, id }) => !(hasBuiltIn && name === "" && id === null));
  return [...kept, ...calls.map((call): MessagePart => ({ kind: "call", call }))];
}

function firstOf(value: Value | undefined, keys: string[]): Value | undefined {
  return keys.map((key) => field(value, key)).find((found) => found !== undefined && found !== null && found !== "");
}

function listOf(value: Value | undefined): Value[] {
  return Array.isArray(value) ? value : [];
}
