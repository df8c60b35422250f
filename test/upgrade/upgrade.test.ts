// Takes a site that the last release made through the steps in CHANGELOG.md, while its users chat.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, expect, test, vi } from "vitest";
import { run } from "../../src/cli/demo/processes.js";
import { freePort } from "../../src/cli/demo/throwaway-server.js";
import { newKey } from "../support/age.js";
import { type CliEnvironment, startCli } from "../support/cli.js";
import { connect } from "../support/interference.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { postgresTool } from "../support/postgres-tools.js";
import { folderTarget, hasServer, s3Target, temporaryFolder } from "../support/stores.js";
import { Application, startPod, type Wrapper } from "./applications.js";
import { buildRelease, PROJECT, RELEASE } from "./release.js";

const ANY_AGE = "--older-than 0s";
const NOW = "--reason asked --override-retention --yes";
const TOO_NEW = /The catalog is at version \d+, and this release knows only 4/;
const QUEUED_BEHIND_READER = "select from pg_locks where relation = 'coldthread.runs'::regclass and not granted";
/** Enough of each kind, in each language, for every visit. */
const STORED_THREADS = 45;

const until = (holds: () => unknown) => vi.waitUntil(holds, { timeout: 60_000, interval: 50 });

beforeAll(buildRelease);

/** One release's command. Arguments are split at spaces. */
function commandOf(folder: string, env: CliEnvironment, cwd: string) {
  const main = join(folder, "dist/src/cli/main.js");
  const start = (line: string, more = {}) => startCli(line.split(" "), { ...env, ...more }, { main, cwd });
  return {
    start,
    async run(line: string, { code = 0, ...more } = {}) {
      const result = await start(`${line} --json`, more).exited;
      expect(result.code, `${line}: ${result.stdout}${result.stderr}`).toBe(code);
      return result;
    },
    async service(line: string) {
      const service = start(line);
      await service.waitForOutput(line.startsWith("serve") ? "Server ready" : "Worker ready", 120_000);
      return service;
    },
  };
}

async function emptySite(settings: string) {
  const [db, cwd] = [await createDatabase(), temporaryFolder()];
  writeFileSync(join(cwd, "coldthread.yaml"), settings);
  const env = {
    DATABASE_URL: db.ownerUrl,
    COLDTHREAD_CONFIG: join(cwd, "coldthread.yaml"),
    COLDTHREAD_DATABASE_URL: db.url,
    COLDTHREAD_STORE: (hasServer("seaweedfs") ? s3Target() : folderTarget()).url,
    COLDTHREAD_AGE_IDENTITY_FILE: (await newKey()).file,
    COLDTHREAD_REMOVE: "",
  };
  return { db, env, old: commandOf(RELEASE, env, cwd), current: commandOf(PROJECT, env, cwd) };
}

