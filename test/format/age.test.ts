import { execFileSync } from "node:child_process";
import { inspect } from "node:util";
import { Decrypter, Encrypter, generateHybridIdentity } from "age-encryption";
import { describe, expect, test } from "vitest";
import { DamagedError, KeyError } from "../../src/base/errors.js";
import { decryptBytes, encryptBytes, keyringOf } from "../../src/format/age.js";
import type { KeySettings } from "../../src/format/age-keys.js";
import { readArchive, writeArchive } from "../../src/format/archive.js";
import { fileHolding, newKey } from "../support/age.js";
import { blobs, headerFor, MB, noise, row, runsOf, SMALL, sha256, stream, THREAD } from "./build.js";

const CHUNK = 65_536;
const age = (args: string[], input: Buffer) => execFileSync("age", args, { input });

async function keys() {
  const key = await newKey();
  return { ...key, keyring: await keyringOf({ ageIdentityFile: key.file }) };
}

test.each([0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 300 * CHUNK + 5])(
  "%i bytes pass to and from the age command",
  async (size) => {
    const { file, recipient, keyring } = await keys();
    const plain = noise(size);
    const run = (args: string[], input: Buffer) => execFileSync("age", args, { input, maxBuffer: 32 * MB });
    expect(sha256(run(["-d", "-i", file], await encryptBytes(plain, keyring)))).toBe(sha256(plain));
    expect(sha256(await decryptBytes(run(["-r", recipient], plain), keyring.openHeader))).toBe(sha256(plain));
  },
);

test("each file has a key of its own, which every recipient and no retired key gets", async () => {
  const [first, second, escrow, old] = await Promise.all([newKey(), newKey(), newKey(), newKey()]);
  const keyring = await keyringOf({
    ageIdentityFile: fileHolding(first.text + second.text),
    ageOldIdentityFile: old.file,
    ageRecipients: [escrow.recipient],
  });
  const sealed = await encryptBytes(Buffer.from("hello"), keyring);
  for (const { file } of [first, second, escrow]) expect(String(age(["-d", "-i", file], sealed))).toBe("hello");
  await expect(decryptBytes(sealed, (await keyringOf({ ageIdentityFile: old.file })).openHeader)).rejects.toThrow(
    KeyError,
  );
  expect((await keyring.newHeader()).fileKey).not.toEqual((await keyring.newHeader()).fileKey);
});

test("post-quantum keys pass to and from the library", async () => {
  const { file, identity, recipient } = await newKey(generateHybridIdentity);
  const keyring = await keyringOf({ ageIdentityFile: file });
  const [encrypter, decrypter] = [new Encrypter(), new Decrypter()];
  encrypter.addRecipient(recipient);
  decrypter.addIdentity(identity);
  expect(await decrypter.decrypt(await encryptBytes(Buffer.from("hello"), keyring), "text")).toBe("hello");
  expect(String(await decryptBytes(Buffer.from(await encrypter.encrypt("hello")), keyring.openHeader))).toBe("hello");
});

test("no changed, missing or extra byte passes", async () => {
  const { keyring } = await keys();
  const sealed = await encryptBytes(Buffer.from("hello"), keyring);
  const refusal = (bytes: Buffer) => decryptBytes(bytes, keyring.openHeader).catch((error) => error.constructor);
  const stanzaEnd = sealed.indexOf("\n--- ");
  for (let at = sealed.indexOf("\n") + 1; at < sealed.length; at++) {
    const changed = Buffer.from(sealed);
    changed[at] ^= 1;
    expect(at < stanzaEnd ? [DamagedError, KeyError] : [DamagedError]).toContain(await refusal(changed));
    expect(await refusal(sealed.subarray(0, at))).toBe(DamagedError);
  }
  expect(await refusal(Buffer.concat([sealed, Buffer.alloc(1)]))).toBe(DamagedError);
  const long = await encryptBytes(noise(CHUNK + 1), keyring);
  expect(await refusal(long.subarray(0, -17))).toBe(DamagedError);
});

