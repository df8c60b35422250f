// The journal's copies and notes in the store: their keys, and how they are written and read.

import { z } from "zod";
import { DamagedError, KeyError, NotReadyError, RefusedError, UsageError } from "../base/errors.js";
import { hasEncryptedArchives } from "../catalog/archives.js";
import { lastPolicy } from "../catalog/journal.js";
import {
  type ChainedEntry,
  chainedEntryOf,
  entryHashOf,
  JOURNAL_PAGE,
  lineOf,
  noteHashOf,
} from "../catalog/journal-chain.js";
import { type JournalCopy, lastJournalCopy, type UnsyncedNote } from "../catalog/journal-copies.js";
import { THREADS_PREFIX } from "../store/layout.js";
import type { Lock, Store } from "../store/store.js";
import type { Context } from "./context.js";
import { getDecrypted, putEncrypted } from "./stored-records.js";

export const COPIES_PREFIX = "journal/chain/";
const COPY_NAME = /^(\d{12})-(\d{12})-([0-9a-f]{64})\.jsonl$/;
const MAX_COPY_BYTES: number = 64 << 20;
const COPIES_AT_ONCE = 16;
const DIGEST = /^[0-9a-f]{64}$/;
const lockRules = z.object({
  retention: z.object({ objectLock: z.enum(["governance", "compliance"]), keep: z.number() }),
  policy: z.object({ rules: z.array(z.object({ keep: z.number().optional() })) }),
});

export interface JournalCopyContent {
  /** The lines that match their own hashes, by entry. */
  entries: Map<number, ChainedEntry>;
  /** Every byte is as the copy's name requires. */
  intact: boolean;
}

/** Two histories never share a key, so neither can overwrite the other. */
export function journalCopyKey({ first, last, lastHash }: JournalCopy): string {
  return `${COPIES_PREFIX}${padded(first)}-${padded(last)}-${lastHash}.jsonl`;
}

/** The store's copies in order: all of them, or those that begin with entry `first`. */
export async function* listJournalCopies(store: Store, first?: number): AsyncGenerator<JournalCopy> {
  for await (const { key } of store.list(COPIES_PREFIX + (first === undefined ? "" : padded(first)))) {
    const [, from, to, lastHash] = COPY_NAME.exec(key.slice(COPIES_PREFIX.length)) ?? [];
    if (lastHash) yield { first: Number(from), last: Number(to), lastHash };
  }
}

/**
 * A thread's note lies beside its archives, so that it is erased with them. The reason for an erasure or an expiry must
 * outlive those, so it lies under `journal/`.
 */
export function noteKey(entry: { action: string; thread: string | null; noteHash: string | null }): string {
  const { action, thread, noteHash } = entry;
  if (!thread || action === "erase" || action === "expire") return `journal/notes/${noteHash}.json`;
  return `${THREADS_PREFIX}${thread.slice(0, 2)}/${thread}/note-${noteHash}.json`;
}

export function isNoteKey(key: string): boolean {
  return /\/note-[0-9a-f]{64}\.json$/.test(key);
}

function padded(seq: number): string {
  return String(seq).padStart(12, "0");
}

export function writeJournalCopy(
  context: Context,
  copy: JournalCopy,
  entries: ChainedEntry[],
  lock?: Lock,
): Promise<void> {
  return putUnlessPresent(context, journalCopyKey(copy), linesOf(entries), lock);
}

export async function readJournalCopy(context: Context, copy: JournalCopy): Promise<JournalCopyContent> {
  const bytes = await getOrEmpty(context, journalCopyKey(copy));
  const valid = bytes.toString().split("\n").flatMap(parseEntry);
  const within = valid.filter(({ seq }) => seq >= copy.first && seq <= copy.last);
  const chained = within.every(
    ({ seq, prev }, at) => seq === copy.first + at && (at === 0 || prev === within[at - 1]?.hash),
  );
  const end = within.at(-1);
  const intact = chained && end?.seq === copy.last && end.hash === copy.lastHash && bytes.equals(linesOf(within));
  return { entries: new Map(within.map((entry) => [entry.seq, entry])), intact: intact };
}

/** In order. A busy server leaves many small copies, and those are fetched several at once. */
export async function* readJournalCopies(
  context: Context,
  copies: Iterable<JournalCopy> | AsyncIterable<JournalCopy>,
): AsyncGenerator<JournalCopyContent & { copy: JournalCopy }> {
  const group: JournalCopy[] = [];
  const readGroup = (): Promise<(JournalCopyContent & { copy: JournalCopy })[]> =>
    Promise.all(group.splice(0).map(async (copy) => ({ copy, ...(await readJournalCopy(context, copy)) })));
  for await (const copy of copies) {
    group.push(copy);
    const entryCount = group.reduce((sum, { first, last }) => sum + last - first + 1, 0);
    if (group.length === COPIES_AT_ONCE || entryCount >= JOURNAL_PAGE) yield* await readGroup();
  }
  yield* await readGroup();
}

