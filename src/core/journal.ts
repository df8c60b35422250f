// Seals the journal and copies it to the store, on request or in the background.

import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { toProblem, UnavailableError, UsageError } from "../base/errors.js";
import { sleep, waitAfter } from "../base/retry.js";
import { isStillServer, type ServerRecognition } from "../catalog/control.js";
import { readCopyIndex } from "../catalog/dropped-entries.js";
import { appendJournal } from "../catalog/journal.js";
import { JOURNAL_PAGE, readChainHead, readEntryRange, sealPage } from "../catalog/journal-chain.js";
import {
  backlogAge,
  hasNote,
  isNoteShared,
  nextJournalCopy,
  readUnsyncedNotes,
  recordRemovedNote,
  recordStoredJournalCopy,
  recordStoredNote,
  type UnsyncedNote,
} from "../catalog/journal-copies.js";
import type { Sql } from "../db/database.js";
import { SECOND } from "../settings/units.js";
import { readMarker } from "../store/layout.js";
import type { Context, JournalCopying } from "./context.js";
import { dropOldEntries } from "./drop-entries.js";
import { requireCatalog } from "./init.js";
import { noteKey, requireJournalKey, withJournalCopyLock, writeJournalCopy, writeNote } from "./journal-objects.js";
import { recordServerIfChanged, requireOwnership, requireOwnMarker } from "./ownership.js";

const NOTES_AT_ONCE = 8;
/** Entries gather for this long, so that all processes together write about one copy in that time. */
export const COPY_DELAY: number = 3 * SECOND;
const LONGEST_RETRY = 15 * SECOND;
/** How long a process that is ending waits for the store. */
const WAIT_AT_EXIT = 5 * SECOND;
/** A rebuild may hold the journal's lock for hours. */
const LOCK_TIMEOUT = 2 * SECOND;
const DROP_INTERVAL = 60 * SECOND;
const copiersWithBacklog = new Set<JournalCopier>();
const MAX_REASON_LENGTH = 2000;

/** Chains every entry that has been committed. It needs no store. Sealers queue behind one another, a page at a time. */
export async function sealJournal({ db }: Context, lockTimeout = 0): Promise<void> {
  while ((await db.transaction(sealPage, { lockTimeout })) >= JOURNAL_PAGE);
}

/**
 * Seals the journal and copies what is new to the store. Any number of processes may do so at once, and none holds
 * a lock while it waits for the store. Call it outside any transaction.
 */
export async function publishJournal(context: Context, lockTimeout = 0): Promise<void> {
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  await requireCatalog(context);
  await copyJournal(context, await requireOwnership(context, store), lockTimeout);
}

/** For a caller that has found the store to be that server's. */
export async function copyJournal(context: Context, server: ServerRecognition, lockTimeout = 0): Promise<void> {
  const { db } = context;
  // A replica that was promoted meanwhile would fork the store's journal with entries of its own.
  const onServer = <T>(work: (tx: Sql) => Promise<T>): Promise<T> =>
    db.transaction(
      async (tx) => {
        if (await isStillServer(tx, server)) return work(tx);
        throw new UnavailableError("Postgres restarted while the journal was being copied", { hint: "Run it again." });
      },
      { lockTimeout },
    );
  await sealJournal(context, lockTimeout);
  const head = await readChainHead(db);
  let checked: Promise<void> | undefined;
  const requireKey = (): Promise<void> => (checked ??= requireJournalKey(context));
  // Notes go first, so that no journal copy refers to a note that the store does not have yet.
  await syncNotes(context, requireKey);
  for (;;) {
    const copy = await onServer(nextJournalCopy);
    if (!copy) return;
    await requireKey();
    const entries = await readEntryRange(db, copy);
    // Another process may have stored the copy and dropped its entries by now. What is left of them must not replace it.
    if (!(await onServer((tx) => readCopyIndex(tx, copy))))
      await withJournalCopyLock(context, (lock) => writeJournalCopy(context, copy, entries, lock));
    await onServer((tx) => recordStoredJournalCopy(tx, copy));
    if (copy.last >= head.seq) return;
  }
}

