import fc from "fast-check";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { archive, type Context, extract, init, type Replay, replay, search } from "../../src/index.js";
import { describeSteps } from "../../src/replay/describe-steps.js";
import { renderHtml } from "../../src/replay/render-html.js";
import { renderTranscript } from "../../src/replay/render-text.js";
import { stepsForPlayer } from "../../web/replay/steps.js";
import { newFolder, rowsOf } from "../extract/support.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { loadInput } from "../support/corpus.js";
import { trim } from "../support/people.js";
import { createDatabase } from "../support/postgres.js";
import { findTool } from "../support/tools.js";
import { type Application, type Chat, type GraphKind, type Order, startApplication } from "./applications.js";
import { statesFromChanges } from "./reading.js";

const say = (verb: string, more: Partial<Order> = {}): Order => ({ do: "say", text: `Please ${verb}`, verb, ...more });
const answer = (answer: unknown, more: Partial<Order> = {}): Order => ({ do: "answer", answer, ...more });
const calls = (...wanted: [string, object][]): Order => ({ do: "say", text: JSON.stringify(wanted) });
const decide = (type: string) => answer({ decisions: [{ type }] });
const words = (messages) => messages.map(({ type, content }) => ({ type, content }));
const saidIn = ({ steps }: Replay) => steps.flatMap((step) => step.said.map(({ message }) => message));
const timesIn = (text: string, part: string) => text.split(part).length - 1;

/** The steps as the terminal, the HTML page and the console tell them. */
function tellings(told: Replay): string[] {
  const inConsole = stepsForPlayer(told).flatMap(({ dividers, chatEntries }) => [
    ...dividers,
    ...chatEntries.map(({ label, text }) => `${label} ${text}`),
  ]);
  return [renderTranscript(told), renderHtml(told).split('<section id="steps">')[1] ?? "", inConsole.join("\n")];
}

test("a DeltaChannel with snapshots has each message once", async () => {
  const told = await replay(testContext(await loadInput("delta-snapshots")), "delta");
  expect(told).toMatchObject({ complete: true, messages: { length: 10 } });
  expect(saidIn(told)).toEqual(told.messages);
  for (const text of tellings(told)) expect(timesIn(text, "Refund 1 sent.")).toBe(1);
});

