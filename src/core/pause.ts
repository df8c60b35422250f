// Pauses deletion, and lifts a pause. Deletion is allowed only while no pause stands.

import { NotFoundError, RefusedError } from "../base/errors.js";
import { counted } from "../base/text.js";
import { addPause, describePauses, type Pause, readPauses, removePause } from "../catalog/control.js";
import { appendJournal } from "../catalog/journal.js";
import { waitForCommits } from "../catalog/locks.js";
import { migrate } from "../catalog/migrate.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";

export interface PauseResult {
  paused: true;
  /** What `resume` takes to lift this pause. */
  pauseId: number;
  /** All that stand, oldest first. */
  pauses: Pause[];
}

export interface ResumeResult {
  /** Another pause still stands. */
  paused: boolean;
  wasPaused: boolean;
  lifted: Pause | null;
  /** Those that still stand, oldest first. */
  pauses: Pause[];
}

/**
 * Once this returns, no process deletes a row until this pause is lifted. It needs no store, since a broken store may
 * be the reason.
 */
export async function pause({ db, author }: Context, reason: string): Promise<PauseResult> {
  await migrate(db);
  const result = await db.transaction(async (tx): Promise<PauseResult> => {
    const pauseId = await addPause(tx, author.actor, reason);
    await appendJournal(tx, author, [{ action: "pause", note: reason, details: { pause: pauseId } }]);
    return { paused: true, pauseId, pauses: await readPauses(tx) };
  });
  // Commits that start from now on see the pause. This waits for those that had already looked.
  await waitForCommits(db);
  return result;
}

/** Lifts one pause. It need not be named while it is the only one. */
export async function resume(
  context: Context,
  { pauseId }: { pauseId?: number | undefined } = {},
): Promise<ResumeResult> {
  await requireCatalog(context);
  return context.db.transaction(async (tx) => {
    const chosen = choosePause(await readPauses(tx), pauseId);
    const lifted = chosen && (await removePause(tx, chosen.id)) ? chosen : null;
    if (lifted) {
      await appendJournal(tx, context.author, [
        { action: "resume", note: lifted.reason, details: { pause: lifted.id } },
      ]);
    }
    const pauses = await readPauses(tx);
    return { paused: pauses.length > 0, wasPaused: chosen !== undefined, lifted, pauses };
  });
}

function choosePause(standing: Pause[], pauseId: number | undefined): Pause | undefined {
  if (pauseId !== undefined) {
    const named = standing.find(({ id }) => id === pauseId);
    if (named) return named;
    throw new NotFoundError(`Pause ${pauseId} does not stand, so nothing was lifted`, {
      hint: standing.length > 0 ? `${describePauses(standing)}.` : "Deletion is not paused.",
    });
  }
  // The caller's name cannot choose among several: people and scripts often share one account.
  if (standing.length < 2) return standing[0];
  throw new RefusedError(
    `${counted(standing.length, "pause")} stand, so none was lifted. ${describePauses(standing)}`,
    {
      hint: "Give the number of the one to lift, as pauseId.",
      cliHint: "Run `coldthread resume NUMBER` for the one to lift.",
    },
  );
}
