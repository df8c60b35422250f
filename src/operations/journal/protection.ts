import { z } from "zod";
import { hasEncryptedArchives } from "../../catalog/archives.js";
import { lastPolicy } from "../../catalog/journal.js";
import { lastCopy } from "../../catalog/journal-copies.js";
import { DamagedError, KeyError, NotReadyError, UsageError } from "../../errors.js";
import { THREADS_PREFIX } from "../../store/object-names.js";
import type { Lock } from "../../store/store.js";
import type { Context } from "../context.js";
import { getSealed } from "../storage/sealed-objects.js";
import { copyKey } from "./names.js";
import { MAX_COPY_BYTES } from "./objects.js";

// Any process may copy anyone's entries, and its settings may lack the deployment's key or lock.

const lockRules = z.object({
  retention: z.object({ objectLock: z.enum(["governance", "compliance"]), keep: z.number() }),
  policy: z.object({ rules: z.array(z.object({ keep: z.number().optional() })) }),
});

/** Throws if this process would add plain text to an encrypted store, or use a key that the others may not have. */
export async function requireJournalKey(context: Context): Promise<void> {
  const { db, settings } = context;
  const newest = await lastCopy(db, "stored");
  const opened =
    newest &&
    (await getSealed(context, copyKey(newest), MAX_COPY_BYTES).catch((error: unknown) => {
      if (!(error instanceof DamagedError || error instanceof NotReadyError)) throw error;
    }));
  if (settings.ageIdentityFile || settings.ageOldIdentityFile) return;
  // A rebuild with no key cannot bring encrypted archives into the catalog.
  if (!(await hasEncryptedArchives(db)) && (opened || !(await storeHasEncryptedArchives(context)))) return;
  throw new KeyError("The store is encrypted, and a process with no key may not copy the journal there", {
    hint: "Set COLDTHREAD_AGE_IDENTITY_FILE.",
  });
}

async function storeHasEncryptedArchives(context: Context): Promise<boolean> {
  for await (const { key } of (await context.store()).list(THREADS_PREFIX)) if (key.endsWith(".age")) return true;
  return false;
}

/** Has `write` lock a copy as this process's settings ask, or else as the last sweep's did. */
export async function withCopyLock(context: Context, write: (lock?: Lock) => Promise<void>): Promise<void> {
  const own = lockFor(context.settings);
  const lock = own ?? lockFor(await lastPolicy(context.db));
  await write(lock).catch((error: unknown) => {
    // The store may have moved since that sweep, or this process may lack the permission.
    if (own || !lock || !(error instanceof UsageError)) throw error;
    context.log.warn({ error: error.message }, "A copy of the journal is written without its Object Lock");
    return write();
  });
}

/** A copy stays as long as any archive that is made now must. */
function lockFor(rules: unknown): Lock | undefined {
  const { data } = lockRules.safeParse(rules);
  if (!data) return undefined;
  const keep = Math.max(data.retention.keep, ...data.policy.rules.map((rule) => rule.keep ?? 0));
  return { mode: data.retention.objectLock, until: new Date(Date.now() + keep) };
}
