import { expect, test } from "vitest";
import type { Context } from "../../src/index.js";
import {
  archive,
  drill,
  exportBundle,
  listJournal,
  openFolderSink,
  reindex,
  replay,
  restore,
  search,
  show,
  verify,
} from "../../src/index.js";
import { applicationWith } from "../langgraph/support.js";
import { proxied } from "../store/helpers.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { beforeReadBack, mustInject } from "../support/interference.js";
import { damageRecorded, withOneConnection } from "../support/internals.js";
import { pathOf, RUINS } from "../support/objects.js";
import { temporaryFolder } from "../support/stores.js";

const flip = RUINS["a flipped byte"];
const damages = (context: Context) => collect(listJournal(context, { actions: ["damage"] }));

async function withDamage() {
  const made = await applicationWith("a", "sound");
  await archive(made.context, EVERYTHING);
  flip(pathOf(made.context, (await show(made.context, "a")).key));
  return made;
}

test.each<[string, (made: Awaited<ReturnType<typeof withDamage>>) => Promise<unknown>]>([
  ["replay", ({ context }) => replay(context, "a")],
  ["search", ({ context }) => search(context, "hello", {}, { onHit() {} })],
  [
    "export",
    async ({ context }) => exportBundle(context, { threadIds: ["a"] }, await openFolderSink(temporaryFolder())),
  ],
  ["restore", ({ context }) => restore(context, { threadIds: ["a"] })],
  ["a bulk restore", ({ context }) => restore(context, { all: true })],
  ["drill", ({ context }) => drill(context)],
  ["reindex", ({ context }) => reindex(context, { keys: ["tenant"] })],
  ["the wrapper", ({ agent }) => agent.say("a", "I am back")],
])("damage that %s meets is marked, and journalled once", async (name, read) => {
  const made = await withDamage();
  const { context } = made;
  for (const _ of [1, 2]) await read(made).catch(() => {});
  await Promise.all([damageRecorded(context), made.wrapped.close()]);
  expect((await show(context, "a")).damage).toEqual(expect.any(String));
  expect((await show(context, "sound")).damage).toBeNull();
  const actor = name === "the wrapper" ? "application" : "tester";
  expect(await damages(context)).toMatchObject([{ threadId: "a", actor, details: { generation: 1 } }]);
});

test("verify journals what it finds once", async () => {
  const { context } = await withDamage();
  await verify(context);
  expect(await damages(context)).toHaveLength(1);
});

test("a restore that has the pool's only connection marks the archive after it has failed", async () => {
  const { context } = await withDamage();
  const starved = withOneConnection(context);
  expect(await restore(starved, { threadIds: ["a"] })).toMatchObject({ failures: [{ exitCode: 5 }] });
  await damageRecorded(starved);
  expect(await damages(context)).toHaveLength(1);
});

test("an upload that fails its read-back is not damage", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await beforeReadBack(context, async (key) => flip(pathOf(context, key)));
  expect(await archive(context, EVERYTHING)).toMatchObject({ failed: 1 });
  await damageRecorded(context);
  expect(await damages(context)).toEqual([]);
});

test("a download that was garbled on its way is not damage", async () => {
  const [{ db }, { target, env, inject }] = await Promise.all([databaseWith("a"), proxied()]);
  const context = testContext(db, { store: target.url }, env);
  await archive(context, EVERYTHING);
  let downloads = 0;
  inject(
    mustInject(({ key }) => (key.endsWith(".tar.zst") && downloads++ === 0 ? { corrupt: "response" } : undefined)),
  );
  await expect(replay(context, "a")).rejects.toMatchObject({ exitCode: 5 });
  await damageRecorded(context);
  expect([(await show(context, "a")).damage, await damages(context)]).toEqual([null, []]);
});
