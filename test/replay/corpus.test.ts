import { beforeAll, describe, expect, test } from "vitest";
import { buildReplay } from "../../src/replay/build.js";
import { readDialogue } from "../../src/replay/dialogue.js";
import { renderHtml } from "../../src/replay/render-html.js";
import { renderTranscript } from "../../src/replay/render-text.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { connect, readRows, searchRows, statesFromChanges } from "./reading.js";

/** Every thread that is not complete, by scenario, with its reasons. All others must equal the runtime's report. */
const WHY_INCOMPLETE = {
  fanout_branch_interrupted: ["pending-writes"],
  fanout_branch_failed: ["pending-writes"],
  send_interrupted: ["pending-writes"],
  send_failed: ["pending-writes"],
  parallel_interrupts_one_answered: ["pending-writes"],
  orphan_all_checkpoints_deleted: ["no-checkpoint", "pruned-history"],
  orphan_old_checkpoints_deleted: ["pruned-history"],
  pickle_fallback: ["pickle"],
};
const INCOMPLETE = { js: 7, "js-legacy": 6, python: 8, "python-shallow": 6 };

/** What the runtimes print for values that JSON cannot hold, and what each must decode to. */
const REPRS = {
  undefined: { $type: "undefined" },
  'Set(["maps","sea"])': { $type: "set", items: ["maps", "sea"] },
  'Map([["paperback",9],[2,"two"]])': {
    $type: "map",
    entries: [
      ["paperback", 9],
      [2, "two"],
    ],
  },
  "/isbn-\\d+/i": { $type: "instance", class: "RegExp", args: ["isbn-\\d+", "i"] },
  "{'maps', 'sea'}": { $type: "set", items: ["maps", "sea"] },
  "{1: 'maps', 2: 'poems'}": {
    $type: "map",
    entries: [
      [1, "maps"],
      [2, "poems"],
    ],
  },
  "{None: 0, True: 'yes', 2.5: 'half'}": {
    $type: "map",
    entries: [
      [null, 0],
      [true, "yes"],
      [2.5, "half"],
    ],
  },
  "datetime.datetime(2024, 2, 29, 12, 0, tzinfo=datetime.timezone.utc)": {
    $type: "date",
    text: "2024-02-29T12:00:00+00:00",
  },
  "datetime.date(2024, 3, 1)": { $type: "date", text: "2024-03-01" },
  "datetime.timedelta(days=2)": { $type: "instance", class: "timedelta", args: [2, 0, 0] },
  "UUID('00000010-0000-0000-0000-000000000007')": "00000010-0000-0000-0000-000000000007",
  "Decimal('19.90')": { $type: "number", text: "19.90" },
  "<Binding.CLOTH: 'cloth'>": { $type: "instance", class: "Binding", args: ["cloth"] },
  "Book(title='The Salt Atlas', price=12.0, authors=[Author(name='I. N. Vented', born=None)])": {
    $class: "Book",
    title: "The Salt Atlas",
    price: 12,
    authors: [{ name: "I. N. Vented", born: null }],
  },
  "Parcel(grams=450, contents=['atlas', 'bookmark'])": {
    $class: "Parcel",
    grams: 450,
    contents: ["atlas", "bookmark"],
  },
  "array([[0., 1., 2.],\n       [3., 4., 5.]], dtype=float32)": expect.objectContaining({
    $type: "ndarray",
    dtype: "<f4",
    shape: [2, 3],
  }),
  "Fraction(1, 3)": expect.objectContaining({ reason: "pickle" }),
};

function inOurModel(value) {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(inOurModel);
  if ("$repr" in value) return REPRS[value.$repr] ?? value;
  if ("$int" in value) return { $type: "number", text: value.$int };
  if ("$bytes" in value)
    return { $type: "bytes", base64: value.$bytes, length: Buffer.from(value.$bytes, "base64").length };
  if (!("$message" in value))
    return Object.fromEntries(Object.entries(value).map(([key, part]) => [key, inOurModel(part)]));
  const { tool_calls, tool_call_id, ...same } = value.$message;
  return expect.objectContaining({
    ...same,
    ...(tool_calls && { toolCalls: tool_calls }),
    ...(tool_call_id && { toolCallId: tool_call_id }),
  });
}

