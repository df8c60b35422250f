import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { parse } from "csv-parse/sync";
import type { Browser, Page } from "playwright-core";
import { beforeAll, describe, expect, test } from "vitest";
import { appendJournal } from "../../src/catalog/journal.js";
import { MAX_ATTACHED_BYTES, renderReport } from "../../src/compliance/report-files.js";
import { replay, report, show } from "../../src/index.js";
import { launchBrowser, seriousFindings, watchedPage } from "../support/browser.js";
import { tamper } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { beforeUpload } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { hasServer } from "../support/servers.js";
import { API_TOKEN, startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";

describe.skipIf(!hasServer("chromium"))("the journal in the console", { timeout: 180_000 }, () => {
  let browser: Browser;
  beforeAll(async () => {
    browser = await launchBrowser();
  });

  async function signedIn(threadIds: string[], beforeJournalUpload?: () => Promise<void>) {
    const { db } = await databaseWith(...threadIds);
    await supportAgent(await openSaver(db, "tenant")).say("chat-1", "the tenant's own words");
    const context = testContext(db, { schemas: ["public", "tenant"] });
    const served = beforeJournalUpload ? beforeUpload(context, "journal/", beforeJournalUpload) : context;
    const { url } = await startServer(served, { workers: false });
    const { page, mishaps } = await watchedPage(browser, url);
    onCleanup(() => page.context().close());
    await page.goto(`/#/sign-in?code=${API_TOKEN}`);
    await page.getByRole("button", { name: "Sign out" }).waitFor();
    return { db, context, page, mishaps };
  }

  async function downloaded(page: Page, click: () => Promise<void>) {
    const [download] = await Promise.all([page.waitForEvent("download"), click()]);
    const path = join(temporaryFolder(), download.suggestedFilename());
    await download.saveAs(path);
    return path;
  }

  test("rows name live threads, and a link opens the thread of its own schema", async () => {
    const { db, context, page, mishaps } = await signedIn(["chat-1", "erased-id"]);
    const inSchema = (schema: string) => testContext(db, { store: context.settings.store, schema });
    for (const id of ["chat-1", "erased-id"]) await replay(inSchema("public"), id);
    await replay(inSchema("tenant"), "chat-1");
    await eraseNow(context, "erased-id");
    await page.goto("/#/journal?event=replay");
    const threads = page.locator("tbody td:nth-child(5)");
    await expect
      .poll(() => threads.allTextContents(), { timeout: 30_000 })
      .toEqual(["chat-1 in tenant", expect.stringMatching(/^[0-9a-f]{10}…$/), "chat-1"]);
    await threads.first().getByRole("link").click();
    await page.getByText("the tenant's own words").first().waitFor();
    await page.goto("/#/journal?event=replay&actor=tester");
    await threads.last().getByRole("link").click();
    await page.getByText("hello from chat-1").first().waitFor();
    expect(mishaps).toEqual([]);
  });

  test("an archive that a replay finds damaged is no longer shown as intact", async () => {
    const { context, page } = await signedIn(["broken"]);
    await archiveOnly(context, "broken");
    RUINS["a flipped byte"](pathOf(context, (await show(context, "broken")).key));
    await page.goto("/#/replay?thread=broken");
    await page.getByText("An archive is damaged").waitFor();
    await page.getByText("Archives and holds").click();
    await page.getByRole("table").getByText("Damaged").waitFor();
    expect(await page.getByText("Intact").count()).toBe(0);
    await page.getByRole("link", { name: "See its journal" }).click();
    await page.getByRole("cell", { name: "Damage found" }).waitFor();
  });

  test("the check and the report are green only over a journal that is whole and copied", async () => {
    const store = { refuses: false };
    const { db, context, page, mishaps } = await signedIn(["read"], async () => {
      if (store.refuses) throw new Error("The bucket is full");
    });
    await page.goto("/#/journal");
    const notice = page.getByRole("dialog").locator(".notice");
    const button = (name: string) => page.getByRole("button", { name, exact: true });
    const outcomes = async (tone: string, title: RegExp, written: RegExp) => {
      for (const opener of ["Check for tampering", "Download report", "Download CSV"]) {
        await button(opener).click();
        if (opener.startsWith("Check")) await button("Check").click();
        else expect(readFileSync(await downloaded(page, () => button("Download").click()), "utf8")).toMatch(written);
        expect(await notice.textContent()).toMatch(title);
        expect((await notice.getAttribute("class"))?.split(" ")).toContain(tone);
        await button("Close").click();
      }
    };
    const readLongAgo = async () => {
      await replay(context, "read");
      // So that no check waits for another process to copy it.
      await tamper(db, "update journal set at = at - interval '1 minute' where seq is null");
    };

    await readLongAgo();
    await outcomes(
      "good",
      /No sign of tampering|The report is ready/,
      /journal is sound|^\ufeffsection.*\r\n(?!overdue)/,
    );
    expect(await seriousFindings(page)).toEqual([]);
    store.refuses = true;
    await readLongAgo();
    await outcomes("warn", /could not be checked/, /1 journal entry is not yet copied/);
    store.refuses = false;
    await button("Check for tampering").click();
    await button("Check").click();
    await notice.getByText("No sign of tampering").waitFor();
    await button("Close").click();
    await tamper(db, "delete from journal where action = 'replay'");
    await outcomes("bad", /not intact/, /is in the store, but the database/);
    expect(mishaps).toEqual([]);
  });

  test("the report's page gives its whole CSV, with no server", async () => {
    const { context, page } = await signedIn([]);
    await appendJournal(context.db, context.author, Array(600).fill({ action: "search" }));
    await page.goto("/#/journal");
    await page.getByRole("button", { name: "Download report" }).click();
    const saved = await downloaded(page, () => page.getByRole("button", { name: "Download", exact: true }).click());
    const csv = () => downloaded(page, () => page.getByRole("link", { name: /as CSV/ }).click());
    await page.goto(pathToFileURL(saved).href);
    const rows = parse(readFileSync(await csv()), { bom: true, columns: true });
    expect(rows.filter(({ action }) => action === "search")).toHaveLength(600);

    const whole = await report(context);
    writeFileSync(saved, renderReport(whole, "x".repeat(MAX_ATTACHED_BYTES)));
    await page.reload();
    expect(readFileSync(await csv()).length).toBe(MAX_ATTACHED_BYTES);
    expect(renderReport(whole, null)).toMatch(/coldthread report --until \S+ --csv/);
  });
});
