import { randomBytes } from "node:crypto";
import { hasEncryptedArchives } from "../../catalog/archives.js";
import { isRebuilding, readBinding, recordClaims, unknownClaims } from "../../catalog/binding.js";
import { catalogVersion } from "../../catalog/migrate.js";
import type { Sql } from "../../db/sql.js";
import { KeyError, RefusedError, UsageError } from "../../errors.js";
import { markerBytes, readMarker, type StoreIdentity } from "../../store/marker.js";
import { CLAIMS_PREFIX, THREADS_PREFIX } from "../../store/object-names.js";
import { putBytes } from "../../store/small-objects.js";
import type { Store } from "../../store/store.js";
import type { Context } from "../context.js";
import { storeIsAhead } from "../journal/ahead.js";

const TAKE_OVER =
  "If this database is now the real one, run `coldthread rebuild`; otherwise give it a store of its own.";

export function unmarkedStore(store: Store): UsageError {
  return new UsageError(`${store.url} is not the store that holds this catalog's archives: it has no coldthread.json`, {
    hint: "Check COLDTHREAD_STORE. If only that file was lost, run `coldthread rebuild`.",
  });
}

/** Throws unless the store's marker is the one that this catalog made. */
export async function requireOwnMarker({ db }: { db: Sql }, store: Store, marker: StoreIdentity | null): Promise<void> {
  if (!marker) throw unmarkedStore(store);
  const binding = (await catalogVersion(db)) > 0 ? await readBinding(db) : null;
  if (binding?.id !== marker.id) throw new RefusedError(`${store.url} belongs to another catalog`, { hint: TAKE_OVER });
}

/**
 * Throws unless this process may change the store. A copy of the database has the same catalog, so it is told by
 * its own identity, or else by a claim that the original has made since.
 */
export async function requireOwnership({ db, settings }: Context, store: Store): Promise<void> {
  if ((await readBinding(db))?.copied) {
    throw new RefusedError(`This database is a copy of the one that owns ${store.url}`, { hint: TAKE_OVER });
  }
  if ((await unknownClaims(db, await listClaims(store))).length > 0) {
    const message = `Another database has used ${store.url} since this one did, so this one is a copy or an old backup`;
    throw new RefusedError(message, { hint: TAKE_OVER });
  }
  await refuseIfRebuilding(db);
  if (await storeIsAhead(db, store)) {
    throw new RefusedError(
      `The journal in ${store.url} has entries that this database lacks, perhaps holds or erasures`,
      {
        hint: "If the database was restored from a backup, run `coldthread rebuild`. If not, run `coldthread journal verify`.",
      },
    );
  }
  if (!settings.ageIdentityFile && !settings.ageOldIdentityFile && (await hasEncryptedArchives(db))) {
    throw new KeyError(`${store.url} holds encrypted archives, and a process with no key may not write there`, {
      hint: "Set COLDTHREAD_AGE_IDENTITY_FILE. To stop encrypting, name that file in COLDTHREAD_AGE_OLD_IDENTITY_FILE instead.",
    });
  }
}

export async function refuseIfRebuilding(sql: Sql): Promise<void> {
  if (!(await isRebuilding(sql))) return;
  throw new RefusedError("The catalog is being rebuilt, and does not know every archive yet", {
    hint: "Wait for `coldthread rebuild` to finish, or run it again if it has stopped.",
  });
}

/** Leaves a mark in the store that no earlier copy of this database knows. It is a spare copy of the marker too. */
export async function stakeClaim({ db }: Context, store: Store): Promise<void> {
  const earlier = await listClaims(store);
  const token = randomBytes(16).toString("hex");
  await recordClaims(db, [token]);
  const binding = await readBinding(db);
  await putBytes(store, CLAIMS_PREFIX + token, binding ? markerBytes(binding) : Buffer.alloc(0));
  const foreign = new Set(await unknownClaims(db, earlier));
  // Old claims are only clutter, and a locked bucket may refuse to let them go.
  await Promise.allSettled(earlier.filter((old) => !foreign.has(old)).map((old) => store.remove(CLAIMS_PREFIX + old)));
}

export async function listClaims(store: Store): Promise<string[]> {
  const tokens: string[] = [];
  for await (const { key } of store.list(CLAIMS_PREFIX)) tokens.push(key.slice(CLAIMS_PREFIX.length));
  return tokens.filter((token) => /^[0-9a-f]{32}$/.test(token));
}

/** As the catalog has it. */
export async function storeIdentity({ db }: Context): Promise<StoreIdentity> {
  const binding = await readBinding(db);
  if (!binding) throw new UsageError("The catalog has no store yet", { hint: "Run `coldthread init`." });
  return binding;
}

export async function refuseStrayArchives(store: Store): Promise<void> {
  for await (const _ of store.list(THREADS_PREFIX)) {
    if (await readMarker(store)) return;
    throw new RefusedError(`${store.url} already has objects under ${THREADS_PREFIX} but no coldthread.json`, {
      hint: "Run `coldthread rebuild` if they are archives, or choose an empty prefix.",
    });
  }
}