for (const runtime of ["JS", "Python"] as const) {
  describe.skipIf(runtime === "Python" && !findTool("python"))(runtime, () => {
    let context: Context;
    let application: Application;
    let threads = 0;
    beforeAll(async () => {
      const db = await createDatabase();
      application = await startApplication(runtime, db);
      await application("plain", "first").send(say("reply"));
      context = testContext(db, { policy: { remove: "auto" } });
      await init(context);
    });

    function newChat(kind: GraphKind) {
      const id = `thread ${++threads}`;
      const chat = application(kind, id);
      /** The replay, having checked it against the runtime. */
      const checked = async () => {
        const [told, state] = [await replay(context, id), await chat.state()];
        expect(told.reasons).toEqual([]);
        expect(words(told.messages)).toEqual(state.messages);
        expect(told.state.files ?? {}).toEqual(state.files);
        return told;
      };
      return { ...chat, id, checked };
    }

    async function expectStatesOfHistory(chat: Chat, told: Replay) {
      const states = statesFromChanges(told);
      for (const { checkpointId, messages } of await chat.history()) {
        const state = states[told.steps.findIndex((step) => step.checkpointId === checkpointId)];
        expect(words(state.messages ?? state.chat ?? [])).toEqual(messages);
      }
    }

    test("a Deep Agent, through approvals, a subagent and archives, is the same in replay, search and extract", async () => {
      const chat = newChat("deep agent");
      const task = { subagent_type: "general-purpose", description: JSON.stringify([["refund", { amount: 5 }]]) };
      await chat.send(calls(["write_file", { file_path: "/a", content: "first" }], ["task", task]));
      // The file is written, and the subagent waits: neither has reached a checkpoint.
      const waiting = await chat.checked();
      expect(Object.keys(waiting.state.files)).toEqual(["/a"]);
      expect(timesIn(renderTranscript(waiting), String(waiting.messages[1]?.content))).toBe(1);
      await chat.send(decide("approve"));
      await archive(context, { ...EVERYTHING, threadIds: [chat.id], mode: "copy" });
      await chat.send(calls(["refund", { amount: 700 }]), decide("reject"));
      await chat.send(calls(["edit_file", { file_path: "/a", old_string: "first", new_string: "second" }]));
      // Python's agent has no snapshot yet, so a trim finds nothing that can go.
      expect(await trim(context, chat.id)).toMatchObject({ trimmed: runtime === "JS" ? 1 : 0 });
      await chat.send({ do: "say", text: "Thanks", durability: "exit" });

      const told = await chat.checked();
      expect(told).toMatchObject({ messages: { length: 15 }, state: { files: { "/a": { content: "second" } } } });
      expect(told.generations).toEqual(runtime === "JS" ? [2, "live"] : [1, "live"]);
      expect(told.notes.join()).not.toMatch(/may differ/);
      const ofRoot = told.steps.filter(({ depth }) => depth === 0);
      expect(words(saidIn({ ...told, steps: ofRoot }))).toEqual(words(told.messages));
      const entries = describeSteps(told).flatMap((step) => step.entries);
      expect(entries.filter(({ text }) => text === task.description)).toMatchObject([{ label: "Prompt" }]);

      const out = newFolder();
      await extract(context, { threadIds: [chat.id], out, format: "jsonl" });
      expect(rowsOf(out, "messages").map(({ type, text }) => ({ type, content: text }))).toEqual(words(saidIn(told)));
      for (const { number, said } of told.steps.filter((step) => /^Calling/.test(step.said[0]?.message.content))) {
        const hits = [];
        await search(
          context,
          said[0].message.content,
          { threadIds: [chat.id] },
          { onHit: (hit) => void hits.push(hit) },
        );
        expect(hits).toMatchObject([{ matches: [{ step: number }] }]);
      }
    });

    test("a DeltaChannel that was trimmed at its snapshots is whole again from its generations", async () => {
      const chat = newChat("keyed delta");
      for (const verb of ["same", "subpay"]) {
        await chat.send(say(verb), say(verb), say(verb));
        expect(await trim(context, chat.id)).toMatchObject({ trimmed: 1 });
      }
      await chat.send(say("reply"));
      const told = await chat.checked();
      expect(told).toMatchObject({ generations: [2, "live"], messageChannel: "chat", messages: { length: 17 } });
      expect(words(saidIn(told))).toEqual(words(told.messages));
      expect(told.notes).toEqual(["Rebuilt from the writes of a DeltaChannel: chat (as a list of messages)."]);
      for (const text of tellings(told)) expect(timesIn(text, "Noted.")).toBe(3);
    });

    test("the application's own reducer is doubted until a snapshot, and then not guessed", async () => {
      const chat = newChat("own reducer");
      await chat.send(say("reply"));
      expect((await replay(context, chat.id)).notes.join()).toMatch(/No snapshot confirms the reducer of messages/);
      await chat.send(say("reply"), say("reply"));
      const told = await replay(context, chat.id);
      expect(told).toMatchObject({ messages: [], reasons: [{ code: "delta-channel", affectsState: true }] });
      expect(words(saidIn(told)).reverse()).toEqual((await chat.state()).messages);
    });

    test.each(["ask", "subask"])("a second answer comes after the first, on its own branch: %s", async (verb) => {
      const chat = newChat("delta");
      await chat.send(say(verb));
      const from = (await chat.state()).checkpointId;
      await chat.send(answer("granted"), answer("refused", { from }));
      for (const text of tellings(await chat.checked())) {
        expect(text.match(/(?<!Decided )granted|refused|Branch \d/g)).toEqual(["granted", "Branch 2", "refused"]);
      }
    });

    test("a subgraph's error comes once, after its cause, also when a retry succeeds", async () => {
      const chat = newChat("plain");
      for (const [order, after] of [
        [say("nested", { fails: true }), []],
        [{ do: "retry" }, ["Paid"]],
      ] as const) {
        await chat.send(order);
        for (const text of tellings(await chat.checked())) {
          expect(text.match(/Checked|bank offline|Paid/g)).toEqual(["Checked", "Checked", "bank offline", ...after]);
        }
      }
    });

    test("a subgraph whose end was not saved is not said to be waiting", async () => {
      const chat = newChat("delta");
      await chat.send(say("subask", { durability: "exit" }));
      expect(renderTranscript(await chat.checked())).toMatch(/No answer is stored.*Still to run/s);
      await chat.send(answer("yes", { durability: "exit" }));
      const transcript = renderTranscript(await chat.checked());
      expect(transcript).toMatch(/Approve\?.*The run went on.*Decided yes/s);
      expect(transcript).not.toMatch(/did not finish|Still to run/);
    });

    test("an input that is run again was said once", async () => {
      const chat = newChat("plain");
      await chat.send(say("reply"));
      await chat.send({ do: "retry", from: (await chat.history()).at(-1)?.checkpointId });
      expect(saidIn(await chat.checked()).map(({ type }) => type)).toEqual(["human", "ai", "ai"]);
    });

    if (runtime === "JS")
      test("an answer from a machine whose clock is behind follows its question", async () => {
        const chat = newChat("delta");
        await chat.send(say("subask"));
        onCleanup(() => void vi.useRealTimers());
        vi.setSystemTime(Date.now() - 3_600_000);
        await chat.send(answer("yes"));
        vi.useRealTimers();
        const told = await replay(context, chat.id);
        expect(told.notes.join()).toMatch(/clock went back/);
        expect(words(told.messages)).toEqual((await chat.state()).messages);
        for (const text of tellings(told)) expect(text).toMatch(/Please subask.*Checked.*Approve\?.*Decided yes/s);
      });

    test("any run of turns, edits and forks has the runtime's states, and each message once", async () => {
      const turn = fc.record({
        verb: fc.constantFrom(
          ...[
            "reply+other",
            "reply+ask",
            "other+pay",
            "subask+reply",
            "nested",
            "drop",
            "clear",
            "overwrite",
            "reword",
          ],
        ),
        fails: fc.boolean(),
        instead: fc.constantFrom("nothing", "nothing", "nothing", "edit", "fork"),
        back: fc.nat(8),
      });
      const script = fc.tuple(
        fc.constantFrom<GraphKind>("plain", "keyed", "delta", "keyed delta"),
        fc.constantFrom("sync", "async", "exit"),
        fc.array(turn, { minLength: 5, maxLength: 5 }),
      );
      const check = async ([kind, durability, turns]) => {
        const chat = newChat(kind);
        const reported = new Set();
        let next: string[] = [];
        for (const [at, { verb, fails, instead, back }] of turns.entries()) {
          let order = say(verb, { text: `Turn ${at}`, fails });
          if (at > 0 && instead === "edit") order.do = "edit";
          else if (at > 0 && instead === "fork") order.from = (await chat.history())[back]?.checkpointId;
          else if (next.length > 0) order = /ask/.test(next.join()) ? answer("yes") : { do: "retry" };
          await chat.send({ ...order, durability });
          const state = await chat.state();
          for (const { content } of state.messages) reported.add(content);
          next = state.next;
        }
        const told = await chat.checked();
        await expectStatesOfHistory(chat, told);
        const said = saidIn(told).map(({ content }) => content);
        expect(said).toEqual([...new Set(said)]);
        expect(said).toEqual(expect.arrayContaining([...reported]));
      };
      await fc.assert(fc.asyncProperty(script, check), { seed: 17, numRuns: 8, endOnFailure: true });
    });
  });
}
