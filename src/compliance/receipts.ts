// Receipts for erased threads and for whole requests, and the encrypted record that each request keeps.

import { createCipheriv, createDecipheriv, createHash, createHmac, randomBytes } from "node:crypto";
import { z } from "zod";
import { NotFoundError, type Problem, RefusedError, toProblem } from "../base/errors.js";
import {
  dropStoredReceipt,
  hasErasureRequest,
  pendingReceiptIds,
  readCopyRequests,
  readErasureEntries,
  readStoredReceipt,
  readTombstones,
  type StoredReceipt,
  type Tombstone,
  type UnreachedCopy,
  wasErasureCancelled,
  writeStoredReceipt,
} from "../catalog/erasures.js";
import { type ExtractCopy, extractsWithThread } from "../catalog/extracts.js";
import { countEntries, type ThreadName } from "../catalog/journal.js";
import { canonicalJson } from "../catalog/journal-chain.js";
import type { Context } from "../core/context.js";
import { threadNameKey } from "../core/find-threads.js";
import { requireCatalog } from "../core/init.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { checkSelection, requireSelection, type Selection, type UnlabelledCount } from "../core/select.js";
import { readRecord, writeRecord } from "../core/stored-records.js";
import type { Sql } from "../db/database.js";
import { ERASURES_PREFIX, threadDigest } from "../store/layout.js";
import type { Remaining } from "../store/store.js";
import type { ErasureOptions } from "./erase-checks.js";
import type { StoreItems } from "./long-term-store.js";

/**
 * `erased`: nothing that coldthread can reach is left. `pending`: a hold, a lock or a run is in the way, and it will
 * come up again. `refused` and `failed`: see `problem`. `would-erase`: a dry run found nothing in the way.
 */
export type ErasureOutcome = "erased" | "pending" | "refused" | "failed" | "would-erase";

/** What became of one thread. It holds nothing of the conversation. */
export interface Receipt {
  /** Both null where an earlier attempt had already removed the id. */
  schema: string | null;
  threadId: string | null;
  /**
   * How the journal and the store name the thread. Empty where `erasePending` reports on a request's long-term store.
   */
  digest: string;
  outcome: ErasureOutcome;
  /** Null if it is `erased` or `would-erase`. */
  problem: Problem | null;
  dryRun: boolean;
  /** Whether this is a restored copy of a thread that was asked for. */
  copy: boolean;
  at: Date;
  actor: string;
  case: string | null;
  /** Of the whole request that it belongs to. Null in a dry run, and where only the thread's erasure is on record. */
  receiptId: string | null;
  /** Threads that lack a label that the request asked for, and so may be the person's. */
  unlabelled: number;
  /** Cases whose filter hold may cover this unlabelled thread, if that is why it was refused. */
  mayBelongTo: string[];
  /** By the erasure so far; in a dry run, the rows and archives that would be. `tableRows` are of `erasure.tables`. */
  destroyed: { rows: number; archives: number; objectVersions: number; uploads: number; tableRows: number };
  remains: {
    objectVersions: Remaining[];
    copies: UnreachedCopy[];
    exportedBundles: number;
    /** Extracts that still have it. A folder leaves the list once `extract` has run on it again. */
    extracts: ExtractCopy[];
    /** Tables that may hold something of the thread, and that `erasure.tables` does not name. */
    tables: string[];
    /** Places that coldthread never touches. */
    untouched: string[];
  };
}

/** What became of the person's part of LangGraph's long-term store. */
export interface LongTermStoreErasure extends StoreItems {
  /** `left`: nothing there was asked for; see `notes`. */
  outcome: ErasureOutcome | "left";
  /** What was left, and why. */
  notes: string[];
}

/** What became of one request to erase. */
export interface ErasureReceipt extends UnlabelledCount {
  /** Fetches it again. Whoever has it can read the names in it. Null if nothing was recorded. */
  id: string | null;
  /** The worst among its parts. */
  outcome: ErasureOutcome;
  dryRun: boolean;
  /** Stands for what was chosen. A request that repeats it is refused if it would choose anything else. */
  preview: string;
  at: Date;
  actor: string;
  case: string | null;
  selection: Selection;
  threads: Receipt[];
  /**
   * Threads in which the person only took part, or whose id others have used too. They stay, and can be erased by id.
   */
  participated: ThreadName[];
  longTermStore: LongTermStoreErasure;
}

