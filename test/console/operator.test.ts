// What an operator sees the morning after. The tests share one deployment, and each finds it with nothing due.
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Page } from "playwright-core";
import { afterEach, beforeAll, beforeEach, describe, expect, test } from "vitest";
import { archive, type Context, pause, placeHold, plan, resume, runs } from "../../src/index.js";
import { formatSize } from "../../src/settings/units.js";
import { launchBrowser, watchedPage } from "../support/browser.js";
import { missSchedules } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { MINUTE, testContext } from "../support/coldthread.js";
import { gate, site } from "../support/people.js";
import type { TestDatabase } from "../support/postgres.js";
import { hasServer } from "../support/servers.js";
import { startServer } from "../support/serving.js";
import { type Fault, type ProxiedRequest, type StoreProxy, startStoreProxy } from "../support/store-proxy.js";
import { s3Target } from "../support/stores.js";
import { startWorker, until } from "../workers/support.js";
import { userOf } from "./support.js";

const LEGAL = "Legal: preserve everything. Do not run expire --force until counsel agrees";
const isUpload = ({ operation, key }: ProxiedRequest) => operation === "PutObject" && key.includes("/threads/");

describe.skipIf(!hasServer("chromium") || !hasServer("seaweedfs"))("an operator's console", () => {
  let page: Page;
  let mishaps: string[];
  let db: TestDatabase;
  let context: Context;
  let agent: Awaited<ReturnType<Awaited<ReturnType<typeof site>>["app"]>>;
  let server: Awaited<ReturnType<typeof startServer>>;
  let proxy: StoreProxy;
  let contextWith: (schedule: object) => Context;
  const { button, dialog, sees, isAccessible, signIn, act, closesWith } = userOf(() => page);

  // The nightly time has just passed, so it does not come by itself, and a sweep for it is on time.
  const justNow = new Date(Date.now() - MINUTE);
  const cron = `${justNow.getUTCMinutes()} ${justNow.getUTCHours()} * * *`;

  beforeAll(async () => {
    const target = s3Target();
    proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL);
    onCleanup(() => proxy.close());
    const env = { ...target.env, AWS_ENDPOINT_URL: proxy.url };
    const settings = {
      store: target.url,
      s3: { attempts: 1 },
      policy: {
        finished: "0s",
        remove: "auto",
        rules: [
          { match: { prefix: "soon" }, finished: "1h" },
          { match: { prefix: "kept" }, finished: "90d" },
        ],
      },
      afterSweep: { vacuum: false },
      limits: { concurrency: 1, batchThreads: 1 },
      schedule: { cron, pace: "full" },
    } as const;
    const made = await site(settings, env);
    ({ db, context } = made);
    agent = await made.app();
    // A deleted chat leaves empty room, which no vacuum may return first.
    await db.query("alter table checkpoint_blobs set (autovacuum_enabled = false)");
    await agent.bare.say("deleted", randomBytes(200_000).toString("hex"));
    await agent.saver.deleteThread("deleted");
    contextWith = (schedule) => testContext(db, { ...settings, schedule: { ...settings.schedule, ...schedule } }, env);
    server = await startServer(context, { workers: false });
    ({ page, mishaps } = await watchedPage(await launchBrowser(), server.url));
    await page.clock.install();
    const first = await worker();
    await page.goto("/");
    await signIn(context, page, "on-call", "operator");
    // Nothing is wrong, but no sweep has shown that sweeping works.
    await overviewSays("No sweep has run yet");
    await sees(/coldthread reclaim would return about [\d.]+ [kM]B/);
    await first.stop();
  }, 180_000);

  beforeEach(async () => {
    proxy.hook = undefined;
    for (const { id } of (await server.admin.get("/api/v1/overview")).body.pauses)
      await resume(context, { pauseId: id });
    await archive(context);
  });

  afterEach(async ({ task }) => {
    if (task.result?.state === "fail") console.error(await page.locator("body").innerText());
    await page.unrouteAll({ behavior: "ignoreErrors" });
    await page.keyboard.press("Escape");
    expect(mishaps.splice(0)).toEqual([]);
  });

  const worker = (schedule = {}) => startWorker(contextWith(schedule), { tick: 20, retry: 50 });
  const lastRun = async () => (await runs(context))[0];
  const row = (run: { id: number }) =>
    page.getByRole("table", { name: "Sweeps" }).getByRole("row", { name: `Sweep ${run.id} ` });
  const attention = () => page.getByRole("region", { name: "Needs attention" });

  async function chats(...ids: string[]) {
    for (const id of ids) await agent.say(id, "hello");
  }

  /** Lets the nightly time come. Returns its run once that has the status. */
  async function night(status: string) {
    const before = (await lastRun())?.id ?? 0;
    await missSchedules(db, 1, `sweep at ${cron} UTC`);
    return until(async () => (await runs(context)).find((run) => run.id > before && run.status === status));
  }

  async function open(path: string) {
    await page.evaluate((hash) => location.assign(hash), "#/nowhere");
    await sees("There is no such page");
    await page.evaluate((hash) => location.assign(hash), `#/${path}`);
  }

  async function overviewSays(text: string | RegExp, green = false) {
    await open("");
    await sees(text, attention());
    expect(await attention().locator(".good").count()).toBe(Number(green));
  }

  test("a night on which the sweep cannot start is red, with its cause, and is a run", async () => {
    await worker();
    await chats("night-1");
    proxy.hook = () => ({ answer: { status: 403, code: "InvalidAccessKeyId" } });
    const refused = await night("failed");
    await overviewSays(/last scheduled sweep failed.*InvalidAccessKeyId/);
    await open("runs");
    await sees(/Failed.*It never started.*InvalidAccessKeyId/, row(refused));
    await sees(/Failed.*InvalidAccessKeyId.*by the schedule/, page.getByRole("table", { name: "Jobs" }));

    proxy.hook = undefined;
    await db.query(`create function wipe() returns trigger language plpgsql as 'begin return old; end';
      create trigger wipe_more after delete on checkpoints for each row execute function wipe()`);
    await overviewSays(/No sweep can start.*wipe_more/);
    await night("failed");
    await overviewSays(/last scheduled sweep failed.*wipe_more/);
    await db.query("drop function wipe cascade");

    await pause(context, LEGAL);
    const paused = await night("paused");
    await resume(context);
    await overviewSays("met a pause");
    await open("runs");
    await sees("Paused", row(paused).locator(".badge.warn"));
    await sees(`"${LEGAL}" (pause `, row(paused));
    expect(await row(paused).textContent()).not.toContain("coldthread resume");

    // The store is down for the first attempt, and the second waits until the Overview has been read.
    const back = gate();
    onCleanup(back.open);
    let isDown = true;
    proxy.hook = async () => {
      isDown &&= !(await lastRun()).retryAt;
      return isDown ? { answer: { status: 503 } } : back.opened.then(() => undefined);
    };
    const down = await night("failed");
    await overviewSays(/last scheduled sweep failed.*503.*The workers try again at/);
    back.open();
    await until(async () => (await lastRun()).status === "done");
    expect((await lastRun()).id).toBe(down.id);
    await overviewSays("Nothing needs attentionThe last scheduled sweep left nothing due", true);
  });

  test("so is one before which the credentials expired", async () => {
    await worker();
    await chats("expired-1");
    proxy.hook = () => ({ answer: { status: 400, code: "ExpiredToken" } });
    await night("failed");
    await overviewSays(/last scheduled sweep failed.*ExpiredToken/);
    await page.getByRole("link", { name: "See the run", exact: true }).click();
    await sees(/Failed: It never started.*credentials.*ExpiredToken.*Check AWS_ACCESS_KEY_ID/);
    proxy.hook = undefined;
    await act("Retry", {});
    await closesWith("1 thread archived");
    await overviewSays("Nothing needs attention", true);
  });

  test("Retry asks for no more than the failed sweep did", async () => {
    await worker();
    await chats("limit-1", "limit-2", "limit-3");
    proxy.hook = (request) => (isUpload(request) ? { answer: { status: 403 } } : undefined);
    expect(await archive(context, { limit: 2 })).toMatchObject({ failed: 2 });
    proxy.hook = undefined;
    await overviewSays("1 sweep failed");
    await open("runs");
    await button("Retry").click();
    await sees("at most 2", dialog());
    await button("Retry", dialog()).click();
    await closesWith(/Stopped early: 2 threads archived.*reached its limit/);
    expect((await plan(context)).archive).toBe(1);
  });

  test("Plan tells now from the next sweep, and Sweep now does what it said or says why not", async () => {
    await worker();
    // This sweep gives the plan a rate.
    await chats("timed");
    await archive(context);
    await chats("due", "used", "soon-1");
    for (const id of ["bare-1", "bare-2"]) await agent.bare.say(id, "hello");

    await open("plan");
    await sees(/Due now4 threads2 whole, 2 keeping their newest state. Should take about/);
    await sees(/Due by the next sweep5 threads1 more by/);
    const { freedDiskBytes, diskBytes } = await plan(context);
    expect(freedDiskBytes).toBeLessThan(diskBytes);
    await sees(`leave the live database${formatSize(freedDiskBytes)}Of the ${formatSize(diskBytes)}`);
    await sees(/About [\d.]+ [kM]B of the database is empty room/);
    await sees("The whole thread", page.getByRole("row", { name: /^due/ }));
    await sees("Only its history", page.getByRole("row", { name: /^bare-1/ }));
    await sees("rehydrating(saver)");
    await button("Due by the next sweep").click();
    await expect.poll(() => page.locator("tbody .thread-link").allTextContents()).toEqual(["soon-1"]);
    await isAccessible();

    await agent.say("used", "a refund, please");
    await act("Sweep now", { Reason: "disk is short" }, "Start the sweep");
    await closesWith(/3 threads archived.*had 4 due. 1 had been used, held, swept or deleted since/);
    await sees("2 already down to their newest state");
    await open("runs");
    const run = await lastRun();
    await sees("3 threads archived (1 whole, 2 keeping their newest state)", row(run));
    await sees(`${formatSize(run.totals.freedBytes)} of ${formatSize(run.totals.sourceBytes)}`, row(run));
    await sees("rehydrating(saver)");
    await isAccessible();
  });

  test("a run's page has its failed threads by cause, and one thread archived by hand clears nothing", async () => {
    const { logged } = await worker();
    await chats("fails-1", "fails-2", "fails-3");
    const faults: Fault[] = [{ answer: { status: 403 } }, { answer: { status: 400, code: "KMS.DisabledException" } }];
    let uploads = 0;
    proxy.hook = (request) => (isUpload(request) ? faults[uploads++ % 2] : undefined);
    await night("failed");
    proxy.hook = undefined;
    expect(await archive(context, { threadIds: ["fails-1"] })).toMatchObject({ archived: 1 });

    expect(logged("Sweep finished")).toMatchObject([{ error: expect.stringContaining("AccessDenied") }]);
    await overviewSays(/3 of its threads failed.*AccessDenied/);
    await page.getByRole("link", { name: "See the run", exact: true }).click();
    await sees(/2 threads failed.*AccessDenied.*then retry.*fails-1fails-3/, page.locator("main"));
    await sees(/1 thread failed.*KMS.DisabledException.*fails-2/, page.locator("main"));
    await isAccessible();
  });

  test("a sweep that is cut off is not done, and one that is carried on counts each thread once", async () => {
    const hurried = await worker({ stopAfter: "1s" });
    await chats("kept0", "slow-1", "slow-2", "slow-3", "slow-4", "slow-5");
    proxy.hook = (request) => (isUpload(request) ? { delay: 1000 } : undefined);
    const partial = await night("partial");
    await overviewSays("stopped early, and left threads due");
    await open("runs");
    await sees(/Stopped early.*Its time ran out with threads still due/, row(partial));
    await sees("Stopped early", row(partial).locator(".badge.warn"));
    await hurried.stop();

    // One thread fails, one is archived, and the third waits while its worker is told to stop.
    const left = (await plan(context)).archive;
    const third = gate();
    let uploads = 0;
    proxy.hook = async (request) => {
      if (!isUpload(request)) return undefined;
      if (++uploads === 3) await third.opened;
      return uploads === 1 ? { answer: { status: 403 } } : undefined;
    };
    const first = await worker();
    onCleanup(third.open);
    await act("Sweep now", { Reason: "catching up" }, "Start the sweep");
    await sees(/Archiving…1 thread archived.* · 1 failed · at most \d+ to go/, dialog());
    const stopped = first.stop();
    third.open();
    await stopped;
    await worker();
    await closesWith(`Failed: ${left - 1} threads archived, 1 failed`);
    await sees(`${left - 1} threads archived, 1 failed`, row({ id: partial.id + 1 }));
    expect((await lastRun()).id).toBe(partial.id + 1);
  });

  test("a sweep that a pause stops midway is no failure, and Retry finishes it", async () => {
    await worker();
    await chats("paused-1", "paused-2");
    let uploads = 0;
    proxy.hook = async (request) => void (isUpload(request) && ++uploads === 2 && (await pause(context, "incident")));
    const paused = await night("paused");
    await resume(context);
    await overviewSays("met a pause");
    expect(await attention().locator(".bad").count()).toBe(0);
    await page.getByRole("link", { name: "See the run", exact: true }).click();
    await sees("Paused: 1 thread archived", page.locator(".notice.warn"));
    await act("Retry", {});
    await dialog().getByRole("link", { name: "See this run" }).click();
    await sees(`Sweep ${paused.id + 1}`, page.getByRole("heading", { level: 1 }));
    await sees("Done: 1 thread archived");
    expect(await dialog().count()).toBe(0);
  });

  test("each pause shows word for word, and lifting one leaves the other", async () => {
    await pause(context, LEGAL);
    await open("plan");
    await sees(LEGAL);
    await open("");
    await act("Pause deletion", { Reason: "db slow" }, "Pause");
    await closesWith("Deletion is paused");
    const notice = (text: string) => attention().locator(".notice", { hasText: text });
    await sees(/by tester at .* UTC/, notice(LEGAL));
    await sees("by on-call", notice("db slow"));
    expect(await attention().getByText(LEGAL, { exact: true }).count()).toBe(1);
    await isAccessible();

    await button("Lift this pause", notice("db slow")).click();
    await dialog().getByLabel("Reason").fill("it is fast again");
    await button("Lift", dialog()).click();
    await sees(LEGAL, dialog());
    await closesWith("deletion is still paused");
    await notice("db slow").waitFor({ state: "detached" });
    expect((await resume(context)).lifted.reason).toBe(LEGAL);
  });

  test("a page says that it is stale, and recovers by itself from a connection that is lost or hangs", async () => {
    await worker();
    const banner = page.getByText("This page is out of date");
    const passes = (ms: number, state: "visible" | "detached") =>
      until(async () => {
        await page.clock.fastForward(ms);
        return (await banner.count()) === Number(state === "visible");
      });
    await overviewSays("Nothing needs attention", true);
    await page.route("**/api/**", (route) => route.abort());
    await passes(15_000, "visible");
    expect(await attention().locator(".good").count()).toBe(0);
    await sees("Archives verified");
    await pause(context, "while it was away");
    await page.unrouteAll();
    await passes(5000, "detached");
    await sees("while it was away");
    await resume(context);

    // This page has no poll of its own.
    await chats("kept");
    await open("holds?q=meanwhile");
    await sees("No hold matches");
    await page.route("**/api/**", () => {});
    await passes(20_000, "visible");
    await placeHold(context, { threadIds: ["kept"], case: "LIT-1", reason: "placed meanwhile" });
    await page.unrouteAll({ behavior: "ignoreErrors" });
    await passes(5000, "detached");
    await sees("placed meanwhile");
    await page.clock.setSystemTime(Date.now());
  });

  test("no dialog keeps the reader from Pause while the store or a request hangs", async () => {
    await worker();
    await chats("hangs-1");
    const store = gate();
    onCleanup(store.open);
    proxy.hook = () => store.opened.then(() => undefined);
    await open("");
    await act("Sweep now", { Reason: "disk is short" }, "Start the sweep");
    await sees("This carries on if you close the window", dialog());
    await page.keyboard.press("Escape");

    const request = gate();
    await page.route("**/sweeps", (route) => request.opened.then(() => route.continue()), { times: 1 });
    await act("Sweep now", { Reason: "again" }, "Start the sweep");
    await sees("Closing does not stop it", dialog());
    await button("Close", dialog()).click();
    await act("Pause deletion", { Reason: "the store hangs" }, "Pause");
    await closesWith("Deletion is paused");
    request.open();
    await sees(/Sweep now did not succeed.*the store hangs/);
    store.open();
    await until(async () => (await runs(context)).every(({ finishedAt }) => finishedAt));
  });

  test("with no LangGraph tables the Overview is not green", async () => {
    await worker();
    const tables = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"];
    await db.query(tables.map((table) => `alter table ${table} rename to away_${table}`).join(";"));
    onCleanup(() => db.query(tables.map((table) => `alter table away_${table} rename to ${table}`).join(";")));
    await overviewSays(/No sweep can start.*checkpoints.* does not exist/);
  });

  test("Back returns to the same filters, order, page and place, and holds are searched beyond one page", async () => {
    const ids = Array.from({ length: 45 }, (_, at) => `kept-${at + 10}`);
    for (const id of ids) {
      await agent.bare.graph.updateState(agent.config(id), { notes: id }, "approve");
      // Threads of one millisecond are listed by name.
      await sleep(2);
    }
    await open("threads?q=kept-");
    await page.getByLabel("Sort by").selectOption("newest");
    await sees("kept-54", page.locator("tbody tr").first());
    await button("Next").click();
    await sees("kept-29", page.locator("tbody tr").first());
    const link = page.getByRole("link", { name: "kept-10" });
    await link.scrollIntoViewIfNeeded();
    const scrolled = await page.evaluate("scrollY");
    expect(scrolled).toBeGreaterThan(0);
    for (const goBack of [() => page.goBack(), () => page.getByRole("link", { name: "All threads" }).click()]) {
      await link.click();
      await sees(/Step \d+ of/);
      await goBack();
      await sees("Page 2");
      await until(async () => (await page.evaluate("scrollY")) === scrolled);
      expect(await page.getByLabel("Search for").inputValue()).toBe("kept-");
    }

    await placeHold(context, { threadIds: ids.slice(0, 26), case: "LIT-2", reason: "court order" });
    await open("holds");
    await sees("kept-10");
    expect(await page.getByText("kept-35").count()).toBe(0);
    await placeHold(context, { threadIds: ["kept-54"], case: "LIT-3", reason: "the latest" });
    await page.getByLabel("Sort by").selectOption("newest");
    await sees("the latest", page.locator("tbody tr").first());
    await page.getByLabel("Case, thread").fill("KEPT-35");
    await button("Search").click();
    await expect.poll(() => page.locator("tbody .thread-link").allTextContents()).toEqual(["kept-35"]);
  });

  test("a role with no pages is told so when it signs in", async () => {
    onCleanup(async () => {
      await button("Sign out").click();
      await signIn(context, page, "on-call again", "operator");
    });
    await button("Sign out").click();
    await signIn(context, page, "backend", "application");
    await sees("You are signed in, but your role has no pages");
  });
});
