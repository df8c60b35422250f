import { randomBytes } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { archive, archiveOnQueue, createContext, doctor, restore, restoreOnQueue } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { ARCHIVER, withClient } from "../support/cluster.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { dumpRows } from "../support/postgres.js";
import { servers } from "../support/servers.js";
import { startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";
import { spawnWorker } from "../workers/support.js";

/** A database, and a role of its own whose URL has no password. */
async function rotating(...threadIds: string[]) {
  const role = `rotating_${randomBytes(6).toString("hex")}`;
  const { db } = await databaseWith(...threadIds);
  await db.admin(`create role ${role} login in role ${ARCHIVER.name}`);
  // The role cannot be dropped: as a writer, it may have got a grant from `init` in another test's database.
  onCleanup(() => withClient(servers().postgres.url, (admin) => admin.query(`revoke ${ARCHIVER.name} from ${role}`)));
  const folder = temporaryFolder();
  const [secret, passfile] = [join(folder, "secret"), join(folder, "passfile")];
  const publish = (password: string) => {
    writeFileSync(secret, `${password}\n`);
    writeFileSync(passfile, `*:*:*:${role}:${password}\n`, { mode: 0o644 });
  };
  /** Ends every connection too, so that each pool has to log in again. */
  const rotate = async (published = true) => {
    const password = randomBytes(8).toString("hex");
    await db.admin(`alter role ${role} password '${password}'`);
    if (published) publish(password);
    const connections = `from pg_stat_activity where usename = '${role}'`;
    const pids = (await db.admin(`select pid, pg_terminate_backend(pid) ${connections}`)).map(({ pid }) => pid);
    await vi.waitUntil(async () => (await db.admin(`select ${connections} and pid = any($1)`, [pids])).length === 0);
    return password;
  };
  await rotate();
  const url = Object.assign(new URL(db.url), { username: role, password: "" }).href;
  return { db, role, url, folder, secret, passfile, rotate, publish };
}

test.each(["command", "passfile"])("a worker and its queue outlive their password, given by a %s", async (kind) => {
  const { db, url, secret, passfile, rotate } = await rotating("a");
  const before = await dumpRows(db);
  const command = kind === "command" ? `cat ${secret}` : undefined;
  const context = testContext(
    { url: command ? url : `${url}?passfile=${passfile}` },
    { databasePasswordCommand: command },
  );
  const worker = await spawnWorker({ ...envOf(context), COLDTHREAD_DATABASE_PASSWORD_COMMAND: command });
  const first = await rotate();
  expect(await archiveOnQueue(context, EVERYTHING)).toMatchObject({ archived: 1 });
  const second = await rotate();
  expect(await restoreOnQueue(context, { threadIds: ["a"] })).toMatchObject({ restored: 1 });
  expect(await dumpRows(db)).toEqual(before);
  const { code, stderr } = await worker.stop();
  expect([code, stderr.includes(first), stderr.includes(second)]).toEqual([0, false, false]);
});

test("a function serves every pool of doctor and of serve, and is told whom the password is for", async () => {
  const { db, url, role, secret } = await rotating();
  const databasePassword = vi.fn(async () => readFileSync(secret, "utf8").trim());
  const context = createContext(testContext({ url }).settings, { databasePassword });
  onCleanup(() => context.close());
  const server = await startServer(context);
  expect((await server.admin.get("/readyz")).status).toBe(200);
  expect(JSON.stringify(await doctor(context.settings))).not.toMatch(/password/);
  const login = { host: "127.0.0.1", port: servers().postgres.port, user: role, database: db.name };
  expect(databasePassword).toHaveBeenLastCalledWith(login);
});

test("many connections run the command once, and it knows their login", async () => {
  const { db, url, role, folder, secret } = await rotating();
  const databasePasswordCommand = `echo $PGUSER $PGHOST $PGPORT $PGDATABASE >> ${folder}/runs; cat ${secret}`;
  const context = testContext({ url }, { databasePasswordCommand });
  await Promise.all(Array.from({ length: 8 }, () => context.db.query("select pg_sleep(0.05)")));
  expect(readFileSync(join(folder, "runs"), "utf8")).toBe(`${role} 127.0.0.1 ${servers().postgres.port} ${db.name}\n`);
});

test("a secret that lags behind its rotation is an outage, but one that never worked is a mistake", async () => {
  const { url, secret, rotate, publish } = await rotating();
  const { db } = testContext({ url }, { databasePasswordCommand: `cat ${secret}` });
  const unpublished = await rotate(false);
  await expect(db.query("select")).rejects.toMatchObject({ exitCode: 2 });
  publish(unpublished);
  await db.query("select");
  const next = await rotate(false);
  await expect(db.query("select")).rejects.toMatchObject({
    retryable: true,
    message: expect.stringMatching(/no longer accepts/),
  });
  publish(next);
  expect(await db.query("select 1 as one")).toEqual([{ one: 1 }]);
});

test("a command that fails is told by its own words, and its output by none", async () => {
  const { url } = await rotating();
  const stats = (command: string) =>
    runCli(["stats"], { COLDTHREAD_DATABASE_URL: url, COLDTHREAD_DATABASE_PASSWORD_COMMAND: command });
  const [throttled, missing] = await Promise.all([
    stats("echo half-a-token; echo Rate exceeded >&2; exit 254"),
    stats("./no-such-program"),
  ]);
  expect([throttled.code, missing.code]).toEqual([1, 2]);
  expect(throttled.stderr).toMatch(/password command failed \(254\): Rate exceeded/);
  expect(throttled.stderr).not.toMatch(/half-a-token/);
});

test("the password is not sent to the database of restore --to-url", async () => {
  const { url, secret } = await rotating("a");
  const context = testContext({ url }, { databasePasswordCommand: `cat ${secret}` });
  await archive(context, EVERYTHING);
  const outcome = await restore(context, { threadIds: ["a"], toUrl: `${url}?application_name=elsewhere` }).catch(
    String,
  );
  expect(JSON.stringify(outcome)).toMatch(/wants a password/);
});