/**
 * What is kept of one request to erase. Each thread's receipt is made from its tombstone and the journal.
 *
 * The record names a person and their threads, which must not outlive the erasure in plain text. So it is encrypted
 * under its id, and the id is derived from the labels or ids that were asked for, so that a retry finds it.
 */
export interface ErasureRequestRecord extends Omit<ErasureReceipt, "id" | "threads" | "dryRun"> {
  id: string;
  threads: (ThreadName & Pick<Receipt, "outcome" | "problem" | "copy">)[];
  /** The tables that may hold more, by schema. */
  tables: [schema: string, tables: string[]][];
  /** `erasure.store`, as it was set when the request was made. */
  namespaces: string[][];
  erasesStore: boolean;
  /** When the person's items in the long-term store were last erased. */
  itemsErasedAt?: Date | undefined;
  /** When the request was finished. Later erasures under the same ids are left out of its receipt. */
  settledAt?: Date | undefined;
}

export const NOTHING_DESTROYED: Readonly<Receipt["destroyed"]> = {
  rows: 0,
  archives: 0,
  objectVersions: 0,
  uploads: 0,
  tableRows: 0,
};

const NEVER_TOUCHED = [
  "backups, replicas' delayed copies and archived WAL",
  "the deleted rows' bytes on disk, until Postgres reuses the space",
  "copies of the store",
];

const RESTORED_COPY_WAITS = toProblem(
  new RefusedError("The erasure of this restored copy is waiting", {
    hint: "A dry run of the pending erasures says what for.",
    cliHint: "`coldthread erase --pending --dry-run` says what for.",
  }),
);

const RECEIPTS_PREFIX = `${ERASURES_PREFIX}receipts/`;
const RECEIPT_ID = /^[0-9a-f]{32}$/;
const DATE_FIELDS = ["at", "itemsErasedAt", "settledAt", "since", "until"];
const [NONCE_BYTES, TAG_BYTES] = [12, 16];

const receiptSchema = z.object({ idDigest: z.string(), content: z.string(), pendingId: z.string().nullable() });

/** The receipt with this id, as things stand now. */
export async function erasureReceipt(context: Context, id: string): Promise<ErasureReceipt> {
  await requireCatalog(context);
  const record = await readErasureRecord(context.db, id.trim().toLowerCase());
  if (record) return readCurrentReceipt(context, record);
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
  const { records } = await findErasureRecords(
    context.db,
    (await requireStoreIdentity(context)).salt,
    checkSelection(selection),
  );
  const receipts: ErasureReceipt[] = [];
  for (const record of records) receipts.push(await readCurrentReceipt(context, record));
  return receipts;
}

/** The request's receipt, brought up to date from the tombstones, the waiting erasures and the journal. */
export async function readCurrentReceipt(context: Context, record: ErasureRequestRecord): Promise<ErasureReceipt> {
  const { db } = context;
  const { salt } = await requireStoreIdentity(context);
  const threads: Receipt[] = [];
  const recordedThreads = new Map(record.threads.map((thread) => [threadNameKey(thread), thread]));
  for (const thread of recordedThreads.values()) {
    const digest = threadDigest(salt, thread.schema, thread.threadId);
    const receipt = {
      ...newReceipt(context, digest, { dryRun: false }),
      ...{ at: record.at, actor: record.actor, case: record.case },
      ...thread,
    };
    const tombstone = (await readTombstones(db, [digest])).get(digest);
    const unfinished = isUnfinished(thread);
    const waits = unfinished && (await hasErasureRequest(db, thread));
    // A tombstone may be that of an earlier conversation under the id.
    if (unfinished && !waits && (await wasErasureCancelled(db, digest, record.at))) {
      Object.assign(receipt, { outcome: "refused", problem: toProblem(new RefusedError("Its erasure was cancelled")) });
    } else if (tombstone && thread.outcome !== "refused" && !waits) {
      await fillFromJournal(db, receipt, [tombstone], record.settledAt);
      if (tombstone.finishedAt && (thread.outcome === "pending" || tombstone.erasedAt >= record.at))
        Object.assign(receipt, { outcome: "erased", problem: null });
    }
    // A thread that had to wait was erased after the request was recorded, so the record lacks its restored copies.
    for (const { schema, threadId } of isUnfinished(record) && tombstone ? await readCopyRequests(db, digest) : []) {
      const copy = { schema, threadId, outcome: "pending" as const, problem: RESTORED_COPY_WAITS, copy: true };
      if (!recordedThreads.has(threadNameKey(copy))) recordedThreads.set(threadNameKey(copy), copy);
    }
    threads.push(withRequestFields(receipt, record));
  }
  return buildRequestReceipt(record, threads, false);
}