/** A site of the last release, with something of all that it stores, and its applications running. */
async function busySite() {
  const { db, env, old, current } = await emptySite("index: [user_id]");
  const port = await freePort();
  const url = `http://127.0.0.1:${port}`;
  const addToken = async (line: string) => (await old.run(`token add ${line}`)).json<{ token: string }>().token;
  const js = new Application("js", env);
  await js.addPod("old");
  await old.run("init");
  const [application, viewer, revoked, serve] = await Promise.all([
    addToken("bot --role application"),
    addToken("vera --role viewer"),
    addToken("rex --role viewer"),
    old.service(`serve --port ${port}`),
  ]);
  const python = new Application("python", { ...env, COLDTHREAD_URL: url, COLDTHREAD_TOKEN: application });
  await python.addPod("old");

  for (const thread of ["whole", "twice", "trimmed", "forgotten", "erased", "queued", "source"]) await js.say(thread);
  for (const thread of ["trimmed", "held", "read", "to-erase"]) await js.say(thread);
  await python.say("ada/1");
  const rows = new Map();
  for (const thread of ["whole", "trimmed", "queued", "ada/1"]) rows.set(thread, await dumpRows(db, "public", thread));
  await Promise.all(
    [js, python].map(async (each) => {
      for (let count = 0; count < STORED_THREADS; count++) {
        const [archived, trimmed] = await Promise.all([each.startChat(), each.startChat()]);
        await each.say(trimmed);
        each.stored.archived.push(archived);
        each.stored.trimmed.push(trimmed);
      }
    }),
  );
  const named = (...threads: string[][]) =>
    threads
      .flat()
      .map((thread) => `--thread ${thread}`)
      .join(" ");
  const whole = ["whole", "twice", "erased", "queued", "source", "ada/1"];
  await Promise.all([
    old.run(`archive ${ANY_AGE} --queue ${named(whole, js.stored.archived, python.stored.archived)}`),
    old.run(`trim ${ANY_AGE} ${named(["trimmed"], js.stored.trimmed, python.stored.trimmed)}`),
    old.run("hold add held --case LIT-1 --reason dispute"),
    old.run("token revoke rex"),
    old.run("guard on", { COLDTHREAD_DATABASE_URL: db.adminUrl }),
  ]);
  await js.say("twice");
  await Promise.all([
    old.run("forget twice").then(() => old.run("restore twice")),
    old.run("forget forgotten"),
    old.run(`erase erased ${NOW}`),
    old.run(`erase held ${NOW}`, { code: 4 }),
    old.run("hold add --where user_id=ada --case LIT-2 --reason dispute"),
    old.run("extend whole --until 2099-01-01 --reason contract"),
    old.run("export whole trimmed --out bundle"),
    old.run("replay read"),
  ]);
  for (const thread of ["forgotten", "erased"]) js.expected.set(thread, []);
  return { db, old, current, port, url, serve, js, python, rows, tokens: { viewer, revoked } };
}

