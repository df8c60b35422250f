import { expect, test, vi } from "vitest";
import { archive } from "../../src/index.js";
import { site } from "../support/people.js";
import { startServer } from "../support/serving.js";

test("a plan that is still fresh is made again once a sweep has ended elsewhere", async () => {
  const { context, app } = await site({ policy: { finished: "0s" } });
  await (await app()).say("due", "hello");
  const { admin } = await startServer(context, { workers: false });
  const dueNow = async () => (await admin.get("/api/v1/plan")).body.now.archive;
  const before = performance.now();
  expect(await dueNow()).toBe(1);
  await archive(context);
  // A large database's plan stays fresh for longer than a sweep takes.
  vi.spyOn(performance, "now").mockReturnValue(before);
  expect(await dueNow()).toBe(0);
});
