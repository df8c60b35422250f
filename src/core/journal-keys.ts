import type { JournalCopy } from "../catalog/journal-chain.js";
import { THREADS_PREFIX } from "../store/object-names.js";
import type { Store } from "../store/store.js";

const COPIES_PREFIX = "journal/chain/";
const COPY_NAME = /^(\d{12})-(\d{12})-([0-9a-f]{64})\.jsonl$/;

/** Two histories never share a key, so neither can overwrite the other. */
export function copyKey({ first, last, lastHash }: JournalCopy): string {
  return `${COPIES_PREFIX}${padded(first)}-${padded(last)}-${lastHash}.jsonl`;
}

/** The store's copies in order: all of them, or those that begin with entry `first`. */
export async function* listCopies(store: Store, first?: number): AsyncGenerator<JournalCopy> {
  for await (const { key } of store.list(COPIES_PREFIX + (first === undefined ? "" : padded(first)))) {
    const [, from, to, lastHash] = COPY_NAME.exec(key.slice(COPIES_PREFIX.length)) ?? [];
    if (lastHash) yield { first: Number(from), last: Number(to), lastHash };
  }
}

/** Beside the thread's archives, so that it goes with them. The reason for an erasure outlives those. */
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
