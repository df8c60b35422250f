import fc from "fast-check";
import { expect, test } from "vitest";
import { DamagedError, RefusedError } from "../../src/index.js";
import { buildReplay, diffCheckpoints } from "../../src/replay/build.js";
import { changesBetween } from "../../src/replay/changes.js";
import { renderHtml } from "../../src/replay/render-html.js";
import { renderDiff, renderTranscript } from "../../src/replay/render-text.js";
import { ThreadRows } from "../../src/replay/thread-rows.js";
import { applyChanges, searchRows } from "./reading.js";

// Rows that no runtime here writes, put together as binary COPY.
const TYPES = { checkpoint: "jsonb", metadata: "jsonb", blob: "bytea", idx: "integer" };

function add(rows, generation, [table, values], types = {}) {
  const columns = Object.keys(values).map((name) => ({ name, type: types[name] ?? TYPES[name] ?? "text" }));
  const int = (value) => Buffer.from(new Int32Array([value]).buffer).reverse();
  const fields = columns.flatMap(({ name, type }) => {
    const value = values[name];
    if (value === null) return int(-1);
    const encoded = {
      jsonb: () => `\x01${JSON.stringify(value)}`,
      json: () => JSON.stringify(value),
      integer: () => int(value),
      uuid: () => Buffer.from(value.replaceAll("-", ""), "hex"),
    };
    const bytes = Buffer.from(encoded[type]?.() ?? value);
    return [int(bytes.length), bytes];
  });
  const row = Buffer.concat([Buffer.from([0, columns.length]), ...fields]);
  rows.add(generation, table, { columns }, { pieces: [row], bytes: row.length });
  row.fill(0);
  return rows;
}

const checkpoint = (id, parent, versions, metadata = {}, checkpoint_ns = "") => [
  "checkpoints",
  {
    checkpoint_ns,
    checkpoint_id: id,
    parent_checkpoint_id: parent,
    checkpoint: { channel_versions: versions },
    metadata: { source: "loop", ...metadata },
  },
];
const blob = (channel, version, value) => [
  "checkpoint_blobs",
  { channel, version, type: "json", blob: JSON.stringify(value) },
];
const write = (id, task_id, idx, channel, value, task_path = "") => [
  "checkpoint_writes",
  { checkpoint_id: id, task_id, idx, channel, type: "json", blob: JSON.stringify(value), task_path },
];
const collect = (list, generation = 1, rows = new ThreadRows()) =>
  list.reduce((all, row) => add(all, generation, row), rows);
const build = (rows, more = {}) => buildReplay(rows, { threadId: "t", schema: "public", ...more });

test("two conversations with the same blob versions do not mix", () => {
  const rows = collect([checkpoint("z", null, { said: 1 }), blob("said", "1", "old")]);
  rows.setParent(2, null);
  collect([checkpoint("a", null, { said: 1 }), blob("said", "1", "new")], 2, rows);
  const replay = build(rows);
  expect(replay).toMatchObject({ headCheckpointId: "a", state: { said: "new" }, complete: true });
  expect(replay.steps).toMatchObject([{ changes: [{ after: "old" }] }, { changes: [{ after: "new" }] }]);

  rows.setParent(3, 1);
  collect([blob("said", "1", "mended")], 3, rows);
  expect(build(rows)).toMatchObject({ headCheckpointId: "z", state: { said: "mended" }, conversations: 2 });
});

test("each shallow generation keeps its own values", () => {
  const rows = new ThreadRows();
  for (const n of [1, 2]) {
    const shallow = ["checkpoints", { checkpoint: { id: `c${n}`, channel_versions: { turn: n } }, metadata: {} }];
    collect([shallow, ["checkpoint_blobs", { channel: "turn", type: "json", blob: `${n}0` }]], n, rows);
  }
  const replay = build(rows);
  expect(replay.steps).toMatchObject([{ changes: [{ after: 10 }] }, { changes: [{ before: 10, after: 20 }] }]);
  expect(replay.notes).toHaveLength(1);
});

