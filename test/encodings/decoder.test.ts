import { AIMessage, AIMessageChunk, ChatMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import { MemorySaver } from "@langchain/langgraph";
import { ExtData, encode } from "@msgpack/msgpack";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { UsageError } from "../../src/base/errors.js";
import { Decoder } from "../../src/encodings/decoder.js";
import { MAX_DEPTH, MAX_ENCODED_BYTES } from "../../src/encodings/reader.js";

const SEEDED = { seed: 5, numRuns: 400 };
const decode = (type, bytes, key?) => new Decoder().decode(type, Buffer.from(bytes), key);
const json = (text) => decode("json", text);
const msgpack = (value) => decode("msgpack", encode(value, { useBigInt64: true }));
const ext = (type, payload) => new ExtData(type, encode(payload));
const viaRuntime = async (value) => decode(...(await new MemorySaver().serde.dumpsTyped(value)));
const unreadable = (reason) => expect.objectContaining({ $type: "unreadable", reason });
const number = (text) => ({ $type: "number", text });

describe("what the JS serializer writes", () => {
  test("collections, bytes and the rest", async () => {
    const value = { set: new Set([1]), map: new Map([[2, "two"]]), none: undefined, bytes: new Uint8Array([0, 255]) };
    expect(await viaRuntime({ ...value, pattern: /a+/i, error: new Error("no") })).toEqual({
      set: { $type: "set", items: [1] },
      map: { $type: "map", entries: [[2, "two"]] },
      none: { $type: "undefined" },
      bytes: { $type: "bytes", length: 2, base64: "AP8=" },
      pattern: { $type: "instance", class: "RegExp", args: ["a+", "i"] },
      error: { $type: "instance", class: "Error", args: ["no"] },
    });
  });

  test("messages", async () => {
    const call = { id: "c1", name: "refund", args: { amount: 5 } };
    const messages = [
      new HumanMessage({ content: [{ type: "text", text: "hi" }], id: "m1" }),
      new AIMessage({ content: "", tool_calls: [call], response_metadata: { model: "m" } }),
      new ToolMessage({ content: "done", tool_call_id: "c1", name: "refund" }),
      new AIMessageChunk("part"),
      new ChatMessage("hello", "user"),
    ];
    expect(await viaRuntime(messages)).toEqual([
      { $type: "message", type: "human", content: [{ type: "text", text: "hi" }], id: "m1" },
      { $type: "message", type: "ai", content: "", toolCalls: [call], extra: { response_metadata: { model: "m" } } },
      { $type: "message", type: "tool", content: "done", toolCallId: "c1", name: "refund" },
      { $type: "message", type: "ai", content: "part" },
      { $type: "message", type: "human", content: "hello" },
    ]);
  });

  test("a tool call's arguments that imitate a message stay data", async () => {
    const args = { lc: 1, type: "constructor", id: ["langchain_core", "messages", "HumanMessage"], kwargs: {} };
    const message = await viaRuntime(new AIMessage({ content: "", tool_calls: [{ id: "c", name: "t", args }] }));
    expect(message.toolCalls[0].args).toEqual(args);
  });
});

describe("what Python writes", () => {
  const fields = { content: "hi", type: "human", additional_kwargs: {}, id: null };
  const hi = { $type: "message", type: "human", content: "hi" };
  test.each([
    [ext(0, ["builtins", "frozenset", [1]]), { $type: "set", items: [1] }],
    [ext(0, ["decimal", "Decimal", "19.90"]), number("19.90")],
    [ext(0, ["os", "system", "reboot"]), { $type: "instance", class: "system", args: ["reboot"] }],
    [ext(1, ["datetime", "date", [2024, 3, 1]]), { $type: "date", text: "2024-03-01" }],
    [ext(1, ["langgraph.types", "Send", ["node", 1]]), { node: "node", args: 1 }],
    [ext(2, ["app", "Approved", {}]), { $class: "Approved" }],
    [ext(4, ["langchain_core.messages.human", "HumanMessage", fields]), hi],
    [ext(5, ["app", "OwnMessage", fields, "model_validate_json"]), hi],
    [ext(6, ["<f4", [1], "C", new Uint8Array(4)]), expect.objectContaining({ dtype: "<f4", shape: [1] })],
    [ext(7, null), null],
    [
      [ext(8, 1), ext(1, 1), "kept"],
      [unreadable("unknown-encoding"), unreadable("malformed"), "kept"],
    ],
    [
      [2n ** 64n - 1n, -(2n ** 63n), 5n],
      [number("18446744073709551615"), number("-9223372036854775808"), 5],
    ],
    [
      [Number.NaN, -Infinity],
      [number("NaN"), number("-Infinity")],
    ],
  ])("case %#", (stored, expected) => expect(msgpack(stored)).toEqual(expected));

  test("keys that are not text", () => {
    expect(decode("msgpack", [0x82, 1, 2, 0xc0, 3])).toEqual({
      $type: "map",
      entries: [
        [1, 2],
        [null, 3],
      ],
    });
  });
});

test("numbers keep their digits", () => {
  expect(json("[1.0, 1e21, 0.000001000, 9007199254740993, 0.1234567890123456789, 1e999, 1e-999]")).toEqual([
    1,
    1e21,
    1e-6,
    ...["9007199254740993", "0.1234567890123456789", "1e999", "1e-999"].map(number),
  ]);
});

test("__proto__ and imitations of our own tags stay data", () => {
  const text = '{"__proto__":{"admin":true},"constructor":1}';
  for (const value of [json(text), msgpack(JSON.parse(text))]) {
    expect(JSON.stringify(value)).toBe(text);
    expect(value.admin).toBeUndefined();
  }
  for (const key of ["$type", "$class"]) {
    const expected = { $type: "map", entries: [[key, "message"]] };
    expect(json(`{"${key}":"message"}`)).toEqual(expected);
    expect(msgpack({ [key]: "message" })).toEqual(expected);
  }
  const nearly = { lc: 2, type: "undefined", note: "mine" };
  expect(json(JSON.stringify(nearly))).toEqual(nearly);
});

test("what cannot be read is labelled", () => {
  expect(decode("pickle", "cos\nsystem\n(S'true'\ntR.")).toEqual(unreadable("pickle"));
  expect(decode("cbor", "x")).toEqual(unreadable("unknown-encoding"));
  expect(decode("msgpack+zstd", "x")).toMatchObject({ reason: "unknown-encoding", encoding: "msgpack+zstd" });
  expect(decode("msgpack+aes", Buffer.alloc(40))).toEqual(unreadable("encrypted"));
  expect(decode("msgpack+aes", Buffer.alloc(40), "k".repeat(16))).toEqual(unreadable("wrong-key"));
  expect(() => decode("msgpack+aes", Buffer.alloc(40), "short")).toThrow(UsageError);
  for (const bad of ["", "[1,]", '{"a"}', '"open', "01", "1 2", '"\\x"', [0x22, 0xff, 0x22]]) {
    expect(json(bad)).toEqual(unreadable("malformed"));
  }
});

test("limits on nesting and size", () => {
  const nested = (depth) => `${"[".repeat(depth)}0${"]".repeat(depth)}`;
  expect(JSON.stringify(json(nested(MAX_DEPTH)))).toBe(nested(MAX_DEPTH));
  expect(json(nested(MAX_DEPTH + 1))).toEqual(unreadable("too-deep"));
  expect(decode("msgpack", Buffer.alloc(100_000, 0x91))).toEqual(unreadable("too-deep"));
  expect(decode("msgpack", [0xdd, 255, 255, 255, 255, 1])).toEqual(unreadable("malformed"));
  expect(new Decoder().decode("bytes", Buffer.alloc(MAX_ENCODED_BYTES + 1))).toEqual(unreadable("too-large"));
  const emptyLists = Buffer.concat([Buffer.from([0xdd, 0, 0x30, 0, 0]), Buffer.alloc(0x300000, 0x90)]);
  expect(decode("msgpack", emptyLists)).toEqual(unreadable("too-large"));
});

test("a recent item is reused only for the very same bytes, and never inside escaped data", () => {
  const item = (middle: string) => ({ text: `${"a".repeat(100)}${middle}${"a".repeat(100)}` });
  for (const [type, write] of Object.entries({ json: JSON.stringify, msgpack: encode })) {
    const decoder = new Decoder();
    for (const value of [[item("x")], [item("y"), item("x")], item("z"), item("y"), [item("xx")]])
      expect(decoder.decode(type, Buffer.from(write(value)))).toEqual(value);
  }
  const decoder = new Decoder();
  const stored = JSON.stringify(new HumanMessage(item("x").text));
  expect(decoder.decode("json", Buffer.from(`[${stored}]`))).toMatchObject([{ $type: "message" }]);
  expect(decoder.decode("json", Buffer.from(`{"__lc_escaped__":${stored}}`))).toEqual(JSON.parse(stored));
});

test("a known part cannot carry a value past the nesting limit", () => {
  const decoder = new Decoder();
  const pair = `["${"a".repeat(60)}",${"[".repeat(MAX_DEPTH - 2)}0${"]".repeat(MAX_DEPTH - 2)}]`;
  for (let n = 0; n < 4; n++) expect(decoder.decode("json", Buffer.from(pair))).toHaveLength(2);
  expect(decoder.decode("json", Buffer.from(`[[${pair}]]`))).toEqual(unreadable("too-deep"));
});

describe.each([
  ["json", (value) => Buffer.from(JSON.stringify(value))],
  ["msgpack", (value) => Buffer.from(encode(value))],
])("%s", (type, write) => {
  const data = fc
    .jsonValue({ stringUnit: "grapheme", maxDepth: 4 })
    .map((value) => JSON.parse(JSON.stringify(value)))
    .filter((value) => !/\$type|\$class/.test(JSON.stringify(value)));

  test("lists that share items decode to what was written, in any order", () => {
    const picks = fc.array(fc.array(fc.nat(3), { maxLength: 8 }), { minLength: 4 });
    const check = (items, lists) => {
      const decoder = new Decoder();
      for (const list of lists) {
        const value = list.map((pick) => ["x".repeat(48), items[pick]]);
        expect(JSON.stringify(decoder.decode(type, write(value)))).toBe(JSON.stringify(value));
      }
    };
    fc.assert(fc.property(fc.tuple(data, data, data, data), picks, check), { ...SEEDED, numRuns: 150 });
  });

  test("a growing list costs what was added to it", () => {
    const decoder = new Decoder();
    const items = Array.from({ length: 100 }, (_, n) => ({ n, text: `${n} `.repeat(500) }));
    const values = items.map((_, n) => decoder.decode(type, write({ chat: items.slice(0, n + 1) })));
    expect(values[99]).toEqual({ chat: items });
    expect(values[99].chat[0]).toBe(values[0].chat[0]);
    expect(decoder.weight).toBeLessThan(3 * write(items).length);
  });

  test("mangled bytes give a value that is plain JSON", () => {
    const message = ["langchain_core.messages", "AIMessage", { content: "a", tool_calls: [{ name: "t" }] }];
    const record = { lc: 2, type: "constructor", id: ["Map"], args: [[[1, 2]]], kwargs: {} };
    const sound = data.map((value) => write([value, type === "json" ? record : ext(5, message)]));
    const edits = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { minLength: 1, maxLength: 4 });
    const mangled = fc.tuple(sound, edits, fc.nat(2)).map(([bytes, changes, cut]) => {
      for (const [at, byte] of changes) bytes[at % bytes.length] = byte;
      return bytes.subarray(0, bytes.length - cut);
    });
    const check = (bytes) => {
      const value = decode(type, bytes);
      expect(JSON.parse(JSON.stringify(value))).toEqual(value);
    };
    fc.assert(fc.property(fc.oneof(mangled, fc.uint8Array()), check), { ...SEEDED, numRuns: 1000 });
  });
});
