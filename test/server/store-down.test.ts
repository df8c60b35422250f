import { expect, test, vi } from "vitest";
import { init, serve } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { testContext } from "../support/coldthread.js";
import { archiveOnly } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { ANY_KEY, connect, failStore, untilBlocked } from "../support/interference.js";
import { createDatabase } from "../support/postgres.js";
import { startServer, threadPath } from "../support/serving.js";
import { startStoreProxy } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";

async function storeBehindProxy() {
  const target = s3Target();
  const proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL);
  onCleanup(() => proxy.close());
  const settings = { store: target.url, s3: { attempts: 1 } };
  return { proxy, settings, env: { ...target.env, AWS_ENDPOINT_URL: proxy.url } };
}

test.skipIf(!hasServer("seaweedfs")).each([
  ["fails", { answer: { status: 503 } }],
  ["is silent", undefined],
])("`serve` starts while the store %s, and recovers by itself", async (_how, fault) => {
  const { proxy, settings, env } = await storeBehindProxy();
  const { db, agent } = await databaseWith("live", "recalled", "queued");
  await archiveOnly(testContext(db, settings, env), "recalled", "queued");

  let back = () => {};
  const outage = new Promise<undefined>((resolve) => {
    back = () => resolve(undefined);
  });
  proxy.hook = () => fault ?? outage;
  const { admin, logged } = await startServer(testContext(db, settings, env));
  expect(JSON.stringify(logged)).toContain("Starting without the store");
  expect((await admin.get("/healthz")).status).toBe(200);
  expect((await admin.get("/api/v1/threads")).body.items).toHaveLength(3);
  expect((await admin.post(threadPath("live", "/recall"))).body).toMatchObject({ outcome: "live" });
  expect((await admin.post(threadPath("queued", "/restore"))).body).toMatchObject({ outcome: "queued" });
  if (fault) {
    expect((await admin.post(threadPath("recalled", "/recall"))).body).toMatchObject({ retryable: true });
    expect((await admin.post(threadPath("live", "/forget"))).body).toMatchObject({ retryable: true });
    expect((await admin.get("/readyz")).body.parts).toMatchObject({ database: true, store: false });
  }

  proxy.hook = undefined;
  back();
  expect((await admin.post(threadPath("recalled", "/recall"))).body).toMatchObject({ outcome: "restored" });
  await vi.waitUntil(async () => (await agent.transcript("queued")).length === 2, { timeout: 60_000, interval: 100 });
  expect((await admin.post(threadPath("live", "/forget"))).status).toBe(200);
});

test("a connection that drops once it is listening does not stop it", async () => {
  const { db } = await databaseWith("t");
  const context = testContext(db);
  await init(context);
  const admin = await connect(db.adminUrl);
  await admin.query("begin; lock table coldthread.tokens");
  const starting = serve(context);
  await untilBlocked(db);
  await db.admin(
    "select pg_terminate_backend(pid) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'",
  );
  await admin.query("rollback");

  const server = await starting;
  onCleanup(server.close);
  expect(server.signInLink).toContain("/#/sign-in?code=");
});

test("it starts on a store that is full, and restores from it", async () => {
  const { db } = await databaseWith("t");
  const context = testContext(db);
  await archiveOnly(context, "t");
  await failStore(context, "upload", ANY_KEY);

  const { admin } = await startServer(context);
  expect((await admin.post(threadPath("t", "/recall"))).body).toMatchObject({ outcome: "restored" });
});

test.skipIf(!hasServer("seaweedfs"))("but not on a store that refuses it, or that has never answered", async () => {
  const { proxy, settings, env } = await storeBehindProxy();
  const { db } = await databaseWith("t");
  await archiveOnly(testContext(db, settings, env), "t");
  proxy.hook = () => ({ answer: { status: 403 } });
  await expect(serve(testContext(db, settings, env))).rejects.toMatchObject({ retryable: false });

  proxy.hook = () => ({ answer: { status: 503 } });
  const unused = await createDatabase();
  await expect(serve(testContext(unused, settings, env))).rejects.toMatchObject({ code: "unavailable" });
  expect(await unused.admin("select from pg_namespace where nspname = 'coldthread'")).toEqual([]);
});
