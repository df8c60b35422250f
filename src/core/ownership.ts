// A process may change the store only if its database is the owner and no clone of it, if neither the catalog nor the
// store is behind the other, and if it has the store's key.

import { randomBytes } from "node:crypto";
import { DamagedError, KeyError, NotReadyError, RefusedError, toProblem, UsageError } from "../base/errors.js";
import { hasEncryptedArchives, sampleEncryptedArchives } from "../catalog/archives.js";
import {
  type ClaimComparison,
  compareClaims,
  isRebuilding,
  knownClaims,
  readStoreIdentity,
  recogniseServer,
  recordClaim,
  recordRemovedClaims,
  recordServer,
  recordStoredClaim,
  type ServerRecognition,
} from "../catalog/control.js";
import { knowsJournalCopy, lastJournalCopy } from "../catalog/journal-copies.js";
import { catalogVersion } from "../catalog/migrate.js";
import { asBuffer } from "../db/copy.js";
import type { Sql } from "../db/database.js";
import { decryptStream, keyringOf } from "../format/age.js";
import type { Keyring } from "../format/age-keys.js";
import { CLAIMS_PREFIX, markerBytes, readMarker, type StoreIdentity, THREADS_PREFIX } from "../store/layout.js";
import type { ObjectRef, Store } from "../store/store.js";
import { putBytes } from "../store/store.js";
import type { Context } from "./context.js";
import { journalCopyKey, listJournalCopies } from "./journal-objects.js";

const TAKE_OVER_HINT =
  "If this database is now the real one, run `coldthread rebuild`; otherwise give it a store of its own.";
/** A listing is no snapshot: it can miss both a claim and the one that replaces it. */
const MAX_CLAIM_LISTINGS = 3;
/** The keyrings that have opened something in their store. Each belongs to one set of settings. */
const provenKeyrings = new WeakSet<Keyring>();

interface StoreComparison {
  /** The store has claims that this catalog did not make. */
  unknownClaims: boolean;
  /** The store has claims or journal entries that the catalog lacks. */
  catalogBehind: boolean;
  /** The store lacks the last claim or journal entries that the catalog put there, or has older objects again. */
  storeBehind: boolean;
}

/** `nothing`: the object is plain, missing or damaged. */
type KeyResult = "opens" | "other key" | "cold" | "nothing";

/** Throws unless the context's store is this catalog's, and this process may change it. */
export async function requireOwnStore(context: Context): Promise<Store> {
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  await requireOwnership(context, store);
  return store;
}

/** Throws unless the store's marker is the one that this catalog made. */
export async function requireOwnMarker({ db }: { db: Sql }, store: Store, marker: StoreIdentity | null): Promise<void> {
  if (!marker) throw unmarkedStore(store);
  const identity = (await catalogVersion(db)) > 0 ? await readStoreIdentity(db) : null;
  if (identity?.id !== marker.id)
    throw new RefusedError(`${store.url} belongs to another catalog`, { hint: TAKE_OVER_HINT });
}

/** For a store whose marker has been checked. It records the server, and the route to it, as the owner's, and returns it. */
export async function requireOwnership(
  context: Context,
  store: Store,
  { sweeps = false } = {},
): Promise<ServerRecognition> {
  const { db } = context;
  const server = await refuseUnlessOwner(context, store);
  if (sweeps || !server.unchanged || !server.routeKnown) await recordServer(db, db.route, server, sweeps);
  return server;
}

/** Throws as `requireOwnership` does, and changes nothing. */
export async function refuseUnlessOwner(context: Context, store: Store): Promise<ServerRecognition> {
  const { db } = context;
  const server = await refuseIfClone(context);
  const { unknownClaims, catalogBehind, storeBehind } = await compareWithStore(db, store);
  if (unknownClaims) {
    const message = `Another database has used ${store.url} since this one did, or this one is an old backup or a replica that lagged`;
    throw new RefusedError(message, { hint: TAKE_OVER_HINT });
  }
  await refuseIfRebuilding(db);
  if (catalogBehind) {
    throw new RefusedError(
      `The journal in ${store.url} has entries that this database lacks, perhaps holds or erasures`,
      {
        hint: "After a failover or a restored backup, run `coldthread rebuild`. If not, run `coldthread journal verify`.",
      },
    );
  }
  if (storeBehind) {
    throw new RefusedError(`${store.url} is not as this catalog left it: an older copy may have been put back`, {
      hint: "Check COLDTHREAD_STORE. If no newer copy is left, `coldthread rebuild` repairs this one and lists what is lost.",
    });
  }
  await requireStoreKey(context, store);
  return server;
}

