import { KeyError } from "../../errors.js";
import type { Settings } from "../../settings/settings.js";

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

async function noKey(): Promise<never> {
  throw new KeyError("it is encrypted, and no key is set", {
    hint: "Set COLDTHREAD_AGE_IDENTITY_FILE to the file that holds its age key.",
  });
}

export const NO_KEYS: Keyring = { recipients: [], newHeader: noKey, openHeader: noKey, openWithCurrent: noKey };

const loaded = new WeakMap<KeySettings, Promise<Keyring>>();

/** Reads the identity files once for these settings, since they may be pipes. A failure is tried again. */
export async function keyringOf(settings: KeySettings): Promise<Keyring> {
  if (!settings.ageIdentityFile && !settings.ageOldIdentityFile && !settings.ageRecipients?.length) return NO_KEYS;
  let keyring = loaded.get(settings);
  if (!keyring) {
    // The library is slow to load, so only those who use it pay for it.
    keyring = import("./load-keys.js").then(({ loadKeys }) => loadKeys(settings));
    loaded.set(settings, keyring);
    keyring.catch(() => loaded.delete(settings));
  }
  return keyring;
}

/** Reads no key until it meets an age header, so that trouble with keys keeps nobody from a plain archive. */
export function openerOf(settings: KeySettings): OpenHeader {
  return async (header) => (await keyringOf(settings)).openHeader(header);
}
