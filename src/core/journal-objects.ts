import { z } from "zod";
import { DamagedError, KeyError, NotReadyError, RefusedError, UsageError } from "../base/errors.js";
import { hasEncryptedArchives } from "../catalog/archives.js";
import { lastPolicy } from "../catalog/journal.js";
import {
  type ChainedEntry,
  canonicalJson,
  chainedEntryOf,
  entryHashOf,
  JOURNAL_PAGE,
  type JournalCopy,
  lastJournalCopy,
  noteHashOf,
  type UnsyncedNote,
} from "../catalog/journal-chain.js";
import { THREADS_PREFIX } from "../store/object-names.js";
import type { Lock } from "../store/store.js";
import type { Context } from "./context.js";
import { copyKey, noteKey } from "./journal-keys.js";
import { getSealed, putSealed } from "./stored-records.js";

const MAX_COPY_BYTES: number = 64 << 20;
const COPIES_AT_ONCE = 16;
const DIGEST = /^[0-9a-f]{64}$/;

export interface CopyContent {
  /** The lines that match their own hashes, by entry. */
  links: Map<number, ChainedEntry>;
  /** Every byte is as the copy's name requires. */
  sound: boolean;
}

export function writeCopy(context: Context, copy: JournalCopy, links: ChainedEntry[], lock?: Lock): Promise<void> {
  return put(context, copyKey(copy), linesOf(links), lock);
}

export async function readCopy(context: Context, copy: JournalCopy): Promise<CopyContent> {
  const bytes = await get(context, copyKey(copy));
  const valid = bytes.toString().split("\n").flatMap(parseLink);
  const within = valid.filter(({ seq }) => seq >= copy.first && seq <= copy.last);
  const chained = within.every(
    ({ seq, prev }, at) => seq === copy.first + at && (at === 0 || prev === within[at - 1]?.hash),
  );
  const end = within.at(-1);
  const sound = chained && end?.seq === copy.last && end.hash === copy.lastHash && bytes.equals(linesOf(within));
  return { links: new Map(within.map((link) => [link.seq, link])), sound };
}

/** In order. A busy server leaves many small copies, and those are fetched several at once. */
export async function* readCopies(
  context: Context,
  copies: Iterable<JournalCopy> | AsyncIterable<JournalCopy>,
): AsyncGenerator<CopyContent & { copy: JournalCopy }> {
  const run: JournalCopy[] = [];
  const readRun = (): Promise<(CopyContent & { copy: JournalCopy })[]> =>
    Promise.all(run.splice(0).map(async (copy) => ({ copy, ...(await readCopy(context, copy)) })));
  for await (const copy of copies) {
    run.push(copy);
    const entries = run.reduce((sum, { first, last }) => sum + last - first + 1, 0);
    if (run.length === COPIES_AT_ONCE || entries >= JOURNAL_PAGE) yield* await readRun();
  }
  yield* await readRun();
}

export function writeNote(context: Context, entry: UnsyncedNote): Promise<void> {
  return put(context, noteKey(entry), Buffer.from(`${JSON.stringify({ salt: entry.noteSalt, note: entry.note })}\n`));
}

/** Null unless the store has the very note that the entry commits to. */
export async function readNote(
  context: Context,
  link: ChainedEntry,
): Promise<{ note: string; noteSalt: string } | null> {
  const { salt, note } = parse((await get(context, noteKey(link))).toString());
  if (typeof salt !== "string" || typeof note !== "string") return null;
  return /^[0-9a-f]{32}$/.test(salt) && noteHashOf(salt, note) === link.noteHash ? { note, noteSalt: salt } : null;
}

function linesOf(links: ChainedEntry[]): Buffer {
  return Buffer.from(links.map((link) => `${canonicalJson(chainedEntryOf(link))}\n`).join(""));
}

function parseLink(line: string): ChainedEntry[] {
  const link = parse(line) as unknown as ChainedEntry;
  const shaped = Number.isSafeInteger(link.seq) && DIGEST.test(link.prev) && typeof link.details === "object";
  return shaped && entryHashOf(link) === link.hash ? [chainedEntryOf(link)] : [];
}

function parse(text: string): Record<string, unknown> {
  try {
    return { ...JSON.parse(text) };
  } catch {
    return {};
  }
}

/** Empty for an object that is missing or does not decrypt. A missing key is not damage, and throws. */
async function get(context: Context, key: string): Promise<Buffer> {
  try {
    return (await getSealed(context, key, MAX_COPY_BYTES)) ?? Buffer.alloc(0);
  } catch (error) {
    if (error instanceof DamagedError) return Buffer.alloc(0);
    if (error instanceof NotReadyError) await (await context.store()).thaw({ key });
    throw error;
  }
}

/** Another process may be writing the same content to the same key, which a folder refuses. */
async function put(context: Context, key: string, bytes: Buffer, lock?: Lock): Promise<void> {
  try {
    await putSealed(context, key, bytes, lock && { lock });
  } catch (error) {
    if (!(error instanceof RefusedError && bytes.equals(await get(context, key)))) throw error;
  }
}

// Any process may copy anyone's entries, and its settings may lack the deployment's key or lock.

const lockRules = z.object({
  retention: z.object({ objectLock: z.enum(["governance", "compliance"]), keep: z.number() }),
  policy: z.object({ rules: z.array(z.object({ keep: z.number().optional() })) }),
});

/** Throws if this process would add plain text to an encrypted store, or use a key that the others may not have. */
export async function requireJournalKey(context: Context): Promise<void> {
  const { db, settings } = context;
  const newest = await lastJournalCopy(db, "stored");
  const opened =
    newest &&
    (await getSealed(context, copyKey(newest), MAX_COPY_BYTES).catch((error: unknown) => {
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

/** Has `write` lock a copy as this process's settings ask, or else as the last sweep's did. */
export async function withCopyLock(context: Context, write: (lock?: Lock) => Promise<void>): Promise<void> {
  const own = lockFor(context.settings);
  const lock = own ?? lockFor(await lastPolicy(context.db));
  await write(lock).catch((error: unknown) => {
    // The store may have moved since that sweep, or this process may lack the permission.
    if (own || !lock || !(error instanceof UsageError)) throw error;
    context.log.warn({ error: error.message }, "A copy of the journal is written without its Object Lock");
    return write();
  });
}

/** A copy stays as long as any archive that is made now must. */
function lockFor(rules: unknown): Lock | undefined {
  const { data } = lockRules.safeParse(rules);
  if (!data) return undefined;
  const keep = Math.max(data.retention.keep, ...data.policy.rules.map((rule) => rule.keep ?? 0));
  return { mode: data.retention.objectLock, until: new Date(Date.now() + keep) };
}