describe.each(CORPUS_NAMES)("%s", (name) => {
  const threads = [];
  const scenario = (wanted) => threads.filter(({ expected }) => expected.scenario === wanted);
  const each = (check) => {
    for (const thread of threads) check(thread, `${thread.expected.scenario} in ${thread.expected.schema}`);
  };

  beforeAll(async () => {
    const db = connect((await loadCorpus(name)).url);
    for (const expected of expectedThreads(name)) {
      const options = { threadId: expected.thread_id, schema: expected.schema, aesKey: expected.aes_key_utf8 };
      const rows = await readRows(db, expected.schema, expected.thread_id);
      threads.push({ expected, rows, options, replay: buildReplay(rows, options) });
    }
    await db.close();
  });

  test("the steps are the runtime's history", () => {
    each(({ expected, replay }, label) => {
      const root = replay.steps.filter((step) => step.namespace === "").map((step) => step.checkpointId);
      expect(root.reverse(), label).toEqual(expected.root_history);
      expect(replay.steps, label).toHaveLength(expected.rows.checkpoints);
      expect(replay.headCheckpointId, label).toBe(expected.head_checkpoint_id);
    });
  });

  test("a replay is incomplete only for its true reason", () => {
    each(({ expected, replay }, label) => {
      const codes = replay.reasons.map(({ code }) => code);
      const why = WHY_INCOMPLETE[expected.scenario] ?? [];
      const noWritesLeft = expected.status === "no_checkpoint" && expected.rows.checkpoint_writes === 0;
      expect.soft(codes, label).toEqual(noWritesLeft ? ["no-checkpoint"] : why);
      expect(replay.complete, label).toBe(codes.length === 0);
    });
    expect(threads.filter(({ replay }) => !replay.complete)).toHaveLength(INCOMPLETE[name]);
  });

  test("every thread's final messages are the runtime's, and the dialogue has each once", () => {
    const words = ({ type, content }) => ({ type, content });
    each(({ expected, replay, rows, options }, label) => {
      expect.soft(replay.messages.map(words), label).toEqual(expected.messages ?? []);
      const { messages } = readDialogue(rows, options);
      const final = messages.filter(({ final }) => final).map(({ message }) => message);
      expect.soft(final, label).toEqual(replay.messages);
      // Any other is a duplicate, unless a fork, a deletion or the graph itself left it out.
      const others = messages.filter(({ final, superseded, step }) => !final && !superseded && step !== null);
      if (expected.scenario !== "long_chat_trimmed") expect.soft(others, label).toEqual([]);
      const pages = messages.map(({ message }) => message.content).filter((text) => /^Page \d+$/.test(text));
      expect.soft(pages, label).toEqual(pages.map((_, at) => `Page ${at + 1}`));
    });
  });

  test("values are the runtime's, in every channel that no reason names", () => {
    each(({ expected, replay }, label) => {
      const unknown = replay.reasons.filter((reason) => reason.affectsState).flatMap((reason) => reason.channels);
      if (expected.scenario.startsWith("functional")) {
        expect(replay.state.__end__ ?? null, label).toEqual(expected.values);
        return;
      }
      // getState gives a reducer's default for a channel that was never written; the rows do not hold it.
      const known = (values) =>
        Object.fromEntries(
          Object.entries(values).filter(
            ([channel, value]) =>
              !unknown.includes(channel) && (channel in replay.state || JSON.stringify(value) !== "[]"),
          ),
        );
      expect.soft(known(replay.state), label).toEqual(inOurModel(known(expected.values ?? {})));
    });
  });

  test("the head's tasks, questions, errors and next nodes are the runtime's", () => {
    each(({ expected, replay }, label) => {
      const { pending = [], next = [] } = replay.steps[replay.stateStep - 1] ?? {};
      const asked = pending.flatMap((task) => task.interrupts).filter((interrupt) => "question" in interrupt);
      expect
        .soft(asked.map(({ question }) => JSON.stringify(question)).sort(), label)
        .toEqual(expected.interrupts.map((value) => JSON.stringify(value)).sort());
      const errors = pending.filter((task) => "error" in task).map(({ node, error }) => [node, error.message ?? error]);
      expect
        .soft(errors, label)
        .toEqual(expected.tasks.filter((task) => task.error).map((task) => [task.name, task.error]));
      // The runtime leaves out a node that was resumed and waits again.
      const due = expected.scenario === "interrupt_again_same_node" ? ["pack"] : [...new Set(expected.next)].sort();
      // Without task paths, an entrypoint's name is in no row until it has finished.
      const unnamed = name === "js-legacy" && expected.scenario === "functional_interrupted";
      expect.soft(next, label).toEqual(unnamed ? [] : due);
    });
  });

  test("the changes add up to the state at each step", () => {
    each(({ replay, rows, options }, label) => {
      const states = statesFromChanges(replay);
      for (const { checkpointId: at, number } of replay.steps.slice(-4)) {
        expect(states[number - 1], label).toEqual(buildReplay(rows, { ...options, at }).state);
      }
    });
  });

  test("a replay is plain JSON, and renders", () => {
    each(({ replay }, label) => {
      expect(JSON.parse(JSON.stringify(replay)), label).toStrictEqual(replay);
      expect(renderTranscript(replay).replaceAll("\n", ""), label).not.toMatch(/[^\t\P{Cc}]|\[object Object/u);
      expect(renderHtml(replay), label).not.toMatch(/<(script|img|iframe|svg)/i);
    });
  });

  if (name !== "python-shallow")
    test("an answer is told once, with its question", () => {
      expect(scenario("interrupt_resumed")).not.toHaveLength(0);
      for (const { replay } of scenario("interrupt_resumed")) {
        const tasks = replay.steps.flatMap((step) => step.tasks).filter((task) => task.interrupts.length > 0);
        expect(tasks).toMatchObject([
          {
            node: "pack",
            interrupts: [
              { status: "answered", question: { question: "Use a padded envelope?" }, answer: "no", answeredBy: null },
            ],
          },
        ]);
      }
    });

  if (name === "js" || name === "python")
    test("a question from nested subgraphs is told once", () => {
      const transcript = renderTranscript(scenario("nested_subgraph_resumed")[0].replay);
      expect(transcript.match(/(Asked|Answer) .*/g)).toEqual([
        expect.stringMatching(/by reserve.*last copy/),
        expect.stringMatching(/yes$/),
      ]);
    });

  test("an earlier answer is not taken for the answer to a later question", () => {
    const [{ replay }] = scenario("interrupt_again_same_node");
    expect(replay.steps.at(-1).pending.flatMap((task) => task.interrupts)).toEqual([
      { status: "answered", answer: "second edition", answeredBy: null },
      { status: "unanswered", question: "Gift wrap?", answeredBy: null },
    ]);
  });

  if (name === "js-legacy")
    test("an edit that the saver lost is pointed out, and only that", () => {
      const noted = threads.filter(({ replay }) =>
        replay.steps.some((step) => /earlier branch/.test(step.notes.join())),
      );
      expect(noted).toEqual(scenario("fork_version_clash"));
      expect(noted).not.toHaveLength(0);
    });

  if (name.startsWith("python"))
    test("a missing key and a wrong key are told apart", () => {
      const [{ rows, options, expected }] = scenario("encrypted_finished");
      const text = expected.messages[0].content;
      for (const [aesKey, code] of [
        [undefined, "encrypted"],
        ["w".repeat(32), "wrong-key"],
      ]) {
        expect(buildReplay(rows, { ...options, aesKey })).toMatchObject({
          complete: false,
          messages: [],
          reasons: [{ code }],
        });
        expect(searchRows(rows, text, { aesKey })).toMatchObject({ matches: [], complete: false });
      }
      expect(searchRows(rows, text, options)).toMatchObject({ matches: [{ excerpt: text }], complete: true });
    });
});
