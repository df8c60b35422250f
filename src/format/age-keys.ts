// Reads age identity files, and makes and opens headers with their keys. `keyringOf` in age.ts loads it on demand.

import {
  createCipheriv,
  createDecipheriv,
  createPrivateKey,
  createPublicKey,
  diffieHellman,
  generateKeyPairSync,
  hkdfSync,
  type KeyObject,
  randomBytes,
} from "node:crypto";
import { base64nopad, bech32 } from "@scure/base";
import { Decrypter, Encrypter, type Identity, identityToRecipient, type Recipient, Stanza } from "age-encryption";
import { KeyError, UsageError } from "../base/errors.js";
import type { Settings } from "../settings/settings.js";
import { decodeText, readStart, tooLarge } from "../settings/text-file.js";
import { spelledOut } from "../settings/wording.js";
import { damaged } from "./bytes.js";

/** Keeps a header of post-quantum recipients, 1.6 KB each, under `MAX_AGE_HEADER_BYTES`. */
const MAX_RECIPIENTS = 20;
/** What follows the header of an empty file: the nonce, and one tag. */
const EMPTY_PAYLOAD_BYTES = 32;

export type KeySettings = Pick<Settings, "ageIdentityFile" | "ageOldIdentityFile" | "ageRecipients">;

/** Gives the file key. Throws `KeyError` if no identity fits, which is also how a changed header can look. */
export type OpenHeader = (header: Uint8Array) => Promise<Uint8Array>;

export interface Keyring {
  /** The public keys that new objects are encrypted to. With none, they are plain. */
  readonly recipients: string[];
  /** A fresh file key, and the age header that gives it to every recipient. */
  newHeader(): Promise<{ header: Uint8Array; fileKey: Uint8Array }>;
  openHeader: OpenHeader;
  /** Leaves out the old identities. */
  openWithCurrent: OpenHeader;
}

export interface KeyPair {
  identity: string;
  recipient: string;
}

export async function loadKeys(settings: KeySettings): Promise<Keyring> {
  const { ageIdentityFile, ageOldIdentityFile, ageRecipients = [] } = settings;
  if (!ageIdentityFile && ageRecipients.length > 0) {
    throw new KeyError("ageRecipients is set without an identity file, so no archive could be read back", {
      hint: "Set COLDTHREAD_AGE_IDENTITY_FILE as well.",
    });
  }
  const current = ageIdentityFile ? await readIdentityFile(ageIdentityFile) : [];
  const old = ageOldIdentityFile ? await readIdentityFile(ageOldIdentityFile) : [];
  for (const [index, recipient] of ageRecipients.entries()) await checkRecipient(recipient, index);
  const recipients = [...new Set([...current.map((pair) => pair.recipient), ...ageRecipients])];
  if (recipients.length > MAX_RECIPIENTS) {
    throw new KeyError(`Archives would be encrypted to ${recipients.length} keys, and the limit is ${MAX_RECIPIENTS}`, {
      hint: "Move retired keys to the file that ageOldIdentityFile names.",
    });
  }

  const files = [ageIdentityFile, ageOldIdentityFile].flatMap((file) => (file ? spelledOut(file) : [])).join(" or ");
  const imported = recipients.map(recipientOf);
  return {
    recipients,
    newHeader: () => newHeader(imported),
    openHeader: headerOpener([...current, ...old], files),
    openWithCurrent: headerOpener(current, "the current identity file"),
  };
}

/** A key that lives only in this process, for what another process sends to it. */
export async function temporaryKey(): Promise<{ recipient: string; openHeader: OpenHeader }> {
  const identity = bech32.encodeFromBytes("AGE-SECRET-KEY-", randomBytes(32)).toUpperCase();
  const recipient = await identityToRecipient(identity);
  return { recipient, openHeader: headerOpener([{ identity, recipient }], "this process") };
}

