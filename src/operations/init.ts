import { dropClaims, hasClaims, readBinding, usesStore, writeBinding } from "../catalog/binding.js";
import { forgetCopies } from "../catalog/journal-copies.js";
import { addLabelKeys } from "../catalog/labels.js";
import { takeSetupLock } from "../catalog/locks.js";
import { CATALOG_VERSION, catalogVersion, migrate } from "../catalog/migrate.js";
import { grantToWriters } from "../catalog/savers.js";
import { UsageError } from "../errors.js";
import { labelKeys } from "../policy/labels.js";
import { newIdentity, readMarker, writeMarker } from "../store/marker.js";
import type { Store } from "../store/store.js";
import type { Context } from "./context.js";
import {
  refuseStrayArchives,
  requireOwnership,
  requireOwnMarker,
  stakeClaim,
  storeIdentity,
  unmarkedStore,
} from "./storage/ownership.js";

export interface InitReport {
  catalogVersion: number;
  migrationsApplied: number;
  store: string;
  storeId: string;
}

/** Creates or upgrades the catalog, marks the store, and makes sure that the two belong together. Safe to repeat. */
export async function init(context: Context): Promise<InitReport> {
  const store = await context.store();
  // The store is asked first, so that a wrong bucket or key changes nothing in the database.
  const marker = await readMarker(store);
  if (marker) await requireOwnMarker(context, store, marker);
  else if ((await catalogVersion(context.db)) === 0) await refuseStrayArchives(store);
  const migrationsApplied = await migrate(context.db);
  if (!marker) await markStore(context, store);
  await requireOwnership(context, store);
  await stakeClaim(context, store);
  await admitSavers(context);
  const { id } = await storeIdentity(context);
  return { catalogVersion: CATALOG_VERSION, migrationsApplied, store: store.url, storeId: id };
}

/** Lets the application's roles call the catalog, and tells their wrappers which labels to record. Needs no store. */
export async function admitSavers({ db, settings }: Context): Promise<void> {
  await grantToWriters(db);
  await addLabelKeys(db, labelKeys(settings));
}

/** For operations that need a catalog and would not start one. Upgrades an old one. */
export async function requireCatalog({ db }: Context): Promise<void> {
  const version = await catalogVersion(db);
  if (version === 0) {
    throw new UsageError(`${db.server} has no coldthread catalog`, {
      hint: "Run `coldthread init`, or `coldthread rebuild` if the store already holds archives.",
    });
  }
  if (version < CATALOG_VERSION) await migrate(db);
}

/** The catalog learns the identity before the store does, so a crash in between is finished by the next run. */
async function markStore(context: Context, store: Store): Promise<void> {
  const identity = await context.db.transaction(
    async (tx) => {
      await takeSetupLock(tx);
      const used = await usesStore(tx);
      const claimed = await hasClaims(tx);
      // Read after those two: if another process caused either, its marker is there by now.
      if (await readMarker(store)) return null;
      if (used) throw unmarkedStore(store);
      await refuseStrayArchives(store);
      const binding = await readBinding(tx);
      if (binding && !binding.copied && !claimed) return binding;
      const fresh = newIdentity();
      await dropClaims(tx);
      await forgetCopies(tx);
      await writeBinding(tx, fresh);
      return fresh;
    },
    { lockTimeout: 0 },
  );
  if (identity) await writeMarker(store, identity);
  await requireOwnMarker(context, store, await readMarker(store));
}