test("a channel that Python emptied is told from one whose blob is lost", () => {
  const python = (id, parent, step, versions, updated) => [
    "checkpoints",
    {
      checkpoint_id: id,
      parent_checkpoint_id: parent,
      checkpoint: { channel_values: {}, channel_versions: versions, updated_channels: updated },
      metadata: { source: "loop", step },
    },
  ];
  const start = [
    python("a", null, 0, { brief: 1 }, ["brief"]),
    blob("brief", "1", [1]),
    write("a", "t", 0, "lost", [2]),
  ];
  const versions = { brief: 2, untracked: 2, lost: 2 };
  const missing = (step) => build(collect([...start, python("b", "a", step, versions, ["lost", "untracked"])])).reasons;
  expect(missing(1)).toMatchObject([{ code: "missing-blob", channels: ["lost"] }]);
  // Steps were skipped, so the rows do not tell.
  expect(missing(5)).toMatchObject([{ channels: ["brief", "lost", "untracked"] }]);
});

test("uuid and json columns", () => {
  const id = "1f0aa7a2-5f0e-6d30-8001-3f6a1c2b9d10";
  const rows = add(new ThreadRows(), 1, checkpoint(id, null, {}, { user: "u" }), {
    checkpoint_id: "uuid",
    metadata: "json",
  });
  expect(build(rows).steps).toMatchObject([{ checkpointId: id, metadata: { user: "u" } }]);
});

test("a row that does not fit its table is damage", () => {
  const row = { pieces: [Buffer.from([0, 1, 0, 0, 0, 0])], bytes: 6 };
  expect(() => new ThreadRows().add(1, "checkpoints", { columns: [] }, row)).toThrow(DamagedError);
});

test("a cycle of parents is cut and reported; a parent from a fast clock is followed", () => {
  const cyclic = build(collect([checkpoint("a", "b", {}), checkpoint("b", "a", {}), checkpoint("c", "c", {})]));
  expect(cyclic.steps.map((step) => step.previous)).toEqual([null, 1, null]);
  expect(cyclic.reasons).toMatchObject([{ code: "damaged-checkpoint" }]);
  expect(build(collect([checkpoint("a", "b", {}), checkpoint("b", null, {})]))).toMatchObject({
    complete: true,
    steps: [{ checkpointId: "b" }, { checkpointId: "a", previous: 1 }],
    notes: [expect.stringMatching(/clock went back.*step 1/)],
  });
});

test("a thread past a limit is refused", () => {
  const distinct = Array.from({ length: 30 }, (_, n) => blob("doc", `${n}`, `${n}`.padEnd(100_000)));
  expect(() => collect(distinct, 1, new ThreadRows({ maxBytes: 2 ** 20 }))).toThrow(/too large to replay.* 1 MiB/);
  const forks = Array.from({ length: 140 }, (_, n) => checkpoint(`c${n}`, null, { doc: 1 }));
  expect(() => build(collect([...forks, blob("doc", "1", "x".repeat(2 ** 20))]))).toThrow(RefusedError);
});

test("hostile text stays text", () => {
  const text = '\x1b]0;x\x07\x9b2J\r\u202e\u2066</dd><script>alert(1)</script>"\n2. forged step';
  const rows = collect([
    checkpoint("0", null, {}),
    checkpoint(text, "0", {}, { [text]: text }, text),
    checkpoint(`z${text}`, "0", { [text]: 1, messages: 1, [`${text}!`]: 1 }),
    blob(text, "1", { [text]: text }),
    blob("messages", "1", [{ role: "ai", name: text, content: text, tool_calls: [{ name: text, args: text }] }]),
    ...["__interrupt__", "__resume__", "__error__"].map((channel, n) =>
      write("0", "t", n, channel, text, `~__pregel_pull, ${text}`),
    ),
  ]);
  const replay = build(rows, { threadId: text, schema: text });
  const html = renderHtml(replay);
  const colored = renderTranscript(replay, { color: true });
  const plain = renderTranscript(replay);
  // biome-ignore lint/suspicious/noControlCharactersInRegex: our own colours
  expect(colored.replace(/\x1b\[\d+m/g, "")).toBe(plain);
  for (const output of [plain, renderDiff(diffCheckpoints(rows, "0", `z${text}`)), html]) {
    expect(output).toContain("\\u001b]0;x\\u0007");
    expect(output).not.toMatch(/[^\n\P{Cc}]|[\u202e\u2066]/u);
  }
  expect(plain).not.toMatch(/^\s*2\. forged/m);
  expect(html).not.toMatch(/<script|<\/dd>&#60;|alert\(1\)</);
  expect(html).toContain("&#60;script&#62;");
  expect(html).toMatch(/Content-Security-Policy" content="default-src 'none'; style-src 'sha256-/);
});

test("changes turn any state into any other", () => {
  const small = fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 3 },
      fc.nat(3),
      fc.nat(3).map((n) => "x".repeat(150 * n)),
      fc.array(tie("value")),
      tie("fields"),
    ),
    fields: fc.dictionary(fc.constantFrom("a", "b", "__proto__"), tie("value")),
  })).fields;
  const check = (before, after) => {
    const changes = changesBetween(new Map(Object.entries(before)), new Map(Object.entries(after)));
    expect(applyChanges(before, changes)).toEqual(JSON.parse(JSON.stringify(after)));
  };
  fc.assert(fc.property(small, small, check), { seed: 5, numRuns: 500 });
});

