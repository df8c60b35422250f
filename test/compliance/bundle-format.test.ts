import { generateKeyPairSync } from "node:crypto";
import { expect, test } from "vitest";
import { threadFolder } from "../../src/compliance/bundle.js";
import { readPublicKey, readSigningKey } from "../../src/compliance/signing-keys.js";
import { fileHolding } from "../support/age.js";

const { privateKey, publicKey } = generateKeyPairSync("ed25519");
const PEM = privateKey.export({ type: "pkcs8", format: "pem" }).toString();

test("any id gives a short, plain folder name", () => {
  for (const id of ["", ".", "..", "-", "NUL", "a/b\\c", "日本語", "x".repeat(5000), "trailing. "]) {
    expect(threadFolder(12, id)).toMatch(/^threads\/0012(-[\w-]{0,39}\w)?$/);
  }
});

test("a key is read as people save it, and any other file is named for what it is", async () => {
  const publicPem = publicKey.export({ type: "spki", format: "pem" });
  for (const content of [
    `\ufeff${PEM.replaceAll("\n", "\r\n\r\n")}`,
    Buffer.from(`\ufeff${PEM}`, "utf16le"),
    `Our key:\n${PEM.replace(/^/gm, "    ")}`,
    JSON.stringify(PEM),
    PEM.replaceAll("\n", " "),
    publicPem + PEM,
    privateKey.export({ type: "pkcs8", format: "der" }),
  ]) {
    expect((await readSigningKey(fileHolding(content))).equals(privateKey)).toBe(true);
    expect((await readPublicKey(fileHolding(content))).equals(publicKey)).toBe(true);
  }
  const pemOf = (pair) => pair.privateKey.export({ type: "pkcs8", format: "pem" });
  for (const [content, message] of [
    [publicPem, /is a public key/],
    [PEM.slice(0, 60), /no whole key/],
    [PEM + pemOf(generateKeyPairSync("ed25519")), /several keys/],
    [pemOf(generateKeyPairSync("x25519")), /x25519, not Ed25519/],
    [privateKey.export({ type: "pkcs8", format: "pem", cipher: "aes-128-cbc", passphrase: "word" }), /passphrase/],
    ["ssh-ed25519 AAAA", /SSH/],
    [" ".repeat(70_000), /larger than/],
  ]) {
    await expect(readSigningKey(fileHolding(content))).rejects.toThrow(message);
  }
});
