// Archives that have expired, and that a backup or the store still has.
import { cpSync, existsSync } from "node:fs";
import { expect, test } from "vitest";
import {
  archive,
  eraseAll,
  expire,
  forget,
  NotReadyError,
  type RestoreReport,
  rebuild,
  restore,
  show,
  UnavailableError,
} from "../../src/index.js";
import { forgottenKeyOf } from "../../src/store/layout.js";
import { dropCatalog, STATEMENT } from "../support/catalog.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { hold } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { beforeEachQuery, failStore } from "../support/interference.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { abandonUpload, copyOfStore, onStoreOf } from "../support/recovery.js";
import { backupBefore, ERASE, EXPIRING, firstWords } from "./support.js";

test("an expired archive that an older store has again is destroyed again", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await archive(context, EVERYTHING);
  const older = copyOfStore(context);
  expect(await expire(context)).toMatchObject({ expired: 1 });
  cpSync(new URL(older), pathOf(context, ""), { recursive: true });

  expect(await rebuild(context)).toMatchObject({ problems: [] });
  expect(await archiveKeys(context)).toEqual([]);
});

test("nor can it be restored in mid-rebuild", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await archive(context, EVERYTHING);
  const older = copyOfStore(context);
  await expire(context);
  await idleSweep(context);
  cpSync(new URL(older), pathOf(context, ""), { recursive: true });
  let restored: RestoreReport | undefined;
  beforeEachQuery(context, /^delete from coldthread.intents .* 'pending'/, async () => {
    restored ??= await restore(onStoreOf(context, db), { threadIds: ["a"] });
  });

  expect(await rebuild(context)).toMatchObject({ adopted: 0, problems: [] });
  expect([restored?.restored, await agent.transcript("a")]).toMatchObject([0, []]);
});

test.for(["copy", "trim", "archive"] as const)(
  "nor does it pass for the newest, after the %s of a later chat under its id",
  async (mode) => {
    const { db, agent } = await databaseWith("a");
    const context = testContext(db, EXPIRING);
    await forget(context, "a");
    await agent.say("a", "deleted too");
    await forget(context, "a");
    const older = copyOfStore(context);
    expect(await expire(context)).toMatchObject({ expired: 2 });
    await agent.say("a", "a later chat");
    await archive(context, { ...EVERYTHING, mode });
    const { status, generation, key } = await show(context, "a");
    cpSync(new URL(older), pathOf(context, ""), { recursive: true });

    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    expect(await show(context, "a")).toMatchObject({ status, generation, key });
    expect(await archiveKeys(context)).toEqual([key]);
    await restore(context, { all: true });
    expect(await agent.transcript("a")).toMatchObject({ 0: expect.stringContaining("a later chat") });
  },
);

test("nor does an expired archive that nobody had deleted, of a higher generation", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await archive(context, EVERYTHING);
  await agent.say("a", "another chat");
  await archive(context, EVERYTHING);
  const older = copyOfStore(context);
  expect(await expire(context)).toMatchObject({ expired: 2 });
  await agent.say("a", "a later chat");
  await archive(context, EVERYTHING);
  cpSync(new URL(older), pathOf(context, ""), { recursive: true });

  expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
  await restore(context, { all: true });
  expect(await firstWords(db)).toContain("a later chat");
});

test.for(["a backup", "a failed removal"])(
  "a deleted chat keeps its mark, though %s still has an expired archive of its generation",
  async (cause) => {
    const { db, agent } = await databaseWith("a");
    const original = testContext(db);
    const expiring = onStoreOf(original, db, EXPIRING);
    await archive(expiring, EVERYTHING);
    if (cause === "a failed removal") await failStore(expiring, "destroy", /threads/);
    const { context } = await backupBefore(db, original, async () => {
      await expire(expiring);
      await agent.say("a", "deleted");
      await forget(original, "a");
    });
    const { key, generation } = await show(original, "a");
    await (cause === "a backup" ? rebuild(context) : idleSweep(original));

    expect([generation, await archiveKeys(original)]).toEqual([1, [key]]);
    expect(existsSync(pathOf(context, forgottenKeyOf(key)))).toBe(true);
  },
);

test("a generation that outlasts the current one stays forgotten, though the expiry could not mark it", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  const expiring = onStoreOf(context, db, EXPIRING);
  await archive(context, EVERYTHING);
  await agent.say("a", "another chat");
  await archive(expiring, EVERYTHING);
  await failStore(expiring, "upload", /forgotten/);
  await expect(expire(expiring)).rejects.toThrow(UnavailableError);

  await dropCatalog(db);
  await rebuild(context);
  await expire(expiring).catch(() => {});
  expect(await show(context, "a")).toMatchObject({ status: "forgotten", generation: 1 });
});

test.for([false, true])(
  "an older store's upload does not outlast an erasure that followed its thread's expiry, unless held: %s",
  async (held) => {
    const { db, agent } = await databaseWith("a");
    const context = testContext(db, EXPIRING);
    await archive(context, { ...EVERYTHING, mode: "copy" });
    await agent.say("a", "more");
    await abandonUpload(context, "a");
    const upload = (await archiveKeys(context)).at(-1);
    const older = copyOfStore(context);
    await archive(context, EVERYTHING);
    await db.admin("update coldthread.intents set expires_at = now() - interval '2 days'");
    await idleSweep(context);
    await expire(context);
    await agent.say("a", "a later chat");
    expect(await eraseAll(context, { ...ERASE, threadIds: ["a"] })).toMatchObject({ outcome: "erased" });
    await agent.say("a", "a third chat");
    if (held) await hold(context, "a");

    const putBack = testContext(db, { store: older });
    await rebuild(putBack);
    expect(await archiveKeys(putBack)).toEqual(held ? [upload] : []);
  },
);

test("a sweep does not commit a chat that was erased meanwhile, under the id of a deleted and expired one", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await forget(context, "a");
  await expire(context);
  await agent.say("a", "a secret");
  beforeEachQuery(context, STATEMENT.recordIntents, () =>
    eraseAll(onStoreOf(context, db), { ...ERASE, threadIds: ["a"] }),
  );

  expect(await archive(context, { ...EVERYTHING, mode: "copy" })).toMatchObject({ archived: 0 });
  expect(await archiveKeys(context)).toEqual([]);
});

test("an archive that is only past its date is restored, though a rebuild still waits for another", async () => {
  const { db } = await databaseWith("a", "cold");
  const context = testContext(db, { retention: { keep: "0s" } });
  await archive(context, EVERYTHING);
  await failStore(context, "download", new RegExp((await show(context, "cold")).key), new NotReadyError("cold"));
  await dropCatalog(db);

  expect(await rebuild(context)).toMatchObject({ inService: false });
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ restored: 1 });
});
