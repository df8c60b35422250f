import { AIMessage, HumanMessage } from "@langchain/core/messages";
import { MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import type { Page } from "playwright-core";
import { afterEach, beforeAll, describe, expect, test } from "vitest";
import { launchBrowser, watchedPage } from "../support/browser.js";
import { testContext } from "../support/coldthread.js";
import { archiveOnly } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { hasServer } from "../support/servers.js";
import { startServer } from "../support/serving.js";
import { userOf } from "./support.js";

const TURNS = 12;
const terms = (count: number) => "These are our usual terms, which nobody reads.\n".repeat(count);
const REPLIES = {
  5: { content: `${terms(60)}We **don’t\nrefund** kettles.\n${terms(40)}` },
  8: { content: "", tool_calls: [{ id: "1", name: "issue_voucher", args: { for: "kettles" } }] },
};

describe.skipIf(!hasServer("chromium"))("finding words in the console", { timeout: 180_000 }, () => {
  let page: Page;
  let mishaps: string[];
  const { button, sees, isAccessible, signIn } = userOf(() => page);

  /** The current mark's text, once it is what a user sees at its place on the screen, and the step that it is in. */
  async function markInView() {
    const inView = await page.waitForFunction(() => {
      const mark = document.querySelector("article[aria-current=step] mark.current");
      const lines = [...(mark?.getClientRects() ?? [])].filter(({ width }) => width > 0);
      const seen = lines.every(
        ({ x, y, width, height }) => document.elementFromPoint(x + width / 2, y + height / 2) === mark,
      );
      const step = /^Step (\d+)/.exec(mark?.closest("article").textContent)?.[1];
      return lines.length > 0 && seen && [mark.textContent, Number(step)];
    });
    return inView.jsonValue();
  }

  beforeAll(async () => {
    const { db, saver } = await databaseWith("gappy");
    await db.query("delete from checkpoint_blobs where thread_id = 'gappy' and channel = 'notes'");
    const graph = new StateGraph(MessagesAnnotation)
      .addNode("reply", ({ messages }) => ({
        messages: [new AIMessage(REPLIES[(messages.length + 1) / 2] ?? terms(5))],
      }))
      .addEdge(START, "reply")
      .compile({ checkpointer: saver });
    for (let turn = 1; turn <= TURNS; turn++)
      await graph.invoke({ messages: [new HumanMessage(`Question ${turn}`)] }, { configurable: { thread_id: "long" } });
    const context = testContext(db);
    await archiveOnly(context, "long");
    const { url } = await startServer(context);
    ({ page, mishaps } = await watchedPage(await launchBrowser(), url));
    await page.goto("/");
    await signIn(context, page, "auditor", "viewer");
  }, 180_000);

  afterEach(() => expect(mishaps.splice(0)).toEqual([]));

  test.each([
    ["phone", { width: 375, height: 667 }],
    ["desktop", { width: 1280, height: 800 }],
  ])("on a %s a hit opens at the step that says it, unfolded, in view and marked", async (_, viewport) => {
    await page.setViewportSize(viewport);
    await page.goto(`/#/threads?${new URLSearchParams({ by: "text", q: "don't refund kettles" })}`);
    await sees("1 thread could not be read in full, and may match too.");
    await page.locator("a.excerpt mark").click();
    expect(await markInView()).toEqual(["don’t\nrefund** kettles", 15]);
    await button("Show less").waitFor({ state: "attached" });
  });

  test("a call is found by its tool", async () => {
    await page.goto("/#/threads");
    await page.getByLabel("Search by").selectOption("Tool that was called");
    await page.getByLabel("Search for").fill("issue_voucher");
    await button("Search").click();
    await page.locator("a.excerpt").click();
    expect(await markInView()).toEqual(["issue_voucher", 24]);
  });

  test("the replay's own find reaches rows that are not drawn and text that is folded", async () => {
    await page.goto("/#/replay?thread=long");
    await page.getByLabel("Find in this thread").waitFor();
    await page.keyboard.press("Control+f");
    await page.keyboard.insertText("KETTLES");
    await sees("1 of 2");
    expect(await markInView()).toEqual(["kettles", 15]);
    await page.keyboard.press("Enter");
    await sees("2 of 2");
    expect(await markInView()).toEqual(["kettles", 24]);
    await isAccessible();
    await button("Next match").click();
    await sees("1 of 2");
    expect(await markInView()).toEqual(["kettles", 15]);
    await page.getByLabel("Find in this thread").fill("teapots");
    await sees("No match");
    expect(await page.locator("mark").count()).toBe(0);
  });
});
