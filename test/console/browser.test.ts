import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { uuid6 } from "@langchain/langgraph-checkpoint";
import type { Browser, Page } from "playwright-core";
import { afterEach, beforeAll, describe, expect, test } from "vitest";
import { appendJournal } from "../../src/catalog/journal.js";
import { addToken, list, listJournal, revokeToken, serve, show } from "../../src/index.js";
import { launchBrowser, watchedPage } from "../support/browser.js";
import { onCleanup } from "../support/cleanup.js";
import { collect, testContext } from "../support/coldthread.js";
import { archiveOnly, hold } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import type { TestDatabase } from "../support/postgres.js";
import { hasServer } from "../support/servers.js";
import { userOf } from "./support.js";

const ODD_ID = '../<img src=x onerror=alert(1)>?a=b&c#d =SUM(A1) שלום \u202egnp.exe %2F"';
const ODD_MESSAGES = [
  "<script>alert(2)</script><b>bold</b>",
  '=HYPERLINK("http://127.0.0.1:9","x")',
  "مرحبا بالعالم \u202etxt.exe",
];
const STEPS = 3000;

const asShown = (text: string) => text.replace("\u202e", "\\u202e");
const replayOf = (thread: string) => `/#/replay?${new URLSearchParams({ thread })}`;

describe.skipIf(!hasServer("chromium"))("the console in Chromium", { timeout: 180_000 }, () => {
  let browser: Browser;
  let page: Page;
  let mishaps: string[];
  let url: string;
  let db: TestDatabase;
  let context: ReturnType<typeof testContext>;

  const { button, dialog, sees, isAccessible, signIn, act, closesWith } = userOf(() => page);
  const journalled = (action: string) => collect(listJournal(context, { actions: [action] }));

  async function archiveFile(threadId: string) {
    const { key } = await show(context, threadId);
    return join(fileURLToPath(context.settings.store), key);
  }

  beforeAll(async () => {
    const made = await databaseWith("order-7", "order-8", "gone", "broken", "unlucky", "gappy", "live-1");
    const { agent } = made;
    db = made.db;
    await agent.say("order-7", "please refund my kettle");
    await agent.answer("order-7", "yes, go ahead");
    for (const message of ODD_MESSAGES) await agent.say(ODD_ID, message);
    await db.query("delete from checkpoint_blobs where thread_id = 'gappy' and channel = 'notes'");
    await writeLongThread(db);
    context = testContext(db);
    await archiveOnly(context, "order-7", "order-8", "gone", "broken", "unlucky", ODD_ID);
    const server = await serve(context);
    onCleanup(() => server.close());
    url = server.url;
    browser = await launchBrowser();
    ({ page, mishaps } = await watchedPage(browser, url));
    await page.goto("/");
    await signIn(context, page, "officer", "admin");
  }, 180_000);

  afterEach(() => expect(mishaps.splice(0)).toEqual([]));

  test("an officer signs in, finds a thread, steps through it, holds it, is refused its erasure, restores and exports it", async () => {
    const own = await watchedPage(browser, url);
    const shared = page;
    onCleanup(() => {
      page = shared;
      return own.page.context().close();
    });
    page = own.page;
    await page.goto("/#/threads");
    await page.getByLabel("Access token").fill("not a token");
    await button("Sign in").click();
    await sees("That token is not valid");
    await isAccessible();
    await signIn(context, page, "compliance-desk", "compliance");

    await page.getByLabel("Search for").fill("order-");
    await page.getByLabel("Status").selectOption("Archived");
    await expect
      .poll(() => page.locator("tbody .thread-link").allTextContents(), { timeout: 30_000 })
      .toEqual(["order-7", "order-8"]);
    await isAccessible();
    await page.getByRole("link", { name: "order-7" }).click();
    await sees("Archive verified on opening");
    await sees("Step 8 of 8");
    await sees(/Approve the refund\?.*yes, go ahead.*Who approved was not recorded/, page.locator(".chat"));
    await isAccessible();

    const inspector = page.locator(".inspector");
    await page.getByRole("listbox").focus();
    for (const key of ["Home", "ArrowDown", "ArrowRight", "ArrowRight"]) await page.keyboard.press(key);
    await sees("Step 4 of 8");
    await sees("Done: hello from order-7", inspector.locator(".added"));
    await button("State").click();
    await sees("2 items", inspector);
    expect(await inspector.textContent()).not.toContain("kettle");
    await page.getByRole("option").nth(5).click();
    await sees("please refund my kettle", inspector);
    await page.waitForURL(new URL(await page.getByRole("link", { name: "Copy link" }).getAttribute("href"), url).href);
    await page.reload();
    await sees("Step 6 of 8");

    await act("Place hold", { Reason: "court order", Case: "LIT-7" });
    await closesWith("1 thread on hold");
    await sees("On hold");

    await button("Erase").click();
    await dialog().getByLabel("Reason").fill("the customer asked");
    await dialog().getByLabel("even if its retention period").check();
    await isAccessible();
    await button("Check what would be erased").click();
    await sees(/Erasure refused.*legal hold.*LIT-7.*Nothing was changed/, dialog());
    expect(await button("Erase for good").count()).toBe(0);
    await page.keyboard.press("Escape");
    expect(await journalled("erase-pending")).toEqual([]);

    await act("Restore", { Reason: "the customer is back" });
    await closesWith("The thread is back in the live database");
    expect(await db.query("select from checkpoints where thread_id = 'order-7'")).toHaveLength(8);
    await button("Restore").waitFor({ state: "detached" });

    const downloading = page.waitForEvent("download");
    await act("Export evidence", { Reason: "for the court", Case: "LIT-7" }, "Download");
    const bundle = await (await downloading).path();
    expect(execFileSync("tar", ["-xOf", bundle], { encoding: "latin1" })).toContain("please refund my kettle");
    await closesWith("The evidence is ready");

    await button("Archives and holds").click();
    await sees("court order");
    await isAccessible();
    await page.getByRole("link", { name: "See its journal" }).click();
    await sees(/compliance-desk.*Hold placed.*order-7.*LIT-7.*court order/);
    await isAccessible();
    expect(await journalled("replay")).toContainEqual(expect.objectContaining({ actor: "compliance-desk" }));
    expect(own.mishaps).toEqual([]);
  });

  test("erasing shows a dry run first, needs a tick, and ends in a receipt", async () => {
    const archives = () => collect(list(context, { threadIds: ["gone"] }));
    await page.goto(replayOf("gone"));
    await act("Erase", { Reason: "the customer asked" }, "Check what would be erased");
    await sees(/Erasure refused.*must be retained until/, dialog());
    expect(await dialog().textContent()).not.toContain("--override");
    await button("Back").click();
    await dialog().getByLabel("even if its retention period").check();
    await button("Check what would be erased").click();
    await sees(/Would destroy1 archive/, dialog());
    await button("Erase for good").click();
    expect(await button("Erase for good").getAttribute("aria-disabled")).toBe("false");
    expect(await archives()).toHaveLength(1);

    await dialog().getByLabel("cannot be undone").check();
    await button("Erase for good").click();
    const [receipt] = await Promise.all([page.waitForEvent("download"), button("Download the receipt").click()]);
    expect(JSON.parse(readFileSync(await receipt.path(), "utf8"))).toMatchObject({
      id: expect.stringMatching(/^[0-9a-f]{32}$/),
      receipts: [{ threadId: "gone", outcome: "erased", actor: "officer" }],
    });
    expect(await archives()).toEqual([]);
    await closesWith("Erased");
    await page.waitForURL(/#\/threads$/);
  });

  test("an erasure waits under Holds, where it is withdrawn and the hold released", async () => {
    await hold(context, "order-8", "AUDIT-1");
    await page.goto(replayOf("order-8"));
    await button("Erase").click();
    await dialog().getByLabel("Reason").fill("asked by post");
    await dialog().getByLabel("even if its retention period").check();
    await button("Check what would be erased").click();
    await dialog().getByLabel("once no hold applies").check();
    await button("Erase after the hold").click();
    await closesWith("The erasure is pending");

    await page.goto("/#/holds?case=AUDIT-1");
    await sees("asked by post");
    await sees("court order");
    await isAccessible();
    await act("Withdraw", { Reason: "asked in error" });
    await closesWith("Withdrawn");
    await act("Release", { Reason: "audit closed" }, "Release hold");
    await closesWith("The hold is released");
    await sees("No hold is in force");
    await sees("No erasure is pending");
  });

  test("an operator pauses, resumes, sweeps, and retries a restore that failed", async () => {
    const file = await archiveFile("unlucky");
    await page.goto(replayOf("unlucky"));
    await sees("Archive verified on opening");
    renameSync(file, `${file}.away`);
    await act("Restore", { Reason: "asked" });
    await closesWith("The restore failed");
    renameSync(`${file}.away`, file);

    await page.goto("/#/");
    await act("Pause deletion", { Reason: "incident 12" }, "Pause");
    await closesWith("Deletion is paused");
    await sees(/incident 12Pause 1, by officer/);
    await sees("Archives verified");
    await isAccessible();
    await act("Lift this pause", { Reason: "over" }, "Lift");
    await closesWith("Deletion is allowed again");

    await page.getByRole("link", { name: "See the jobs" }).click();
    await button("Retry").waitFor();
    await isAccessible();
    await act("Retry", {});
    await closesWith("Restored");
    await sees("no failure is outstanding");

    await page.goto("/#/plan?list=keep");
    await sees(/live-1Finished, idle/);
    await isAccessible();
    await act("Sweep now", { Reason: "disk is short" }, "Start the sweep");
    await closesWith("0 threads archived");
  });

  test("HTML, script, formulas and right-to-left text show as text", async () => {
    const markup = () => page.locator("main :is(img, script, b)").count();
    await page.goto("/#/threads");
    await page.getByLabel("Search by").selectOption("Words in the conversation");
    await page.getByLabel("Search for").fill("<b>bold");
    await page.getByLabel("To", { exact: true }).fill(new Date().toISOString().slice(0, 10));
    await button("Search").click();
    await sees(ODD_MESSAGES[0], page.locator(".excerpt"));
    expect(await markup()).toBe(0);

    await page.getByRole("link", { name: asShown(ODD_ID) }).click();
    await sees("Archive verified on opening");
    expect(await page.locator("h1").textContent()).toBe(asShown(ODD_ID));
    await sees("Step 12 of 12");
    const said = page.locator(".said.human .prose");
    await expect.poll(() => said.allTextContents(), { timeout: 30_000 }).toEqual(ODD_MESSAGES.map(asShown));
    expect(await said.evaluateAll((all) => all.map((each) => getComputedStyle(each).direction))).toEqual([
      "ltr",
      "ltr",
      "rtl",
    ]);
    await act("Place hold", { Reason: ODD_MESSAGES[0], Case: ODD_MESSAGES[1] });
    await closesWith("1 thread on hold");
    expect(await markup()).toBe(0);

    for (const list of ["holds", "journal"]) {
      await page.goto(`/#/${list}`);
      for (const text of [asShown(ODD_ID), ...ODD_MESSAGES.slice(0, 2)]) await sees(text, page.locator("table"));
      expect(await markup()).toBe(0);
    }
  });

  test("a thread of thousands of steps keeps the page small, wherever it is", async () => {
    await page.goto(replayOf("long"));
    await button("State").click();
    for (const step of [STEPS, 1, 1777]) {
      await page.getByRole("slider").fill(String(step));
      for (const shown of [page.locator(".scene.current"), page.getByRole("option", { selected: true })]) {
        await expect.poll(() => shown.evaluate(isInItsList), { timeout: 30_000 }).toBe(true);
      }
      await sees(`question ${step}`, page.locator(".scene.current"));
      await sees(`question ${step}`, page.locator(".inspector"));
      expect(await page.locator("*").count()).toBeLessThan(900);
    }
  });

  test("a gap and a damaged archive are said plainly", async () => {
    await page.goto(replayOf("gappy"));
    await sees(/This replay is not complete.*notes/);
    await sees("The state at this step is not known in full");
    await isAccessible();

    writeFileSync(await archiveFile("broken"), "not what was stored");
    await page.goto(replayOf("broken"));
    await sees("An archive is damaged");
    expect(await page.getByText("verified").count()).toBe(0);
  });

  test("a sign-in link opens the console, the journal is paged and checked, and signing out ends the session", async () => {
    await appendJournal(context.db, { actor: "busy" }, Array(30).fill({ action: "search" }));
    const { page, mishaps } = await watchedPage(browser, url);
    onCleanup(() => page.context().close());
    const { token } = await addToken(context, { name: "auditor", roles: ["compliance"] });
    await page.goto(`/#/sign-in?code=${token}`);
    await button("Sign out", page).waitFor();
    expect(page.url()).toBe(`${url}/#/`);

    await page.goto("/#/journal?actor=busy");
    const rows = () => expect.poll(() => page.getByRole("cell", { name: "busy" }).count(), { timeout: 30_000 });
    await rows().toBe(25);
    await button("Next", page).click();
    await rows().toBe(5);
    await button("Check for tampering", page).click();
    await button("Check", page).click();
    await sees("No sign of tampering", page);
    await button("Close", page).click();

    await button("Sign out", page).click();
    await page.getByLabel("Access token").waitFor();
    expect((await page.request.get("/api/v1/session")).status()).toBe(401);
    expect(mishaps).toEqual([]);
  });

  test("a viewer on a phone is offered no action, and is asked to sign in once the token is revoked", async () => {
    const phone = await watchedPage(browser, url);
    onCleanup(() => phone.page.context().close());
    const { page } = phone;
    await page.setViewportSize({ width: 360, height: 720 });
    await page.goto(replayOf(ODD_ID));
    await signIn(context, page, "reader", "viewer");
    await sees("Step 12 of 12", page);
    await sees("last active", page);
    await isAccessible(page);
    for (const [path, text] of [
      [replayOf(ODD_ID), "Conversation"],
      ["/#/", "Archives verified"],
      ["/#/threads", "live-1"],
      ["/#/journal", "Your role does not include"],
    ]) {
      await page.goto(path);
      await sees(text, page);
      expect(await page.locator("[aria-haspopup]").count()).toBe(0);
      expect(await page.evaluate("document.documentElement.scrollWidth")).toBe(360);
    }
    await revokeToken(context, "reader");
    await page.goto("/#/holds");
    await sees("Your session has ended", page);
    expect(phone.mishaps).toEqual([]);
  });

  test("without a credential, only the sign-in page's files are served", async () => {
    const names = readdirSync("dist/web/assets");
    const statuses = await Promise.all(names.map(async (name) => (await fetch(`${url}/assets/${name}`)).status));
    expect(names.filter((_, index) => statuses[index] !== 200)).toEqual([expect.stringMatching(/^console-/)]);
    expect(statuses).toContain(401);
  });
});

function isInItsList(element: Element) {
  const [own, list] = [element, element.closest(".long-list")].map((each) => each.getBoundingClientRect());
  return own.top >= list.top - 1 && own.bottom <= list.bottom + 1;
}

/** Each step replaces the one message, so that the rows are quick to write. */
async function writeLongThread(db) {
  const ids = Array.from({ length: STEPS }, () => uuid6(0));
  await db.query(
    `insert into checkpoints (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata)
      select 'long', '', id, lag(id) over (order by step),
        jsonb_build_object('v', 4, 'id', id, 'ts', now(), 'channel_versions', jsonb_build_object('messages', step),
          'channel_values', jsonb_build_object('messages', jsonb_build_array(jsonb_build_array('user', 'question ' || step)))),
        jsonb_build_object('source', 'loop', 'step', step)
      from unnest($1::text[]) with ordinality steps(id, step)`,
    [ids],
  );
}
