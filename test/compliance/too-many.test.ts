import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { eraseAll, exportBundle } from "../../src/index.js";
import { ALICE, names, site } from "../support/people.js";
import { temporaryFolder } from "../support/stores.js";

vi.mock("../../src/settings/id-limits.js", async (original) => ({
  ...(await original<object>()),
  MAX_THREADS_IN_ONE_RECORD: 2,
}));

test("a person with more threads than one record holds is refused, and can be erased in parts", async () => {
  const { context, app } = await site();
  const { say } = await app();
  await say("a", "hello", ALICE);
  const until = new Date();
  for (const id of ["b", "c"]) await say(id, "hello", ALICE);
  const request = { where: ALICE, reason: "asked", overrideRetention: true };
  const refusal = "takes at most 2 threads, and this one would take 3";

  await expect(eraseAll(context, request)).rejects.toThrow(refusal);
  await expect(exportBundle(context, { where: ALICE, out: join(temporaryFolder(), "out") })).rejects.toThrow(refusal);
  expect(await names(context)).toEqual(["a", "b", "c"]);
  await eraseAll(context, { ...request, until });
  await eraseAll(context, request);
  expect(await names(context)).toEqual([]);
});
