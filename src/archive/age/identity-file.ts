import { identityToRecipient } from "age-encryption";
import { KeyError, UsageError } from "../../errors.js";
import { readStart } from "../../settings/file.js";
import { decodeText, tooLarge } from "../../settings/text-file.js";
import { spelledOut } from "../../settings/wording.js";

const MAX_FILE_BYTES = 100_000;
const MAKE_ONE = "Name a file that `age-keygen -o FILE` has written.";

const MISTAKES: [RegExp, why: string, hint: string][] = [
  [/^age1/i, "is a public key", "Put it in ageRecipients. This file is for the keys that begin AGE-SECRET-KEY-."],
  [/^AGE-PLUGIN-/i, "is a plugin's identity, which coldthread cannot use", MAKE_ONE],
  [/^-----BEGIN AGE/, "begins a file that needs a passphrase", "Decrypt it with `age -d` first."],
  [/^(-----BEGIN|ssh-)/, "is an SSH or PEM key, which coldthread cannot use", MAKE_ONE],
  [/^AGE-SECRET-KEY-/i, "is a key that was mistyped or cut short", "Copy it again, alone on its line."],
];

export interface KeyPair {
  identity: string;
  recipient: string;
}

/** No message quotes the file, since any part of it may be a secret. */
export async function readIdentityFile(path: string): Promise<KeyPair[]> {
  if (/AGE-SECRET-KEY-/i.test(path)) {
    throw new KeyError("A secret key is set in place of the path of an identity file", { hint: MAKE_ONE });
  }
  const name = spelledOut(path);
  const pairs: KeyPair[] = [];
  for (const [index, written] of readText(path, name).split("\n").entries()) {
    const line = written.trim();
    // age-keygen prints the second kind, and `2>&1` puts it in the file.
    if (line === "" || line.startsWith("#") || /^Public key: age1\w+$/.test(line)) continue;
    const identity = line.toUpperCase();
    const recipient = await identityToRecipient(identity).catch(() => {
      const [, why = "is not an age key", hint = MAKE_ONE] = MISTAKES.find(([start]) => start.test(line)) ?? [];
      throw new KeyError(`${name}:${index + 1}: the line ${why}`, { hint });
    });
    pairs.push({ identity, recipient });
  }
  if (pairs.length === 0) throw new KeyError(`${name} holds no age key`, { hint: MAKE_ONE });
  return pairs;
}

function readText(path: string, name: string): string {
  try {
    const bytes = readStart(path, `the age identity file ${name}`, MAX_FILE_BYTES + 1);
    if (bytes.length > MAX_FILE_BYTES) throw tooLarge(name, MAX_FILE_BYTES, MAKE_ONE);
    if (bytes.toString("latin1", 0, 19) === "age-encryption.org/") {
      throw new UsageError(`${name} is itself encrypted`, { hint: "Decrypt it with `age -d` first." });
    }
    return decodeText(bytes, name);
  } catch (error) {
    throw error instanceof UsageError ? new KeyError(error.message, { hint: error.hint }) : error;
  }
}
