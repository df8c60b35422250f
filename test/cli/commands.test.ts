import { describe, expect, test } from "vitest";
import { archive, listJournal, show } from "../../src/index.js";
import { hasCatalog } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { freePort } from "../support/internals.js";
import { pathOf, RUINS } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { folderTarget, hasServer, s3Target } from "../support/stores.js";

const ALL = ["--older-than", "0s", "--include", "all"];
const AWKWARD = "--json\u001b[2J\n../a";

test("archive, list, show, verify and restore, with an id that looks like anything but one", async () => {
  const { db } = await databaseWith("plain", AWKWARD);
  const env = { DATABASE_URL: db.url, COLDTHREAD_STORE: folderTarget().url };
  const before = await dumpRows(db);

  const archived = await runCli(
    ["archive", ...ALL, `--thread=${AWKWARD}`, "--json", "--actor", "ops", "--case", "T-1"],
    env,
  );
  expect(archived).toMatchObject({ code: 0, stderr: "" });
  expect(archived.json()).toMatchObject({ archived: 1, skipped: 0, failed: 0, storedBytes: expect.any(Number) });
  const entries = await collect(listJournal(testContext(db, { store: env.COLDTHREAD_STORE })));
  expect(entries).toMatchObject([
    { actor: "ops", case: "T-1", action: "policy" },
    { actor: "ops", case: "T-1", action: "archive" },
  ]);

  const [listed, ...others] = (await runCli(["list", "--json"], env)).lines();
  expect(others).toEqual([]);
  expect(listed).toMatchObject({ threadId: AWKWARD, generation: 1, storedBytes: archived.json().storedBytes });
  expect(listed.key).toMatch(/^threads\/[0-9a-f]{2}\/[0-9a-f]{64}\/000001-[0-9a-f]{16}\.tar\.zst$/);
  expect(entries[1].thread).toBe(listed.key.split("/")[2]);

  for (const args of [["list"], ["show", "--", AWKWARD]]) {
    const { stdout } = await runCli(args, env);
    expect(stdout).toContain("--json\\u001b[2J\\n../a");
  }
  expect((await runCli(["verify", "--json"], env)).json()).toMatchObject({ checked: 1, damaged: 0 });
  expect((await runCli(["restore", "--", AWKWARD], env)).stdout).toMatch(/^Restored 1 thread/);
  expect(await dumpRows(db)).toEqual(before);
});

test("damage is exit 5, and a pause is exit 4", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  RUINS["a flipped byte"](pathOf(context, (await show(context, "a")).key));
  const line = expect.stringMatching(/^coldthread: Generation 1 of thread "a" is damaged: [^\n]+\n$/);
  expect(await runCli(["verify"], envOf(context))).toMatchObject({ code: 5, stderr: line });
  expect(await runCli(["restore", "a"], envOf(context))).toMatchObject({ code: 5, stderr: line });

  expect(await runCli(["pause", "--reason", "incident"], envOf(context))).toMatchObject({ code: 0 });
  expect(await runCli(["archive"], envOf(context))).toMatchObject({ code: 4, stderr: expect.stringMatching(/resume/) });
});

describe("a mistake gives one line and its exit code, and changes nothing", () => {
  const url = (base: string, parts: object) => ({ COLDTHREAD_DATABASE_URL: Object.assign(new URL(base), parts).href });
  const mistakes = {
    "no URL at all": [2, /COLDTHREAD_DATABASE_URL/, () => ({ COLDTHREAD_DATABASE_URL: "" })],
    "not a URL": [2, /postgres:\/\//, () => ({ COLDTHREAD_DATABASE_URL: "host=db password=s3cret" })],
    "nobody listening": [1, /Cannot reach Postgres/, async (db) => url(db.url, { port: await freePort() })],
    "a wrong password": [2, /password authentication/, (db) => url(db.url, { password: "s3cret" })],
    "no such database": [2, /does not exist/, (db) => url(db.url, { pathname: "/nowhere" })],
    "no tables": [2, /"Public"."checkpoints" does not exist/, () => ({ COLDTHREAD_SCHEMA: "Public" })],
    "a key file that is not there": [
      2,
      /key.txt: there is no such file/,
      () => ({ COLDTHREAD_AGE_IDENTITY_FILE: "key.txt" }),
    ],
  };
  const storeMistakes = {
    "a missing bucket": [2, /bucket/, () => ({ COLDTHREAD_STORE: "s3://no-such-bucket/x" })],
    "bad credentials": [2, /AWS_/, () => ({ COLDTHREAD_STORE: s3Target().url, AWS_SECRET_ACCESS_KEY: "s3cret" })],
  };
  const check = async (_name, [code, message, mistake], ...args: string[]) => {
    const { db } = await databaseWith("a");
    const before = await dumpRows(db);
    const result = await runCli(["archive", ...ALL, ...args], { ...envOf(testContext(db)), ...(await mistake(db)) });
    expect(result).toMatchObject({ code, stdout: "", stderr: expect.stringMatching(/^coldthread: [^\n]+\n$/) });
    expect(result.stderr).toMatch(message);
    expect(result.stderr).not.toContain("s3cret");
    expect(await dumpRows(db)).toEqual(before);
    expect(await hasCatalog(db)).toBe(false);
  };
  test.each(Object.entries(mistakes))("%s", (name, mistake) => check(name, mistake));
  test.skipIf(!hasServer("seaweedfs")).each(Object.entries(storeMistakes))("%s", (name, mistake) =>
    check(name, mistake),
  );
  test("an unknown thread", () => check("", [3, /no thread "b"/, () => ({})], "--thread", "b"));
  test("an age that may be in months", () => check("", [2, /minutes or months/, () => ({})], "--older-than", "3m"));
  test("a dry run", () => check("", [2, /coldthread plan/, () => ({})], "--dry-run"));
  test("an unknown option", () => check("", [2, /Unknown option '--url'/, () => ({})], "--url=postgres://u:s3cret@h"));
});

test.skipIf(!hasServer("seaweedfs"))("refused credentials are one line, however many archives met them", async () => {
  const { db } = await databaseWith("a", "b");
  const env = { ...envOf(testContext(db)), COLDTHREAD_STORE: s3Target().url };
  expect(await runCli(["archive", ...ALL], env)).toMatchObject({ code: 0 });
  const stderr = expect.stringMatching(/^coldthread: [^\n]+AWS_SECRET_ACCESS_KEY\.\n$/);
  expect(await runCli(["restore", "--all"], { ...env, AWS_SECRET_ACCESS_KEY: "s3cret" })).toMatchObject({
    code: 2,
    stderr,
  });
});

test("an unknown thread is exit 3 for restore, show and verify", async () => {
  const env = envOf(testContext(await createDatabase()));
  expect(await runCli(["init"], env)).toMatchObject({ code: 0 });
  for (const command of ["restore", "show", "verify"]) {
    const stderr = expect.stringMatching(/^coldthread: Thread "nobody" has no archive[^\n]+\n$/);
    expect(await runCli([command, "nobody"], env)).toMatchObject({ code: 3, stderr });
  }
});