/** Encrypts to that one public key. */
export function keyringFor(recipient: string): Keyring {
  const openHeader = headerOpener([], "this process");
  const imported = [recipientOf(recipient)];
  return { recipients: [recipient], newHeader: () => newHeader(imported), openHeader, openWithCurrent: openHeader };
}

function headerOpener(keys: KeyPair[], source: string): OpenHeader {
  const decrypter = new Decrypter();
  for (const { identity } of keys) decrypter.addIdentity(identityOf(identity));
  // The library asks this identity last, so only when no key fits.
  decrypter.addIdentity({
    unwrapFileKey() {
      throw new KeyError(`it is encrypted to a key that is not in ${source}`, {
        hint: "Put the key that it was written with, or the escrow key, in a file, and name that in COLDTHREAD_AGE_OLD_IDENTITY_FILE.",
      });
    },
  });
  return (header) =>
    decrypter.decryptHeader(header).catch((error: unknown) => {
      throw error instanceof KeyError ? error : damaged("the age header was changed");
    });
}

async function checkRecipient(recipient: string, index: number): Promise<void> {
  // The library's error is left out: it can quote the entry, which may be a secret key set by mistake.
  await newHeader([recipient]).catch(() => {
    throw new KeyError(`Entry ${index + 1} of ageRecipients is not an age public key`, {
      hint: "Copy it again from `age-keygen -y FILE`. SSH keys and plugins cannot be used.",
    });
  });
}

/** The library makes a header only as part of a file, so this takes an empty file's. */
async function newHeader(recipients: (Recipient | string)[]): Promise<{ header: Uint8Array; fileKey: Uint8Array }> {
  const encrypter = new Encrypter();
  let fileKey: Uint8Array | undefined;
  for (const recipient of recipients) encrypter.addRecipient(recipient);
  encrypter.addRecipient({
    wrapFileKey(key): Stanza[] {
      fileKey = key.slice();
      return [];
    },
  });
  const empty = await encrypter.encrypt(new Uint8Array());
  if (!fileKey) throw new Error("age-encryption made no file key");
  return { header: empty.subarray(0, -EMPTY_PAYLOAD_BYTES), fileKey };
}

const MAX_FILE_BYTES = 100_000;
const KEYGEN_HINT = "Name a file that `age-keygen -o FILE` has written.";

const COMMON_MISTAKES: [RegExp, why: string, hint: string][] = [
  [/^age1/i, "is a public key", "Put it in ageRecipients. This file is for the keys that begin AGE-SECRET-KEY-."],
  [/^AGE-PLUGIN-/i, "is a plugin's identity, which coldthread cannot use", KEYGEN_HINT],
  [/^-----BEGIN AGE/, "begins a file that needs a passphrase", "Decrypt it with `age -d` first."],
  [/^(-----BEGIN|ssh-)/, "is an SSH or PEM key, which coldthread cannot use", KEYGEN_HINT],
  [/^AGE-SECRET-KEY-/i, "is a key that was mistyped or cut short", "Copy it again, alone on its line."],
];

/** No message quotes the file, since any part of it may be a secret. */
export async function readIdentityFile(path: string): Promise<KeyPair[]> {
  if (/AGE-SECRET-KEY-/i.test(path)) {
    throw new KeyError("A secret key is set in place of the path of an identity file", { hint: KEYGEN_HINT });
  }
  const name = spelledOut(path);
  const pairs: KeyPair[] = [];
  for (const [index, written] of readIdentityText(path, name).split("\n").entries()) {
    const line = written.trim();
    // age-keygen prints the second kind, and `2>&1` puts it in the file.
    if (line === "" || line.startsWith("#") || /^Public key: age1\w+$/.test(line)) continue;
    const identity = line.toUpperCase();
    const recipient = await identityToRecipient(identity).catch(() => {
      const [, why = "is not an age key", hint = KEYGEN_HINT] =
        COMMON_MISTAKES.find(([start]) => start.test(line)) ?? [];
      throw new KeyError(`${name}:${index + 1}: the line ${why}`, { hint });
    });
    pairs.push({ identity, recipient });
  }
  if (pairs.length === 0) throw new KeyError(`${name} holds no age key`, { hint: KEYGEN_HINT });
  return pairs;
}

