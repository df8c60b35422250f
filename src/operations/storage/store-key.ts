import { decrypted } from "../../archive/age/decrypt.js";
import { type Keyring, keyringOf } from "../../archive/age/keyring.js";
import { hasEncryptedArchives, sampleEncryptedArchives } from "../../catalog/archives.js";
import { lastCopy } from "../../catalog/journal-copies.js";
import { asBuffer } from "../../db/copy-format.js";
import { DamagedError, KeyError, NotReadyError } from "../../errors.js";
import type { ObjectRef, Store } from "../../store/store.js";
import type { Context } from "../context.js";
import { copyKey } from "../journal/names.js";

/** The keyrings that have opened something in their store. Each belongs to one set of settings. */
const proven = new WeakSet<Keyring>();

/**
 * Throws if this process would write plain text to an encrypted store, or encrypt to a key that may exist nowhere else:
 * one of its keys, current or old, must open something that the store has.
 */
export async function requireStoreKey({ db, settings }: Context, store: Store): Promise<void> {
  if (!settings.ageIdentityFile && !settings.ageOldIdentityFile) {
    if (!(await hasEncryptedArchives(db))) return;
    throw new KeyError(`${store.url} holds encrypted archives, and a process with no key may not write there`, {
      hint: "Set COLDTHREAD_AGE_IDENTITY_FILE. To stop encrypting, name that file in COLDTHREAD_AGE_OLD_IDENTITY_FILE instead.",
    });
  }
  const keyring = await keyringOf(settings);
  if (proven.has(keyring)) return;
  const copy = await lastCopy(db, "stored");
  const verdicts = new Map<Verdict, ObjectRef>();
  const opens = async (objects: ObjectRef[]): Promise<boolean> => {
    for (const object of objects)
      if (verdicts.set(await tryKeys(store, object, keyring), object).has("opens")) return true;
    return false;
  };
  if ((await opens(copy ? [{ key: copyKey(copy) }] : [])) || (await opens(await sampleEncryptedArchives(db)))) {
    proven.add(keyring);
    return;
  }
  if (verdicts.has("other key")) {
    throw new KeyError(`No key of this process opens what is encrypted in ${store.url}, so it may not write there`, {
      hint: "Check COLDTHREAD_AGE_IDENTITY_FILE. To change keys, name the previous one in COLDTHREAD_AGE_OLD_IDENTITY_FILE.",
    });
  }
  const cold = verdicts.get("cold");
  if (!cold) return;
  await store.thaw(cold);
  throw new NotReadyError(`The key cannot be checked while all of ${store.url} is cold, so a thaw has begun`, {
    hint: "Run this again in some hours.",
  });
}

/** `nothing`: the object is plain, missing or damaged. */
type Verdict = "opens" | "other key" | "cold" | "nothing";

/** Reads no further than the first chunk. */
async function tryKeys(store: Store, object: ObjectRef, keyring: Keyring): Promise<Verdict> {
  let verdict: Verdict = "nothing";
  const stored = chunksOf(store, object);
  try {
    await decrypted(stored, async (header) => {
      const fileKey = await keyring.openHeader(header);
      verdict = "opens";
      return fileKey;
    }).next();
  } catch (error) {
    if (error instanceof KeyError) return "other key";
    if (error instanceof NotReadyError) return "cold";
    if (!(error instanceof DamagedError)) throw error;
  } finally {
    await stored.return();
  }
  return verdict;
}

async function* chunksOf(store: Store, object: ObjectRef): AsyncGenerator<Buffer, void> {
  for await (const chunk of (await store.download(object))?.body ?? []) yield asBuffer(chunk);
}
