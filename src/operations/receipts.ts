import { isWaiting, readCopyRequests, readTombstones, wasCancelled } from "../catalog/erasures.js";
import { NotFoundError, RefusedError, toProblem } from "../errors.js";
import { threadDigest } from "../store/object-names.js";
import type { Context } from "./context.js";
import type { ErasureReceipt, Receipt } from "./erasing/receipt.js";
import { blankReceipt, fillFromJournal, untouched } from "./erasing/receipt.js";
import type { ErasureRecord } from "./erasing/records.js";
import { findRecords, isOpen, readErasureRecord } from "./erasing/records.js";
import { requireCatalog } from "./init.js";
import { nameKey } from "./selection/ids.js";
import type { Selection } from "./selection/select.js";
import { checkSelection, requireSelection } from "./selection/select.js";
import { storeIdentity } from "./storage/ownership.js";

const COPY_WAITS = toProblem(
  new RefusedError("The erasure of this restored copy is waiting", {
    hint: "A dry run of the pending erasures says what for.",
    cliHint: "`coldthread erase --pending --dry-run` says what for.",
  }),
);

/** The receipt with this id, as things stand now. */
export async function erasureReceipt(context: Context, id: string): Promise<ErasureReceipt> {
  await requireCatalog(context);
  const record = await readErasureRecord(context.db, id.trim().toLowerCase());
  if (record) return receiptOf(context, record);
  throw new NotFoundError("There is no receipt with that id", {
    hint: "Check it, or ask by the labels or the thread ids that were erased.",
  });
}

/** The receipts of every request for these labels or, with none, for exactly these ids. Oldest first. */
export async function erasureReceipts(
  context: Context,
  selection: Pick<Selection, "where" | "threadIds">,
): Promise<ErasureReceipt[]> {
  requireSelection(selection);
  await requireCatalog(context);
  const { records } = await findRecords(context.db, (await storeIdentity(context)).salt, checkSelection(selection));
  const receipts: ErasureReceipt[] = [];
  for (const record of records) receipts.push(await receiptOf(context, record));
  return receipts;
}

export async function receiptOf(context: Context, record: ErasureRecord): Promise<ErasureReceipt> {
  const { db } = context;
  const { salt } = await storeIdentity(context);
  const threads: Receipt[] = [];
  const named = new Map(record.threads.map((thread) => [nameKey(thread), thread]));
  for (const thread of named.values()) {
    const digest = threadDigest(salt, thread.schema, thread.threadId);
    const receipt = {
      ...blankReceipt(context, digest, { dryRun: false }),
      ...{ at: record.at, actor: record.actor, case: record.case },
      ...thread,
    };
    const tombstone = (await readTombstones(db, [digest])).get(digest);
    const open = isOpen(thread);
    const waits = open && (await isWaiting(db, thread));
    // A tombstone may be that of an earlier conversation under the id.
    if (open && !waits && (await wasCancelled(db, digest, record.at))) {
      Object.assign(receipt, { outcome: "refused", problem: toProblem(new RefusedError("Its erasure was cancelled")) });
    } else if (tombstone && thread.outcome !== "refused" && !waits) {
      await fillFromJournal(db, receipt, [tombstone], record.settledAt);
      if (tombstone.finishedAt && (thread.outcome === "pending" || tombstone.erasedAt >= record.at))
        Object.assign(receipt, { outcome: "erased", problem: null });
    }
    // A thread that had to wait has come to its copies since the request was recorded.
    for (const { schema, threadId } of isOpen(record) && tombstone ? await readCopyRequests(db, digest) : []) {
      const copy = { schema, threadId, outcome: "pending" as const, problem: COPY_WAITS, copy: true };
      if (!named.has(nameKey(copy))) named.set(nameKey(copy), copy);
    }
    threads.push(withRequest(receipt, record));
  }
  return summaryOf(record, threads, false);
}

/** Adds to a thread's receipt what holds for the whole request. */
export function withRequest(receipt: Receipt, { id, unlabelled, tables, erasesStore }: ErasureRecord): Receipt {
  const remains = {
    ...receipt.remains,
    tables: new Map(tables).get(receipt.schema ?? "") ?? [],
    untouched: untouched(erasesStore),
  };
  return { ...receipt, receiptId: receipt.dryRun || receipt.outcome === "refused" ? null : id, unlabelled, remains };
}

export function summaryOf(record: ErasureRecord, threads: Receipt[], dryRun: boolean): ErasureReceipt {
  const { id, preview, at, actor, selection, participated, unlabelled, longTermStore } = record;
  const outcomes = [...threads, longTermStore].map(({ outcome }) => outcome);
  const outcome =
    (["failed", "pending", "refused"] as const).find((worst) => outcomes.includes(worst)) ??
    (dryRun ? "would-erase" : "erased");
  return {
    id: dryRun ? null : id,
    outcome,
    dryRun,
    preview,
    at,
    actor,
    case: record.case,
    selection,
    threads,
    participated,
    unlabelled,
    longTermStore,
  };
}
