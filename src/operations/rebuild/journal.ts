import { KeyError, NotReadyError, toProblem } from "../../errors.js";
import { copyKey, listCopies } from "../journal/names.js";
import { recoverJournal } from "../journal/recover.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** A journal that is cold, or that no key opens, must not keep the archives that can be read from coming back. */
export async function bringJournalBack({ context, store, report }: Rebuild): Promise<void> {
  try {
    report.journal = await recoverJournal(context);
  } catch (error) {
    if (error instanceof KeyError) report.failed++;
    else if (error instanceof NotReadyError) {
      report.cold++;
      for await (const copy of listCopies(store)) await store.thaw({ key: copyKey(copy) });
    } else throw error;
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
