import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import type { SettingsInput } from "../../src/index.js";
import {
  archive,
  doctor,
  drill,
  forget,
  init,
  list,
  rebuild,
  replay,
  restore,
  search,
  show,
  verify,
} from "../../src/index.js";
import { newKey } from "../support/age.js";
import { daysAgo, dropCatalog, setArchiveTimes } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { hold } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { beforeReadBack } from "../support/interference.js";
import { runOneBatch, scrub } from "../support/internals.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { folderTarget } from "../support/stores.js";

async function setUp(...threadIds: string[]) {
  const [{ db, agent }, key] = await Promise.all([databaseWith(...threadIds), newKey()]);
  const store = folderTarget().url;
  const using = (overrides: SettingsInput = {}) => testContext(db, { store, ...overrides });
  const context = using({ ageIdentityFile: key.file });
  const path = async (threadId: string) => pathOf(context, (await show(context, threadId)).key);
  return { db, agent, key, using, context, path };
}

async function findings(context: ReturnType<typeof testContext>) {
  const { checks } = await doctor(context.settings);
  return checks.filter(({ name }) => name === "encryption").map(({ status, message }) => `${status}: ${message}`);
}

/** Changes one character of the wrapped key to another that is valid there, so that it looks like someone else's. */
function changeStanza(path: string) {
  const bytes = readFileSync(path);
  const at = bytes.indexOf("\n--- ") - 10;
  bytes[at] = bytes[at] === 0x41 ? 0x42 : 0x41;
  writeFileSync(path, bytes);
}

test("the store names no thread, and the escrow key opens an archive with age, zstd and tar", async () => {
  const { db, agent, key, using, path } = await setUp("gone@example.com");
  await agent.say("ada@example.com", "a private matter");
  await db.admin(`update checkpoints set metadata = metadata || '{"user_id": "user-4711"}'`);
  const escrow = await newKey();
  const context = using({ ageIdentityFile: key.file, ageRecipients: [escrow.recipient], index: ["user_id"] });
  await forget(context, "gone@example.com");
  await archive(context, EVERYTHING);
  await replay(context, "ada@example.com");
  await archive(context, EVERYTHING);

  const objects = await collect((await context.store()).list(""));
  expect(objects.filter(({ key }) => key.endsWith(".tar.zst.age"))).toHaveLength(2);
  for (const object of objects) {
    const text = readFileSync(pathOf(context, object.key), "latin1");
    // Compression alone might hide a name from this search.
    expect(text, object.key).toMatch(/^(age-encryption.org\/v1\n|\{|$)/);
    expect(object.key + text).not.toMatch(/example\.com|user-4711|private matter/);
  }
  const pipeline = 'age -d -i "$0" "$1" | zstd -dc | tar -xOf - header.json';
  const header = execFileSync("sh", ["-c", pipeline, escrow.file, await path("ada@example.com")]);
  expect(JSON.parse(String(header))).toMatchObject({ threadId: "ada@example.com", metadata: { user_id: "user-4711" } });
  expect(await findings(context)).toEqual(["ok: New archives are encrypted to 2 keys"]);
});

test("every reader reads a store of plain archives, and of those under an old and a new key", async () => {
  const { db, agent, key, using, context: first, path } = await setUp("plain", "old", "new");
  const before = await dumpRows(db);
  const context = using({ ageIdentityFile: (await newKey()).file, ageOldIdentityFile: key.file });
  await archive(using(), { ...EVERYTHING, threadIds: ["plain"] });
  await archive(first, { ...EVERYTHING, threadIds: ["old"] });
  await archive(context, EVERYTHING);

  expect(await verify(context)).toMatchObject({ checked: 3, damaged: 0, failed: 0 });
  expect(await search(context, "hello from", {}, { onHit() {} })).toMatchObject({ found: 3, failed: 0 });
  expect(JSON.stringify(await replay(context, "old"))).toContain("hello from old");
  expect(await drill(context)).toMatchObject({ passed: true, drilled: 3 });
  expect(await findings(context)).toEqual([
    expect.stringMatching(/^warning: .*one key/),
    expect.stringMatching(/^warning: .*1 archive in plain text/),
  ]);
  const file = await runCli(["replay", "--file", await path("old")], { COLDTHREAD_AGE_IDENTITY_FILE: key.file });
  expect(file.stdout).toContain("hello from old");

  await dropCatalog(db);
  const lacking = await rebuild(first);
  expect(lacking).toMatchObject({ adopted: 2, damaged: 0, inService: false });
  expect(new Set(lacking.problems.map(({ code }) => code))).toEqual(new Set(["key"]));
  expect(await rebuild(context)).toMatchObject({ adopted: 1, failed: 0, inService: true });
  expect(await restore(context, { all: true })).toMatchObject({ restored: 3 });
  expect(await dumpRows(db)).toEqual(before);

  agent.hooks.draft = () => archive(context, { ...EVERYTHING, threadIds: ["new"] });
  await agent.say("new", "again");
  expect(await idleSweep(context)).toMatchObject({ healed: 1, unhealed: 0 });
  expect(await agent.transcript("new")).toContain("hello from new");
});

test("a missing or wrong key is named as such, is not recorded as damage, and stops no other thread", async () => {
  const { db, key, using, context } = await setUp("a", "b", "z-plain");
  await archive(using(), { ...EVERYTHING, threadIds: ["z-plain"] });
  await archive(context, EVERYTHING);
  const cases: [string | undefined, RegExp][] = [
    [undefined, /no key is set/],
    [(await newKey()).file, /a key that is not in/],
    [`${key.file}.gone`, /no such file/],
  ];
  for (const [ageIdentityFile, why] of cases) {
    const lacking = using({ ageIdentityFile, scrub: { every: "1s" } });
    const problem = { code: "key", exitCode: 2, message: expect.stringMatching(why) };
    expect(await verify(lacking)).toMatchObject({ checked: 1, damaged: 0, failures: [problem, problem] });
    await setArchiveTimes(db, { checked: daysAgo(1) });
    expect(await scrub(lacking)).toMatchObject({ checked: 1, damaged: 0, failed: 2 });
    expect(await restore(lacking, { threadIds: ["a"] })).toMatchObject({ restored: 0, failures: [problem] });
    expect(await drill(lacking)).toMatchObject({ passed: false, drilled: 1, damaged: 0, failed: 2 });
    await expect(replay(lacking, "a")).rejects.toMatchObject(problem);
    expect((await findings(lacking)).join("\n")).toMatch(new RegExp(`failure: .*${why.source}`));
  }
  expect((await collect(list(context))).map(({ damage }) => damage)).toEqual([null, null, null]);
});

test("a changed byte is damage, in the age header too, and even without the key", async () => {
  const { using, context, path } = await setUp("a");
  await archive(context, EVERYTHING);
  const file = await path("a");
  const sound = readFileSync(file);
  const flipAt = (at: number) => () =>
    writeFileSync(
      file,
      sound.map((byte, index) => (index === at ? byte ^ 1 : byte)),
    );
  const macAt = sound.indexOf("\n--- ");
  for (const ruin of [() => changeStanza(file), ...[0, 26, macAt + 9, macAt + 55, sound.length - 1].map(flipAt)]) {
    ruin();
    for (const reader of [context, using()]) expect(await verify(reader)).toMatchObject({ damaged: 1, failed: 0 });
  }
});

test("read-back decrypts, and deletes no row if that fails", async () => {
  const { db, context } = await setUp("a");
  const before = await dumpRows(db);
  await beforeReadBack(context, async (key) => changeStanza(pathOf(context, key)));
  const failures = [{ message: expect.stringMatching(/read-back/) }];
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, failures });
  expect(await dumpRows(db)).toEqual(before);
});