test("mangled rows give a replay, the same in any order", () => {
  const id = fc.constantFrom("a", "b", "c", "d");
  const namespace = fc.constantFrom("", "", "n:t", "n:t|m:u", "|");
  const channel = fc.constantFrom(
    "messages",
    "__proto__",
    "$type",
    "__start__",
    "__pregel_tasks",
    "__interrupt__",
    "__resume__",
    "__error__",
    "branch:to:n",
    "join:n+m:o",
  );
  const key = fc.constantFrom(
    "lc",
    "type",
    "id",
    "kwargs",
    "args",
    "$type",
    "role",
    "content",
    "tool_calls",
    "name",
    "value",
    "node",
    "toString",
    "",
    "n:t",
    "messages",
  );
  const leaf = fc.constantFrom(null, 1, 2, -1.5, "a", "user", "constructor", "unreadable", "message", true);
  const { odd } = fc.letrec((tie) => ({
    odd: fc.oneof(
      { maxDepth: 3 },
      leaf,
      fc.array(tie("odd"), { maxLength: 3 }),
      fc.dictionary(key, tie("odd"), { maxKeys: 4 }),
    ),
  }));
  const byChannel = fc.oneof(odd, fc.dictionary(channel, leaf), fc.dictionary(channel, odd));
  const some = (fields) =>
    fc.oneof({ arbitrary: odd, weight: 1 }, { arbitrary: fc.record(fields, { requiredKeys: [] }), weight: 5 });
  const stored = {
    checkpoint_ns: namespace,
    channel,
    type: fc.constantFrom("json", "json", "json", "msgpack", "empty", "json+aes", null),
    blob: odd.map((value) => JSON.stringify(value)),
  };
  const table = (name, fields, keys) =>
    fc
      .uniqueArray(fc.record(fields), { maxLength: 8, selector: (row) => keys.map((column) => row[column]).join() })
      .map((list) => list.map((row) => [name, row]));
  const thread = fc.tuple(
    table(
      "checkpoints",
      {
        checkpoint_ns: namespace,
        checkpoint_id: id,
        parent_checkpoint_id: fc.option(id),
        checkpoint: some({
          v: leaf,
          ts: odd,
          channel_versions: byChannel,
          channel_values: byChannel,
          versions_seen: odd,
        }),
        metadata: some({
          source: fc.constantFrom("loop", "input", "update", 1),
          step: leaf,
          parents: fc.dictionary(namespace, id),
          counters_since_delta_snapshot: byChannel,
          $type: leaf,
        }),
      },
      ["checkpoint_ns", "checkpoint_id"],
    ),
    table("checkpoint_blobs", { ...stored, version: fc.constantFrom("1", "2") }, [
      "checkpoint_ns",
      "channel",
      "version",
    ]),
    table(
      "checkpoint_writes",
      {
        ...stored,
        checkpoint_id: id,
        task_id: fc.constantFrom("t", "u", "00000000-0000-0000-0000-000000000000"),
        idx: fc.integer({ min: -4, max: 2 }),
        task_path: fc.constantFrom("", "~__pregel_push, 1"),
      },
      ["checkpoint_ns", "checkpoint_id", "task_id", "idx"],
    ),
  );
  const check = (tables) => {
    const rows = collect(tables.flat());
    const replay = build(rows);
    expect(replay.steps.map((step) => step.number)).toEqual(tables[0].map((_, index) => index + 1));
    expect(JSON.stringify(build(collect(tables.flat().reverse())))).toBe(JSON.stringify(replay));
    expect(renderTranscript(replay)).toContain("Thread");
    expect(renderHtml(replay)).toContain("</html>");
    expect(searchRows(rows, "absent").matches).toEqual([]);
  };
  fc.assert(fc.property(thread, check), { seed: 5, numRuns: 200 });
});
