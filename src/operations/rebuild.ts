import { keyringOf } from "../archive/age/keyring.js";
import { isRebuilding, setMayLackThreads, writeRebuildState } from "../catalog/binding.js";
import { readFilterHolds } from "../catalog/holds.js";
import { appendJournal } from "../catalog/journal.js";
import { addLabelKeys } from "../catalog/labels.js";
import { KeyError, NotReadyError, toProblem } from "../errors.js";
import { labelKeys } from "../policy/labels.js";
import type { Context } from "./context.js";
import { publishHolds } from "./holding/stored.js";
import { copyJournal } from "./journal/publish.js";
import { adoptArchives } from "./rebuild/adopt.js";
import { catchUp } from "./rebuild/catch-up.js";
import { eraseAgain } from "./rebuild/erased.js";
import { acceptFork, reportFork } from "./rebuild/fork.js";
import { bringJournalBack } from "./rebuild/journal.js";
import { adoptObligations, followJournal } from "./rebuild/obligations.js";
import { repairStore } from "./rebuild/repair-store.js";
import { addProblem, newReport, type Rebuild, type RebuildReport, type RebuildRequest } from "./rebuild/report.js";
import { takeOver } from "./rebuild/take-over.js";
import { labelArchives } from "./reindex.js";
import type { Watch } from "./results/outcomes.js";
import { keysOfFilters } from "./rules/judge.js";
import { requireStoreKey } from "./storage/store-key.js";

export type { RebuildRequest };

/** Each can be run again, and finds what is left to do from the store and the catalog alone. */
const STEPS: ((rebuild: Rebuild) => Promise<void>)[] = [
  acceptFork,
  adoptObligations,
  adoptArchives,
  followJournal,
  checkKey,
  eraseAgain,
  catchUp,
  indexAgain,
  repairStore,
  reportFork,
  finish,
];

/**
 * Makes this database the store's owner, and gives each of the two what only the other has. It destroys nothing but
 * what this database, or the one whose place it has taken, had already erased.
 */
export async function rebuild(
  context: Context,
  request: RebuildRequest = {},
  watch: Watch = {},
): Promise<RebuildReport> {
  // A key file that cannot be read would fail every archive, one download at a time.
  const [store] = await Promise.all([context.store(), keyringOf(context.settings)]);
  const { identity, tookOver, saltLost, state } = await takeOver(context, store);
  const report = newReport({ store: store.url, tookOver, saltLost });
  const rebuild: Rebuild = {
    ...{ context, store, identity, report, watch, request, state },
    ...{ mayWrite: false, knowsHolds: false, archivesSetAside: new Set(), erasedElsewhere: new Set() },
  };
  if (!watch.signal?.aborted) await bringJournalBack(rebuild);
  if (state.fork) report.fork = { erasures: 0, releases: 0, deletions: 0, archives: 0 };
  // Without the journal, nothing says whose erasures and turns the store has.
  const undecided = state.strangeClaims && !state.fork && !report.journal;
  for (const step of undecided ? [] : STEPS) if (!watch.signal?.aborted) await step(rebuild);
  return { ...report, inService: !(await isRebuilding(context.db)) };
}

/** It comes after the archives, since a new catalog has nothing to try the key on before. */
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

/** What `reindex` read from archives was only in the catalog. */
async function indexAgain({ context, report, watch }: Rebuild): Promise<void> {
  const keys = [...new Set([...labelKeys(context.settings), ...keysOfFilters(await readFilterHolds(context.db))])];
  if (keys.length === 0) return;
  await addLabelKeys(context.db, keys);
  const { indexed, failures } = await labelArchives(context, { lacking: keys }, keys, { ...watch, skipDamaged: true });
  report.reindexed = indexed;
  for (const failure of failures) addProblem(report, failure);
}

/** While a later run could still find more threads, a returning user must not be taken for a new one. */
async function finish({ context, report, request, state, mayWrite }: Rebuild): Promise<void> {
  const { archives, adopted, damaged, cold, failed, merged } = report;
  const whole = request.partial || cold + failed === 0;
  await context.db.transaction(async (tx) => {
    if (whole) await setMayLackThreads(tx, false);
    // A fork is on record only once the journal has been read.
    if (whole && (report.journal || !state.fork)) await writeRebuildState(tx, null);
    const details = { archives, adopted, damaged, cold, failed, merged };
    await appendJournal(tx, context.author, [{ action: "rebuild", details }]);
  });
  if (!mayWrite) return;
  try {
    await copyJournal(context);
    if (whole) await publishHolds(context);
  } catch (error) {
    if (!(error instanceof KeyError)) throw error;
    addProblem(report, toProblem(error));
  }
}
