import { expect, it } from "vitest";
import { archivedIds, missSchedules } from "../support/catalog.js";
import { archiveOnly } from "../support/compliance.js";
import { deployment, startWorker, until } from "./support.js";

it("workers expire archives once a day", async () => {
  const retention = { keep: "0s", grace: "0s", thenDelete: true };
  const { context, db } = await deployment("postgres", ["a"], { retention });
  await archiveOnly(context, "a");
  const { logged } = await startWorker(context, { tick: 50 });
  await missSchedules(db, 2, "expire");
  await until(() => logged("Expiry finished").length);
  expect(await archivedIds(db)).toEqual([]);
});
