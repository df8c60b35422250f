// The doctor's checks of the store: access, ownership, encryption and Object Lock.
import { randomBytes } from "node:crypto";
import { DamagedError, KeyError, NotReadyError, RefusedError } from "../base/errors.js";
import { counted } from "../base/text.js";
import { ARCHIVE_FIELDS, type ArchiveRecord, IS_ENCRYPTED } from "../catalog/archives.js";
import { hasClaims, readStoreIdentity, usesStore } from "../catalog/control.js";
import { countPendingObjectLocks } from "../catalog/intents.js";
import { CATALOG_VERSION, catalogVersion } from "../catalog/migrate.js";
import type { Context } from "../core/context.js";
import { refuseStrayArchives, refuseUnlessOwner, requireOwnMarker, unmarkedStore } from "../core/ownership.js";
import { readWithoutMarking } from "../core/read-archive.js";
import { keyringOf } from "../format/age.js";
import type { Settings } from "../settings/settings.js";
import { readMarker } from "../store/layout.js";
import { requireObjectLock } from "../store/lock-probe.js";
import type { Store } from "../store/store.js";
import { getBytes, putBytes } from "../store/store.js";
import { type CheckResult, failure, failureFrom, ok, warning } from "./check.js";

const PROBE_BYTES = 1024;

/** Writes, reads, lists and deletes one object. */
export async function probeStore(store: Store): Promise<CheckResult[]> {
  const key = `doctor-probe-${randomBytes(8).toString("hex")}`;
  const bytes = randomBytes(PROBE_BYTES);
  const object = await putBytes(store, key, bytes);
  const readBack = async (): Promise<CheckResult | undefined> => {
    const hint = "Check the endpoint, and any proxy or cache in front of the store.";
    if (!(await getBytes(store, object, PROBE_BYTES))?.equals(bytes)) {
      return failure(`${store.url} did not give back the bytes that were written to it`, hint);
    }
    for await (const listed of store.list(key)) if (listed.key === key) return undefined;
    return failure(`${store.url} does not list an object that was written to it`, hint);
  };
  const results = [await readBack().catch(failureFrom), await removeProbe(store, key)].filter((found) => !!found);
  return results.length > 0 ? results : [ok(`Wrote, read, listed and deleted an object in ${store.url}`)];
}

async function removeProbe(store: Store, key: string): Promise<CheckResult | undefined> {
  try {
    await store.remove(key);
    if (!(await getBytes(store, { key }, PROBE_BYTES))) return undefined;
    return failure(`${key} is still in ${store.url} after it was deleted`, "Check any proxy or cache in front of it.");
  } catch (error) {
    const { message, hint } = failureFrom(error);
    // A bucket that locks every new object is a choice, and archiving works with it.
    return (error instanceof RefusedError ? warning : failure)(`${key} was left behind: ${message}`, hint ?? "");
  }
}

/** Refuses what `init` would refuse, without marking or claiming anything. */
export async function checkOwnership(context: Context, store: Store): Promise<CheckResult> {
  const { db } = context;
  const marker = await readMarker(store);
  if (marker) {
    await requireOwnMarker(context, store, marker);
    if ((await catalogVersion(db)) < CATALOG_VERSION)
      return ok("The store has this catalog's id. The rest is checked once the catalog has been upgraded");
    await refuseUnlessOwner(context, store);
    return ok("The store belongs to this catalog");
  }
  const hasCatalog = (await catalogVersion(db)) > 0;
  if (hasCatalog && (await usesStore(db))) throw unmarkedStore(store);
  await refuseStrayArchives(store);
  if (hasCatalog && (await readStoreIdentity(db)) && (await hasClaims(db))) {
    return warning(
      "The catalog was set up with another store, which holds none of its archives",
      "Check COLDTHREAD_STORE. If this store is the one you want, run `coldthread init`.",
    );
  }
  return ok("The store is unused; `coldthread init` or the first sweep will mark it");
}

export async function checkKeys(settings: Settings): Promise<CheckResult[]> {
  const { recipients } = await keyringOf(settings);
  if (recipients.length === 0) return [];
  if (recipients.length > 1) return [ok(`New archives are encrypted to ${recipients.length} keys`)];
  const hint = "Add to ageRecipients a public key whose secret half is kept elsewhere.";
  return [warning("New archives are encrypted to one key, and are lost if it is", hint)];
}

/** Tries the oldest and the newest encrypted archive, since a lost key most likely belongs to one of them. */
export async function checkEncryptedArchives(context: Context): Promise<CheckResult[]> {
  const { db, settings } = context;
  const first = (order: string): string =>
    `(select ${ARCHIVE_FIELDS} from coldthread.archives a where ${IS_ENCRYPTED} order by archived_at ${order} limit 1)`;
  const oldestAndNewest = await db.query<ArchiveRecord>(`${first("asc")} union ${first("desc")}`);
  const results: CheckResult[] = [];
  for (const archive of oldestAndNewest) results.push(...(await checkKeyOpens(context, archive)));
  if (oldestAndNewest.length > 0 && !settings.ageIdentityFile && results.length === 0) {
    const hint = "Set COLDTHREAD_AGE_IDENTITY_FILE, unless that is intended.";
    results.push(warning("Earlier archives are encrypted, but new ones will not be", hint));
  }
  if (!settings.ageIdentityFile) return results;
  const [row] = await db.query<{ plain: number }>(
    `select count(*)::float8 as plain from coldthread.archives where not ${IS_ENCRYPTED}`,
  );
  if (row?.plain) {
    const hint = "They stay so until they expire or are erased; see docs/database-and-storage.md.";
    results.push(warning(`The store still holds ${counted(row.plain, "archive")} in plain text`, hint));
  }
  return results;
}

/** Reads no further than the archive's header. */
async function checkKeyOpens(context: Context, archive: ArchiveRecord): Promise<CheckResult[]> {
  const opened = new Error("The archive opened");
  try {
    await readWithoutMarking(context, archive, { header: () => Promise.reject(opened) });
  } catch (error) {
    if (error instanceof KeyError) return [failureFrom(error)];
    // Damage is for `verify` to find, and a cold archive cannot be tried.
    if (!(error === opened || error instanceof DamagedError || error instanceof NotReadyError)) throw error;
  }
  return [];
}

export async function checkObjectLock({ retention }: Settings, store: Store): Promise<CheckResult[]> {
  if (retention.objectLock === "off") return [];
  await requireObjectLock(store, retention.objectLock);
  return [ok(`The store refused to delete an object that was locked in ${retention.objectLock} mode`)];
}

export async function checkPendingLocks({ db }: Context): Promise<CheckResult[]> {
  const pending = await countPendingObjectLocks(db);
  if (pending === 0) return [];
  const message = `The lock on ${counted(pending, "archive")} has not yet been set for the whole retention`;
  return [warning(message, "Unless a sweep is running, run `coldthread archive`, which sets it.")];
}
