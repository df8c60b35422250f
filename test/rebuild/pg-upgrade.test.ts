import { cpSync, readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";
import { expect, test } from "vitest";
import { archive, forget, init, rebuild } from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { fileHolding } from "../support/age.js";
import { CATALOG_SQL, STATEMENT } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, hold } from "../support/compliance.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { addressOf, on, ownServer, startCopy, upgrade } from "../support/copies.js";
import { beforeStatement } from "../support/interference.js";
import { readQueuePrefix } from "../support/internals.js";
import { createDatabase, type TestDatabase } from "../support/postgres.js";
import { onStoreOf } from "../support/recovery.js";
import { folderTarget } from "../support/stores.js";
import { startWorker } from "../workers/support.js";

const RELEASED = new URL("../fixtures/formats/version-1/", import.meta.url);
const CLUSTER = "(select system_identifier from pg_control_system())";

/** The catalog and store of the first release, as if they had been made in this database of that cluster. */
async function released(db: TestDatabase, cluster = CLUSTER) {
  const store = folderTarget();
  cpSync(new URL("store", RELEASED), store.path, { recursive: true });
  await db.query(gunzipSync(readFileSync(new URL("database.sql.gz", RELEASED))).toString());
  await db.query(CATALOG_SQL.setBirthplace(cluster));
  const ageIdentityFile = fileHolding(readFileSync(new URL("test-only-key.txt", RELEASED)));
  return (url = db.ownerUrl) => testContext({ url }, { store: store.url, ageIdentityFile });
}

test("after pg_upgrade everything carries on, with a catalog of the first release too", async () => {
  const server = await ownServer();
  const [db, old] = [
    await createDatabase({ clusterUrl: server.url }),
    await createDatabase({ clusterUrl: server.url }),
  ];
  const saver = await openSaver(db);
  for (const id of ["archived", "held", "deleted"]) await supportAgent(saver).say(id, "hello");
  const context = testContext(db);
  await archiveOnly(context, "archived");
  const openOld = await released(old);
  const identifier = () => db.admin(`select ${CLUSTER}`);
  const [before, queue] = [await identifier(), await readQueuePrefix(context.db)];

  await upgrade(server);
  expect(await identifier()).not.toEqual(before);

  expect(await hold(context, "held")).toMatchObject({ held: 1, copied: 1 });
  await forget(context, "deleted");
  await (await startWorker(context)).stop();
  expect(await readQueuePrefix(context.db)).toBe(queue);
  const wrapped = wrap(saver, context);
  expect(await supportAgent(wrapped).transcript("archived")).toContain("hello");
  await wrapped.close();
  expect(await archive(openOld(), EVERYTHING)).toMatchObject({ failed: 0, error: null });

  // An upgrade that also moves the database needs a rebuild, during which new chats need no store.
  await server.restart();
  const moved = onStoreOf(context, { url: on(await addressOf(server), db.url) });
  await expect(init(moved)).rejects.toMatchObject({ exitCode: 4 });
  const storeless = supportAgent(wrap(saver, context, { store: "file:///dev/null/none" }));
  const meanwhile = beforeStatement(STATEMENT.lockGlobally, async () => {
    await expect(archive(moved, EVERYTHING)).rejects.toThrow("being rebuilt");
    await storeless.say("new", "hello");
  });
  expect(await rebuild(moved)).toMatchObject({ tookOver: true, fork: null, problems: [] });
  expect(meanwhile.fired).toBe(true);

  const copy = await startCopy(server.url);
  await expect(init(openOld(on(copy, old.ownerUrl)))).rejects.toThrow("is a copy of");
}, 240_000);

test("a catalog of the first release needs no rebuild where it was made, and a dump of it only reads", async () => {
  await init((await released(await createDatabase()))());
  await expect(init((await released(await createDatabase(), "1"))())).rejects.toThrow("is a copy of");
});