test("nothing is lost, and no chat fails", async () => {
  const { db, old, current, port, url, js, python, rows, tokens, ...site } = await busySite();
  const applications = [js, python];
  async function step<T>(name: string, work: () => Promise<T>): Promise<T> {
    const working = work();
    await Promise.all([working, ...applications.map((each) => each.during(name, working))]);
    await Promise.all(applications.map((each) => each.visitEachPod(`After: ${name}`)));
    expect(applications.flatMap(({ failures }) => failures)).toEqual([]);
    return working;
  }
  async function rollOut(name: string, wrapper: Wrapper) {
    await step(name, () => Promise.all(applications.map((each) => each.addPod(wrapper))));
    await Promise.all(applications.map((each) => each.removeOldestPod()));
  }

  await rollOut("1. Roll out the bridge", "bridge");

  const oldServe = await step("2. Stop the workers", async () => {
    await site.serve.stop();
    return old.service(`serve --port ${port} --no-workers`);
  });
  const requests = [
    "restore queued",
    "restore source --as to-erase",
    `archive ${ANY_AGE} --thread to-erase --thread read`,
  ];
  const waiting = requests.map((line) => old.start(`${line} --queue`));
  await Promise.all(waiting.map((each) => each.waitForOutput(/no worker/i).then(() => each.stop("SIGKILL"))));
  const lists = ["list", "hold list", "token list", "runs", "journal list"];
  const [archives, holds, tokenList, runs, journal] = await Promise.all(
    lists.map(async (line) => (await old.run(line)).lines()),
  );
  const { head } = (await old.run("journal verify")).json<{ head: { seq: number; hash: string } }>();

  // A large catalog keeps `init` in its transaction for longer than a statement waits for a lock. So does this reader.
  const reader = await connect(db.adminUrl);
  await reader.query("begin; select from coldthread.runs");
  const init = current.run("init");
  await Promise.race([init, until(async () => (await reader.query(QUEUED_BEHIND_READER)).rowCount)]);
  await step("3. Run init", () => Promise.all([init, sleep(3000).then(() => reader.query("commit"))]).then(restart));

  async function restart() {
    await js.addPod("bridge");
    await js.removeOldestPod();
    await oldServe.stop();
    await current.service(`serve --port ${port} --no-workers`);
  }

  // No worker has run yet.
  await current.run(`erase to-erase ${NOW} --unrelated-to LIT-2`);
  js.expected.set("to-erase", []);
  const dump = await run(await postgresTool("pg_dump"), [db.adminUrl]);
  expect(dump.match(/.*to-erase.*/g)).toBeNull();

  await step("5. Reindex, guard and start the workers", async () => {
    await current.run("reindex");
    await current.run("guard on", { COLDTHREAD_DATABASE_URL: db.adminUrl });
    const worker = await current.service("worker");
    await worker.waitForOutput("Restore finished");
    await until(async () => (await dumpRows(db, "public", "queued")).checkpoints.length);
  });
  await rollOut("6. Roll out the new wrappers", "new");

  const listed = async (line: string) => (await current.run(line)).lines();
  const [archivesNow, holdsNow, tokenListNow, runsNow, journalNow] = await Promise.all(lists.map(listed));
  const unmoved = ({ threadId, generation, key, sha256, retainUntil }) => ({
    threadId,
    generation,
    key,
    sha256,
    retainUntil,
  });
  expect(archivesNow.map(unmoved)).toEqual(expect.arrayContaining(archives.map(unmoved)));
  expect(holdsNow).toMatchObject(holds);
  expect(tokenListNow).toMatchObject(tokenList.map(({ lastUsedAt: _, ...token }) => token));
  expect(runsNow).toMatchObject([{ status: "failed", error: expect.stringContaining("upgrade") }, ...runs]);
  expect(journalNow.slice(0, journal.length)).toMatchObject(journal.map(({ threadId, schema, ...entry }) => entry));
  const statusWith = async (token: string) =>
    (await fetch(`${url}/api/v1/holds`, { headers: { authorization: `Bearer ${token}` } })).status;
  expect([await statusWith(tokens.viewer), await statusWith(tokens.revoked)]).toEqual([200, 401]);
  await Promise.all([
    current.run(`journal verify --expect ${head.seq}:${head.hash}`),
    current.run("verify"),
    current.run("verify --bundle bundle"),
    current.run(`erase ada/1 ${NOW}`, { code: 4 }),
    current.run("restore forgotten", { code: 4 }),
    current.run("restore erased", { code: 3 }),
    current.run("restore whole trimmed ada/1"),
  ]);
  for (const [thread, dump] of rows) expect(await dumpRows(db, "public", thread), thread).toEqual(dump);

  // Both erasures waited for a hold, one of them since before the upgrade.
  await current.run("hold release held --case LIT-1 --reason settled");
  await current.run("hold release --where user_id=ada --case LIT-2 --reason settled");
  await current.run("erase --pending --yes");
  js.expected.set("held", []);
  python.expected.set("ada/1", []);

  await current.run(`archive ${ANY_AGE} --queue`);
  await Promise.all(
    applications.map(async (each) => {
      for (const [thread, said] of each.expected) expect(await each.read(thread), thread).toEqual(said);
    }),
  );
});

test("what is left of the last release stops and says why, and starts no empty conversation", async () => {
  // The scrub makes a worker look at its schedule every second.
  const { env, old, current } = await emptySite("scrub: { every: 10s }");
  const running = await startPod("js", "old", env);
  await running.send("say", "archived", "hello");
  await old.run(`archive ${ANY_AGE}`);
  await running.send("say", "live", "hello");
  const worker = await old.service("worker");
  await current.run("init");

  await worker.waitForOutput("Worker stopped", 15_000);
  expect(await worker.exited).toMatchObject({ code: 4, stderr: expect.stringMatching(/Start the worker again/) });
  for (const line of ["worker", "serve --port 0", `archive ${ANY_AGE}`]) {
    expect(await old.start(line).exited).toMatchObject({ code: 4, stderr: expect.stringMatching(TOO_NEW) });
  }
  const started = await startPod("js", "old", env);
  await expect(started.send("say", "archived", "again")).rejects.toThrow(TOO_NEW);
  await running.send("say", "archived", "again").catch(() => {});
  const said = await (await startPod("js", "new", env)).send("read", "archived");
  expect(said.slice(0, 2)).toEqual(["hello", "ok"]);
});
