import { keyringOf } from "../archive/age/keyring.js";
import { isRebuilding, setRebuilding } from "../catalog/binding.js";
import { readFilterHolds } from "../catalog/holds.js";
import { appendJournal } from "../catalog/journal.js";
import { addLabelKeys } from "../catalog/labels.js";
import { KeyError, toProblem } from "../errors.js";
import { labelKeys } from "../policy/labels.js";
import type { Context } from "./context.js";
import { copyJournal } from "./journal/publish.js";
import { adoptArchives } from "./rebuild/adopt.js";
import { catchUp } from "./rebuild/catch-up.js";
import { findErasedRows } from "./rebuild/erased.js";
import { bringJournalBack } from "./rebuild/journal.js";
import { adoptObligations, followJournal } from "./rebuild/obligations.js";
import { addProblem, newReport, type Rebuild, type RebuildReport } from "./rebuild/report.js";
import { takeOver } from "./rebuild/take-over.js";
import { labelArchives } from "./reindex.js";
import type { Watch } from "./results/outcomes.js";
import { keysOfFilters } from "./rules/judge.js";

export interface RebuildRequest {
  /** Put the catalog into service even if some objects are cold or out of reach. */
  partial?: boolean | undefined;
}

/** Each can be run again, and finds what is left to do from the store and the catalog alone. */
const STEPS: ((rebuild: Rebuild) => Promise<void>)[] = [
  bringJournalBack,
  adoptObligations,
  adoptArchives,
  followJournal,
  catchUp,
  findErasedRows,
  indexAgain,
  finish,
];

/**
 * Makes this database the store's owner, and brings its catalog up to date with the store: from nothing, or from an
 * old backup. It deletes no row and no archive.
 */
export async function rebuild(
  context: Context,
  request: RebuildRequest = {},
  watch: Watch = {},
): Promise<RebuildReport> {
  // A key file that cannot be read would fail every archive, one download at a time.
  const [store] = await Promise.all([context.store(), keyringOf(context.settings)]);
  const { identity, tookOver, saltLost } = await takeOver(context, store);
  const report = newReport({ store: store.url, tookOver, saltLost });
  for (const step of STEPS) {
    if (!watch.signal?.aborted) await step({ context, store, identity, report, watch, partial: request.partial });
  }
  return { ...report, inService: !(await isRebuilding(context.db)) };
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
async function finish({ context, report, partial }: Rebuild): Promise<void> {
  const { archives, adopted, damaged, cold, failed, merged } = report;
  await context.db.transaction(async (tx) => {
    if (partial || cold + failed === 0) await setRebuilding(tx, false);
    const details = { archives, adopted, damaged, cold, failed, merged };
    await appendJournal(tx, context.author, [{ action: "rebuild", details }]);
  });
  if (!report.journal) return;
  await copyJournal(context).catch((error: unknown) => {
    if (!(error instanceof KeyError)) throw error;
    addProblem(report, toProblem(error));
  });
}
