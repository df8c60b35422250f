import assert from "node:assert";
import { archiveBatch } from "../../src/archive/archive-batch.js";
import { recogniseServer, setMayLackThreads } from "../../src/catalog/control.js";
import { recordIntents } from "../../src/catalog/intents.js";
import { appendJournal, eraseNotes } from "../../src/catalog/journal.js";
import { EMPTY_CHAIN, entryHashOf, readEntryRange, WHOLE_CHAIN } from "../../src/catalog/journal-chain.js";
import { takeJournalLock } from "../../src/catalog/locks.js";
import { rulesOf } from "../../src/core/decide-threads.js";
import { COPY_DELAY, copyJournal as copyJournalOf } from "../../src/core/journal.js";
import { requireStoreIdentity } from "../../src/core/ownership.js";
import { DamageRecorder } from "../../src/core/read-archive.js";
import { Database } from "../../src/db/database.js";
import type { Context } from "../../src/index.js";
import { threadDigest } from "../../src/store/layout.js";
import { onCleanup } from "./cleanup.js";
import { mustFire } from "./must-fire.js";

// All that the tests of behaviour take from inside the source. Use the library, the command line or HTTP where they
// can do or show the same. The benchmarks load this file too, so it must not import vitest.

export { RowHashes } from "../../src/archive/fold.js";
export { toProblem } from "../../src/base/errors.js";
export { pagesToVerify } from "../../src/catalog/archives.js";
export { entryHashOf } from "../../src/catalog/journal-chain.js";
export { lastWrapperWrite } from "../../src/catalog/labels.js";
export { readReplicas } from "../../src/checkpoints/measure.js";
export { describeSweep } from "../../src/cli/commands/archive.js";
export { privateFolder } from "../../src/cli/demo/processes.js";
export { freePort, LOOPBACK } from "../../src/cli/demo/throwaway-server.js";
export { journalPage, nameEntries } from "../../src/compliance/list-journal.js";
export { renderReport } from "../../src/compliance/report-files.js";
export { hashPublicKey } from "../../src/compliance/signing-keys.js";
export { dropOldEntries, ENTRIES_KEPT } from "../../src/core/drop-entries.js";
export { removeAbandonedUploads } from "../../src/core/finish-uploads.js";
export { sealJournal } from "../../src/core/journal.js";
export { readVerified } from "../../src/core/read-archive.js";
export { Database, Transaction } from "../../src/db/database.js";
export { checkVersion } from "../../src/doctor/doctor.js";
export { buildSetupScript } from "../../src/doctor/privileges.js";
export { callForSaver } from "../../src/langgraph/saver-call.js";
export { measureOverview } from "../../src/maintenance/overview-figures.js";
export { scrub } from "../../src/maintenance/verify.js";
export { countCatalog, readHealthFigures } from "../../src/monitoring/catalog-queries.js";
export { checkQueue, openQueues, readQueuePrefix } from "../../src/queue/queues.js";
export { describeSteps } from "../../src/replay/describe-steps.js";
export { loadThreadFromFile } from "../../src/replay/replay.js";
export { heal } from "../../src/restore/heal.js";
export { restoreThread } from "../../src/restore/restore-thread.js";
export { threadDigest } from "../../src/store/layout.js";
export { requireObjectLock } from "../../src/store/lock-probe.js";
export { isRepackWorthwhile } from "../../src/sweep/report.js";
export type { Timing } from "../../workers/worker-context.js";
export { startPostgres } from "./launch/postgres.js";
export { ServerProcess } from "./launch/server-process.js";

/** Runs one batch of a sweep, as a worker does. `rules` are the settings of whoever queued it. */
export function runOneBatch(
  context: Context,
  threadIds: string[],
  { mode = "archive", rules = context.settings } = {},
) {
  const choice = { olderThan: 0, include: "all" };
  const { schema } = context.settings;
  return archiveBatch(context, { mode, schema, threadIds, bytes: 0, choice, rules: rulesOf(rules) });
}

/** Options for `archive` that call `around` in place of each batch. */
export function eachBatch(context: Context, around: (run: () => Promise<unknown>, job) => unknown) {
  const hook = mustFire("a batch");
  return {
    runBatch(job) {
      hook.fire();
      return around(() => archiveBatch(context, job), job);
    },
  };
}

/** Records that these keys are about to be uploaded. */
export const intendUploads = ({ db }: Context, keys: string[]) => recordIntents(db, keys);

/** The same context on a pool of one connection. */
export function withOneConnection(context: Context): Context {
  const db = new Database(context.settings, context.settings.limits, 1);
  onCleanup(() => db.close());
  return { ...context, db, damage: new DamageRecorder(db, context.log) };
}

/** Resolves once the damage that readers have met is on record. */
export const damageRecorded = (context: Context) => context.damage.settled();

/** Leaves the catalog as a rebuild has it half-way, until the test ends. */
export async function pretendRebuilding({ db }: Context) {
  await setMayLackThreads(db, true);
  onCleanup(() => setMayLackThreads(db, false));
}

/** Whether the catalog takes the server behind this context's address for its own. */
export const recognisesServer = async ({ db }: Context) => (await recogniseServer(db, db.route)).recognised;

/** Has the context say that it runs on that machine, since that boot. */
export function pretendMachine({ db }: Context, machine: string, boot: string) {
  Object.assign(db.route, { machine, boot });
}

/** Sets how long the context waits before it copies new journal entries: by default, as long as outside the tests. */
export function copyJournalAfter({ copier }: Context, milliseconds = COPY_DELAY) {
  assert("delay" in copier);
  copier.delay = milliseconds;
  return milliseconds;
}

/** Copies the journal without asking whose the store is. */
export async function copyJournal(context: Context) {
  await copyJournalOf(context, await recogniseServer(context.db, context.db.route));
}

/** Copies what is waiting, so that the next entry starts a new delay. */
export const finishCopying = ({ copier }: Context) => copier.finish();

/** Keeps copying the journal, as a service does, until the returned function is called. */
export const copyAsService = ({ copier }: Context) => copier.watch();

/** Appends entries that no operation has earned, in a transaction if one is given. */
export const appendEntries = ({ db, author }: Context, entries: object[], sql = db) =>
  appendJournal(sql, author, entries);

/** Erases a thread's notes from the journal, and nothing else of it. */
export async function eraseNotesOf(context: Context, threadId: string) {
  const digest = threadDigest((await requireStoreIdentity(context)).salt, "public", threadId);
  await context.db.transaction((tx) => eraseNotes(tx, digest));
}

/** Holds the journal's lock during `work`, as a rebuild does. */
export function whileJournalLocked({ db }: Context, work: () => Promise<unknown>) {
  return db.transaction((tx) => takeJournalLock(tx).then(work));
}

/** The journal as a forger would chain it again: each entry's present `seq`, with its new place and hashes. */
export async function rechained({ db }: Context) {
  let hash = EMPTY_CHAIN.hash;
  return (await readEntryRange(db, WHOLE_CHAIN)).map((entry, at) => {
    const place = { seq: at + 1, prev: hash };
    hash = entryHashOf({ ...entry, ...place });
    return { was: entry.seq, ...place, hash };
  });
}