function readIdentityText(path: string, name: string): string {
  try {
    const bytes = readStart(path, `the age identity file ${name}`, MAX_FILE_BYTES + 1);
    if (bytes.length > MAX_FILE_BYTES) throw tooLarge(name, MAX_FILE_BYTES, KEYGEN_HINT);
    if (bytes.toString("latin1", 0, 19) === "age-encryption.org/") {
      throw new UsageError(`${name} is itself encrypted`, { hint: "Decrypt it with `age -d` first." });
    }
    return decodeText(bytes, name);
  } catch (error) {
    throw error instanceof UsageError ? new KeyError(error.message, { hint: error.hint }) : error;
  }
}

// age's X25519 stanza, on keys that are imported once. The library imports them at each use, which costs more than
// all the rest of archiving a small thread.
const CIPHER = "chacha20-poly1305";
const ZERO_NONCE = Buffer.alloc(12);
const TAG = { authTagLength: 16 };
const PKCS8_PREFIX = Buffer.from("302e020100300506032b656e04220420", "hex");
const BASE_POINT = publicKeyOf(Buffer.alloc(32).fill(9, 0, 1));

function publicKeyOf(bytes: Uint8Array): KeyObject {
  return createPublicKey({
    format: "jwk",
    key: { kty: "OKP", crv: "X25519", x: Buffer.from(bytes).toString("base64url") },
  });
}

function wrappingKey(secret: Buffer, share: Uint8Array, recipient: Uint8Array): Buffer {
  return Buffer.from(hkdfSync("sha256", secret, Buffer.concat([share, recipient]), "age-encryption.org/v1/X25519", 32));
}

/**
 * An X25519 recipient with its key imported. Other kinds are returned as text, for the library. `text` has been
 * checked.
 */
export function recipientOf(text: string): Recipient | string {
  if (text.lastIndexOf("1") !== "age".length) return text;
  const recipient = bech32.decodeToBytes(text).bytes;
  const publicKey = publicKeyOf(recipient);
  return {
    wrapFileKey(fileKey) {
      const { privateKey } = generateKeyPairSync("x25519");
      const share = diffieHellman({ privateKey, publicKey: BASE_POINT });
      const key = wrappingKey(diffieHellman({ privateKey, publicKey }), share, recipient);
      const cipher = createCipheriv(CIPHER, key, ZERO_NONCE, TAG);
      const body = Buffer.concat([cipher.update(fileKey), cipher.final(), cipher.getAuthTag()]);
      return [new Stanza(["X25519", base64nopad.encode(share)], body)];
    },
  };
}

/** An X25519 identity with its key imported. Other kinds are returned as text, for the library. */
export function identityOf(text: string): Identity | string {
  if (!text.startsWith("AGE-SECRET-KEY-1")) return text;
  const pkcs8 = Buffer.concat([PKCS8_PREFIX, bech32.decodeToBytes(text).bytes]);
  const privateKey = createPrivateKey({ format: "der", type: "pkcs8", key: pkcs8 });
  const recipient = diffieHellman({ privateKey, publicKey: BASE_POINT });
  return {
    unwrapFileKey(stanzas) {
      for (const { args, body } of stanzas) {
        if (args[0] !== "X25519") continue;
        const share = base64nopad.decode(args[1] ?? "");
        if (args.length !== 2 || share.length !== 32 || body.length !== 32) throw new Error("invalid X25519 stanza");
        const key = wrappingKey(diffieHellman({ privateKey, publicKey: publicKeyOf(share) }), share, recipient);
        const decipher = createDecipheriv(CIPHER, key, ZERO_NONCE, TAG).setAuthTag(body.subarray(16));
        try {
          return Buffer.concat([decipher.update(body.subarray(0, 16)), decipher.final()]);
        } catch {
          // The tag does not match, so this stanza is for another recipient.
        }
      }
      return null;
    },
  };
}