export function writeNote(context: Context, entry: UnsyncedNote): Promise<void> {
  return putUnlessPresent(
    context,
    noteKey(entry),
    Buffer.from(`${JSON.stringify({ salt: entry.noteSalt, note: entry.note })}\n`),
  );
}

/** Null unless the store has the very note that the entry commits to. */
export async function readNote(
  context: Context,
  entry: ChainedEntry,
): Promise<{ note: string; noteSalt: string } | null> {
  const { salt, note } = parseObject((await getOrEmpty(context, noteKey(entry))).toString());
  if (typeof salt !== "string" || typeof note !== "string") return null;
  return /^[0-9a-f]{32}$/.test(salt) && noteHashOf(salt, note) === entry.noteHash ? { note, noteSalt: salt } : null;
}

function linesOf(entries: ChainedEntry[]): Buffer {
  return Buffer.from(entries.map((entry) => `${lineOf(entry)}\n`).join(""));
}

function parseEntry(line: string): ChainedEntry[] {
  const entry = parseObject(line) as unknown as ChainedEntry;
  const wellFormed = Number.isSafeInteger(entry.seq) && DIGEST.test(entry.prev) && typeof entry.details === "object";
  return wellFormed && entryHashOf(entry) === entry.hash ? [chainedEntryOf(entry)] : [];
}

function parseObject(text: string): Record<string, unknown> {
  try {
    return { ...JSON.parse(text) };
  } catch (error) {
    // Damaged text counts as an entry or a note that is missing, which the caller reports.
    if (error instanceof SyntaxError) return {};
    throw error;
  }
}

/** Empty for an object that is missing or does not decrypt. A missing key is not damage, and throws. */
async function getOrEmpty(context: Context, key: string): Promise<Buffer> {
  try {
    return (await getDecrypted(context, key, MAX_COPY_BYTES)) ?? Buffer.alloc(0);
  } catch (error) {
    if (error instanceof DamagedError) return Buffer.alloc(0);
    if (error instanceof NotReadyError) await (await context.store()).thaw({ key });
    throw error;
  }
}

/** Another process may be writing the same content to the same key, which a folder refuses. */
async function putUnlessPresent(context: Context, key: string, bytes: Buffer, lock?: Lock): Promise<void> {
  try {
    await putEncrypted(context, key, bytes, lock && { lock });
  } catch (error) {
    if (!(error instanceof RefusedError && bytes.equals(await getOrEmpty(context, key)))) throw error;
  }
}

/**
 * Throws if this process would add plain text to an encrypted store, or use a key that the others may not have. Any
 * process may copy anyone's entries, and its settings may lack the deployment's key.
 */
export async function requireJournalKey(context: Context): Promise<void> {
  const { db, settings } = context;
  const newest = await lastJournalCopy(db, "stored");
  const opened =
    newest &&
    (await getDecrypted(context, journalCopyKey(newest), MAX_COPY_BYTES).catch((error: unknown) => {
      if (!(error instanceof DamagedError || error instanceof NotReadyError)) throw error;
    }));
  if (settings.ageIdentityFile || settings.ageOldIdentityFile) return;
  // A rebuild with no key cannot bring encrypted archives into the catalog.
  if (!(await hasEncryptedArchives(db)) && (opened || !(await storeHasEncryptedArchives(context)))) return;
  throw new KeyError("The store is encrypted, and a process with no key may not copy the journal there", {
    hint: "Set COLDTHREAD_AGE_IDENTITY_FILE.",
  });
}

async function storeHasEncryptedArchives(context: Context): Promise<boolean> {
  for await (const { key } of (await context.store()).list(THREADS_PREFIX)) if (key.endsWith(".age")) return true;
  return false;
}

/**
 * Gives `write` the Object Lock that this process's settings ask for. They may lack the deployment's, so failing that
 * it gives the one that the last sweep used.
 */
export async function withJournalCopyLock(context: Context, write: (lock?: Lock) => Promise<void>): Promise<void> {
  const ownLock = journalCopyLock(context.settings);
  const lock = ownLock ?? journalCopyLock(await lastPolicy(context.db));
  await write(lock).catch((error: unknown) => {
    // The store may have moved since that sweep, or this process may lack the permission.
    if (ownLock || !lock || !(error instanceof UsageError)) throw error;
    context.log.warn({ error: error.message }, "A copy of the journal is written without its Object Lock");
    return write();
  });
}

/** A copy stays as long as any archive that is made now must. */
function journalCopyLock(rules: unknown): Lock | undefined {
  const { data } = lockRules.safeParse(rules);
  if (!data) return undefined;
  const keep = Math.max(data.retention.keep, ...data.policy.rules.map((rule) => rule.keep ?? 0));
  return { mode: data.retention.objectLock, until: new Date(Date.now() + keep) };
}