async function syncNotes(context: Context, requireKey: () => Promise<void>): Promise<void> {
  for (let after: string | undefined = "0"; after; ) {
    const notes = await readUnsyncedNotes(context.db, after);
    const writes = new Map<string, Promise<void>>();
    if (notes.some(({ note }) => note !== null)) await requireKey();
    await pLimit(NOTES_AT_ONCE).map(notes, (note) => syncNote(context, note, writes));
    after = notes.at(-1)?.id;
  }
}

/** Writes a note to the store, or removes it from there if it has been erased. `writes` are those begun, by key. */
async function syncNote(context: Context, entry: UnsyncedNote, writes: Map<string, Promise<void>>): Promise<void> {
  const { db, log } = context;
  const key = noteKey(entry);
  if (entry.note !== null) {
    const write = writes.get(key) ?? writeNote(context, entry);
    writes.set(key, write);
    // An erasure may remove the note before it is read back. The write then fails, which is no fault if the note is gone.
    const failure = await write.then(
      () => null,
      (error: unknown) => ({ error }),
    );
    if (failure && (await hasNote(db, entry.id))) throw failure.error;
    if (!failure && (await recordStoredNote(db, entry.id))) return;
  }
  try {
    if (!(await isNoteShared(db, entry))) await (await context.store()).remove(key);
    await recordRemovedNote(db, entry.id);
  } catch (error) {
    // A locked bucket refuses, and that must not keep the chain from being copied.
    log.warn({ key, error: toProblem(error).message }, "An erased note is still in the store");
  }
}

/** For a process that is about to exit without having closed its contexts. */
export async function finishCopying(): Promise<void> {
  await Promise.all([...copiersWithBacklog].map((copier) => copier.finish()));
}

/**
 * Copies a context's journal entries to the store in the background, so that no operation waits for that or fails by
 * it. What it cannot copy stays in the catalog for the next process that can.
 */
export class JournalCopier implements JournalCopying {
  delay: number = COPY_DELAY;
  private due = false;
  private watchers = 0;
  private failures = 0;
  private lastCopyError: string | undefined;
  private lastServerError: string | undefined;
  private timer: NodeJS.Timeout | undefined;
  private running: Promise<void> | undefined;
  private finishing = Promise.resolve();
  private readonly closing = new AbortController();
  private nextDrop = 0;
  private droppedThrough = 0;

  constructor(
    private readonly context: () => Context,
    /** Breaks off the requests to a store that does not answer. */
    private readonly dropStore: () => Promise<void>,
  ) {}

  private get closed(): boolean {
    return this.closing.signal.aborted;
  }

  wake(): void {
    this.due = true;
    this.schedule(this.delay);
  }

  watch(): () => void {
    this.watchers++;
    this.wake();
    return () => {
      this.watchers--;
      this.wake();
    };
  }

  finish(): Promise<void> {
    this.finishing = this.finishing.then(async () => {
      clearTimeout(this.timer);
      this.timer = undefined;
      if (!this.due && !this.running) return;
      this.due = false;
      await this.copyRemaining().catch((error: unknown) => this.warn(error));
      if (!this.timer) this.setBacklog(false);
    });
    return this.finishing;
  }

  close(): Promise<void> {
    this.closing.abort();
    return this.finish();
  }

  private schedule(wait: number): void {
    if (this.closed || this.timer || this.running) return;
    this.setBacklog(true);
    this.timer = setTimeout(() => {
      [this.timer, this.due] = [undefined, this.watchers > 0];
      this.running = this.copyWhenDue().then((next) => {
        this.running = undefined;
        if (this.due) this.schedule(next);
        else this.setBacklog(false);
      });
    }, wait).unref();
  }

  /** Returns how long to wait before looking again. */
  private async copyWhenDue(): Promise<number> {
    const context = this.context();
    try {
      if (this.watchers > 0) await this.recordServer();
      const age = await backlogAge(context.db);
      if (age !== null && age >= 0 && age < this.delay) {
        this.due = true;
        return this.delay - age;
      }
      if (age !== null) {
        await upgradeAndSeal(context);
        await publishJournal(context, LOCK_TIMEOUT);
        this.startDropping();
      }
      [this.failures, this.lastCopyError] = [0, undefined];
      return this.delay;
    } catch (error) {
      this.due = true;
      if (!this.closed) this.warn(error);
      return waitAfter(++this.failures, { first: this.delay, longest: LONGEST_RETRY });
    }
  }

