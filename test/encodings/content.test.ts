import { createHash } from "node:crypto";
import { AIMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import { MemorySaver } from "@langchain/langgraph";
import { ExtData, encode } from "@msgpack/msgpack";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import script from "../../scripts/provider-threads/script.json" with { type: "json" };
import { withoutBase64 } from "../../src/encodings/attachments.js";
import { MASK, maskCredentials } from "../../src/encodings/credentials.js";
import { Decoder } from "../../src/encodings/decoder.js";
import { folded, plainJson } from "../../src/encodings/fold.js";
import { messageText, speakerOf, toolCallsOf } from "../../src/encodings/message-parts.js";
import { messageEntries, picturesOf } from "../../src/replay/describe-message.js";
import { showValue } from "../../src/replay/plain-text.js";

const PICTURE = "‹picture, image/png, 204 bytes›";
const pngUrl = `data:image/png;base64,${script.png}`;
const noise = (seed, blocks = 6) =>
  Buffer.concat(Array.from({ length: blocks }, (_, at) => createHash("sha512").update(`${seed} ${at}`).digest()));

async function stored(value) {
  const [type, bytes] = await new MemorySaver().serde.dumpsTyped(value);
  return new Decoder().decode(type, Buffer.from(bytes));
}
const told = async (message) => messageEntries(await stored(message)).map(({ label, text }) => `${label}: ${text}`);

describe("a message", () => {
  test("shows what is kept outside its content", async () => {
    const beside = (additional_kwargs) => new AIMessage({ content: "", additional_kwargs });
    const legacy = beside({ function_call: { name: "cancel", arguments: '{"order":3}' } });
    expect(await told(legacy)).toEqual(["Tool call: cancel {order: 3}"]);
    expect(toolCallsOf(await stored(legacy))).toEqual([{ id: null, name: "cancel", args: { order: 3 } }]);
    expect(await told(beside({ audio: { id: "a", transcript: "Hello." } }))).toEqual(["Assistant (spoken): Hello."]);
    expect(await told(beside({ reasoning_content: "Hm." }))).toEqual(["Assistant (reasoning): Hm."]);
    const filtered = new AIMessage({ content: "", response_metadata: { finish_reason: "content_filter" } });
    expect(await told(filtered)).toEqual([expect.stringMatching(/^Assistant \(refusal\): .*content_filter/)]);
  });

  test("that was made from content blocks says them, and reads the same at the next turn", async () => {
    const message = new HumanMessage({ id: "1", contentBlocks: [{ type: "text", text: "Hello." }] });
    expect(await told(message)).toEqual(["User: Hello."]);
    const { serde } = new MemorySaver();
    expect(await stored(await serde.loadsTyped(...(await serde.dumpsTyped(message))))).toEqual(await stored(message));
  });

  test("keeps a caption and a block of an unknown kind, and leaves reasoning out of its text", async () => {
    const content = [
      { type: "thinking", thinking: "Hm.", signature: "c2ln" },
      { type: "text", text: "Here.", cache_control: { type: "ephemeral" } },
      { type: "image", url: pngUrl, caption: "The torn box" },
      { type: "widget", price: 5 },
    ];
    expect(messageText(await stored(new AIMessage({ content })))).toBe(
      `Here.\n${PICTURE}\n{"caption":"The torn box"}\n{"type":"widget","price":5}`,
    );
  });

  test("that middleware wrote is not the user's", async () => {
    const from = (lc_source) => new HumanMessage({ content: "Text", additional_kwargs: { lc_source } });
    expect(await told(from("summarization"))).toEqual(["Summary: Text"]);
    expect(await told(from("pinned_skill"))).toEqual(["System (pinned_skill): Text"]);
    const unmarked = new HumanMessage("Here is a summary of the conversation to date:\n\nText");
    expect(await told(unmarked)).toEqual([expect.stringMatching(/^Summary \(by its wording\)/)]);
    expect(speakerOf(await stored(new HumanMessage("Here is a summary of my trip")))).toBe("human");
  });

  test("of any shape is told without throwing, and without its base64", () => {
    const keys = "type text image_url url data source summary content value name args input id citations".split(" ");
    const types = "text image image_url file reasoning tool_use non_standard refusal mcp_call x_result".split(" ");
    const { value } = fc.letrec((tie) => ({
      value: fc.oneof(
        { maxDepth: 4 },
        fc.constantFrom(null, 1, "", "a word", pngUrl, script.png),
        fc.array(tie("value"), { maxLength: 3 }),
        fc
          .tuple(fc.constantFrom(...types), fc.dictionary(fc.constantFrom(...keys), tie("value"), { maxKeys: 4 }))
          .map(([type, fields]) => ({ type, ...fields })),
      ),
    }));
    const isClean = (type, content, extra) => {
      const message = { $type: "message", type, content, extra: { additional_kwargs: { tool_outputs: extra } } };
      const texts = messageEntries(message).map(({ label, text }) => label + text);
      return ![...texts, messageText(message), showValue(message)].join().includes(script.png.slice(40, 80));
    };
    fc.assert(fc.property(fc.constantFrom("ai", "tool"), value, value, isClean), { seed: 3, numRuns: 1500 });
  });
});

describe("pictures and files", () => {
  const bytes = new Uint8Array(Buffer.from(script.png, "base64"));

  test.each([
    ["OpenAI", { type: "input_image", image_url: pngUrl }],
    ["Anthropic", { type: "image", source: { type: "base64", media_type: "image/png", data: script.png } }],
    ["Gemini", { type: "media", mimeType: "image/png", data: script.png }],
    ["Bedrock", { image: { format: "png", source: { bytes } } }],
    ["a data URL", pngUrl],
    ["bare base64", script.png],
    ["base64 in lines", script.png.replace(/.{76}/g, "$&\n")],
    ["bytes", bytes],
    ["a Buffer", Buffer.from(bytes)],
  ])("in the form of %s are described, in a message and in state", async (_, block) => {
    const message = await stored(new ToolMessage({ content: [block], tool_call_id: "1" }));
    expect(messageText(message)).toBe(PICTURE);
    expect(messageEntries(message).flatMap(picturesOf)).toEqual([{ url: pngUrl, description: PICTURE }]);
    const state = await stored({ scans: [block] });
    expect([folded(state), plainJson(state)]).toEqual([{ scans: [PICTURE] }, { scans: [PICTURE] }]);
  });

  test("are drawn only if they are stored, and their bytes are a raster image", async () => {
    const svg = '<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>';
    const urls = [
      "https://pictures.example/a.png",
      `data:image/svg+xml;base64,${btoa(svg)}`,
      `data:image/png;base64,${btoa(svg)}`,
      `data:image/svg+xml,${encodeURIComponent(svg)}`,
      `data:text/html;base64,${btoa("<h1>Hi</h1>")}`,
    ];
    const content = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    const [entry] = messageEntries(await stored(new HumanMessage({ content })));
    expect(picturesOf(entry)).toEqual([]);
    expect(entry.text.split("\n")).toEqual([
      "‹picture, not stored: https://pictures.example/a.png›",
      ...Array(3).fill(`‹picture, image/svg+xml, ${svg.length} bytes›`),
      "‹file, text/html, 11 bytes›",
    ]);
  });

  test("are found within a text, whose words stay", () => {
    expect(withoutBase64(`See ![it](${pngUrl}) now`)).toBe(`See ![it](${PICTURE}) now`);
    const isFound = (seed, blocks, encoding) =>
      withoutBase64(`{"blob": "${noise(seed, blocks).toString(encoding)}"}`) ===
      `{"blob": "‹binary data, ${blocks * 64} bytes›"}`;
    const cases = [fc.nat(), fc.integer({ min: 3, max: 15 }), fc.constantFrom("base64", "base64url")];
    fc.assert(fc.property(...cases, isFound), { seed: 3, numRuns: 300 });
    expect(withoutBase64(`${pngUrl}${"A".repeat(30_000_000)}`)).toBe("‹picture, image/png, 22,500,204 bytes›");
  });
});

test("signatures and vectors are folded, and what only resembles them is not", () => {
  const vector = Array.from({ length: 48 }, (_, at) => Math.cos(at));
  expect(folded({ signature: noise(1, 1).toString("base64"), vector, text: JSON.stringify({ vector }) })).toEqual({
    signature: "‹signature›",
    vector: "‹vector of 48 numbers›",
    text: '{"vector":‹vector of 48 numbers›}',
  });
  expect(plainJson({ vector })).toEqual({ vector });
  const readable = {
    signature: "Kind regards, Ada",
    prices: vector.map((number) => 20 + number),
    ids: vector.map((_, at) => at),
    digest: noise(1).toString("hex"),
    gene: "GATTACA".repeat(100),
    link: `https://shop.example/${"Returns-And-Refunds/2026/".repeat(20)}`,
    record: { type: "document", title: "Contract", result: "approved" },
  };
  expect(folded(readable)).toBe(readable);
});

describe("credentials", () => {
  test.each(
    `api_key apiKey APIKey OPENAI_API_KEY x-api-key api_key_staging Authorization proxy-authorization token github_token
     accessToken client_secret aws_secret_access_key password db_passwd Set-Cookie credentials private_key jwt`.split(
      /\s+/,
    ),
  )("under %s are masked at any depth", (key) => {
    const holding = (text) => ({
      [key]: text,
      deep: [{ [key]: text }],
      pairs: [[key, text]],
      json: `{"${key}": "${text}"}`,
    });
    expect(maskCredentials(holding("hunter2"))).toEqual(holding(MASK));
  });

  test("are known by their form under any key", () => {
    const holding = (text) => [`Bearer ${text}`, `postgres://app:${text}@db/app`, `https://a.example/?key=${text}&q=1`];
    expect(maskCredentials(holding("hunter2"))).toEqual(holding(MASK));
    const keys = [
      `sk-ant-${"a1".repeat(12)}`,
      `AIzaSy${"a1b".repeat(11)}`,
      `${btoa('{"alg":1}')}.${btoa('{"sub":1}')}.a1`,
    ];
    expect(maskCredentials(keys)).toEqual([MASK, MASK, MASK]);
    expect(maskCredentials("sk-bratislava-branch-office")).toBe("sk-bratislava-branch-office");
  });

  test("in JSON text are masked whole, whatever they hold", () => {
    const holding = (secret) => JSON.stringify({ db: { credentials: secret }, user: "u7" });
    const text = fc.string({ unit: fc.constantFrom(..."a\"'\\{}[]:, ") });
    const secrets = fc.oneof(text, fc.array(text), fc.record({ password: text, pin: text }));
    fc.assert(
      fc.property(secrets, (secret) => maskCredentials(holding(secret)) === holding(MASK)),
      { seed: 3 },
    );
    expect(maskCredentials(`{'token': "it's", 'a': 'b', 'pwd': 'cut sho`)).toBe(
      `{'token': "${MASK}", 'a': 'b', 'pwd': '${MASK}'`,
    );
  });

  test("are not seen in harmless keys", () => {
    const keys =
      `max_tokens maxTokens token_count tokenizer input_tokens eos_token next_page_token author authorized_by key
      idempotency_key cache_key api_key_id secret_santa user_id session_id passenger path keywords`.split(/\s+/);
    const harmless = { ...Object.fromEntries(keys.map((key) => [key, "7"])), has_password: true, token: 7 };
    expect(maskCredentials(harmless)).toBe(harmless);
  });

  test("are masked in the metadata of whatever is decoded, and nowhere else", async () => {
    const holding = (text) => ({ metadata: { api_key: text }, answer: { password: "the user's own word" } });
    expect(await stored(holding("hunter2"))).toEqual(holding(MASK));
    const secret = new ExtData(0, encode(["pydantic.types", "SecretStr", "hunter2"]));
    const fromPython = new Decoder().decode("msgpack", Buffer.from(encode([holding("hunter2"), secret])));
    expect(fromPython).toEqual([holding(MASK), MASK]);
  });
});
