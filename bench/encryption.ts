// What age encryption adds to writing and reading an archive, in CPU time. Run it with `npx tsx bench/encryption.ts`.
import { randomBytes } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Decrypter, Encrypter, generateIdentity, identityToRecipient } from "age-encryption";
import { decryptBytes, encryptBytes, keyringOf } from "../src/format/age.js";
import type { Keyring } from "../src/format/age-keys.js";

const CASES = [
  { name: "a 10 KB archive", bytes: 10_000, runs: 300, units: 1 },
  { name: "each MB of 32", bytes: 32_000_000, runs: 2, units: 32 },
];

async function keyringWith(identity: string, escrow: string): Promise<Keyring> {
  const folder = mkdtempSync(join(tmpdir(), "coldthread-bench-"));
  const ageIdentityFile = join(folder, "key.txt");
  writeFileSync(ageIdentityFile, identity);
  return keyringOf({ ageIdentityFile, ageRecipients: [escrow] }).finally(() => rmSync(folder, { recursive: true }));
}

async function cpuMilliseconds(runs: number, work: () => Promise<unknown>): Promise<number> {
  for (let run = 0; run < runs / 2; run++) await work();
  const before = process.cpuUsage();
  for (let run = 0; run < runs; run++) await work();
  const { user, system } = process.cpuUsage(before);
  return (user + system) / 1000 / runs;
}

const identity = await generateIdentity();
const keyring = await keyringWith(identity, await identityToRecipient(await generateIdentity()));
const [encrypter, decrypter] = [new Encrypter(), new Decrypter()];
for (const recipient of keyring.recipients) encrypter.addRecipient(recipient);
decrypter.addIdentity(identity);

const rows: Record<string, Record<string, number>> = {};
for (const { name, bytes, runs, units } of CASES) {
  const plain = randomBytes(bytes);
  const encrypted = await encryptBytes(plain, keyring);
  const cost = async (work: () => Promise<unknown>): Promise<number> =>
    Number(((await cpuMilliseconds(runs, work)) / units).toFixed(2));
  rows[name] = {
    encrypt: await cost(() => encryptBytes(plain, keyring)),
    decrypt: await cost(() => decryptBytes(encrypted, keyring.openHeader)),
    "library alone: encrypt": await cost(() => encrypter.encrypt(plain)),
    "library alone: decrypt": await cost(() => decrypter.decrypt(encrypted)),
  };
}
console.log(`Milliseconds of CPU on Node ${process.versions.node}, with two recipients`);
console.table(rows);