test("an archive is reused only if it is encrypted, and to a current key", async () => {
  const { key, using, context } = await setUp("a");
  const rotated = using({ ageIdentityFile: (await newKey()).file, ageOldIdentityFile: key.file });
  const counts: number[] = [];
  for (const writer of [using(), context, context, rotated, rotated]) {
    expect(await archive(writer, { ...EVERYTHING, mode: "copy" })).toMatchObject({ archived: 1 });
    counts.push((await archiveKeys(context)).length);
  }
  expect(counts).toEqual([1, 2, 2, 3, 3]);
});

test("nothing is archived without a key that was asked for", async () => {
  const { key, using, context } = await setUp("a");
  await expect(archive(using({ ageIdentityFile: `${key.file}.gone` }), EVERYTHING)).rejects.toThrow("no such file");
  await init(context);

  expect(await runOneBatch(using(), ["a"], { rules: context.settings })).toMatchObject([{ problem: { code: "key" } }]);
  expect(await archiveKeys(context)).toEqual([]);
});

test("a process with no key adds nothing to an encrypted store, until encryption is turned off", async () => {
  const { db, key, using, context } = await setUp("a", "b");
  await archive(context, { ...EVERYTHING, threadIds: ["a"] });
  const objects = async () => (await collect((await context.store()).list(""))).map((object) => object.key);
  const [rows, before] = [await dumpRows(db), await objects()];
  const refusal = { code: "key", message: expect.stringMatching(/no key may not write/) };
  await expect(archive(using(), EVERYTHING)).rejects.toMatchObject(refusal);
  await expect(forget(using(), "b")).rejects.toMatchObject(refusal);
  await expect(hold(using(), "b")).rejects.toMatchObject(refusal);
  expect([await dumpRows(db), await objects()]).toEqual([rows, before]);
  expect(await archive(using({ ageOldIdentityFile: key.file }), EVERYTHING)).toMatchObject({ archived: 1 });
  expect((await show(context, "b")).key).toMatch(/\.zst$/);
});
