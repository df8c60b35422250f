import { expect, test } from "vitest";
import { plan, runs, serve } from "../../src/index.js";
import { formatSize } from "../../src/settings/units.js";
import { launchBrowser, watchedPage } from "../support/browser.js";
import { onCleanup } from "../support/cleanup.js";
import { site } from "../support/people.js";
import { hasServer } from "../support/servers.js";
import { userOf } from "./support.js";

test.skipIf(!hasServer("chromium"))(
  "the plan and a run say which threads go whole, what that frees, and what frees the rest",
  { timeout: 180_000 },
  async () => {
    const { context, app } = await site({ policy: { finished: "0s" } });
    const agent = await app();
    await agent.say("wrapped", "hello");
    for (const id of ["bare-1", "bare-2"]) await agent.bare.say(id, "hello");
    const server = await serve(context);
    onCleanup(() => server.close());
    const { page, mishaps } = await watchedPage(await launchBrowser(), server.url);
    const { sees, isAccessible, signIn, act, closesWith } = userOf(() => page);
    await page.goto("/#/plan");
    await signIn(context, page, "operator", "operator");

    const { freedDiskBytes, diskBytes } = await plan(context);
    expect(freedDiskBytes).toBeLessThan(diskBytes);
    await sees("1 whole, 2 keeping their newest state");
    await sees(`leave the live database${formatSize(freedDiskBytes)}Of the ${formatSize(diskBytes)}`);
    await sees("The whole thread", page.getByRole("row", { name: /^wrapped/ }));
    await sees("Only its history", page.getByRole("row", { name: /^bare-1/ }));
    await sees("rehydrating(saver)");
    await isAccessible();

    await act("Sweep now", { Reason: "disk is short" }, "Start the sweep");
    await closesWith("3 threads archived");
    await sees("2 already down to their newest state");
    await page.goto("/#/runs");
    const [{ totals }] = await runs(context);
    await sees("3 threads archived (1 whole, 2 keeping their newest state)");
    await sees(`${formatSize(totals.freedBytes)} of ${formatSize(totals.sourceBytes)}`);
    await sees("rehydrating(saver)");
    await isAccessible();
    expect(mishaps).toEqual([]);
  },
);
