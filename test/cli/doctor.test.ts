import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import pg from "pg";
import { expect, test } from "vitest";
import {
  addToken,
  archive,
  archiveOnQueue,
  doctor,
  expire,
  extend,
  forget,
  init,
  pause,
  restore,
  restoreOnQueue,
  resume,
  verify,
  verifyJournal,
} from "../../src/index.js";
import { CATALOG_SQL, setArchiveTimes } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli, startCli } from "../support/cli.js";
import { withClient } from "../support/cluster.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { eraseNow, hold, release } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { connect, untilBlocked } from "../support/interference.js";
import { buildSetupScript, callForSaver, freePort, measureOverview } from "../support/internals.js";
import { dumpRows } from "../support/postgres.js";
import { psql } from "../support/postgres-tools.js";
import { servers } from "../support/servers.js";
import { signIn, startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";
import { startWorker } from "../workers/support.js";

test("doctor exits 0 with only warnings, 1 with a failure, and 2 for settings that cannot be loaded", async () => {
  const env = envOf(testContext((await databaseWith()).db));
  const [sound, broken, unreadable] = await Promise.all([
    runCli(["doctor"], env),
    runCli(["doctor", "--json", "--schema", "nowhere"], env),
    runCli(["doctor", "--store", "ftp://x"], env),
  ]);
  expect(sound).toMatchObject({
    code: 0,
    stderr: "",
    stdout: expect.stringMatching(/warning +returning users.*\n +→ Wrap/),
  });
  expect([broken.code, unreadable.code]).toEqual([1, 2]);
  expect(broken.json()).toMatchObject({
    ok: false,
    failures: 1,
    checks: expect.arrayContaining([expect.objectContaining({ name: "layout", schema: "nowhere", status: "failure" })]),
  });
});

test("after an administrator has run --print-sql, a role with no other right does everything", async () => {
  const role = `It's "Odd" $$ \\ :x ${randomBytes(4).toString("hex")}`;
  const schema = `Tenant "A"; \\q`;
  const administer = (sql: string) => withClient(servers().postgres.url, (client) => client.query(sql));
  await administer(`create role ${pg.escapeIdentifier(role)} login password 'secret'`);
  onCleanup(() => administer(`drop role ${pg.escapeIdentifier(role)}`));
  const { db } = await databaseWith("a", "b");
  await db.admin(`revoke all on database ${db.name} from public; revoke all on schema public from public;
    create table thread_meta as select distinct thread_id from checkpoints;
    alter schema public rename to ${pg.escapeIdentifier(schema)}`);
  const before = await dumpRows(db, schema);

  const config = join(temporaryFolder(), "coldthread.yaml");
  writeFileSync(config, "policy: { table: { name: thread_meta } }");
  const offline = await runCli(["init", "--print-sql", "--config", config, "--role", role, "--schema", schema]);
  expect(offline).toMatchObject({ code: 0, stderr: expect.stringMatching(/assumes that there is no catalog/) });
  // As on a managed service, the administrator is no superuser, and so may not pass on pg_read_all_stats.
  await db.admin(`grant create, connect, temporary on database ${db.name} to app with grant option;
    alter schema ${pg.escapeIdentifier(schema)} owner to app;
    alter table ${pg.escapeIdentifier(schema)}.thread_meta owner to app;
    alter default privileges for role app revoke execute on routines from public`);
  await expect(psql(db.ownerUrl, offline.stdout)).rejects.toThrow(/pg_read_all_stats/);

  const url = Object.assign(new URL(db.url), { username: encodeURIComponent(role), password: "secret" }).href;
  const context = testContext({ url }, { schema, policy: { table: { name: "thread_meta" } } });
  const again = await buildSetupScript(context.settings);
  expect(again).toMatchObject({ role, caveat: null, sql: expect.not.stringContaining("create table") });

  const { checks } = await doctor(context.settings);
  expect(checks.filter(({ status }) => status !== "ok").map(({ name }) => name)).toEqual([
    "role",
    "returning users",
    "labels",
    "erasure",
  ]);
  expect(await init(context)).toMatchObject({ migrationsApplied: 0 });
  for (const mode of ["trim", "archive"] as const) {
    expect(await archive(context, { ...EVERYTHING, mode })).toMatchObject({ archived: 2, error: null });
    expect(await verify(context)).toMatchObject({ damaged: 0, failed: 0 });
    expect(await restore(context, { all: true })).toMatchObject({ restored: 2 });
    expect(await dumpRows(db, schema)).toEqual(before);
  }
  const server = await startServer(context, { workers: false });
  const session = await signIn(server, (await addToken(context, { name: "v", roles: ["viewer"] })).token);
  await measureOverview(context);
  expect((await session.get("/api/v1/overview")).body.measured).toMatchObject({ threadsByStatus: { live: 2 } });
  await server.close();
  const worker = await startWorker(context);
  expect(await archiveOnQueue(context, EVERYTHING)).toMatchObject({ archived: 2, error: null });
  const answer = await callForSaver((text) => context.db.query(text), schema, "a", { namespace: "" });
  expect(answer).toMatchObject({ next: "archived" });
  expect(await restoreOnQueue(context, { all: true })).toMatchObject({ restored: 2 });
  await worker.stop();
  expect(await dumpRows(db, schema)).toEqual(before);
  await forget(context, "a");
  expect((await dumpRows(db, schema, "a")).checkpoints).toEqual([]);

  expect(await hold(context, "b")).toMatchObject({ copied: 1 });
  await release(context, "b");
  expect(await extend(context, { all: true, until: new Date("2099-01-01"), reason: "r" })).toMatchObject({
    extended: 2,
  });
  expect(await eraseNow(context, "b")).toMatchObject([{ outcome: "erased" }]);
  await setArchiveTimes(db, { retainUntil: new Date() });
  const expiring = testContext(
    { url },
    { schema, store: context.settings.store, retention: { thenDelete: true, grace: "0s" } },
  );
  expect(await expire(expiring)).toMatchObject({ failed: 0, expired: expect.toSatisfy((count) => count > 0) });
  expect(await verifyJournal(context)).toMatchObject({ faults: [] });

  await psql(db.adminUrl, again.sql);
  const findings = (await doctor(context.settings)).checks.filter(({ status }) => status !== "ok");
  // No wrapper has written here, and nothing names the table that refers to the checkpoints.
  expect(findings.map(({ name, status }) => `${name}: ${status}`)).toEqual([
    "returning users: warning",
    "erasure: warning",
  ]);
  await pause(context, "incident");
  expect(await resume(context)).toMatchObject({ wasPaused: true });
  for (const beyond of ["create schema more", CATALOG_SQL.dropJournal, CATALOG_SQL.emptyMigrations]) {
    await expect(context.db.query(beyond)).rejects.toThrow(/permission denied|must be owner/);
  }
});

test("--print-sql needs a role or a connection, and grants nothing to everyone", async () => {
  const { settings } = testContext({ url: `postgres://me@127.0.0.1:${await freePort()}/none` });
  await expect(buildSetupScript(settings)).rejects.toThrow(/Cannot reach/);
  expect(await buildSetupScript(settings, "me")).toMatchObject({
    caveat: expect.stringMatching(/Cannot reach.*assumes/),
  });
  expect((await buildSetupScript({ ...settings, queueUrl: "redis://127.0.0.1" }, "me")).sql).not.toContain(
    "coldthread_queue",
  );
  for (const role of ["public", "", "é".repeat(32)])
    await expect(buildSetupScript(settings, role)).rejects.toThrow(/--role cannot/);
});

test("at SIGINT a sweep finishes the batch in hand and reports it", async () => {
  const { db } = await databaseWith("a");
  const other = await connect(db.ownerUrl);
  await other.query("begin; lock table checkpoints in share mode");
  const sweep = startCli(["archive", "--older-than", "0s", "--json"], envOf(testContext(db)));
  await untilBlocked(db);
  sweep.signal("SIGINT");
  await sweep.waitForOutput("Stopping after the work in hand");
  await other.query("commit");
  const result = await sweep.exited;
  expect([result.code, result.json()]).toMatchObject([1, { archived: 1, failed: 0 }]);
});
