import { readFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import script from "../../scripts/provider-threads/script.json" with { type: "json" };
import { MASK } from "../../src/encodings/credentials.js";
import { messageText, speakerOf, toolCallsOf } from "../../src/encodings/message-parts.js";
import {
  archive,
  exportBundle,
  extract,
  list,
  openFolderSink,
  replay,
  restore,
  search,
  show,
  threads,
} from "../../src/index.js";
import { messageEntries } from "../../src/replay/describe-message.js";
import { renderHtml } from "../../src/replay/render-html.js";
import { renderTranscript } from "../../src/replay/render-text.js";
import { launchBrowser, seriousFindings, watchedPage } from "../support/browser.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { loadCorpus } from "../support/corpus.js";
import { filesUnder } from "../support/journal.js";
import { hasServer } from "../support/servers.js";
import { API_TOKEN, startServer, threadPath } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";

const PICTURE = "‹picture, image/png, 204 bytes›";
const SECRET = "made-up-secret";
const THREADS = ["js", "python"].flatMap((schema) =>
  [...Object.keys(script.turns), ...(schema === "js" ? ["gemini.google"] : [])].flatMap((provider) =>
    ["whole", "streamed", "v1"].map((form) => [schema, `${provider}/${form}`]),
  ),
);

/** What the stand-in answered to each request, as it should read. */
const ANSWERS = {
  refund: [
    "Assistant (reasoning): The receipt shows 900.",
    "Assistant: I will refund it now.",
    "Tool call: refund {order: 7, amount: 900}",
    "Assistant: Your refund is on its way.",
  ],
  lookUp: [
    expect.stringMatching(/^Tool call \(built-in\): .*returns policy/),
    "Assistant: Returns are free for 30 days.",
  ],
  refuse: ["Assistant (refusal): I cannot share that."],
  speak: ["Assistant: ‹audio, audio/wav, 164 bytes›", "Assistant (spoken): Nine hundred is coming back."],
  draw: [expect.toBeOneOf([`Assistant: Here is the label.\n${PICTURE}`, `Assistant: ${PICTURE}\nHere is the label.`])],
  malformed: [expect.stringContaining('Tool call (malformed): wire_money {"amount": nine hundred}')],
};
/** Where the integration itself stored something else: it dropped words, or it made one call twice. */
const STORED_INSTEAD = {
  "js openai-chat/streamed": { refuse: ["Assistant: ‹empty›"] },
  "js gemini.google/v1": { refund: ANSWERS.refund.toSpliced(2, 0, ANSWERS.refund[2]) },
  "python openai-chat/whole": { refund: ANSWERS.refund.slice(1) },
  "python openai-chat/v1": { refund: ANSWERS.refund.slice(1) },
  "python openai-chat/streamed": {
    refund: ANSWERS.refund.slice(1),
    refuse: ["Assistant (refusal): ‹no words are stored, only the reason: refusal›"],
    speak: ["Assistant: ‹empty›"],
  },
};

let db: Awaited<ReturnType<typeof loadCorpus>>;
let contexts: Record<string, ReturnType<typeof testContext>>;
beforeAll(async () => {
  db = await loadCorpus("providers");
  contexts = {
    js: testContext(db, { schema: "js" }),
    python: testContext(db, { schema: "python", index: ["user_id", "openai_api_key"] }),
  };
});

test.each(THREADS)("%s %s reads as the provider answered", async (schema, threadId) => {
  const replayed = await replay(contexts[schema], threadId);
  const { messages } = replayed;
  const answers = { ...ANSWERS, ...STORED_INSTEAD[`${schema} ${threadId}`] };
  const told = messages
    .filter(({ type }) => type === "ai")
    .flatMap(messageEntries)
    // JavaScript's agent names its messages "model".
    .map(({ label, text }) => `${label.replace(/ \(model\)|model, /, "")}: ${text}`)
    .filter((line) => !/^Tool result|^Assistant \(source\)|withheld by the provider/.test(line));
  expect(told).toEqual(script.turns[threadId.split(/[./]/)[0]].flatMap((turn) => answers[turn]));
  expect(messageText(messages[0])).toBe(
    `${script.asks.refund}\n${PICTURE}\n‹file invoice.pdf, application/pdf, 125 bytes›`,
  );
  expect(toolCallsOf(messages[1])[0]).toMatchObject({ name: "refund", args: { order: 7, amount: 900 } });

  const text = renderTranscript(replayed);
  expect(text.split("Your refund is on its way.")).toHaveLength(2);
  for (const shown of [text, renderHtml(replayed).replace(/<head>.*<\/head>/s, "")]) {
    expect(shown).toContain("‹vector of 64 numbers›");
    expect(shown).not.toMatch(/[\w+/]{60}/);
  }
  expect(JSON.stringify(replayed)).not.toContain(SECRET);
});

test.each(["js", "python"])("%s: a summary is not the user speaking", async (schema) => {
  expect((await replay(contexts[schema], "summary/middleware")).messages.map(speakerOf)).toEqual([
    "summary",
    "human",
    "ai",
  ]);
  for (const threadId of ["summary/middleware", "summary/deep-agent"]) {
    const text = renderTranscript(await replay(contexts[schema], threadId));
    expect(text).toMatch(/^ +Summary +│ (Here is a summary|You are in the middle)/m);
    expect(text).not.toMatch(/human message|User +│ (Here is a summary|You are in the middle)/);
  }
});

test("search finds reasoning and refusals, and neither base64 nor a credential", async () => {
  const found = async (text) =>
    (await search(contexts.python, text, { threadIds: ["openai-responses/whole"] }, { onHit() {} })).found;
  const texts = ["receipt shows", "cannot share", "nine hundred}", script.png.slice(40, 60), SECRET];
  expect(await Promise.all(texts.map(found))).toEqual([1, 1, 1, 0, 0]);
});

test("credentials are masked in all that people read, and come back from the archive exactly", async () => {
  const [context, threadId] = [contexts.python, "openai-chat/whole"];
  const metadata = () =>
    db.query("select metadata from python.checkpoints where thread_id = $1 order by checkpoint_id", [threadId]);
  const before = await metadata();
  expect(JSON.stringify(before)).toContain(`${SECRET}-key`);
  await archive(context, { ...EVERYTHING, threadIds: [threadId] });

  const selection = { threadIds: [threadId], where: { openai_api_key: `${SECRET}-key` } };
  const [bundle, tables] = [join(temporaryFolder(), "bundle"), join(temporaryFolder(), "tables")];
  await exportBundle(context, selection, await openFolderSink(bundle));
  await extract(context, { ...selection, out: tables, format: "jsonl" });
  const { admin } = await startServer(context, { workers: false });
  const readings = [
    await replay(context, threadId),
    await show(context, threadId),
    await collect(list(context)),
    await collect(threads(context, selection)),
    (await admin.get(threadPath(threadId))).body,
    (await admin.get(threadPath(threadId, "/replay"))).body,
    ...[bundle, tables].map((folder) =>
      filesUnder(folder)
        .filter((path) => !path.endsWith(".zst"))
        .map((path) => readFileSync(path, "utf8")),
    ),
  ].map((reading) => JSON.stringify(reading));
  expect(readings.map((text) => [text.includes(MASK), text.includes(SECRET)])).toEqual(
    readings.map(() => [true, false]),
  );
  expect(JSON.parse(readings[0]).steps[0].metadata).toMatchObject({
    max_tokens: 512,
    user_id: "u7",
    Authorization: MASK,
  });

  expect(await metadata()).toEqual([]);
  await restore(context, { threadIds: [threadId] });
  expect(await metadata()).toEqual(before);
});

describe.skipIf(!hasServer("chromium"))("the console", { timeout: 120_000 }, () => {
  test("draws a stored picture, and prints no base64", async () => {
    const { url } = await startServer(contexts.python, { workers: false });
    const { page, mishaps } = await watchedPage(await launchBrowser(), url);
    await page.goto(`/#/sign-in?code=${API_TOKEN}`);
    await page.getByRole("button", { name: "Sign out" }).waitFor();
    await page.goto(`/#/replay?${new URLSearchParams({ thread: "bedrock/streamed" })}`);
    const chat = page.getByRole("group", { name: "Messages" });
    await chat.getByText("The receipt shows 900.").waitFor();
    const picture = chat.getByRole("img", { name: PICTURE }).last();
    await picture.click();
    expect(await picture.evaluate((image) => image.decode().then(() => image.naturalWidth))).toBe(96);
    expect(await page.locator("main").innerText()).not.toMatch(/[\w+/]{60}/);
    expect([...(await seriousFindings(page)), ...mishaps]).toEqual([]);
  });
});