  /**
   * Only a service drops old entries, since an application's process should not spend its time on that. Copying does not
   * wait for it, and neither does a process that ends: the next round or sweep carries on.
   */
  private startDropping(): void {
    if (this.watchers === 0 || this.closed || performance.now() < this.nextDrop) return;
    this.nextDrop = Infinity;
    void dropOldEntries(this.context(), { signal: this.closing.signal, after: this.droppedThrough }).then((reached) => {
      [this.droppedThrough, this.nextDrop] = [reached, performance.now() + DROP_INTERVAL];
    });
  }

  /** A failure here must not stop the copying. It is logged once, until it changes or ends. */
  private async recordServer(): Promise<void> {
    const context = this.context();
    try {
      await recordServerIfChanged(context);
      this.lastServerError = undefined;
    } catch (cause) {
      const error = toProblem(cause).message;
      if (error !== this.lastServerError && !this.closed)
        context.log.warn({ error }, "The Postgres server could not be confirmed as the store's owner");
      this.lastServerError = error;
    }
  }

  private async copyRemaining(): Promise<void> {
    const context = this.context();
    if ((await backlogAge(context.db)) === null) return;
    await upgradeAndSeal(context);
    const { url } = await context.store();
    const done = new AbortController();
    const copying = Promise.resolve(this.running).then(async () => {
      if (!done.signal.aborted) await publishJournal(context, LOCK_TIMEOUT);
      return true;
    });
    if (await Promise.race([copying, sleep(WAIT_AT_EXIT, done.signal)]).finally(() => done.abort())) return;
    await this.dropStore();
    throw new UnavailableError(`${url} did not take them within ${WAIT_AT_EXIT / SECOND} seconds`, {
      hint: "Run `coldthread journal verify` once it answers.",
    });
  }

  /** The timer keeps no process alive, so one that ends by itself copies on its way out. */
  private setBacklog(has: boolean): void {
    if (has && copiersWithBacklog.size === 0) process.on("beforeExit", finishCopying);
    if (has) copiersWithBacklog.add(this);
    else copiersWithBacklog.delete(this);
    if (copiersWithBacklog.size === 0) process.off("beforeExit", finishCopying);
  }

  private warn(cause: unknown): void {
    const error = toProblem(cause).message;
    if (error !== this.lastCopyError)
      this.context().log.warn({ error }, "The journal's newest entries are not yet in the store");
    this.lastCopyError = error;
  }
}

/** Sealing needs no store, so the copier does it first: entries are then chained even while the store is down. */
async function upgradeAndSeal(context: Context): Promise<void> {
  await requireCatalog(context);
  await sealJournal(context, LOCK_TIMEOUT);
}

/** Checks the free text that justifies an action. Each key is the name of its flag, for the error. */
export function requireReason(texts: Record<string, string | undefined>): void {
  for (const [name, text] of Object.entries(texts)) {
    if (!text?.trim()) {
      throw new UsageError(`A ${name} is needed`, {
        cliMessage: `--${name} is needed`,
        hint: "It goes into the journal.",
      });
    }
    if (text.length > MAX_REASON_LENGTH || /[\0\p{Cs}]/u.test(text)) {
      const rule = `must be plain text of at most ${MAX_REASON_LENGTH} characters`;
      throw new UsageError(`The ${name} ${rule}`, {
        cliMessage: `--${name} ${rule}`,
        hint: "Refer to a ticket for the rest.",
      });
    }
  }
}

/**
 * Journals the reason given for an operation that does not record one itself. With `threads`, each gets an entry of its
 * own, whose note is erased with the thread.
 */
export async function recordReason(
  { db, author }: Context,
  action: "restore" | "export" | "extract" | "sweep" | "resume",
  reason: string | undefined,
  threads?: { schema: string; threadId: string }[],
): Promise<void> {
  if (reason === undefined) return;
  const entry = { action: `${action}-asked`, note: reason };
  const entries = threads?.map(({ schema, threadId }) => ({ ...entry, thread: { schema, threadId } })) ?? [entry];
  for (const page of chunksOf(entries, JOURNAL_PAGE)) await appendJournal(db, author, page);
}
