import { expect, it } from "vitest";
import { restoreOnQueue } from "../../src/index.js";
import { archivedIds, missSchedules } from "../support/catalog.js";
import { archiveOnly, eraseNow, wholeDump } from "../support/compliance.js";
import { deployment, queuesOf, startWorker, until } from "./support.js";

it("workers expire archives once a day", async () => {
  const retention = { keep: "0s", grace: "0s", thenDelete: true };
  const { context, db } = await deployment("postgres", ["a"], { retention });
  await archiveOnly(context, "a");
  const { logged } = await startWorker(context, { tick: 50 });
  await missSchedules(db, 2, "expire");
  await until(() => logged("Expiry finished").length);
  expect(await archivedIds(db)).toEqual([]);
});

it("an erasure takes the id out of a job that is waiting", async () => {
  const id = "subject@mail.example";
  const { context, db } = await deployment("postgres", [id]);
  await archiveOnly(context, id);
  const queues = await queuesOf(context);
  const report = restoreOnQueue(context, { threadIds: [id] });
  await until(async () => (await queues.jobs()).length);
  expect(await eraseNow(context, id)).toMatchObject([{ outcome: "erased" }]);
  expect(await wholeDump(db)).not.toContain(id);
  await startWorker(context);
  expect(await report).toMatchObject({ restored: 0 });
});
