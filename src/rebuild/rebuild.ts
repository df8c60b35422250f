import { DamagedError, KeyError, NotReadyError, RefusedError, toProblem, UsageError } from "../base/errors.js";
import {
  adoptClaims,
  dropAddresses,
  isRebuilding,
  knownClaims,
  type RebuildState,
  readRebuildState,
  readStoreIdentity,
  recogniseServer,
  recordServer,
  type ServerRecognition,
  setMayLackThreads,
  writeRebuildState,
  writeStoreIdentity,
} from "../catalog/control.js";
import { readFilterHolds } from "../catalog/holds.js";
import { appendJournal } from "../catalog/journal.js";
import { addLabelKeys } from "../catalog/labels.js";
import { takeGlobalLock, takeSetupLock } from "../catalog/locks.js";
import { catalogVersion, migrate } from "../catalog/migrate.js";
import { publishHolds } from "../compliance/held-threads.js";
import type { Context } from "../core/context.js";
import { removeAbandonedUploads } from "../core/finish-uploads.js";
import { requireWritable } from "../core/init.js";
import { copyJournal } from "../core/journal.js";
import { keysOfFilters } from "../core/labels.js";
import type { Watch } from "../core/outcomes.js";
import { compareWithStore, listClaims, requireStoreKey, writeClaim } from "../core/ownership.js";
import { labelArchives } from "../core/reindex.js";
import { databaseTime, type Sql } from "../db/database.js";
import { keyringOf } from "../format/age.js";
import { labelKeys } from "../policy/labels.js";
import {
  CLAIMS_PREFIX,
  hasOneSalt,
  newForkId,
  readMarker,
  replacementIdentity,
  type StoreIdentity,
  writeMarker,
} from "../store/layout.js";
import type { Store } from "../store/store.js";
import { adoptArchives, storePages } from "./adopt-archives.js";
import { adoptHoldsAndErasures } from "./adopt-holds-and-erasures.js";
import {
  endOutdatedJobs,
  extendAsJournalled,
  hasArchives,
  isOwnEntry,
  readRecordedObjects,
} from "./catalog-queries.js";
import { catchUp } from "./catch-up.js";
import { dropExpired } from "./drop-expired.js";
import { dropSuperseded } from "./drop-superseded.js";
import { eraseAgain, timeOfLastErasure } from "./erase-again.js";
import { eraseItemsAgain } from "./erase-items-again.js";
import { forgetAgain } from "./forget-again.js";
import { acceptFork, reportFork } from "./fork.js";
import { refuseHiddenObjects } from "./hidden-objects.js";
import { recoverJournal } from "./recover-journal.js";
import { repairStore } from "./repair-store.js";
import { addProblem, newReport, type Rebuild, type RebuildReport, type RebuildRequest } from "./report.js";

export type { RebuildRequest };

export interface TakeOverResult {
  identity: StoreIdentity;
  tookOver: boolean;
  saltLost: boolean;
  server: ServerRecognition;
  state: RebuildState;
}

/** Each step can be run again, and finds what is left to do from the store and the catalog alone. */
const STEPS: ((rebuild: Rebuild) => Promise<void>)[] = [
  acceptFork,
  revokeTokensAgain,
  adoptHoldsAndErasures,
  dropExpired,
  dropSuperseded,
  adoptArchives,
  extendAgain,
  checkKey,
  eraseAgain,
  catchUp,
  indexAgain,
  eraseItemsAgain,
  repairStore,
  reportFork,
  finish,
  forgetAgain,
  destroyExpired,
];

/**
 * Makes this database the store's owner, and gives each of the two what only the other has. It destroys nothing but
 * what this database, or the one whose place it has taken, had already erased or given up.
 */
export async function rebuild(
  context: Context,
  request: RebuildRequest = {},
  watch: Watch = {},
): Promise<RebuildReport> {
  // A key file that cannot be read would fail every archive, one download at a time.
  const [store] = await Promise.all([context.store(), keyringOf(context.settings)]);
  if (!request.partial) await refuseHiddenObjects(store);
  const { identity, tookOver, saltLost, state, server } = await takeOver(context, store);
  const report = newReport({ store: store.url, tookOver, saltLost });
  const rebuild: Rebuild = {
    ...{ context, store, identity, report, watch, request, state, server },
    ...{
      mayWrite: false,
      knowsHolds: false,
      archivesSetAside: new Set(),
      erasedElsewhere: new Set(),
      forgottenWithRows: [],
    },
  };
  if (!watch.signal?.aborted) await recoverJournal(rebuild);
  if (state.fork) report.fork = { erasures: 0, releases: 0, deletions: 0, archives: 0 };
  // Without the journal, nothing says which database made the store's erasures and archives.
  const undecided = state.strangeClaims && !state.fork && !report.journal;
  for (const step of undecided ? [] : STEPS) if (!watch.signal?.aborted) await step(rebuild);
  return { ...report, inService: !(await isRebuilding(context.db)) };
}

