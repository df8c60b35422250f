import { execFileSync } from "node:child_process";
import { expect, test } from "vitest";
import { serve } from "../../src/index.js";
import { userOf } from "../console/support.js";
import { launchBrowser, watchedPage } from "../support/browser.js";
import { onCleanup } from "../support/cleanup.js";
import { entriesOf } from "../support/journal.js";
import { ALICE, BOB, site, sweep } from "../support/people.js";
import { hasServer } from "../support/servers.js";
import { temporaryFolder } from "../support/stores.js";
import { duckDb } from "./support.js";

test.skipIf(!hasServer("chromium"))(
  "the console downloads the tables of the current filter",
  { timeout: 180_000 },
  async () => {
    const { context, app } = await site();
    const { say } = await app();
    await say("archived", "hello", ALICE);
    await sweep(context);
    await say("live", "hello again", ALICE);
    await say("waiting", "a refund", ALICE);
    await say("another's", "hello", BOB);
    await say("nobody's", "hello");
    const server = await serve(context);
    onCleanup(() => server.close());
    const { page, mishaps } = await watchedPage(await launchBrowser(), server.url);
    const { sees, dialog, signIn, act, closesWith } = userOf(() => page);
    await page.goto("/#/threads?by=key:user_id&q=alice&state=finished");
    await signIn(context, page, "auditor", "compliance");

    const downloading = page.waitForEvent("download");
    await act("Download as tables", { Reason: "the yearly audit" }, "Download");
    const folder = temporaryFolder();
    execFileSync("tar", ["-xf", await (await downloading).path(), "-C", folder]);
    const query = await duckDb(folder);
    expect(await query("select thread_id, text from 'messages/*.parquet' where type = 'human' order by 1")).toEqual([
      { thread_id: "archived", text: "hello" },
      { thread_id: "live", text: "hello again" },
    ]);
    await sees(/Threads2Messages4Tool calls0Unlabelled1 thread has no user_id/, dialog());
    await closesWith("may not be all there is");
    expect(await entriesOf(context, "extract")).toMatchObject([{ actor: "auditor" }, { actor: "auditor" }]);
    expect(mishaps).toEqual([]);
  },
);
