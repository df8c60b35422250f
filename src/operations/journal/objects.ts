import { canonicalJson, hashOf, JOURNAL_PAGE, type Link, linkOf, noteHashOf } from "../../catalog/journal-chain.js";
import type { JournalCopy, UnsettledNote } from "../../catalog/journal-copies.js";
import { DamagedError, NotReadyError, RefusedError } from "../../errors.js";
import type { Lock } from "../../store/store.js";
import type { Context } from "../context.js";
import { getSealed, putSealed } from "../storage/sealed-objects.js";
import { copyKey, noteKey } from "./names.js";

export const MAX_COPY_BYTES: number = 64 << 20;
const COPIES_AT_ONCE = 16;
const DIGEST = /^[0-9a-f]{64}$/;

export interface CopyContent {
  /** The lines that match their own hashes, by entry. */
  links: Map<number, Link>;
  /** Every byte is as the copy's name requires. */
  sound: boolean;
}

export function writeCopy(context: Context, copy: JournalCopy, links: Link[], lock?: Lock): Promise<void> {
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

export function writeNote(context: Context, entry: UnsettledNote): Promise<void> {
  return put(context, noteKey(entry), Buffer.from(`${JSON.stringify({ salt: entry.noteSalt, note: entry.note })}\n`));
}

/** Null unless the store has the very note that the entry commits to. */
export async function readNote(context: Context, link: Link): Promise<{ note: string; noteSalt: string } | null> {
  const { salt, note } = parse((await get(context, noteKey(link))).toString());
  if (typeof salt !== "string" || typeof note !== "string") return null;
  return /^[0-9a-f]{32}$/.test(salt) && noteHashOf(salt, note) === link.noteHash ? { note, noteSalt: salt } : null;
}

function linesOf(links: Link[]): Buffer {
  return Buffer.from(links.map((link) => `${canonicalJson(linkOf(link))}\n`).join(""));
}

function parseLink(line: string): Link[] {
  const link = parse(line) as unknown as Link;
  const shaped = Number.isSafeInteger(link.seq) && DIGEST.test(link.prev) && typeof link.details === "object";
  return shaped && hashOf(link) === link.hash ? [linkOf(link)] : [];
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
