import { randomBytes } from "node:crypto";
import type { ArchiveId, ArchiveRecord } from "../../catalog/archives.js";
import { readThread } from "../../catalog/threads.js";
import { compareThread } from "../../checkpoints/compare.js";
import { findLayout, readLayout } from "../../checkpoints/layout.js";
import { countRows } from "../../checkpoints/presence.js";
import { isShallow, totalOf } from "../../checkpoints/tables.js";
import type { Transaction } from "../../db/transaction.js";
import { DamagedError, NotReadyError, toProblem } from "../../errors.js";
import type { Context } from "../context.js";
import { loadChain } from "../restoring/load.js";
import { explainFailure, resolveChain } from "../restoring/restore-thread.js";
import { waitingOnStore } from "../storage/timeouts.js";
import { type Finding, weigh, withoutLiveRows } from "./verdict.js";

/** Carries a result out of a transaction that must not commit. */
class RolledBack extends Error {
  constructor(readonly finding: Finding) {
    super("A drill is always rolled back");
  }
}

/**
 * Restores one archive into a schema of its own and compares it with the live rows. The transaction never commits, so
 * no other session sees the schema and no kill can leave it behind. It takes no lock that the application waits for.
 */
export async function drillThread(context: Context, archive: ArchiveId): Promise<Finding> {
  const chain: ArchiveRecord[] = [];
  const ending = await context.db
    .transaction(async (tx) => {
      throw new RolledBack(await restoreAndCompare(context, tx, archive, chain));
    }, waitingOnStore(context.settings))
    .catch((error: unknown) => error);
  if (ending instanceof RolledBack) return ending.finding;
  // A thaw costs money, and a sample is no reason to start one.
  const error = ending instanceof NotReadyError ? ending : await explainFailure(context, chain, ending);
  if (error instanceof DamagedError) return { verdict: "damaged", detail: toProblem(error).message, matchedRows: 0 };
  throw error;
}

async function restoreAndCompare(
  context: Context,
  tx: Transaction,
  id: ArchiveId,
  chain: ArchiveRecord[],
): Promise<Finding> {
  const { schema, threadId } = id;
  const before = await readThread(tx, schema, threadId);
  const { rows, headCheckpointId } = await resolveChain(tx, id, before, chain);
  const scratch = { schema: `coldthread_drill_${randomBytes(8).toString("hex")}`, threadId };
  await loadChain({ ...context, db: tx }, tx, chain, scratch, { staged: false, onlyUnderContinuation: false });

  const restored = await readLayout(tx, scratch.schema);
  const count = await countRows(tx, restored, [threadId]);
  // The generations of a chain share some rows.
  const [least, most] = [totalOf(rows), chain.reduce((sum, archive) => sum + totalOf(archive.rows), 0)];
  if (count < least || count > most) {
    return { verdict: "different", detail: `${count} rows restored, where the catalog has ${least}`, matchedRows: 0 };
  }
  const live = await findLayout(tx, schema);
  if (!live) return withoutLiveRows(count);
  const comparison = await compareThread(tx, { restored, live, threadId, headCheckpointId });
  // A trim or a restore may have committed meanwhile.
  const after = await readThread(tx, schema, threadId);
  const deleted = before.status !== "live" || after.status !== "live";
  return weigh(comparison, { shallow: isShallow(live.tables), deleted });
}
