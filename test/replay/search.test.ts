import { createHash } from "node:crypto";
import { AIMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import {
  Annotation,
  DeltaChannel,
  interrupt,
  MessagesAnnotation,
  messagesDeltaReducer,
  Send,
  START,
  StateGraph,
} from "@langchain/langgraph";
import pg from "pg";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { archive, type Context, replay, type SearchHit, search, show } from "../../src/index.js";
import { describeSteps } from "../../src/replay/describe-steps.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { expectedThreads, loadCorpus } from "../support/corpus.js";
import { failStore } from "../support/interference.js";
import { entriesOf } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { startServer } from "../support/serving.js";

const NOISE = Buffer.concat(Array.from({ length: 40 }, (_, at) => createHash("sha512").update(`${at}`).digest()));
const PICTURE = Buffer.concat([Buffer.from("89504e470d0a1a0a", "hex"), NOISE]).toString("base64");
const API_KEY = "sk-plover-0123456789";

async function run(context: Context, query, selection = {}) {
  const hits: SearchHit[] = [];
  const report = await search(context, query, selection, { onHit: (hit) => void hits.push(hit) });
  return { ...report, hits, ids: hits.map(({ threadId }) => threadId).sort() };
}

const calling = (name: string, args: object, id = name) =>
  new AIMessage({ content: "", tool_calls: [{ id, name, args }] });

describe("in threads of the real runtime", () => {
  let context: ReturnType<typeof testContext>;
  const idsOf = async (query) => (await run(context, query)).ids;

  beforeAll(async () => {
    const { db, saver: checkpointer } = await databaseWith();
    const graphOf = (nodes: object, State = MessagesAnnotation, options: object = { checkpointer }) => {
      const graph = new StateGraph(State).addSequence(Object.entries(nodes));
      return graph.addEdge(START, Object.keys(nodes)[0]).compile(options);
    };
    const say = (graph, thread_id: string, content, additional_kwargs = {}) =>
      graph.invoke({ messages: [new HumanMessage({ content, additional_kwargs })] }, { configurable: { thread_id } });
    const adding = (message) => () => ({ messages: [message] });

    const cited = ["The fee is ", "waived for members."].map((text) => ({ type: "text", text }));
    const prose = graphOf({
      think: () => ({}),
      answer: adding(new AIMessage("We **cannot\nrefund** the cafe\u0301  bill.")),
      cite: adding(new AIMessage({ content: cited })),
    });
    await say(prose, "prose", "I don’t want it");

    const refund = graphOf({
      call: adding(calling("issue_refund", { order: 8841 })),
      tool: adding(
        new ToolMessage({ tool_call_id: "issue_refund", content: '{"note": "Zo\\u00eb said \\"ok\\"\\nthen left"}' }),
      ),
    });
    await say(refund, "called", "money back");
    const pending = graphOf({ call: adding(calling("issue_refund", { order: 17 })), ask: () => interrupt("Sure?") });
    await say(pending, "pending", "money back for 8841");
    const Private = Annotation.Root({ scratch: MessagesAnnotation.spec.messages });
    const inner = graphOf({ call: () => ({ scratch: [calling("Issue_Refund", { order: 5 })] }) }, Private, {});
    await say(graphOf({ delegate: () => inner.invoke({ scratch: [] }).then(() => ({})) }), "nested", "money back");
    await say(graphOf({ call: adding(calling("issue_refund_status", {})) }), "mentioned", "call issue_refund");

    const Delta = Annotation.Root({ messages: new DeltaChannel(messagesDeltaReducer, { snapshotFrequency: 3 }) });
    const reply = ({ messages }) => ({ messages: [new AIMessage(`Reply number ${messages.length}.`)] });
    const delta = graphOf(
      { reply, call: () => ({ messages: [calling("write_todos", {}, crypto.randomUUID())] }) },
      Delta,
    );
    for (const turn of ["one", "two", "three"]) await say(delta, "delta", `Turn ${turn}.`);

    const picture = [
      { type: "text", text: "see the receipt" },
      { type: "image_url", image_url: { url: `data:image/png;base64,${PICTURE}` } },
    ];
    const saved = adding(new ToolMessage({ tool_call_id: "x", content: JSON.stringify({ scan: PICTURE }) }));
    // Python's runtime copies a run's configuration into each checkpoint's metadata.
    const labelling = Object.create(checkpointer);
    labelling.put = (config, checkpoint, metadata, versions) =>
      checkpointer.put(config, checkpoint, { ...metadata, authorization: API_KEY, desk: "north tower" }, versions);
    const Uploads = Annotation.Root({ ...MessagesAnnotation.spec, uploads: Annotation() });
    const secret = graphOf({ saved, keep: () => ({ uploads: [PICTURE] }) }, Uploads, { checkpointer: labelling });
    await say(secret, "secret", picture, { api_key: API_KEY, campaign: "spring sale" });

    const fanOut = new StateGraph(MessagesAnnotation)
      .addNode("summarise", () => ({}))
      .addConditionalEdges(START, () => [new Send("summarise", { chapter: "The salt marsh" })]);
    await say(fanOut.compile({ checkpointer }), "sent", "go");

    context = testContext(db);
    await archive(context, { ...EVERYTHING, threadIds: ["prose", "called", "nested", "delta"] });
  });

  test.each([
    ["I don't want", "prose"],
    ["  we cannot refund the CAFÉ bill ", "prose"],
    ["fee is waived", "prose"],
    ['Zoë said "ok" then left', "called"],
    ["turn two", "delta"],
    ["see the receipt", "secret"],
    ["spring sale", "secret"],
    ["north tower", "secret"],
    ["salt marsh", "sent"],
  ])("%j is found", async (text, threadId) => {
    expect(await run(context, text)).toMatchObject({ ids: [threadId], searched: 8, incomplete: 0, stopped: false });
  });

  test("base64, credentials and the runtime's bookkeeping are not", async () => {
    for (const text of [PICTURE.slice(900, 912), API_KEY, "plover", "summarise"])
      expect(await idsOf(text), text).toEqual([]);
  });

  test.each([
    ["prose", "cannot refund", "answer"],
    ["prose", "don't want", "Input"],
    ["called", "then left", "tool"],
    ["delta", "reply number 4", "reply"],
  ])("%s: %j has one hit, at the step that says it", async (threadId, text, title) => {
    const [{ matches }] = (await run(context, text)).hits;
    expect(matches).toHaveLength(1);
    const steps = describeSteps(await replay(context, threadId));
    expect(steps[matches[0].step - 1]).toMatchObject({ title, step: { checkpointId: matches[0].checkpointId } });
  });

  test("a tool is found by its whole name: called, pending, in a subgraph or in a DeltaChannel", async () => {
    expect(await idsOf({ tool: "issue_refund" })).toEqual(["called", "nested", "pending"]);
    expect((await run(context, { tool: "write_todos" })).hits).toMatchObject([{ matches: { length: 3 } }]);
    expect(await idsOf({ tool: "refund" })).toEqual([]);
  });

  test("with a tool, the text must be in the call's arguments or result", async () => {
    expect(await idsOf("8841")).toEqual(["called", "pending"]);
    expect(await idsOf({ tool: "issue_refund", text: "8841" })).toEqual(["called"]);
    expect(await idsOf({ tool: "issue_refund", text: "zoë" })).toEqual(["called"]);
  });

  test("a query that could find nothing is refused, and not journalled", async () => {
    const before = await entriesOf(context, "search");
    for (const query of [{}, " \n", "\u200b", "x".repeat(1001), { tool: " " }])
      await expect(run(context, query)).rejects.toMatchObject({ exitCode: 2 });
    expect(await entriesOf(context, "search")).toEqual(before);
  });

  test("the command and the API take a tool", async () => {
    const { stdout } = await runCli(["search", "--tool", "issue_refund", "17"], envOf(context));
    expect(stdout).toMatch(
      /^Thread "pending".*\n.* step 3, messages: issue_refund .*17.*\n\nFound in 1 of 8 threads\./,
    );
    const { admin } = await startServer(context);
    const { body } = await admin.post("/api/v1/search", { tool: "issue_refund", text: "17" });
    expect(body.items).toMatchObject([{ thread: { threadId: "pending" }, matches: [{ step: 3 }] }]);
  });
});

test("what could not be read is named, and never passes for a thread without the text", async () => {
  const { db } = await databaseWith("gappy", "ruined", "sound");
  await db.query("delete from checkpoint_blobs where thread_id = 'gappy' and channel = 'notes'");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, threadIds: ["ruined", "sound"] });
  RUINS["a flipped byte"](pathOf(context, (await show(context, "ruined")).key));
  for (const query of ["absent", { tool: "absent" }]) {
    expect(await run(context, query)).toMatchObject({
      ...{ searched: 2, found: 0, stopped: false },
      incompleteThreads: [{ threadId: "gappy" }],
      failures: [{ threadId: "ruined", exitCode: 5 }],
    });
  }
  const { code, stderr } = await runCli(["search", "absent", "--json"], envOf(context));
  expect(code).toBe(5);
  expect(stderr).toMatch(/was not searched: "gappy".*1 thread could not be read, and may match too/s);

  const stopped = await search(context, "absent", {}, { onHit() {}, signal: AbortSignal.abort() });
  expect(stopped).toMatchObject({ searched: 0, stopped: true });
});

test("no query is made for each thread, and an outage leaves none uncounted", async () => {
  const context = testContext(await loadCorpus("js"));
  const ids = expectedThreads("js").flatMap(({ schema, thread_id }) => (schema === "public" ? thread_id : []));
  const [archived, live] = [ids.slice(0, 40), ids.slice(40)];
  await archive(context, { ...EVERYTHING, threadIds: archived });
  const spy = vi.spyOn(pg.Client.prototype, "query");
  const statementsFor = async (threadIds: string[]) => {
    spy.mockClear();
    expect(await run(context, "e", { threadIds })).toMatchObject({ searched: threadIds.length });
    return spy.mock.calls.length;
  };
  expect(await statementsFor(ids)).toBeLessThan((await statementsFor([archived[0], live[0]])) + 15);

  await failStore(context, "download", /./);
  const { searched, failed, stopped } = await run(context, "e", { threadIds: archived });
  expect({ searched, failed, stopped }).toEqual({ searched: 0, failed: 40, stopped: true });
});
