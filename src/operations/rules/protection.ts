import { keyringOf } from "../../archive/age/keyring.js";
import { usesStore } from "../../catalog/binding.js";
import { CATALOG_VERSION, catalogVersion } from "../../catalog/migrate.js";
import { KeyError } from "../../errors.js";
import { requireObjectLock } from "../../store/lock-probe.js";
import type { Context } from "../context.js";
import { refuseIfCopy } from "../storage/ownership.js";
import { type Rules, rulesOf } from "./judge.js";

const WEAKEST_FIRST = ["off", "governance", "compliance"];

/**
 * Whoever asks for protection must not get archives without it. Throws unless this process can give what its own
 * settings and the job's rules ask for, and returns the rules with the stricter of the two.
 */
export async function requireProtection(context: Context, asked: Rules = rulesOf(context.settings)): Promise<Rules> {
  const encrypted = (await keyringOf(context.settings)).recipients.length > 0;
  if (asked.encrypted && !encrypted) {
    throw new KeyError("The job asks for encrypted archives, and this process has no key", {
      hint: "Give every worker the same COLDTHREAD_AGE_IDENTITY_FILE.",
    });
  }
  const [theirs, ours] = [asked.retention.objectLock, context.settings.retention.objectLock];
  const objectLock = WEAKEST_FIRST.indexOf(theirs) > WEAKEST_FIRST.indexOf(ours) ? theirs : ours;
  if (objectLock !== "off") {
    // The probe leaves a locked object in the store.
    if ((await catalogVersion(context.db)) === CATALOG_VERSION && (await usesStore(context.db)))
      await refuseIfCopy(context);
    await requireObjectLock(await context.store(), objectLock, context.log);
  }
  return { ...asked, encrypted, retention: { ...asked.retention, objectLock } };
}