/** Records the store in the catalog, and writes a new claim, which any former owner will not recognise. */
export async function takeOver(context: Context, store: Store): Promise<TakeOverResult> {
  const { db, author } = context;
  const marker = await readMarker(store);
  const claims = await listClaims(store);
  const known = marker ?? (await readMarkerFromClaims(store, claims));
  if (!known) await requireArchives(store);
  const related = await requireCatalogFitsStore(db, store, known);
  await requireWritable(context, store);
  await migrate(db);
  const { catalogBehind, storeBehind } = await compareWithStore(db, store);
  const { identity, tookOver, state, server } = await db.transaction(
    async (tx) => {
      await takeGlobalLock(tx);
      await takeSetupLock(tx);
      const recordedIdentity = await readStoreIdentity(tx);
      // A replacement identity that is already in the catalog is from a rebuild that ended before it could write the
      // marker.
      const identity =
        known ??
        (recordedIdentity && (related || !hasOneSalt(recordedIdentity)) ? recordedIdentity : replacementIdentity());
      const sameStore = recordedIdentity?.id === identity.id;
      const server = await recogniseServer(tx, db.route);
      const strangeClaims = sameStore && (await knownClaims(tx, claims)).size < claims.length;
      const unfinished = await readRebuildState(tx);
      const state: RebuildState = {
        strangeClaims: strangeClaims || unfinished?.strangeClaims === true,
        // A database that has lost no commit cannot have made a claim that it does not know.
        fork: unfinished?.fork ?? (strangeClaims && server.continuous ? newForkId() : null),
        erasedThrough: unfinished || !sameStore ? unfinished?.erasedThrough : await timeOfLastErasure(tx),
        behindSince:
          unfinished || !sameStore || !catalogBehind ? unfinished?.behindSince : (await databaseTime(tx)).toISOString(),
      };
      if (!sameStore || !server.recognised) {
        await writeStoreIdentity(tx, identity);
        await dropAddresses(tx);
      }
      await recordServer(tx, db.route, server);
      await adoptClaims(tx, claims);
      const tookOver = !sameStore || !server.recognised || strangeClaims;
      if (tookOver || catalogBehind || storeBehind) await writeRebuildState(tx, state);
      if (!sameStore || catalogBehind) await setMayLackThreads(tx, true);
      if (catalogBehind) await endOutdatedJobs(tx);
      if (tookOver) await appendJournal(tx, author, [{ action: "take over", details: { storeId: identity.id } }]);
      return { identity, tookOver, state, server };
    },
    { lockTimeout: 0 },
  );
  if (!marker) await writeMarker(store, identity);
  await writeClaim(context, store);
  return { identity, tookOver, state, server, saltLost: !known && !related };
}

/** Each claim holds a copy of the marker. A damaged one is passed over for the next. */
async function readMarkerFromClaims(store: Store, claims: string[]): Promise<StoreIdentity | null> {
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
async function requireCatalogFitsStore(sql: Sql, store: Store, known: StoreIdentity | null): Promise<boolean> {
  if ((await catalogVersion(sql)) === 0 || !(await hasArchives(sql))) return false;
  if (known && known.id === (await readStoreIdentity(sql))?.id) return true;
  for await (const { range } of storePages(store))
    if ((await readRecordedObjects(sql, range.keys)).size > 0) return true;
  throw new RefusedError(`This catalog has archives, and none of them is in ${store.url}`, {
    hint: "Check COLDTHREAD_STORE. To read that store's threads, rebuild its catalog in another database.",
  });
}

/** A backup has the tokens that were revoked after it, as valid. */
async function revokeTokensAgain({ context }: Rebuild): Promise<void> {
  await context.db.query(
    `update coldthread.tokens set revoked_at = e.at from coldthread.journal e
      where revoked_at is null and e.action = 'token revoke' and e.details->>'name' = name and e.at > created_at
        and ${isOwnEntry("e")}`,
  );
}

/** Neither a backup nor an archive's header has the extensions that came after it. */
function extendAgain({ context }: Rebuild): Promise<void> {
  return extendAsJournalled(context.db);
}

/** This step follows the archives, since a new catalog has no archive to try the key on before. */
async function checkKey(rebuild: Rebuild): Promise<void> {
  const { context, store, report } = rebuild;
  if (!report.journal) return;
  try {
    await requireStoreKey(context, store);
    rebuild.mayWrite = true;
  } catch (error) {
    if (!(error instanceof KeyError || error instanceof NotReadyError)) throw error;
    report.failed++;
    addProblem(report, toProblem(error));
  }
}

/** An older store has expired archives again, and their people may have been told since that nothing of theirs is left. */
async function destroyExpired({ context, report, mayWrite }: Rebuild): Promise<void> {
  if (!mayWrite || (await isRebuilding(context.db))) return;
  await removeAbandonedUploads(context).catch((error: unknown) => addProblem(report, toProblem(error)));
}

/** The labels that `reindex` read from archives were only in the catalog, so they are read again. */
async function indexAgain({ context, report, watch }: Rebuild): Promise<void> {
  const keys = [...new Set([...labelKeys(context.settings), ...keysOfFilters(await readFilterHolds(context.db))])];
  if (keys.length === 0) return;
  await addLabelKeys(context.db, keys);
  const { indexed, failures } = await labelArchives(context, { lacking: keys }, keys, { ...watch, skipDamaged: true });
  report.reindexed = indexed;
  for (const failure of failures) addProblem(report, failure);
}

/**
 * Puts the catalog into service, unless a later rebuild could still find more threads: a returning user must not be
 * taken for a new one.
 */
async function finish({ context, report, request, state, server, mayWrite }: Rebuild): Promise<void> {
  const { archives, adopted, damaged, cold, failed, merged } = report;
  const complete = request.partial || cold + failed === 0;
  await context.db.transaction(async (tx) => {
    if (complete) await setMayLackThreads(tx, false);
    // A fork is on record only once the journal has been read.
    if (complete && (report.journal || !state.fork)) await writeRebuildState(tx, null);
    const details = { archives, adopted, damaged, cold, failed, merged };
    await appendJournal(tx, context.author, [{ action: "rebuild", details }]);
  });
  if (!mayWrite) return;
  try {
    await copyJournal(context, server);
    if (complete) await publishHolds(context);
  } catch (error) {
    if (!(error instanceof KeyError)) throw error;
    addProblem(report, toProblem(error));
  }
}