export function newReceipt(
  { author }: Context,
  digest: string,
  { dryRun, copyOf }: Pick<ErasureOptions, "dryRun" | "copyOf">,
): Receipt {
  return {
    ...{ threadId: null, schema: null, digest, outcome: dryRun ? "would-erase" : "erased", problem: null, dryRun },
    ...{ copy: copyOf !== undefined, at: new Date(), actor: author.actor, case: author.case ?? null },
    ...{ receiptId: null, unlabelled: 0, mayBelongTo: [] },
    destroyed: { ...NOTHING_DESTROYED },
    remains: {
      objectVersions: [],
      copies: [],
      exportedBundles: 0,
      extracts: [],
      tables: [],
      untouched: untouchedPlaces(false),
    },
  };
}

/** Fills in what the journal says was destroyed, and by whom, so that every retry gives the same receipt. */
export async function fillFromJournal(
  sql: Sql,
  receipt: Receipt,
  tombstones: Tombstone[],
  until?: Date,
): Promise<void> {
  const destroyed = { ...NOTHING_DESTROYED };
  for (const { digest, unreachedCopies } of tombstones) {
    const entries = await readErasureEntries(sql, digest, until);
    for (const { details } of entries) {
      for (const name of ["rows", "archives", "uploads", "tableRows"] as const) destroyed[name] += details[name] ?? 0;
      destroyed.objectVersions += details.removed ?? 0;
    }
    const [first] = entries;
    if (first?.action === "erase") Object.assign(receipt, { at: first.at, actor: first.actor, case: first.case });
    receipt.remains.copies.push(...unreachedCopies);
    receipt.remains.exportedBundles += await countEntries(sql, digest, "export");
    receipt.remains.extracts.push(...(await extractsWithThread(sql, digest, until)));
  }
  receipt.destroyed = destroyed;
}

/** Adds to a thread's receipt the fields that come from the whole request. */
export function withRequestFields(
  receipt: Receipt,
  { id, unlabelled, tables, erasesStore }: ErasureRequestRecord,
): Receipt {
  const remains = {
    ...receipt.remains,
    tables: new Map(tables).get(receipt.schema ?? "") ?? [],
    untouched: untouchedPlaces(erasesStore),
  };
  return { ...receipt, receiptId: receipt.dryRun || receipt.outcome === "refused" ? null : id, unlabelled, remains };
}

export function untouchedPlaces(erasesStore: boolean): string[] {
  return [
    erasesStore
      ? "the namespaces of LangGraph's long-term store that erasure.store does not name"
      : "LangGraph's long-term store",
    ...NEVER_TOUCHED,
  ];
}

