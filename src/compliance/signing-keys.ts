// Reads the Ed25519 keys that sign and verify bundles.

import { createHash, createPrivateKey, createPublicKey, type KeyObject } from "node:crypto";
import { createReadStream } from "node:fs";
import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { decodeText, tooLarge, unreadable } from "../settings/text-file.js";

const MAX_KEY_BYTES = 64 * 1024;
const MAKE_KEY_HINT = "Make one with `openssl genpkey -algorithm ed25519 -out signing.pem`.";
/** How an Ed25519 key begins in DER, private and public. */
const DER_START = /^30(2e020100|2a)300506032b6570/;

export async function readSigningKey(path: string): Promise<KeyObject> {
  const key = await readKey(path);
  if (key.type === "private") return key;
  throw new UsageError(`${quoted(path)} is a public key`, { hint: "Signing needs the private one." });
}

/** A private key stands for its public half. */
export async function readPublicKey(path: string): Promise<KeyObject> {
  const key = await readKey(path);
  return key.type === "private" ? createPublicKey(key) : key;
}

/** The SHA-256 that identifies a signer, as `openssl pkey -pubin -outform DER | sha256sum` gives it. */
export function hashPublicKey(key: KeyObject): string {
  const spki = (key.type === "private" ? createPublicKey(key) : key).export({ type: "spki", format: "der" });
  return createHash("sha256").update(spki).digest("hex");
}

async function readKey(path: string): Promise<KeyObject> {
  const name = quoted(path);
  const bytes = await readSmallFile(path, name);
  const ders = DER_START.test(bytes.toString("hex", 0, 12)) ? [bytes] : pemBodies(decodeText(bytes, name), name);
  const keys = ders.map(parseDer);
  const key = keys.find((each) => each?.type === "private") ?? keys[0];
  if (!key || keys.includes(null))
    throw new UsageError(`${name} holds no whole key in PEM form`, { hint: MAKE_KEY_HINT });
  if (keys.some((other) => other && hashPublicKey(other) !== hashPublicKey(key))) {
    throw new UsageError(`${name} holds several keys`, { hint: "Keep only the one that is meant." });
  }
  if (key.asymmetricKeyType === "ed25519") return key;
  throw new UsageError(`${name} is a key of type ${key.asymmetricKeyType}, not Ed25519`, { hint: MAKE_KEY_HINT });
}

/**
 * Decodes each PEM block, whatever has become of its line breaks: indented, doubled, turned to spaces or written as
 * `\n`.
 */
function pemBodies(text: string, name: string): Buffer[] {
  const plain = text.replace(/\\[rn]|\s/g, " ");
  if (/OPENSSH PRIVATE KEY|ssh-ed25519 |AGE-SECRET-KEY/.test(plain)) {
    throw new UsageError(`${name} is an SSH or age key, not a PEM one`, { hint: MAKE_KEY_HINT });
  }
  if (plain.includes("ENCRYPTED")) {
    throw new UsageError(`${name} is protected by a passphrase`, {
      hint: "Pass it decrypted, without saving it: --sign <(openssl pkey -in FILE).",
    });
  }
  const blocks = plain.matchAll(/-----BEGIN [A-Z ]{0,20}KEY-----([^-]*)-----END /g);
  return [...blocks].map(([, body = ""]) => Buffer.from(body.replaceAll(" ", ""), "base64"));
}

function parseDer(key: Buffer): KeyObject | null {
  for (const parse of [
    () => createPrivateKey({ key, format: "der", type: "pkcs8" }),
    () => createPublicKey({ key, format: "der", type: "spki" }),
  ]) {
    try {
      return parse();
    } catch {
      // Parsing throws when the bytes are no key of this kind. The caller reports bytes that are of neither.
    }
  }
  return null;
}

/** Reads as a stream, since the path may be a pipe, which has no size to check first. */
async function readSmallFile(path: string, name: string): Promise<Buffer> {
  const chunks: Buffer[] = [];
  try {
    for await (const chunk of createReadStream(path, { end: MAX_KEY_BYTES })) chunks.push(chunk);
  } catch (error) {
    throw unreadable(name, error);
  }
  const bytes = Buffer.concat(chunks);
  if (bytes.length > MAX_KEY_BYTES) throw tooLarge(name, MAX_KEY_BYTES, "Check that it is the key's file.");
  return bytes;
}