test("an archive is read from any chunking, and its summary is of the stored bytes", async () => {
  const { keyring } = await keys();
  const chunks: Uint8Array[] = [];
  const sink = async (chunk: Uint8Array) => void chunks.push(chunk);
  const summary = await writeArchive(headerFor(SMALL), runsOf(SMALL), sink, 1000, { keyring });
  const stored = Buffer.concat(chunks);
  expect(summary).toMatchObject({ storedBytes: stored.length, sha256: sha256(stored) });
  for (const piece of [1, 7, 22, 100, MB]) {
    expect((await readArchive(stream(stored, piece), {}, keyring)).summary).toEqual(summary);
  }
});

test("a large archive is written and read as it streams", async () => {
  const { keyring } = await keys();
  const rows = blobs(Array.from({ length: 24 }, (_, seed) => row(noise(MB, seed), THREAD)));
  const chunks: Uint8Array[] = [];
  let writtenBeforeLastRow = 0;
  function* runs() {
    for (const { table, rows: all } of runsOf(rows)) for (const one of all) yield { table, rows: [one] };
    writtenBeforeLastRow = Buffer.concat(chunks).length;
  }
  await writeArchive(headerFor(rows), runs(), async (chunk) => void chunks.push(chunk), 24 * MB, { keyring });
  expect(writtenBeforeLastRow).toBeGreaterThan(12 * MB);

  let taken = 0;
  const takenAtHeader: number[] = [];
  async function* body() {
    for (const chunk of chunks) {
      taken += chunk.length;
      yield chunk;
    }
  }
  await readArchive(body(), { header: () => void takenAtHeader.push(taken) }, keyring);
  expect(takenAtHeader[0]).toBeLessThan(12 * MB);
});

describe("identity files", () => {
  const utf16 = (text: string) => Buffer.from(`\ufeff${text.replaceAll("\n", "\r\n")}`, "utf16le");

  test.each(
    Object.entries({
      "a byte order mark and CRLF": (text: string) => `\ufeff${text.replaceAll("\n", "\r\n")}`,
      "UTF-16, as PowerShell redirects": utf16,
      "blank lines and spaces": (text: string) => `\n${text.replaceAll("\n", " \t\n\n  ")}`,
      "lower case and no last line end": (text: string) => text.toLowerCase().trim(),
      "age-keygen's message": (text: string) => `Public key: age1abc\n${text}`,
    }),
  )("are read with %s", async (_, save) => {
    const { text, recipient } = await newKey();
    expect((await keyringOf({ ageIdentityFile: fileHolding(save(text)) })).recipients).toEqual([recipient]);
  });

  test("a mistake is named, and the key is never quoted", async () => {
    const { identity, recipient, file, text } = await newKey();
    const holding = (content: string | Buffer) => ({ ageIdentityFile: fileHolding(content) });
    const mistakes: [KeySettings, RegExp][] = [
      [holding(`# key\n${identity.slice(0, -1)}`), /:2: .*mistyped or cut short/],
      [holding(`KEY=${identity}`), /:1: the line is not an age key/],
      [holding(recipient), /is a public key/],
      [holding("# nothing\n"), /holds no age key/],
      [holding(age(["-r", recipient], Buffer.from(text))), /itself encrypted/],
      [holding(text.repeat(1000)), /larger than the limit/],
      [{ ageIdentityFile: `${file}.gone` }, /no such file/],
      [{ ageIdentityFile: `/app/${identity}` }, /in place of the path/],
      [{ ageIdentityFile: file, ageRecipients: [recipient, identity] }, /Entry 2 of ageRecipients/],
      [{ ageIdentityFile: file, ageRecipients: [recipient.slice(0, -1)] }, /Entry 1 of ageRecipients/],
      [{ ageRecipients: [recipient] }, /without an identity file/],
    ];
    for (const [settings, message] of mistakes) {
      const error = await keyringOf(settings).catch((thrown) => thrown);
      expect(error).toBeInstanceOf(KeyError);
      expect(error.message).toMatch(message);
      expect(inspect(error, { depth: 9, showHidden: true }).toUpperCase()).not.toContain(identity.slice(20, 40));
    }
  });
});
