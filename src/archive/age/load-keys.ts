import { Decrypter, Encrypter, type Recipient, type Stanza } from "age-encryption";
import { KeyError } from "../../errors.js";
import { spelledOut } from "../../settings/wording.js";
import { damaged } from "../faults.js";
import { type KeyPair, readIdentityFile } from "./identity-file.js";
import type { Keyring, KeySettings, OpenHeader } from "./keyring.js";
import { identityOf, recipientOf } from "./x25519.js";

/** Keeps a header of post-quantum recipients, 1.6 KB each, under `MAX_AGE_HEADER_BYTES`. */
const MAX_RECIPIENTS = 20;
/** What follows the header of an empty file: the nonce, and one tag. */
const EMPTY_PAYLOAD_BYTES = 32;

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
  const wrappers = recipients.map(recipientOf);
  return {
    recipients,
    newHeader: () => newHeader(wrappers),
    openHeader: opener([...current, ...old], files),
    openWithCurrent: opener(current, "the current identity file"),
  };
}

function opener(keys: KeyPair[], source: string): OpenHeader {
  const decrypter = new Decrypter();
  for (const { identity } of keys) decrypter.addIdentity(identityOf(identity));
  // Asked last, so only when no key fits.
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
