import { dropAddresses, readServer, recordServer } from "../../catalog/addresses.js";
import {
  type RebuildState,
  readBinding,
  readRebuildState,
  setMayLackThreads,
  writeBinding,
  writeRebuildState,
} from "../../catalog/binding.js";
import { adoptClaims, knownClaims } from "../../catalog/claims.js";
import { appendJournal } from "../../catalog/journal.js";
import { takeGlobalLock, takeSetupLock } from "../../catalog/locks.js";
import { catalogVersion, migrate } from "../../catalog/migrate.js";
import { hasPins, readPins } from "../../catalog/pins.js";
import type { Sql } from "../../db/sql.js";
import { DamagedError, RefusedError, UsageError } from "../../errors.js";
import { hasOneSalt, readMarker, replacementIdentity, type StoreIdentity, writeMarker } from "../../store/marker.js";
import { CLAIMS_PREFIX, newForkId } from "../../store/object-names.js";
import type { Store } from "../../store/store.js";
import type { Context } from "../context.js";
import { requireWritable } from "../init.js";
import { compareWithStore, listClaims, stakeClaim } from "../storage/ownership.js";
import { storePages } from "./listing.js";

export interface TakeOver {
  identity: StoreIdentity;
  tookOver: boolean;
  saltLost: boolean;
  state: RebuildState;
}

/** Binds the catalog to the store, and stakes a claim that any former owner will find strange. */
export async function takeOver(context: Context, store: Store): Promise<TakeOver> {
  const { db, author } = context;
  const marker = await readMarker(store);
  const claims = await listClaims(store);
  const known = marker ?? (await spareMarker(store, claims));
  if (!known) await requireArchives(store);
  const related = await requireRelated(db, store, known);
  await requireWritable(store);
  await migrate(db);
  const { catalogBehind, storeBehind } = await compareWithStore(db, store);
  const { identity, tookOver, state } = await db.transaction(
    async (tx) => {
      await takeGlobalLock(tx);
      await takeSetupLock(tx);
      const binding = await readBinding(tx);
      // A replacement that is already in the catalog is from a run that ended before it could write the marker.
      const identity = known ?? (binding && (related || !hasOneSalt(binding)) ? binding : replacementIdentity());
      const bound = binding?.id === identity.id;
      const server = await readServer(tx, db.route);
      const strangeClaims = bound && (await knownClaims(tx, claims)).size < claims.length;
      const unfinished = await readRebuildState(tx);
      const state: RebuildState = {
        strangeClaims: strangeClaims || unfinished?.strangeClaims === true,
        // A database that has lost no commit cannot have made a claim that it does not know.
        fork: unfinished?.fork ?? (strangeClaims && server.continuous ? newForkId() : null),
      };
      if (!bound || !server.recognised) {
        await writeBinding(tx, identity);
        await dropAddresses(tx);
      }
      await recordServer(tx, db.route, server);
      await adoptClaims(tx, claims);
      const tookOver = !bound || !server.recognised || strangeClaims;
      if (tookOver || catalogBehind || storeBehind) await writeRebuildState(tx, state);
      if (!bound || catalogBehind) await setMayLackThreads(tx, true);
      if (tookOver) await appendJournal(tx, author, [{ action: "take over", details: { storeId: identity.id } }]);
      return { identity, tookOver, state };
    },
    { lockTimeout: 0 },
  );
  if (!marker) await writeMarker(store, identity);
  await stakeClaim(context, store);
  return { identity, tookOver, state, saltLost: !known && !related };
}

async function spareMarker(store: Store, claims: string[]): Promise<StoreIdentity | null> {
  for (const token of claims) {
    const identity = await readMarker(store, CLAIMS_PREFIX + token).catch((error: unknown) => {
      if (!(error instanceof DamagedError)) throw error;
    });
    if (identity) return identity;
  }
  return null;
}

async function requireArchives(store: Store): Promise<void> {
  for await (const { archives } of storePages(store)) if (archives.length > 0) return;
  throw new UsageError(`${store.url} has no archives and no coldthread.json, so there is nothing to rebuild from`, {
    hint: "Check COLDTHREAD_STORE: it names the folder that holds threads/. For a new store, run `coldthread init`.",
  });
}

/** Throws if the catalog's archives are in some other store. Returns whether it has any in this one. */
async function requireRelated(sql: Sql, store: Store, known: StoreIdentity | null): Promise<boolean> {
  if ((await catalogVersion(sql)) === 0 || !(await hasPins(sql))) return false;
  if (known && known.id === (await readBinding(sql))?.id) return true;
  for await (const { stretch } of storePages(store)) if ((await readPins(sql, stretch.keys)).size > 0) return true;
  throw new RefusedError(`This catalog has archives, and none of them is in ${store.url}`, {
    hint: "Check COLDTHREAD_STORE. To read that store's threads, rebuild its catalog in another database.",
  });
}
