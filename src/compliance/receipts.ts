import { createCipheriv, createDecipheriv, createHash, createHmac, randomBytes } from "node:crypto";
import { z } from "zod";
import { NotFoundError, RefusedError, toProblem } from "../base/errors.js";
import {
  dropStoredReceipt,
  isWaiting,
  pendingReceiptIds,
  readCopyRequests,
  readStoredReceipt,
  readTombstones,
  type StoredReceipt,
  wasCancelled,
  writeStoredReceipt,
} from "../catalog/erasures.js";
import type { ThreadName } from "../catalog/journal.js";
import { canonicalJson } from "../catalog/journal-chain.js";
import type { Context } from "../core/context.js";
import { nameKey } from "../core/describe-threads.js";
import { requireCatalog } from "../core/init.js";
import { storeIdentity } from "../core/ownership.js";
import { checkSelection, requireSelection, type Selection } from "../core/select.js";
import { readRecord, writeRecord } from "../core/stored-records.js";
import type { Sql } from "../db/sql.js";
import { ERASURES_PREFIX, threadDigest } from "../store/object-names.js";
import {
  blankReceipt,
  type ErasureReceipt,
  fillFromJournal,
  type Receipt,
  type StoreErasure,
  untouched,
} from "./receipt.js";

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

// A request's record names a person and their threads, which must not outlive the erasure in plain text. It is encrypted
// under its id, and the id is derived from the labels or ids that were asked for, so a retry finds it.

/** What is kept of one request to erase. Each thread's receipt is made from its tombstone and the journal. */
export interface ErasureRecord extends Omit<ErasureReceipt, "id" | "threads" | "dryRun"> {
  id: string;
  threads: (ThreadName & Pick<Receipt, "outcome" | "problem" | "copy">)[];
  /** The tables that may hold more, by schema. */
  tables: [schema: string, tables: string[]][];
  /** `erasure.store`, as it was for whoever asked. */
  namespaces: string[][];
  erasesStore: boolean;
  /** When all of it was done. What happens to its ids after that is no part of it. */
  settledAt?: Date | undefined;
}

const RECEIPTS_PREFIX = `${ERASURES_PREFIX}receipts/`;
const ID = /^[0-9a-f]{32}$/;
const TIMES = ["at", "settledAt", "since", "until"];
const [NONCE_BYTES, TAG_BYTES] = [12, 16];

const storedReceipt = z.object({ idDigest: z.string(), content: z.string(), pendingId: z.string().nullable() });

/** Whether something is left to do. */
export function isOpen({ outcome }: Pick<StoreErasure, "outcome">): boolean {
  return outcome === "pending" || outcome === "failed";
}

export async function* openRecords(sql: Sql): AsyncGenerator<ErasureRecord> {
  for (const id of await pendingReceiptIds(sql)) {
    const record = await readErasureRecord(sql, id);
    // It may have been finished or cancelled since it was listed.
    if (record && isOpen(record)) yield record;
  }
}

/** The records of every request for these labels or, with none, these ids, oldest first; and the id of the next. */
export async function findRecords(
  sql: Sql,
  salt: string,
  { where, threadIds }: Selection,
): Promise<{ records: ErasureRecord[]; nextId: string }> {
  const asked = canonicalJson(where ?? threadIds?.toSorted() ?? []);
  const records: ErasureRecord[] = [];
  for (;;) {
    const nextId = createHmac("sha256", salt).update(`${records.length}\0${asked}`).digest("hex").slice(0, 32);
    const record = await readErasureRecord(sql, nextId);
    if (!record) return { records, nextId };
    records.push(record);
  }
}

export async function readErasureRecord(sql: Sql, id: string): Promise<ErasureRecord | undefined> {
  const stored = ID.test(id) ? await readStoredReceipt(sql, digestOf(id)) : undefined;
  if (!stored) return undefined;
  const bytes = Buffer.from(stored.content, "base64");
  const decipher = createDecipheriv("aes-128-gcm", Buffer.from(id, "hex"), bytes.subarray(0, NONCE_BYTES));
  decipher.setAuthTag(bytes.subarray(-TAG_BYTES));
  const text = Buffer.concat([decipher.update(bytes.subarray(NONCE_BYTES, -TAG_BYTES)), decipher.final()]).toString();
  const record = JSON.parse(text);
  for (const holder of [record, record.selection])
    for (const name of TIMES) if (holder[name]) holder[name] = new Date(holder[name]);
  return record;
}

/** In the catalog, and with `publish` in the store too, where `rebuild` finds it. */
export async function saveRecord(
  context: Context,
  record: ErasureRecord,
  { publish }: { publish: boolean },
): Promise<void> {
  const { id } = record;
  const nonce = randomBytes(NONCE_BYTES);
  const cipher = createCipheriv("aes-128-gcm", Buffer.from(id, "hex"), nonce);
  const content = Buffer.concat([nonce, cipher.update(JSON.stringify(record)), cipher.final(), cipher.getAuthTag()]);
  const pending = isOpen(record);
  const stored = { idDigest: digestOf(id), content: content.toString("base64"), pendingId: pending ? id : null };
  if (publish) await storeReceipt(context, stored);
  await writeStoredReceipt(context.db, stored);
}

export function receiptKey({ idDigest, pendingId }: StoredReceipt): string {
  return `${RECEIPTS_PREFIX}${idDigest}${pendingId ? ".pending" : ""}.receipt`;
}

export async function storeReceipt(context: Context, stored: StoredReceipt): Promise<void> {
  await writeRecord(context, receiptKey(stored), storedReceipt, stored);
  if (!stored.pendingId) await (await context.store()).destroy(`${RECEIPTS_PREFIX}${stored.idDigest}.pending`);
}

export function dropRecord(sql: Sql, { id }: ErasureRecord): Promise<void> {
  return dropStoredReceipt(sql, digestOf(id));
}

/** For `rebuild`. Null for an object that is no receipt. */
export async function readReceiptObject(context: Context, key: string): Promise<StoredReceipt | null> {
  return key.startsWith(RECEIPTS_PREFIX) ? readRecord(context, key, storedReceipt) : null;
}

function digestOf(id: string): string {
  return createHash("sha256").update(id).digest("hex");
}