export function buildRequestReceipt(record: ErasureRequestRecord, threads: Receipt[], dryRun: boolean): ErasureReceipt {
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

export function isUnfinished({ outcome }: Pick<LongTermStoreErasure, "outcome">): boolean {
  return outcome === "pending" || outcome === "failed";
}

export async function* unfinishedRecords(sql: Sql): AsyncGenerator<ErasureRequestRecord> {
  for (const id of await pendingReceiptIds(sql)) {
    const record = await readErasureRecord(sql, id);
    // It may have been finished or cancelled since it was listed.
    if (record && isUnfinished(record)) yield record;
  }
}

/** The records of every request for these labels or, with none, these ids, oldest first; and the id of the next. */
export async function findErasureRecords(
  sql: Sql,
  salt: string,
  selection: Selection,
): Promise<{ records: ErasureRequestRecord[]; nextId: string }> {
  const records: ErasureRequestRecord[] = [];
  for (;;) {
    const nextId = receiptIdOf(salt, selection, records.length);
    const record = await readErasureRecord(sql, nextId);
    if (!record) return { records, nextId };
    records.push(record);
  }
}

/** The id of the request for these labels or, with none, these ids, that follows `earlier` others. */
export function receiptIdOf(salt: string, { where, threadIds }: Selection, earlier: number): string {
  const asked = canonicalJson(where ?? threadIds?.toSorted() ?? []);
  return createHmac("sha256", salt).update(`${earlier}\0${asked}`).digest("hex").slice(0, 32);
}

export async function readErasureRecord(sql: Sql, id: string): Promise<ErasureRequestRecord | undefined> {
  const stored = RECEIPT_ID.test(id) ? await readStoredReceipt(sql, hashReceiptId(id)) : undefined;
  if (!stored) return undefined;
  const bytes = Buffer.from(stored.content, "base64");
  const decipher = createDecipheriv("aes-128-gcm", Buffer.from(id, "hex"), bytes.subarray(0, NONCE_BYTES));
  decipher.setAuthTag(bytes.subarray(-TAG_BYTES));
  const text = Buffer.concat([decipher.update(bytes.subarray(NONCE_BYTES, -TAG_BYTES)), decipher.final()]).toString();
  const record = JSON.parse(text);
  for (const object of [record, record.selection])
    for (const name of DATE_FIELDS) if (object[name]) object[name] = new Date(object[name]);
  return record;
}

/** Writes the record to the catalog and, with `publish`, to the store, where `rebuild` finds it. */
export async function saveErasureRecord(
  context: Context,
  record: ErasureRequestRecord,
  { publish }: { publish: boolean },
): Promise<void> {
  const { id } = record;
  const nonce = randomBytes(NONCE_BYTES);
  const cipher = createCipheriv("aes-128-gcm", Buffer.from(id, "hex"), nonce);
  const content = Buffer.concat([nonce, cipher.update(JSON.stringify(record)), cipher.final(), cipher.getAuthTag()]);
  const pending = isUnfinished(record);
  const stored = { idDigest: hashReceiptId(id), content: content.toString("base64"), pendingId: pending ? id : null };
  if (publish) await writeReceiptObject(context, stored);
  await writeStoredReceipt(context.db, stored);
}

export function receiptKey({ idDigest, pendingId }: StoredReceipt): string {
  return `${RECEIPTS_PREFIX}${idDigest}${pendingId ? ".pending" : ""}.receipt`;
}

export async function writeReceiptObject(context: Context, stored: StoredReceipt): Promise<void> {
  await writeRecord(context, receiptKey(stored), receiptSchema, stored);
  if (stored.pendingId) return;
  const stem = `${RECEIPTS_PREFIX}${stored.idDigest}.`;
  const only = (key: string): boolean => key.startsWith(`${stem}pending`);
  // A large request's receipt is uploaded in parts.
  await (await context.store()).destroy(stem, { only, uploads: [`${stem}pending.receipt`] });
}

export function dropErasureRecord(sql: Sql, { id }: ErasureRequestRecord): Promise<void> {
  return dropStoredReceipt(sql, hashReceiptId(id));
}

/** For `rebuild`. Null for an object that is no receipt. */
export async function readReceiptObject(context: Context, key: string): Promise<StoredReceipt | null> {
  return key.startsWith(RECEIPTS_PREFIX) ? readRecord(context, key, receiptSchema) : null;
}

export function hashReceiptId(id: string): string {
  return createHash("sha256").update(id).digest("hex");
}
