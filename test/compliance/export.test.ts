import { execFileSync } from "node:child_process";
import { createHash, generateKeyPairSync } from "node:crypto";
import * as fs from "node:fs";
import { basename, join, relative } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import {
  archive,
  erase,
  exportBundle,
  listJournal,
  openFolderSink,
  placeHold,
  show,
  verifyBundle,
} from "../../src/index.js";
import { fileHolding, newKey } from "../support/age.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { entryHashOf, hashPublicKey, loadThreadFromFile } from "../support/internals.js";
import { filesUnder } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { temporaryFolder } from "../support/stores.js";

const AWKWARD = "../../Zoë\n\\ CON";
const { privateKey, publicKey } = generateKeyPairSync("ed25519");
const PEM = privateKey.export({ type: "pkcs8", format: "pem" }).toString();
const sha256 = (path: string) => createHash("sha256").update(fs.readFileSync(path)).digest("hex");

async function exported(context, request, wrap = (sink) => sink) {
  const out = join(temporaryFolder(), "bundle");
  const report = await exportBundle(context, request, wrap(await openFolderSink(out)));
  const read = (name: string) => fs.readFileSync(join(out, name), "utf8");
  return { out, report, read, manifest: JSON.parse(read("manifest.json")) };
}

describe("a bundle of an archived, a trimmed and a live thread", () => {
  let context: ReturnType<typeof testContext>;
  let signed: Awaited<ReturnType<typeof exported>>;
  let unsigned: typeof signed;

  beforeAll(async () => {
    const { db, agent } = await databaseWith(AWKWARD, "trimmed");
    context = testContext(db, { index: ["user"] });
    await archive(context, { ...EVERYTHING, threadIds: [AWKWARD] });
    await archive(context, { ...EVERYTHING, mode: "trim" });
    await agent.say("trimmed", "and later");
    await agent.say("live", "<script>still here");
    await db.query(`update checkpoints set metadata = metadata || '{"user": "7"}' where thread_id = 'live'`);
    const before = await dumpRows(db);
    signed = await exported(context, { threadIds: [AWKWARD, "trimmed", "live"], signingKey: privateKey });
    unsigned = await exported(context, { where: { user: "7" } });
    expect(await dumpRows(db)).toEqual(before);
  });

  test("holds the stored archives, the live rows, transcripts and each thread's own entries", async () => {
    const { out, read, manifest } = signed;
    expect(manifest.threads).toMatchObject([
      { threadId: AWKWARD, folder: "threads/0001-Zo-CON", archives: ["generation-1.tar.zst"] },
      { threadId: "trimmed", archives: ["generation-1.tar.zst", "live.tar.zst"], complete: true },
      { threadId: "live", archives: ["live.tar.zst"] },
    ]);
    expect(unsigned.manifest.threads).toMatchObject([{ threadId: "live" }]);
    const entries = read("threads/0001-Zo-CON/journal.jsonl")
      .trimEnd()
      .split("\n")
      .map((line) => JSON.parse(line));
    expect(entries).toMatchObject([
      { action: "archive", details: { sha256: sha256(join(out, "threads/0001-Zo-CON/generation-1.tar.zst")) } },
      { action: "export", actor: "tester", details: { bundle: manifest.bundle } },
    ]);
    expect(entries.map(entryHashOf)).toEqual(entries.map(({ hash }) => hash));
    expect(read("threads/0002-trimmed/transcript.txt")).toMatch(/hello from trimmed[\s\S]*and later/);
    expect(read("threads/0003-live/transcript.html")).toContain("&#60;script&#62;still here");
    const fromFile = await loadThreadFromFile(join(out, "threads/0003-live/live.tar.zst"));
    expect(fromFile.replay().messages[0].content).toBe("<script>still here");
    const [bundle] = await collect(listJournal(context, { actions: ["bundle"] }));
    expect(bundle.details).toMatchObject({ sha256: sha256(join(out, "SHA256SUMS")), exported: 3 });
    for (const path of filesUnder(out)) expect(fs.statSync(path).mode & 0o077).toBe(0);
  });

  test("passes the commands in its own README", () => {
    const commands = signed.read("README.txt").match(/^ {2}(sha256sum|openssl) .*/gm);
    expect(commands).toHaveLength(3);
    const output = execFileSync("sh", ["-ec", commands.join("\n")], { cwd: signed.out }).toString();
    expect(output).toContain("Signature Verified Successfully");
    expect(output).toContain(signed.report.signer);
  });

  test("a changed byte in any file fails it, signed or not", async () => {
    for (const { out } of [signed, unsigned]) {
      expect(await verifyBundle(out)).toMatchObject({ damaged: 0, checked: filesUnder(out).length });
      for (const path of filesUnder(out)) {
        const sound = fs.readFileSync(path);
        // 0x20 changes a letter's case, which `sha256sum -c` lets pass in a checksum.
        const everywhere = out === unsigned.out && basename(path) === "SHA256SUMS";
        for (const at of everywhere ? sound.keys() : [sound.length - 1]) {
          fs.writeFileSync(
            path,
            sound.map((byte, index) => (index === at ? byte ^ 0x20 : byte)),
          );
          expect((await verifyBundle(out)).damaged, `${path} at ${at}`).toBeGreaterThan(0);
        }
        fs.writeFileSync(path, sound);
      }
    }
  });

  test("so does any missing file, and anything added", async () => {
    const faultsAfter = async (change: (out: string) => unknown) => {
      const out = temporaryFolder();
      fs.cpSync(signed.out, out, { recursive: true });
      change(out);
      return (await verifyBundle(out)).damages.map(({ file }) => file);
    };
    for (const name of filesUnder(signed.out).map((path) => relative(signed.out, path))) {
      expect(await faultsAfter((out) => fs.rmSync(join(out, name)))).toContain(name);
    }
    expect(await faultsAfter((out) => fs.writeFileSync(join(out, "threads/.extra"), ""))).toEqual(["threads/.extra"]);
    expect(await faultsAfter((out) => fs.mkdirSync(join(out, "empty")))).toEqual(["empty"]);
    const linked = (out: string) => {
      fs.rmSync(join(out, "README.txt"));
      fs.symlinkSync(join(signed.out, "README.txt"), join(out, "README.txt"));
    };
    expect(await faultsAfter(linked)).toEqual(["README.txt"]);
    const resummed = (out: string) => {
      const before = sha256(join(out, "README.txt"));
      fs.writeFileSync(join(out, "README.txt"), "forged");
      fs.writeFileSync(
        join(out, "SHA256SUMS"),
        signed.read("SHA256SUMS").replace(before, sha256(join(out, "README.txt"))),
      );
    };
    expect(await faultsAfter(resummed)).toEqual(["SHA256SUMS.sig"]);
  });

  test("a given key must be the signer's", async () => {
    expect(await verifyBundle(signed.out)).toMatchObject({ signer: hashPublicKey(publicKey), trusted: false });
    expect(await verifyBundle(signed.out, publicKey)).toMatchObject({ damaged: 0, trusted: true });
    expect(await verifyBundle(signed.out, generateKeyPairSync("ed25519").publicKey)).toMatchObject({ damaged: 1 });
    expect(await verifyBundle(unsigned.out, publicKey)).toMatchObject({ damaged: 1, trusted: false });
  });

  test("the commands export, and verify with no database or store", async () => {
    const out = join(temporaryFolder(), "a/b");
    const made = await runCli(["export", "live", "--out", out, "--sign", fileHolding(PEM), "--json"], envOf(context));
    expect(made.json()).toMatchObject({ exported: 1, signer: hashPublicKey(publicKey) });
    expect(await runCli(["verify", "--bundle", out])).toMatchObject({ code: 0, stderr: "" });
    fs.appendFileSync(join(out, "manifest.json"), " ");
    expect(await runCli(["verify", "--bundle", out])).toMatchObject({
      code: 5,
      stderr: 'coldthread: "manifest.json" does not match its checksum.\n',
    });
  });

  test("nothing is written for an unknown thread, or over other files; a killed export is begun again", async () => {
    const out = join(temporaryFolder(), "bundle");
    for (const [request, exitCode] of [
      [{ threadIds: ["live", "nobody"] }, 3],
      [{ where: { user: "8" } }, 3],
      [{}, 2],
    ]) {
      await expect(exportBundle(context, request, await openFolderSink(out))).rejects.toMatchObject({ exitCode });
      expect(fs.existsSync(out)).toBe(false);
    }
    await expect(openFolderSink(signed.out)).rejects.toThrow(/not empty/);
    await (await openFolderSink(out)).add("threads/half", 0, (async function* () {})());
    await exportBundle(context, { threadIds: ["live"] }, await openFolderSink(out));
    expect((await verifyBundle(out)).damaged).toBe(0);
  });

  test("a clean-up that fails is logged without its path, and the export's own error is thrown", async () => {
    const warnings = [];
    const log = { ...context.log, warn: (fields) => warnings.push(fields) };
    const sink = {
      ...(await openFolderSink(join(temporaryFolder(), "bundle"))),
      abort: () => Promise.reject(Object.assign(new Error("EIO: threads/0001-live"), { code: "EIO" })),
    };
    const exporting = exportBundle({ ...context, log }, { threadIds: ["nobody"] }, sink);
    await expect(exporting).rejects.toMatchObject({ exitCode: 3 });
    expect(warnings).toEqual([{ error: "EIO" }]);
  });
});