/** Throws if this database is a clone of the one that owns the store. Needs no store. */
export async function refuseIfClone({ db }: Context): Promise<ServerRecognition> {
  const server = await recogniseServer(db, db.route);
  if (server.recognised) return server;
  throw new RefusedError(`The database at ${db.server} is a copy of the one that owns the store, so it only reads`, {
    hint:
      "Give a clone a store of its own. If this is the original after a restart, run `coldthread init` by its usual " +
      "address; if it has replaced the original for good, run `coldthread rebuild`.",
  });
}

export function unmarkedStore(store: Store): UsageError {
  return new UsageError(`${store.url} is not the store that holds this catalog's archives: it has no coldthread.json`, {
    hint: "Check COLDTHREAD_STORE, and that its disk is mounted. If only that file was lost, run `coldthread rebuild`.",
  });
}

/**
 * For a service. After a restart or a failover it records the new server as the owner, so that other routes to it work
 * too.
 */
export async function recordServerIfChanged(context: Context): Promise<void> {
  const { recognised, unchanged, routeKnown } = await recogniseServer(context.db, context.db.route);
  if (recognised && !(unchanged && routeKnown)) await requireOwnStore(context);
}

export async function compareWithStore(sql: Sql, store: Store): Promise<StoreComparison> {
  const [claims, { ahead, lost }] = await Promise.all([
    compareClaimsUntilStable(sql, store),
    compareJournalCopies(sql, store),
  ]);
  return {
    unknownClaims: claims.strange,
    catalogBehind: claims.strange || ahead,
    storeBehind: claims.outdated || lost,
  };
}

async function compareClaimsUntilStable(sql: Sql, store: Store): Promise<ClaimComparison> {
  for (let listing = 1; ; listing++) {
    const claims = await compareClaims(sql, () => listClaims(store));
    if (claims.strange || !claims.outdated || listing === MAX_CLAIM_LISTINGS) return claims;
  }
}

/** The journal's copies have no gaps, so it is enough to look where the catalog's last one begins, and just after it. */
async function compareJournalCopies(sql: Sql, store: Store): Promise<{ ahead: boolean; lost: boolean }> {
  const [stored, last] = await Promise.all([lastJournalCopy(sql, "stored"), lastJournalCopy(sql)]);
  let ahead = false;
  const listed = new Set<string>();
  for (const first of last ? [last.first, last.last + 1] : [1]) {
    for await (const copy of listJournalCopies(store, first)) {
      listed.add(journalCopyKey(copy));
      // The catalog is asked after the store, since another process may have made this copy a moment ago.
      ahead ||= !(await knowsJournalCopy(sql, copy));
    }
  }
  const key = stored && journalCopyKey(stored);
  return { ahead, lost: key !== undefined && !listed.has(key) && (await store.inspect({ key })) === null };
}

export async function refuseIfRebuilding(sql: Sql): Promise<void> {
  if (await isRebuilding(sql)) throw beingRebuilt();
}

export function beingRebuilt(): RefusedError {
  return new RefusedError("The catalog is being rebuilt, and does not know every archive yet", {
    hint: "Wait for `coldthread rebuild` to finish, or run it again if it has stopped.",
  });
}

/**
 * Leaves an object in the store that no earlier copy of this database knows, and that no earlier copy of the store has.
 * It is a spare copy of the marker too. The caller has just made sure that it owns the store.
 */
