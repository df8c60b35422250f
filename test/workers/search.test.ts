import { expect, test } from "vitest";
import { UnavailableError } from "../../src/base/errors.js";
import { dropJobDetails } from "../../src/catalog/jobs.js";
import { submitJob } from "../../src/core/jobs.js";
import { archive, type Context, type SearchHit, search, searchOnQueue } from "../../src/index.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING } from "../support/coldthread.js";
import { eraseNow } from "../support/compliance.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { entriesOf } from "../support/journal.js";
import { deployment, gate, onDownload, queuesOf, recording, sibling, startWorker, until } from "./support.js";

const TEXT = "HELLO FROM";

async function run(how: typeof search, context: Context, options = {}, selection = {}) {
  const hits: SearchHit[] = [];
  const report = await how(context, TEXT, selection, { onHit: (hit) => void hits.push(hit), ...options });
  return { ...report, hits };
}

/** Each schema's archived threads are a batch, and so are its live ones. That makes four jobs. */
async function twoSchemas() {
  const made = await deployment("postgres", ["a", "b"], { schemas: ["public", "shop"] });
  const shop = supportAgent(await openSaver(made.db, "shop"));
  for (const id of ["c", "d"]) await shop.say(id, `hello from ${id}`);
  await archive(made.context, { ...EVERYTHING, threadIds: ["a", "c"] });
  const records = () =>
    made.db.admin("select status, request::text, result::text from coldthread.jobs where kind = 'search'");
  const allDone = async () => (await records()).every(({ status }) => status === "done");
  return { ...made, records, allDone };
}

test("the workers find what a search here finds, in the caller's name, and leave no text behind", async () => {
  const { context, records, allDone, env } = await twoSchemas();
  const { delivered } = await queuesOf(context);
  const here = await run(search, context);
  expect(here.found).toBe(4);

  // The caller is held at its first hit, so that the other jobs' results stay on record.
  const [caller, reader] = [recording(context), gate()];
  const hits: SearchHit[] = [];
  const onHit = (hit: SearchHit) => (hits.push(hit) === 1 ? reader.pass() : undefined);
  const queued = run(searchOnQueue, caller.context, { onHit });
  await until(async () => (await delivered("searches")).length === 4);
  expect(JSON.stringify(await delivered("searches"))).not.toMatch(/hello/i);
  const worker = await startWorker(sibling(context));
  await until(async () => reader.waiting > 0 && (await allDone()));
  const waiting = await records();
  expect(waiting.map(({ request }) => request)).toEqual([null, null, null]);
  for (const { result } of waiting)
    expect(`${result} ${Buffer.from(JSON.parse(result).hits, "base64")}`).not.toMatch(/hello from/i);
  reader.open();

  expect({ ...(await queued), hits }).toEqual(here);
  expect(await records()).toEqual([]);
  expect(JSON.stringify([worker.logged(""), caller.logged("")])).not.toMatch(/hello/i);
  expect((await entriesOf(context, "search-hit")).map(({ actor }) => actor)).toEqual(Array(8).fill("tester"));
  const { stdout } = await runCli(["search", "--queue", "from b"], { ...env, COLDTHREAD_STORE: "file:///nowhere" });
  expect(stdout).toContain("Found in 1 of 2 threads.");
});

test("a result that has waited is asked for again if it is gone, and loses a thread that was erased", async () => {
  const { context, allDone } = await twoSchemas();
  await startWorker(sibling(context));
  const foundAfter = async (meanwhile: () => Promise<unknown>) => {
    const ids: string[] = [];
    const onHit = async ({ threadId }: SearchHit) => {
      if (ids.push(threadId) > 1) return;
      await until(allDone);
      await meanwhile();
    };
    await run(searchOnQueue, context, { onHit });
    return ids.sort();
  };
  expect(await foundAfter(() => dropJobDetails(context.db, 0))).toEqual(["a", "b", "c", "d"]);
  const eraseOne = async () => expect(await eraseNow(context, "c")).toMatchObject([{ outcome: "erased" }]);
  expect(await foundAfter(eraseOne)).toEqual(["a", "b", "d"]);
});

test("an erasure takes the phrase of a search that no worker has run, and a caller that still waits asks again", async () => {
  const { context, records } = await twoSchemas();
  const ids = async () =>
    (await context.db.query("select id from coldthread.jobs where kind = 'search'")).map(({ id }) => id);
  // A command that was killed leaves this: a job that nobody collects.
  const request = { query: { text: "Ann Other" }, schema: "shop", threadIds: ["d"], recipient: "" };
  await submitJob(context, { kind: "search", request }, (await queuesOf(context)).queues);
  const waiting = run(searchOnQueue, context);
  await until(async () => (await records()).length === 5);
  const before = await ids();

  expect(await eraseNow(context, "b")).toMatchObject([{ outcome: "erased" }]);
  expect(JSON.stringify(await records())).not.toMatch(/Ann Other/);
  await until(async () => (await ids()).some((id) => !before.includes(id)));
  await startWorker(sibling(context));
  expect(await waiting).toMatchObject({ found: 3, failed: 0 });
});

test("a search that is stopped withdraws its jobs, and an outage is retried and then reported", async () => {
  const { context, records } = await twoSchemas();
  const stop = new AbortController();
  const stopped = run(searchOnQueue, context, { signal: stop.signal });
  await until(async () => (await records()).length === 4);
  stop.abort();
  expect(await stopped).toMatchObject({ searched: 0, stopped: true });
  expect(await records()).toEqual([]);

  const other = sibling(context);
  await startWorker(other, { retry: 1 });
  let failures = 1;
  await onDownload(other, () => {
    if (failures-- > 0) throw new UnavailableError("The store is down");
  });
  const one = { schema: "public", threadIds: ["a"] };
  expect(await run(searchOnQueue, context, {}, one)).toMatchObject({ found: 1, failed: 0 });
  failures = Infinity;
  expect(await run(searchOnQueue, context, {}, one)).toMatchObject({ searched: 0, failures: [{ threadId: "a" }] });
  expect(await records()).toEqual([]);
});