test("a held thread is exported, an encrypted archive stays so, and a damaged one is named and left out", async () => {
  const { db, agent } = await databaseWith("sound", "ruined");
  const context = testContext(db, { ageIdentityFile: (await newKey()).file });
  await archive(context, EVERYTHING);
  await agent.say("held", "hello");
  await placeHold(context, { threadIds: ["held"], case: "C-1", reason: "a dispute" });
  RUINS["a flipped byte"](pathOf(context, (await show(context, "ruined")).key));

  const { report, manifest, read } = await exported(context, { threadIds: ["ruined", "sound", "held"] });
  expect(report).toMatchObject({ exported: 2, failures: [{ threadId: "ruined", exitCode: 5 }] });
  expect(manifest.threads.map(({ archives }) => archives.join())).toEqual([
    "generation-1.tar.zst.age",
    "generation-1.tar.zst.age,live.tar.zst",
  ]);
  expect(read("README.txt")).toMatch(/left out:\n {2}"ruined"/);
  expect(read("threads/0001-sound/transcript.txt")).toContain("hello from sound");

  // Between the reading that the transcript comes from and the copy.
  const path = pathOf(context, (await show(context, "sound")).key);
  const ruining = (sink) => ({
    ...sink,
    add(...file) {
      if (file[0].includes("generation")) RUINS["a flipped byte"](path);
      return sink.add(...file);
    },
  });
  await expect(exported(context, { threadIds: ["sound"] }, ruining)).rejects.toThrow(/changed or went away/);
});

test("an erasure counts the exports before it, and stops one that is under way", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await exported(context, { threadIds: ["a"] });
  let receipts = [];
  // The erasure lands once the thread has been read: at the export's first transaction that is no snapshot.
  let read = false;
  const transaction = async (work, options) => {
    if (read && !options?.snapshot && receipts.length === 0) {
      receipts = await collect(erase(context, { threadIds: ["a"], reason: "asked", overrideRetention: true }));
    }
    const result = await context.db.transaction(work, options);
    read ||= result === true;
    return result;
  };
  const racing = { ...context, db: Object.assign(Object.create(context.db), { transaction }) };
  await expect(exported(racing, { threadIds: ["a"] })).rejects.toThrow(/erased during the export/);
  expect(receipts).toMatchObject([{ remains: { exportedBundles: 1 } }]);
});
