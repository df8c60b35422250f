import { writeRebuildState } from "../../catalog/binding.js";
import { newestFork } from "../../catalog/forks.js";
import { appendJournal } from "../../catalog/journal.js";
import type { Sql } from "../../db/sql.js";
import { KeyError, NotReadyError, toProblem } from "../../errors.js";
import { newForkId } from "../../store/object-names.js";
import { copyKey, listCopies } from "../journal/names.js";
import { type Recovered, recoverJournal } from "../journal/recover.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** A journal that is cold, or that no key opens, must not keep the archives that can be read from coming back. */
export async function bringJournalBack(rebuild: Rebuild): Promise<void> {
  const { context, store, report, state, request } = rebuild;
  try {
    report.journal = await recoverJournal(context, (tx, entries) => judgeFork(rebuild, tx, entries));
  } catch (error) {
    if (error instanceof KeyError) report.failed++;
    else if (error instanceof NotReadyError) {
      report.cold++;
      for await (const copy of listCopies(store)) await store.thaw({ key: copyKey(copy) });
    } else throw error;
    // Only the journal could show that the strange claims were this database's own.
    if (state.strangeClaims && !state.fork && request.partial) await startFork(rebuild, context.db);
    return addProblem(report, toProblem(error));
  }
  const { resealed, missing, lostNotes, recopied, strayCopies } = report.journal;
  const notices: [number, string][] = [
    [resealed, "Journal entries that this database had sealed otherwise than the store, and that were sealed again"],
    [lostNotes, "Reasons of journal entries that could not be brought back"],
    [recopied, "Copies of the journal that the store had lost, and that were written again"],
    [strayCopies, "Copies of the journal from another history, which were not read"],
  ];
  for (const [count, notice] of notices) if (count > 0) addNotice(report, `${notice}: ${count}.`);
  if (missing === 0) return;
  const message = `Journal entries that neither side has: ${missing}. Run \`coldthread journal verify\` to see where.`;
  addProblem(report, { code: "damaged", exitCode: 5, retryable: false, message });
}

/** Whoever had to take the store over was another database, even if this one has been through a crash since. */
async function judgeFork(rebuild: Rebuild, tx: Sql, { span, takenOver }: Recovered): Promise<void> {
  const { context, state } = rebuild;
  if (state.strangeClaims && takenOver && !state.fork) await startFork(rebuild, tx);
  if (!state.fork || (!span && (await newestFork(tx))?.id === state.fork)) return;
  await appendJournal(tx, context.author, [{ action: "fork", details: { fork: state.fork, ...span } }]);
}

function startFork({ state }: Rebuild, sql: Sql): Promise<void> {
  state.fork = newForkId();
  return writeRebuildState(sql, state);
}