export async function writeClaim(context: Context, store: Store): Promise<void> {
  const { db } = context;
  const earlier = await knownClaims(db, await listClaims(store));
  const token = randomBytes(16).toString("hex");
  await recordClaim(db, token);
  await putBytes(store, CLAIMS_PREFIX + token, markerBytes(await requireStoreIdentity(context)));
  await recordStoredClaim(db, token);
  const removed: string[] = [];
  const removals = await Promise.allSettled(
    [...earlier].map(async ([old, stored]) => {
      await store.remove(CLAIMS_PREFIX + old);
      // A claim whose upload has not ended may be put again by a retry, so the catalog must go on knowing it.
      if (stored) removed.push(old);
    }),
  );
  // An old claim that stays does no harm, and a locked bucket is expected to refuse.
  const [error] = removals.flatMap((it) =>
    it.status === "rejected" && !(it.reason instanceof RefusedError) ? [it.reason] : [],
  );
  if (error) context.log.warn({ error: toProblem(error).message }, "Some old claims stay in the store");
  await recordRemovedClaims(db, removed);
}

export async function listClaims(store: Store): Promise<string[]> {
  const tokens: string[] = [];
  for await (const { key } of store.list(CLAIMS_PREFIX)) tokens.push(key.slice(CLAIMS_PREFIX.length));
  return tokens.filter((token) => /^[0-9a-f]{32}$/.test(token));
}

/** The store's id and salt, as the catalog has them. */
export async function requireStoreIdentity({ db }: { db: Sql }): Promise<StoreIdentity> {
  const identity = await readStoreIdentity(db);
  if (!identity) throw new UsageError("The catalog has no store yet", { hint: "Run `coldthread init`." });
  return identity;
}

export async function refuseStrayArchives(store: Store): Promise<void> {
  for await (const _ of store.list(THREADS_PREFIX)) {
    if (await readMarker(store)) return;
    throw new RefusedError(`${store.url} already has objects under ${THREADS_PREFIX} but no coldthread.json`, {
      hint: "Run `coldthread rebuild` if they are archives, or choose an empty prefix.",
    });
  }
}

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
  if (provenKeyrings.has(keyring)) return;
  const copy = await lastJournalCopy(db, "stored");
  const results = new Map<KeyResult, ObjectRef>();
  const opens = async (objects: ObjectRef[]): Promise<boolean> => {
    for (const object of objects)
      if (results.set(await tryKeys(store, object, keyring), object).has("opens")) return true;
    return false;
  };
  if ((await opens(copy ? [{ key: journalCopyKey(copy) }] : [])) || (await opens(await sampleEncryptedArchives(db)))) {
    provenKeyrings.add(keyring);
    return;
  }
  if (results.has("other key")) {
    throw new KeyError(`No key of this process opens what is encrypted in ${store.url}, so it may not write there`, {
      hint: "Check COLDTHREAD_AGE_IDENTITY_FILE. To change keys, name the previous one in COLDTHREAD_AGE_OLD_IDENTITY_FILE.",
    });
  }
  const cold = results.get("cold");
  if (!cold) return;
  await store.thaw(cold);
  throw new NotReadyError(`The key cannot be checked while all of ${store.url} is cold, so a thaw has begun`, {
    hint: "Run this again in some hours.",
  });
}

/** Reads no further than the first chunk. */
async function tryKeys(store: Store, object: ObjectRef, keyring: Keyring): Promise<KeyResult> {
  let result: KeyResult = "nothing";
  const stored = downloadChunks(store, object);
  try {
    await decryptStream(stored, async (header) => {
      const fileKey = await keyring.openHeader(header);
      result = "opens";
      return fileKey;
    }).next();
  } catch (error) {
    if (error instanceof KeyError) return "other key";
    if (error instanceof NotReadyError) return "cold";
    if (!(error instanceof DamagedError)) throw error;
  } finally {
    await stored.return();
  }
  return result;
}

async function* downloadChunks(store: Store, object: ObjectRef): AsyncGenerator<Buffer, void> {
  for await (const chunk of (await store.download(object))?.body ?? []) yield asBuffer(chunk);
}
