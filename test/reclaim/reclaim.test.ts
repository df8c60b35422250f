import { ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, promises as fs, readFileSync, writeFileSync } from "node:fs";
import { syncBuiltinESMExports } from "node:module";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, test, vi } from "vitest";
import { archive, doctor, eraseAll, erasePending, init, plan, reclaim, restore, setGuard } from "../../src/index.js";
import { TableLocks } from "../../src/reclaim/locks.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli, startCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver } from "../support/conversations.js";
import { on, startCopy } from "../support/copies.js";
import { connect } from "../support/interference.js";
import { measureOverview, startPostgres } from "../support/internals.js";
import { pad } from "../support/padding.js";
import { createDatabase, dumpRows, type TestDatabase, throughPgbouncer } from "../support/postgres.js";
import { hasServer } from "../support/servers.js";
import { temporaryFolder } from "../support/stores.js";
import { findTool, requireTool } from "../support/tools.js";

const until = (holds) => vi.waitUntil(holds, { timeout: 40_000, interval: 10 });

/** Room in `checkpoint_blobs` alone, since each table that is rewritten takes a second. */
async function makeRoom(db: TestDatabase) {
  // Writers that meet make Postgres add 20 empty pages to a table.
  await db.admin("vacuum full checkpoints, checkpoint_writes");
  await pad(db, "gone", 20, 64_000);
  await db.query("delete from checkpoint_blobs where thread_id = 'gone'");
}

async function withRoom(...threadIds: string[]) {
  const made = await databaseWith(...threadIds);
  const { db } = made;
  // An autovacuum would cut the empty pages off the end.
  await db.admin(`create extension pg_repack;
    alter table checkpoint_blobs set (autovacuum_enabled = off, toast.autovacuum_enabled = off)`);
  await makeRoom(db);
  return { ...made, admin: testContext({ url: db.adminUrl }) };
}

async function repackObjects(db: TestDatabase) {
  const rows = await db.admin(`select regexp_replace(relname, '\\d+', '') as name from pg_class
      where relnamespace = 'repack'::regnamespace and relkind in ('r', 'c')
    union all select tgname from pg_trigger where tgname = 'repack_trigger' order by 1`);
  return rows.map(({ name }) => name);
}

/** Starts a reclaim, and returns once its copy is ready. It swaps only after `proceed`. */
async function heldBeforeSwap(db: TestDatabase, admin, request = {}) {
  const older = await connect(db.ownerUrl);
  await older.query("begin");
  const steps: string[] = [];
  const stop = new AbortController();
  const report = reclaim(admin, request, { onProgress: ({ step }) => steps.push(step), signal: stop.signal });
  onCleanup(() => {
    stop.abort();
    return report;
  });
  await Promise.race([report, until(() => /older transaction/.test(steps.at(-1)))]);
  return { report, steps, stop, proceed: () => older.query("commit") };
}

async function withFileSystem(call: "stat" | "statfs", fake: () => Promise<unknown>, work: () => Promise<void>) {
  const spy = vi.spyOn(fs, call).mockImplementation(fake);
  syncBuiltinESMExports();
  await work().finally(() => {
    spy.mockRestore();
    syncBuiltinESMExports();
  });
}

