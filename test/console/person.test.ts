import { execFile, execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { promisify } from "node:util";
import { GetObjectCommand, ListObjectVersionsCommand } from "@aws-sdk/client-s3";
import { HumanMessage } from "@langchain/core/messages";
import { Command } from "@langchain/langgraph";
import { PostgresStore } from "@langchain/langgraph-checkpoint-postgres/store";
import type { Browser, Page } from "playwright-core";
import { afterEach, beforeAll, describe, expect, test } from "vitest";
import { decompress, defaultCodec } from "../../src/format/zstd.js";
import { addToken, archive, init, list, listJournal, serve, threads } from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { pythonApplication } from "../python/support.js";
import { describedApi } from "../server/support.js";
import { versionedTarget } from "../store/helpers.js";
import { launchBrowser, watchedPage } from "../support/browser.js";
import { onCleanup } from "../support/cleanup.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, release, wholeDump } from "../support/compliance.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { pathOf } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { hasServer } from "../support/servers.js";
import type { S3Target } from "../support/stores.js";
import { findTool } from "../support/tools.js";
import { userOf } from "./support.js";

const SCHEMAS = ["public", "shop"];
const [CUSTOMER, MANAGER] = ["cust-4711", "mgr-0815"];
const IBAN = "DE89370400440532013000";
const CHECK = "Check what would be erased";

const pageOf = (value: string, more = {}) => `/#/person?${new URLSearchParams({ key: "user_id", value, ...more })}`;

describe.skipIf(!hasServer("chromium"))("a person in the console", { timeout: 240_000 }, () => {
  let browser: Browser;
  let page: Page;
  let mishaps: string[] = [];
  const { button, dialog, sees, isAccessible, signIn, act, closesWith } = userOf(() => page);

  beforeAll(async () => {
    browser = await launchBrowser();
  });
  afterEach(() => expect(mishaps.splice(0)).toEqual([]));

  /** An application in two schemas, and a compliance officer signed in to its console. */
  async function application(settings = {}, env = process.env) {
    const db = await createDatabase();
    const savers = [await openSaver(db), await openSaver(db, "shop")];
    const context = testContext(db, { schemas: SCHEMAS, policy: { remove: "auto" }, ...settings }, env);
    await init(context);
    const [desk, shop] = savers.map((saver) => agentOn(wrap(saver, context, {}, env)));
    const server = await serve(context);
    onCleanup(() => server.close());
    ({ page, mishaps } = await watchedPage(browser, server.url));
    const own = page;
    onCleanup(() => own.context().close());
    await page.goto("/");
    await signIn(context, page, "officer", "compliance");
    return { db, context, desk, shop, unwrapped: agentOn(savers[0]), url: server.url };
  }

  /** The first cells of each row, without the labels under a thread's id. */
  const rowsOf = (table: string, cells: number) =>
    expect.poll(
      () =>
        page
          .getByRole("table", { name: table })
          .locator("tbody tr")
          .evaluateAll(
            (rows, cells) =>
              rows
                .map((row) => [...row.children].slice(0, cells))
                .map((row) => row.map((cell) => (cell.querySelector(".thread-link") ?? cell).textContent).join(" | "))
                .sort(),
            cells,
          ),
      { timeout: 30_000 },
    );

  async function previewErasure(reason = "request 881") {
    await button("Erase").click();
    await dialog().getByLabel("Reason").fill(reason);
    await dialog().getByLabel("even if its retention period").check();
    await button(CHECK).click();
  }

  async function confirm(tick: string, name: string) {
    await dialog().getByLabel(tick).check();
    await button(name, dialog()).click();
  }

  async function downloaded(start: () => Promise<unknown>) {
    const [download] = await Promise.all([page.waitForEvent("download"), start()]);
    return download.path();
  }

  test.skipIf(!hasServer("minio") || !findTool("python"))(
    "is held, exported for a period, released and erased, unread",
    async () => {
      const bucket = await versionedTarget("minio");
      const erasure = { store: [["memories", "{user_id}"]] };
      const { db, context, desk, shop, unwrapped, url } = await application({ store: bucket.url, erasure }, bucket.env);
      const memory = PostgresStore.fromConnString(db.ownerUrl);
      onCleanup(() => memory.stop());
      await memory.setup();
      await memory.put(["memories", CUSTOMER], "bank", { iban: IBAN });
      await memory.put(["memories", MANAGER], "lunch", { likes: "lentils" });
      await db.query("create table feedback (thread_id text, stars int)");

      const as = (user_id: string) => ({ configurable: { user_id } });
      const env = { ...bucket.env, ...envOf(context), APPLICATION_URL: db.ownerUrl };
      await sayOn("2024-03-05", env, `old: ${IBAN}`, { thread_id: "last-year", user_id: CUSTOMER });
      await desk.say("live", `live: ${IBAN}`, as(CUSTOMER));
      await desk.say("approved", `refund to ${IBAN}`, { metadata: { user_id: CUSTOMER } });
      await desk.answer("approved", "granted", as(MANAGER));
      await shop.say("trimmed", `trimmed: ${IBAN}`, { context: { user_id: CUSTOMER } });
      await shop.say("trimmed", "a turn that gives no label");
      await shop.say("archived", `archived: ${IBAN}`, as(CUSTOMER));
      await desk.say("archived", "the manager's rota", as(MANAGER));
      await shop.say("stock", "the manager's stock", as(MANAGER));
      await unwrapped.say("nobodys", "who knows");
      const { token } = await addToken(context, { name: "python", roles: ["application"] });
      const python = pythonApplication(db, { serve: { url, token } });
      await python.say("py-live", `python: ${IBAN}`, { user: CUSTOMER });
      await python.say("py-trimmed", `python: ${IBAN}`, { user: CUSTOMER });
      await python.say("py-approved", `refund to ${IBAN}`, { user: CUSTOMER, schema: "shop" });
      await python.answer("py-approved", "granted", { user: MANAGER, schema: "shop" });
      await archiveOnly(context, "last-year", "approved", "archived", "py-approved");
      await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["trimmed", "py-trimmed"] });
      const managers = async () => ({
        rows: await dumpRows(db, "shop", "stock"),
        archives: (await collect(list(context, { schemas: ["public"], threadIds: ["archived"] }))).map(
          (it) => it.sha256,
        ),
      });
      const before = await managers();
      expect([before.rows.checkpoints.length > 0, before.archives.length]).toEqual([true, 1]);
      const traces = tracesOf(IBAN, CUSTOMER);
      const everywhere = async () => [traces.test(await wholeDump(db)), traces.test(await everyVersion(bucket))];
      expect(await everywhere()).toEqual([true, true]);

      await page.getByRole("link", { name: "People" }).click();
      await page.getByLabel("Value").fill(`  ${CUSTOMER} `);
      await page.keyboard.press("Enter");
      await rowsOf("Threads", 4).toEqual([
        "approved | public | Owner | Archived",
        "archived | shop | Owner | Archived",
        "last-year | public | Owner | Archived",
        "live | public | Owner | Live",
        "py-approved | shop | Owner | Archived",
        "py-live | public | Owner | Live",
        "py-trimmed | public | Owner | History archived",
        "trimmed | shop | Owner | History archived",
      ]);
      await sees("1 thread has no user_id, and could not be judged");
      await isAccessible();
      await page.getByRole("link", { name: MANAGER }).first().click();
      await rowsOf("Threads", 3).toEqual([
        "approved | public | Participant",
        "archived | public | Owner",
        "py-approved | shop | Participant",
        "stock | shop | Owner",
      ]);
      await previewErasure();
      await sees("2 would be erased", dialog());
      await sees("approved", dialog().getByRole("list", { name: "someone else's too" }));
      await page.keyboard.press("Escape");

      // A period on the page does not narrow the hold.
      await page.goto(pageOf(CUSTOMER, { from: "2025-01-01" }));
      await button("Place hold").click();
      await sees(/in every schema: those of any date, and future ones too/, dialog());
      await sees("can outlast an erasure", dialog());
      await isAccessible();
      await page.keyboard.press("Escape");
      await act("Place hold", { Reason: "court order", Case: "LIT-7" });
      await closesWith(/8 threads on hold.*later are held too.*1 thread has no user_id/);
      await shop.say("later", `later: ${IBAN}`, as(CUSTOMER));
      await page.reload();
      await sees(/On hold8Future threads are held too, in public, shop/);
      await sees(/later.*On hold/, page.getByRole("table", { name: "Threads" }));

      const tar = await downloaded(() => act("Export evidence", { Reason: "for the court" }, "Download"));
      const manifest = JSON.parse(fileIn(tar, "manifest.json").toString());
      expect(manifest.threads.map(({ schema, threadId }) => `${schema} ${threadId}`).sort()).toEqual([
        "public approved",
        "public live",
        "public py-live",
        "public py-trimmed",
        "shop archived",
        "shop later",
        "shop py-approved",
        "shop trimmed",
      ]);
      expect(fileIn(tar).toString()).toContain(`archived: ${IBAN}`);
      expect(fileIn(tar).toString()).not.toMatch(/old: |the manager's|who knows/);
      const sum = createHash("sha256").update(fileIn(tar, "SHA256SUMS")).digest("hex");
      await sees(new RegExp(`Exported8 threadsLeft outNoneUnlabelled1 thread has no user_id.*SHA-256${sum}`), dialog());
      expect(await collect(listJournal(context, { actions: ["bundle"] }))).toMatchObject([
        { details: { sha256: sum } },
      ]);
      await isAccessible();
      await closesWith("may not be all there is");

      await page.getByRole("link", { name: "Clear" }).click();
      await page.getByLabel("Value").fill(CUSTOMER);
      await button("Search").click();
      await previewErasure();
      await sees(/Erasure refused.*9 would wait.*legal hold \(case "LIT-7"\)/, dialog());
      expect(await button("Erase for good").count()).toBe(0);
      await confirm("once no hold applies", "Erase after the hold");
      await closesWith("The erasure is pending");
      await sees("Erasure pending", page.getByRole("table", { name: "Threads" }));
      expect(await collect(threads(context, { where: { user_id: CUSTOMER } }))).toHaveLength(9);
      expect(await memory.get(["memories", CUSTOMER], "bank")).not.toBeNull();
      await isAccessible();
      await act("Withdraw", { Reason: "asked too early" });
      await closesWith("Withdrawn");
      await page.getByText("Erasure pending").first().waitFor({ state: "detached" });

      await act("Release", { Reason: "settled" }, "Release hold");
      await closesWith("The hold is released");
      await sees(/On hold0/);

      await previewErasure();
      await sees(/9 would be erased.*Long-term store1 item would be erased/, dialog());
      await desk.say("meanwhile", `meanwhile: ${IBAN}`, as(CUSTOMER));
      await confirm("cannot be undone", "Erase for good");
      await sees(/more than its preview showed.*Nothing was erased/, dialog());
      expect(await collect(threads(context, { where: { user_id: CUSTOMER } }))).toHaveLength(10);
      await button("Back").click();
      await button(CHECK).click();
      await sees("10 would be erased", dialog());
      await isAccessible();
      await confirm("cannot be undone", "Erase for good");
      const receipt = JSON.parse(
        readFileSync(await downloaded(() => button("Download the receipt", dialog()).click()), "utf8"),
      );
      expect(receipt).toMatchObject({
        outcome: "erased",
        actor: "officer",
        unlabelled: 1,
        longTermStore: { items: 1 },
      });
      await sees(new RegExp(`10 erased.*exports of 8 threads.*1 item erased.*Receipt id${receipt.id}`), dialog());
      await sees("feedback", dialog().getByRole("list", { name: "Other tables" }));
      await isAccessible();
      await closesWith("Erased");
      await sees("No thread was found");

      expect(await everywhere()).toEqual([false, false]);
      expect(await managers()).toEqual(before);
      expect(await memory.get(["memories", MANAGER], "lunch")).not.toBeNull();
      expect(await desk.transcript("archived")).toContain("the manager's rota");
      expect(await collect(listJournal(context, { actions: ["replay", "search"] }))).toEqual([]);

      await page.setViewportSize({ width: 360, height: 720 });
      await page.reload();
      await sees(/Erased 10 threads.*Not erased 9 threads/);
      await page.locator(".earlier > summary").first().press("Enter");
      const again = await downloaded(() => button("Download the receipt").first().click());
      expect(JSON.parse(readFileSync(again, "utf8"))).toEqual(receipt);
      expect(await page.evaluate("document.documentElement.scrollWidth")).toBe(360);
      await isAccessible();
      await page.goto("/#/person");
      await act("Find a receipt", { "Receipt id": ` ${receipt.id} ` }, "Find");
      await sees(`user_id is ${CUSTOMER}`, dialog());
      expect(await dialog().evaluate((box) => box.scrollWidth - box.clientWidth)).toBe(0);
    },
  );

  test("lists, searches, replays and holds cover every schema, and say what they could not judge", async () => {
    const { context, desk, shop, unwrapped } = await application();
    await desk.say("twin", "a kettle for Ann", { configurable: { user_id: "ann" } });
    await shop.say("twin", "a kettle for Bob", { configurable: { user_id: "bob" } });
    await unwrapped.say("nobodys", "a kettle for someone");

    await page.goto("/#/threads");
    await rowsOf("Threads", 2).toEqual(["nobodys | public", "twin | public", "twin | shop"]);
    await isAccessible();
    for (const [at, text] of ["a kettle for Ann", "a kettle for Bob"].entries()) {
      await page.getByRole("link", { name: "twin" }).nth(at).click();
      await sees(text, page.locator(".chat"));
      await page.goBack();
    }
    await page.goto("/#/replay?thread=twin");
    await page.getByRole("link", { name: "Choose among the threads" }).click();
    await rowsOf("Threads", 2).toEqual(["twin | public", "twin | shop"]);

    await page.getByLabel("Search by").selectOption("user_id");
    await page.getByLabel("Search for").fill(" bob  ");
    await button("Search").click();
    await rowsOf("Threads", 2).toEqual(["twin | shop"]);
    await sees("1 thread has no user_id");
    await page.getByLabel("Search by").selectOption("Words in the conversation");
    await page.getByLabel("Search for").fill("kettle");
    await page.getByLabel("Only with user_id").fill("bob");
    await button("Search").click();
    await sees("1 thread searched.");
    await sees("1 thread has no user_id");
    await isAccessible();
    await page.locator(".excerpt").first().click();
    await sees("a kettle for Bob", page.locator(".chat"));
    await isAccessible();
    await page.getByRole("link", { name: "bob", exact: true }).first().click();
    await rowsOf("Threads", 3).toEqual(["twin | shop | Owner"]);

    for (const [address, error] of [
      ["/#/threads?by=key:userid&q=bob", 'No thread has the label "userid"'],
      ["/#/threads?by=key:user_id", "Enter the user_id to look for"],
      ["/#/threads?from=2026-03-02&to=2026-03-01", "The period ends before it starts"],
      ["/#/threads?by=text&q=kettle&key:user_id=+", "Enter the user_id to look for"],
      [pageOf("bob", { key: "userid" }), 'No thread has the label "userid"'],
      [pageOf(" "), "Enter the user_id to look for"],
      [pageOf("bob", { from: "2026-03-02", to: "2026-03-01" }), "The period ends before it starts"],
    ]) {
      await page.goto(address);
      await sees(error, page.getByRole("alert"));
      expect(await page.locator("table, .matches, .person-head").count()).toBe(0);
    }

    await page.goto("/#/holds");
    await button("Place hold").click();
    await dialog().getByLabel("What to hold").selectOption("user_id");
    for (const [label, text] of Object.entries({ Reason: "audit", Case: "AUD-1", "Id or value": "ann " }))
      await dialog().getByLabel(label).fill(text);
    await button("Place hold", dialog()).click();
    await closesWith(/1 thread on hold.*1 thread has no user_id/);
    await shop.say("new", "hello", { configurable: { user_id: "ann" } });
    await isAccessible();
    await page.getByRole("link", { name: "See all that are held now" }).first().click();
    await rowsOf("Threads", 4).toEqual(["new | shop | Owner | LiveOn hold", "twin | public | Owner | LiveOn hold"]);
    await page.goto("/#/threads?only=held");
    await rowsOf("Threads", 3).toEqual(["new | shop | LiveOn hold", "twin | public | LiveOn hold"]);

    await page.goto("/#/replay?thread=nobodys");
    await previewErasure();
    await sees("A legal hold may apply", dialog());
    expect(await button("Erase for good").count()).toBe(0);
    await confirm('this thread is no part of case "AUD-1"', CHECK);
    expect(await dialog().getByLabel("cannot be undone").isChecked()).toBe(false);
    await confirm("cannot be undone", "Erase for good");
    await closesWith("Erased");
    await rowsOf("Threads", 2).toEqual(["new | shop", "twin | public", "twin | shop"]);

    await page.goto("/#/holds");
    await act("Release", { Reason: "closed" }, "Release hold");
    await closesWith("The hold is released");
    await sees("No hold is in force");
    expect(await collect(threads(context, { held: true }))).toEqual([]);

    const odd = "<b>a=b&c#d</b> \u202egnp.exe";
    await desk.say("odd", "hello", { configurable: { user_id: odd } });
    await hold(context, { where: { user_id: odd } });
    await button("Sign out").click();
    await signIn(context, page, "reader", "viewer");
    await page.goto("/#/threads?q=odd");
    await page.getByRole("link", { name: "gnp.exe" }).click();
    await rowsOf("Threads", 4).toEqual(["odd | public | Owner | LiveOn hold"]);
    expect(await page.locator("main :is(b, [aria-haspopup], [role=alert])").count()).toBe(0);
    const answer = await page.request.get("/api/v1/person", { params: { where: `user_id=${odd}` } });
    const person = await answer.json();
    describedApi(await (await page.request.get("/api/v1/openapi.json")).text()).check("person", 200, person);
    expect(person.holds).toMatchObject([{ own: true, threads: 1 }]);
  });

  test("a hold for a period, a bundle with a gap, and pending erasures say just what they cover", async () => {
    const { context, desk, shop, unwrapped } = await application();
    const ann = { configurable: { user_id: "ann" } };
    await desk.say("old", "hello", ann);
    const from = new Date(Date.now() + 1).toISOString();
    await desk.say("first", "hello", ann);
    await shop.say("second", "hello", ann);

    await page.goto(pageOf("ann", { from }));
    await button("Place hold").click();
    await dialog().getByLabel("Reason").fill("court order");
    await dialog().getByLabel("Case").fill("LIT-9");
    await confirm("hold only the threads that were active from", "Place hold");
    await closesWith(/2 threads on hold.*later are not held/);
    await page.goto(pageOf("ann"));
    await sees(/On hold2No hold on this person covers future threads/);
    await act("Release", { Reason: "settled" }, "Release hold");
    await closesWith("The hold is released");
    await sees(/On hold0/);

    await archiveOnly(context, "old");
    const [{ key }] = await collect(list(context, { threadIds: ["old"] }));
    writeFileSync(pathOf(context, key), "not what was stored");
    await act("Export evidence", { Reason: "for the court" }, "Download");
    await sees(/Exported2 threadsLeft out1 thread/, dialog());
    await sees("old", dialog().getByRole("list", { name: "Left out" }));
    await closesWith("threads are missing");

    for (const id of ["first", "second"]) {
      await hold(context, id);
      await eraseNow(context, id);
    }
    await release(context, "first");
    await page.goto("/#/holds");
    await act("Try again", {}, CHECK);
    await sees(/second in shopWould wait.*first in publicWould be erased/, dialog());
    await release(context, "second");
    await confirm("cannot be undone", "Erase for good");
    await sees("More could be erased now than was shown", dialog());
    expect(await collect(threads(context))).toHaveLength(3);
    await button("Back").click();
    await button(CHECK).click();
    await confirm("cannot be undone", "Erase for good");
    await closesWith("Erased");
    await sees("No erasure is pending");
    expect(await collect(threads(context))).toMatchObject([{ threadId: "old" }]);

    // The preview of a request that is asked again tells of today, not of the first time.
    await hold(context, "old");
    await eraseNow(context, { where: { user_id: "ann" } });
    await unwrapped.say("nobodys", "hello");
    await page.goto(pageOf("ann"));
    await previewErasure();
    await sees("1 thread has no user_id", dialog());
  });
});

