import { expect, test } from "vitest";
import { init, listJournal, reindex, replay } from "../../src/index.js";
import { collect, testContext } from "../support/coldthread.js";
import { archiveOnly, rebuiltElsewhere } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";

test("names a live thread in entries that saved no id, however many threads come before it", async () => {
  const context = testContext((await databaseWith("late", "old")).db);
  await init(context);
  await replay(context, "late");
  await archiveOnly(context, "old");
  const heir = await rebuiltElsewhere(context);
  await supportAgent(await openSaver(heir.db)).say("late", "hello");
  await heir.db.query(`insert into checkpoints (thread_id, checkpoint_id, checkpoint)
    select 'early ' || n, 'a', '{}' from generate_series(1, 5000) n`);
  const readings = () => collect(listJournal(heir.context, { actions: ["replay"] }));
  expect(await readings()).toMatchObject([{ threadId: null }]);
  await reindex(heir.context);
  expect(await readings()).toMatchObject([{ schema: "public", threadId: "late" }]);
});