describe.skipIf(!findTool("pg_repack"))("reclaim", () => {
  test("returns the room beside a graph, a sweep, a restore and an erasure, and keeps the guard", async () => {
    const { db, agent, admin } = await withRoom("swept", "restored", "trimmed", "erased", "live");
    const context = testContext(db);
    const restoredRows = await dumpRows(db, "public", "restored");
    await archive(context, { ...EVERYTHING, threadIds: ["restored"] });
    const trimmedRows = await dumpRows(db, "public", "trimmed");
    expect(await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["trimmed"] })).toMatchObject({
      trimmed: 1,
    });
    await expect(setGuard(context, true)).rejects.toThrow(/takes "on" or "off"/);
    await setGuard({ ...context, db: admin.db }, "on");
    const estimate = (await plan(context)).disk.reclaimableBytes;

    const { report, steps, proceed } = await heldBeforeSwap(db, admin);
    let ended = false;
    void report.finally(() => (ended = true));
    await expect(reclaim(admin)).rejects.toThrow(/Another reclaim is running/);
    await agent.say("live", "second");
    expect(await archive(context, { ...EVERYTHING, threadIds: ["swept"] })).toMatchObject({ archived: 1, failed: 0 });
    await restore(context, { threadIds: ["restored"] });
    const erasure = await eraseAll(context, { threadIds: ["erased"], reason: "asked", overrideRetention: true });
    expect(erasure.threads).toMatchObject([
      { outcome: "pending", problem: { message: expect.stringMatching(/pg_repack has a copy/) } },
    ]);
    const { checks } = await doctor(context.settings);
    expect(checks.filter(({ message }) => /repack/.test(message))).toMatchObject([
      { status: "warning", message: expect.stringMatching(/has a copy of public.checkpoint_blobs/) },
    ]);
    const expected = await dumpRows(db);

    // A snapshot that is younger than the copy, and has not read the table yet, must still see every row.
    const seen = await context.db.transaction(
      async (tx) => {
        await tx.query("select 1");
        // The test holds without this wait, but it spares pg_repack a failed attempt.
        await sleep(700);
        await proceed();
        await until(() => ended || /waiting for the session/.test(steps.at(-1)));
        return tx.query("select from checkpoint_blobs");
      },
      { snapshot: true },
    );
    expect(seen).toHaveLength(expected.checkpoint_blobs.length);

    const { bytesBefore, bytesAfter, tables } = await report;
    expect(tables).toMatchObject([{ name: "public.checkpoint_blobs", result: "reclaimed" }]);
    expect(bytesBefore - bytesAfter).toBeGreaterThan(20 * 64_000);
    expect(estimate / (bytesBefore - bytesAfter)).toBeCloseTo(1, 1);
    expect(await dumpRows(db)).toEqual(expected);
    expect(await dumpRows(db, "public", "restored")).toEqual(restoredRows);
    expect(await repackObjects(db)).toEqual([]);
    expect(await collect(erasePending(context))).toMatchObject([{ outcome: "erased" }]);
    await expect(agent.say("swept", "again")).rejects.toThrow(/archived/);
    // Its rows have new transaction ids, which must not pass for a returning user's writes.
    await restore(context, { threadIds: ["trimmed"] });
    expect(await dumpRows(db, "public", "trimmed")).toEqual(trimmedRows);
    const again = await reclaim(admin, { dryRun: true });
    expect(again.tables.map(({ name }) => name)).not.toContain("public.checkpoint_blobs");
  });

  test("gives way to a session that it holds up, and cancels none that holds it up", async () => {
    const { db, agent, admin } = await withRoom("a");
    const { report, steps, stop } = await heldBeforeSwap(db, admin);
    // Until this is granted, every turn queues behind it.
    await db.query("begin; lock table checkpoint_blobs; commit");
    await agent.say("a", "second");
    const reader = await connect(db.ownerUrl);
    await reader.query("begin; select from checkpoint_blobs");
    await until(() => /waiting for the session with process id/.test(steps.at(-1)));
    await agent.say("a", "third");
    stop.abort();
    await reader.query("commit");
    expect((await report).tables).toMatchObject([{ result: "stopped" }]);
    expect(await repackObjects(db)).toEqual([]);

    await reader.query("begin; select from checkpoint_blobs");
    expect((await reclaim(admin, { patience: 0 })).tables).toMatchObject([
      { result: "failed", problem: { message: expect.stringMatching(/for the session with process id \d+/) } },
    ]);
    await reader.query("commit");
  });

  test("does not keep the application queued behind a transaction that begins just before the swap", async () => {
    const { db, agent, admin } = await withRoom("a");
    const { report, steps, stop, proceed } = await heldBeforeSwap(db, admin);
    const reader = await connect(db.ownerUrl);
    // The reader comes after the last look at the locks.
    const look = vi.spyOn(TableLocks.prototype, "look").mockResolvedValue();
    await until(() => look.mock.calls.length > 0);
    await reader.query("begin; select from checkpoint_blobs");
    await proceed();
    await until(() => steps.includes("swapping the copy in"));
    look.mockRestore();
    await until(() => /waiting for the session/.test(steps.at(-1)));
    await agent.say("a", "second");
    stop.abort();
    await reader.query("commit");
    expect((await report).tables).toMatchObject([{ result: "stopped" }]);
    expect(await repackObjects(db)).toEqual([]);
  });

  test("stops when the disk fills up, and leaves alone a pg_repack that another has started", async () => {
    const { db, admin } = await withRoom("a");
    const rows = await dumpRows(db);
    const { report, proceed } = await heldBeforeSwap(db, admin, { patience: 30_000 });
    await withFileSystem(
      "statfs",
      async () => ({ bavail: 1, bsize: 4096 }),
      async () => {
        expect((await report).tables).toMatchObject([
          { result: "failed", problem: { message: expect.stringMatching(/disk was nearly full/) } },
        ]);
      },
    );
    expect(await repackObjects(db)).toEqual([]);

    const { hostname, port, username, password } = new URL(db.adminUrl);
    const theirs = spawn(requireTool("pg_repack"), ["--no-kill-backend", "--table=checkpoint_blobs", db.name], {
      env: { PGHOST: hostname, PGPORT: port, PGUSER: username, PGPASSWORD: password },
      stdio: "ignore",
    });
    const exited = once(theirs, "exit");
    onCleanup(() => theirs.kill("SIGKILL"));
    await until(async () => (await repackObjects(db)).includes("table_"));
    await expect(reclaim(admin, { patience: 0 })).rejects.toThrow(/Another pg_repack is working/);
    await proceed();
    expect(await exited).toEqual([0, null]);
    expect(await dumpRows(db)).toEqual(rows);
  });

  test("rewrites a partition whose name needs quoting, and `plan` and the overview say so beforehand", async () => {
    const { db } = await databaseWith("a");
    await db.admin("create extension pg_repack");
    await db.query(`alter table checkpoint_blobs rename to "Old 'blobs'; $1";
      alter table "Old 'blobs'; $1" set (autovacuum_enabled = off, toast.autovacuum_enabled = off);
      create table checkpoint_blobs (like "Old 'blobs'; $1" including all) partition by list (thread_id);
      alter table checkpoint_blobs attach partition "Old 'blobs'; $1" default`);
    await makeRoom(db);
    const context = testContext({ url: db.adminUrl });
    await init(context);
    const rows = await dumpRows(db);
    await measureOverview(context);
    const [{ figures }] = await db.admin("select figures from coldthread.measurements");
    expect(figures.reclaimableBytes).toBeGreaterThan(20 * 64_000);
    expect((await runCli(["plan"], envOf(context))).stdout).toMatch(
      /`coldthread reclaim` would return about 1\.\d+ MB now/,
    );
    expect((await reclaim(context)).tables).toMatchObject([{ name: `public."Old 'blobs'; $1"`, result: "reclaimed" }]);
    expect(await dumpRows(db)).toEqual(rows);
    expect((await plan(context)).disk.reclaimableBytes).toBe(0);
  });

  test("after a kill, the next run cleans up; it covers the catalog; it connects with TLS and a command's password", async () => {
    const server = await startPostgres({ tls: true });
    onCleanup(() => server.destroy());
    const db = await createDatabase({ clusterUrl: server.url });
    await openSaver(db);
    await init(testContext(db));
    await db.admin(`create extension pg_repack;
      alter table coldthread.sightings set (autovacuum_enabled = off);
      insert into coldthread.sightings select 'public', n from generate_series(1, 5000) n;
      delete from coldthread.sightings where thread_id <> '5000'`);
    const url = new URL(db.adminUrl);
    const { password } = url;
    url.password = "";
    const env = {
      COLDTHREAD_DATABASE_URL: `${url}?sslmode=verify-full`,
      COLDTHREAD_DATABASE_PASSWORD_COMMAND: "printenv SECRET",
      SECRET: password,
      NODE_EXTRA_CA_CERTS: server.certificateFile,
      TMPDIR: temporaryFolder(),
    };
    const older = await connect(db.ownerUrl);
    await older.query("begin");
    const killed = startCli(["reclaim"], env);
    await killed.waitForOutput("coldthread.sightings: waiting for 1 older transaction");
    expect(
      await db.admin("select ssl from pg_stat_ssl join pg_stat_activity using (pid) where application_name ~ 'repack'"),
    ).toEqual([{ ssl: true }, { ssl: true }]);
    if (process.platform === "linux") {
      const child = readFileSync(`/proc/${killed.pid}/task/${killed.pid}/children`, "utf8").trim();
      expect(readFileSync(`/proc/${child}/cmdline`, "utf8")).toMatch(
        new RegExp(`^(?!.*${password}).*--no-kill-backend`),
      );
      // Its sessions then outlive the kill, as they do in the middle of a long copy.
      process.kill(Number(child), "SIGSTOP");
      onCleanup(() => existsSync(`/proc/${child}`) && process.kill(Number(child), "SIGKILL"));
    }
    await killed.stop("SIGKILL");
    expect(await repackObjects(db)).toEqual(["log_", "pk_", "repack_trigger", "table_"]);

    const again = startCli(["reclaim", "--json"], env);
    await again.waitForOutput("waiting for 1 older transaction");
    await older.query("commit");
    const result = await again.exited;
    expect(result.json()).toMatchObject({
      leftovers: ["coldthread.sightings"],
      tables: [{ name: "coldthread.sightings", result: "reclaimed" }],
    });
    expect(result.code).toBe(0);
    expect(await repackObjects(db)).toEqual([]);
    expect(await db.admin("select thread_id from coldthread.sightings")).toEqual([{ thread_id: "5000" }]);
  });

  test("says first all that is amiss, and how to mend each", async () => {
    const { db } = await databaseWith("a");
    const admin = testContext({ url: db.adminUrl });
    await db.admin("set client_min_messages = error; create publication everything for all tables");
    await expect(reclaim(testContext(db))).rejects.toThrow(
      /\(1\).*CREATE EXTENSION pg_repack.*\(2\).*needs a superuser.*\(3\).*"everything" is FOR ALL TABLES/,
    );
    if (hasServer("pgbouncer")) {
      await expect(reclaim(testContext({ url: throughPgbouncer(db.url) }))).rejects.toThrow(/direct database URL/);
    }
    await db.admin(`drop publication everything; create extension pg_repack;
      alter table checkpoint_blobs set (autovacuum_enabled = off, toast.autovacuum_enabled = off)`);
    await makeRoom(db);

    await withFileSystem(
      "stat",
      () => Promise.reject(Object.assign(new Error("elsewhere"), { code: "ENOENT" })),
      async () => {
        expect((await reclaim(admin)).tables).toMatchObject([
          { result: "failed", problem: { message: expect.stringMatching(/cannot be seen from here/) } },
        ]);
      },
    );
    const tight = await reclaim(admin, { freeDisk: 1000 });
    expect(tight.tables).toMatchObject([
      { result: "failed", problem: { code: "refused", message: expect.stringMatching(/needs .* free.*which has 1/) } },
    ]);
    expect((await reclaim(admin, { dryRun: true })).tables).toMatchObject([{ result: "planned" }]);

    await db.query("alter table checkpoint_blobs drop constraint checkpoint_blobs_pkey");
    await expect(db.query("create unique index concurrently broken on checkpoint_blobs (thread_id)")).rejects.toThrow();
    await expect(reclaim(admin)).rejects.toThrow(/checkpoint_blobs has no key.*The index broken .* is invalid/);
    await db.query("drop index broken; alter table checkpoint_blobs set unlogged");
    await db.query("alter table checkpoint_blobs add primary key (thread_id, checkpoint_ns, channel, version)");
    await makeRoom(db);
    await expect(reclaim(admin)).rejects.toThrow(/checkpoint_blobs is unlogged/);
  });

  test("needs the program and the extension in the version that the server has", async () => {
    const { db, admin } = await withRoom("a");
    const [{ version }] = await db.admin("select extversion as version from pg_extension where extname = 'pg_repack'");
    const [folder, installed] = [temporaryFolder(), dirname(requireTool("pg_repack"))];
    vi.stubEnv("PATH", folder);
    // The places where packages put the program are searched besides PATH.
    const start = ChildProcess.prototype.spawn;
    const outsidePath = vi.spyOn(ChildProcess.prototype, "spawn").mockImplementation(function (options) {
      return start.call(this, { ...options, file: options.file.replace(/^\/usr\/(lib|pgsql)/, `${folder}$&`) });
    });
    await expect(reclaim(admin)).rejects.toThrow(
      new RegExp(
        `not on this machine's PATH. Install version ${version}; .*postgresql-\\d+-repack.*a machine that has it`,
      ),
    );
    writeFileSync(join(folder, "pg_repack"), "#!/bin/sh\necho pg_repack 1.0.0; exit 1", { mode: 0o755 });
    await expect(reclaim(admin)).rejects.toThrow(`here is version 1.0.0, and the server's extension is ${version}.`);

    // One that fits is taken, though another comes first.
    outsidePath.mockRestore();
    vi.stubEnv("PATH", `${folder}:${installed}`);
    expect((await reclaim(admin, { dryRun: true })).tables).toMatchObject([{ result: "planned" }]);

    // As after an upgrade of the server's package.
    await db.admin("update pg_extension set extversion = '1.0.0' where extname = 'pg_repack'");
    await expect(reclaim(admin)).rejects.toThrow(/has version 1.0.0 of the extension.*DROP EXTENSION pg_repack/);
  });

  test("refuses a standby, and a managed service's administrator who does not own a table", async () => {
    const server = await startPostgres();
    onCleanup(() => server.destroy());
    const db = await createDatabase({ clusterUrl: server.url });
    await openSaver(db);
    await db.admin(`create extension pg_repack;
      alter table checkpoint_blobs set (autovacuum_enabled = off, toast.autovacuum_enabled = off);
      create role rds_superuser role archiver;
      grant usage on schema repack to rds_superuser;
      grant select on all tables in schema repack to rds_superuser`);
    await makeRoom(db);
    const context = testContext(db);
    await expect(reclaim(context)).rejects.toThrow("This role does not own public.checkpoint_blobs. Grant it the role");
    await db.admin("grant app to archiver");
    expect((await reclaim(context, { dryRun: true, freeDisk: 1e9 })).tables).toMatchObject([{ result: "planned" }]);

    const standby = await startCopy(server.url, { standby: true });
    await expect(reclaim(testContext({ url: on(standby, db.adminUrl) }))).rejects.toThrow(
      /yet. This server is a standby. Connect to the primary.$/,
    );
  });
});