/** Each run is given its labels as an application gives them. */
function agentOn(saver) {
  const { graph, transcript } = supportAgent(saver);
  const config = (thread_id: string, run = {}) => ({ ...run, configurable: { ...run.configurable, thread_id } });
  return {
    transcript,
    say: (id: string, text: string, run?) => graph.invoke({ messages: [new HumanMessage(text)] }, config(id, run)),
    answer: (id: string, resume: string, run?) => graph.invoke(new Command({ resume }), config(id, run)),
  };
}

function sayOn(day: string, env: object, text: string, configurable: object) {
  const turn = JSON.stringify({ day, text, configurable });
  return promisify(execFile)(process.execPath, ["test/console/earlier-turn.mjs", turn], {
    env: { ...process.env, ...env },
  });
}

/** As text, and as Postgres prints bytes. */
function tracesOf(...texts: string[]) {
  return new RegExp(texts.flatMap((text) => [text, Buffer.from(text).toString("hex")]).join("|"), "i");
}

function fileIn(tar: string, ...name: string[]) {
  return execFileSync("tar", ["-xOf", tar, ...name], { maxBuffer: 1 << 26 });
}

/** The key and content of every version of every object, with archives unpacked. */
async function everyVersion({ client, bucket: Bucket, prefix: Prefix }: S3Target) {
  const { Versions = [], IsTruncated } = await client.send(new ListObjectVersionsCommand({ Bucket, Prefix }));
  expect(IsTruncated).toBe(false);
  let all = "";
  for (const { Key, VersionId } of Versions) {
    const { Body } = await client.send(new GetObjectCommand({ Bucket, Key, VersionId }));
    const chunks = Key.endsWith(".zst") ? decompress(Body[Symbol.asyncIterator](), defaultCodec) : Body;
    all += `${Key}\n${Buffer.concat(await collect(chunks)).toString("latin1")}\n`;
  }
  return all;
}
