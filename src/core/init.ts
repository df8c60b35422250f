// Sets up the catalog and the store, for `init` and for the first operation that needs them.

import { randomBytes } from "node:crypto";
import { RefusedError, toProblem, UsageError } from "../base/errors.js";
import {
  dropAddresses,
  dropClaims,
  dropUnusedAddresses,
  hasClaims,
  readStoreIdentity,
  recogniseServer,
  recordServer,
  usesStore,
  writeStoreIdentity,
} from "../catalog/control.js";
import { resetJournalCopies } from "../catalog/journal-copies.js";
import { addLabelKeys } from "../catalog/labels.js";
import { takeSetupLock } from "../catalog/locks.js";
import { CATALOG_VERSION, catalogVersion, grantToWriters, migrate } from "../catalog/migrate.js";
import { labelKeys } from "../policy/labels.js";
import { newIdentity, readMarker, writeMarker } from "../store/layout.js";
import type { Store } from "../store/store.js";
import { putBytes } from "../store/store.js";
import type { Context } from "./context.js";
import {
  refuseIfClone,
  refuseStrayArchives,
  requireOwnership,
  requireOwnMarker,
  requireStoreIdentity,
  unmarkedStore,
  writeClaim,
} from "./ownership.js";

export interface InitReport {
  catalogVersion: number;
  migrationsApplied: number;
  store: string;
  storeId: string;
}

/**
 * Creates or upgrades the catalog, marks the store, and makes sure that the two belong together. Safe to repeat. Only
 * this can move a catalog that has nothing in its store yet to another store.
 */
export function init(context: Context): Promise<InitReport> {
  return setUp(context, { mayChangeStore: true, sweeps: false });
}

/**
 * What every operation that changes the store begins with. A sweep sets `sweeps`, which records the address by which it
 * reaches Postgres as the deployment's own.
 */
export async function claimStore(context: Context, { sweeps = false } = {}): Promise<void> {
  await setUp(context, { mayChangeStore: false, sweeps });
}

async function setUp(
  context: Context,
  { mayChangeStore, sweeps }: { mayChangeStore: boolean; sweeps: boolean },
): Promise<InitReport> {
  const { db } = context;
  const store = await context.store();
  // The store is asked first, so that a wrong bucket or key changes nothing in the database.
  const marker = await readMarker(store);
  if (marker) await requireOwnMarker(context, store, marker);
  else if ((await catalogVersion(db)) === 0) {
    await refuseStrayArchives(store);
    await requireWritable(context, store);
  }
  const migrationsApplied = await migrate(db);
  if (!marker) await markStore(context, store, mayChangeStore);
  await requireOwnership(context, store, { sweeps });
  await writeClaim(context, store);
  if (sweeps) await dropUnusedAddresses(db);
  await prepareCatalogForWrappers(context);
  const { id } = await requireStoreIdentity(context);
  return { catalogVersion: CATALOG_VERSION, migrationsApplied, store: store.url, storeId: id };
}

/**
 * For a service that could not claim the store. If the catalog has never had a store, its address is more likely wrong
 * than down, so `failure` is thrown.
 */
export async function startWithoutStore(context: Context, failure: unknown): Promise<void> {
  const { retryable, message } = toProblem(failure);
  if (!retryable || (await catalogVersion(context.db)) === 0) throw failure;
  await requireCatalog(context);
  if (!(await readStoreIdentity(context.db))) throw failure;
  // A clone of the database would share its original's queue in Redis.
  await refuseIfClone(context);
  await prepareCatalogForWrappers(context);
  context.log.warn({ error: message }, "Starting without the store. What needs it fails or waits until it is back");
}

/** Lets the application's roles call the catalog, and tells their wrappers which labels to record. Needs no store. */
export async function prepareCatalogForWrappers({ db, settings }: Context): Promise<void> {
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

/** An empty catalog would tell the wrappers that every thread is new, so none is made for a store that cannot be marked. */
export async function requireWritable({ log }: Context, store: Store): Promise<void> {
  const key = `write-probe-${randomBytes(8).toString("hex")}`;
  await putBytes(store, key, Buffer.alloc(0));
  await store.remove(key).catch((error: unknown) => {
    // A bucket that locks every new object refuses.
    if (!(error instanceof RefusedError))
      log.warn({ key, error: toProblem(error).message }, "An empty test object stays in the store");
  });
}

/** The catalog learns the identity before the store does, so a crash in between is finished by the next run. */
async function markStore(context: Context, store: Store, mayChangeStore: boolean): Promise<void> {
  const { route } = context.db;
  const identity = await context.db.transaction(
    async (tx) => {
      await takeSetupLock(tx);
      const used = await usesStore(tx);
      const claimed = await hasClaims(tx);
      // The marker is read last: a process that has used or claimed the store has written its marker before that.
      if (await readMarker(store)) return null;
      if (used) throw unmarkedStore(store);
      await refuseStrayArchives(store);
      // A mount point whose disk is missing looks just like a new store.
      if (claimed && !mayChangeStore) {
        throw new UsageError(`${store.url} is not the store that this catalog was set up with`, {
          hint: "Check COLDTHREAD_STORE, and that its disk is mounted. To change to this one, run `coldthread init`.",
        });
      }
      const [knownIdentity, server] = [await readStoreIdentity(tx), await recogniseServer(tx, route)];
      if (knownIdentity && server.recognised && !claimed) return knownIdentity;
      if (claimed) await requireWritable(context, store);
      const fresh = newIdentity();
      await dropClaims(tx);
      await resetJournalCopies(tx);
      await writeStoreIdentity(tx, fresh);
      await dropAddresses(tx);
      await recordServer(tx, route, server);
      return fresh;
    },
    { lockTimeout: 0 },
  );
  if (identity) await writeMarker(store, identity);
  await requireOwnMarker(context, store, await readMarker(store));
}
