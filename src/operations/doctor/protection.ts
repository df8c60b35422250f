import { keyringOf } from "../../archive/age/keyring.js";
import { ARCHIVE_FIELDS, type ArchiveRecord, ENCRYPTED } from "../../catalog/archives.js";
import { countOwedLocks } from "../../catalog/intents.js";
import { KeyError } from "../../errors.js";
import type { Settings } from "../../settings/settings.js";
import { requireObjectLock } from "../../store/lock-probe.js";
import type { Store } from "../../store/store.js";
import { counted } from "../../text.js";
import type { Context } from "../context.js";
import { readWithoutMarking } from "../reading/read-pinned.js";
import { type Finding, failureFrom, ok, warning } from "./check.js";

export async function checkKeys(settings: Settings): Promise<Finding[]> {
  const { recipients } = await keyringOf(settings);
  if (recipients.length === 0) return [];
  if (recipients.length > 1) return [ok(`New archives are encrypted to ${recipients.length} keys`)];
  const hint = "Add to ageRecipients a public key whose secret half is kept elsewhere.";
  return [warning("New archives are encrypted to one key, and are lost if it is", hint)];
}

/** Tries the oldest and the newest encrypted archive, since a lost key most likely belongs to one of them. */
export async function checkEncryptedArchives(context: Context): Promise<Finding[]> {
  const { db, settings } = context;
  const first = (order: string): string =>
    `(select ${ARCHIVE_FIELDS} from coldthread.archives a where ${ENCRYPTED} order by archived_at ${order} limit 1)`;
  const ends = await db.query<ArchiveRecord>(`${first("asc")} union ${first("desc")}`);
  const findings: Finding[] = [];
  for (const archive of ends) findings.push(...(await keyTrouble(context, archive)));
  if (ends.length > 0 && !settings.ageIdentityFile && findings.length === 0) {
    const hint = "Set COLDTHREAD_AGE_IDENTITY_FILE, unless that is intended.";
    findings.push(warning("Earlier archives are encrypted, but new ones will not be", hint));
  }
  if (!settings.ageIdentityFile) return findings;
  const [row] = await db.query<{ plain: number }>(
    `select count(*)::float8 as plain from coldthread.archives where not ${ENCRYPTED}`,
  );
  if (row?.plain) {
    const hint = "They stay so until they expire or are erased; see docs/encryption.md.";
    findings.push(warning(`The store still holds ${counted(row.plain, "archive")} in plain text`, hint));
  }
  return findings;
}

/** Reads no further than the archive's header. Damage and cold storage are for other checks. */
async function keyTrouble(context: Context, archive: ArchiveRecord): Promise<Finding[]> {
  const stop = (): Promise<void> => Promise.reject(new Error("It opened"));
  const error = await readWithoutMarking(context, archive, { header: stop }).catch((cause: unknown) => cause);
  return error instanceof KeyError ? [failureFrom(error)] : [];
}

export async function checkObjectLock({ retention }: Settings, store: Store): Promise<Finding[]> {
  if (retention.objectLock === "off") return [];
  await requireObjectLock(store, retention.objectLock);
  return [ok(`The store refused to delete an object that was locked in ${retention.objectLock} mode`)];
}

export async function checkOwedLocks({ db }: Context): Promise<Finding[]> {
  const owed = await countOwedLocks(db);
  if (owed === 0) return [];
  const message = `The lock on ${counted(owed, "archive")} has not yet been set for the whole retention`;
  return [warning(message, "Unless a sweep is running, run `coldthread archive`, which sets it.")];
}
