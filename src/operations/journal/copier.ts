import { backlogAge } from "../../catalog/journal-copies.js";
import { toProblem, UnavailableError } from "../../errors.js";
import { SECOND } from "../../settings/duration.js";
import { sleep } from "../../sleep.js";
import type { Context } from "../context.js";
import { requireCatalog } from "../init.js";
import { followServer } from "../storage/ownership.js";
import { publishJournal, sealJournal } from "./publish.js";

/** Entries gather for this long, so that all processes together write about one copy in that time. */
export const COPY_DELAY: number = 3 * SECOND;
const LONGEST_RETRY = 15 * SECOND;
/** How long a process that is ending waits for the store. */
const LAST_WAIT = 5 * SECOND;
/** A rebuild may hold the journal's lock for hours. */
const LOCK_TIMEOUT = 2 * SECOND;

const withBacklog = new Set<JournalCopier>();

/** For a process that is about to exit without having closed its contexts. */
export async function finishCopying(): Promise<void> {
  await Promise.all([...withBacklog].map((copier) => copier.finish()));
}

/**
 * Copies a context's journal entries to the store in the background, so that no operation waits for that or fails by
 * it. What it cannot copy stays in the catalog for the next process that can.
 */
export class JournalCopier {
  delay: number = COPY_DELAY;
  private due = false;
  private closed = false;
  private watchers = 0;
  private failures = 0;
  private warned: string | undefined;
  private timer: NodeJS.Timeout | undefined;
  private running: Promise<void> | undefined;
  private finishing = Promise.resolve();

  constructor(
    private readonly context: () => Context,
    /** Breaks off the requests to a store that does not answer. */
    private readonly dropStore: () => Promise<void>,
  ) {}

  /** Says that the journal may have new entries. */
  wake(): void {
    this.due = true;
    this.schedule(this.delay);
  }

  /** For a service: until the returned function is called, it also copies what other pools and processes append. */
  watch(): () => void {
    this.watchers++;
    this.wake();
    return () => {
      this.watchers--;
      this.wake();
    };
  }

  /** Copies what is left now. Never throws. */
  finish(): Promise<void> {
    this.finishing = this.finishing.then(async () => {
      clearTimeout(this.timer);
      this.timer = undefined;
      if (!this.due && !this.running) return;
      this.due = false;
      await this.copyLast().catch((error: unknown) => this.warn(error));
      if (!this.timer) this.setBacklog(false);
    });
    return this.finishing;
  }

  close(): Promise<void> {
    this.closed = true;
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
      // Whatever keeps it from that is told by the next attempt to write.
      if (this.watchers > 0) await followServer(context).catch(() => {});
      const age = await backlogAge(context.db);
      if (age !== null && age >= 0 && age < this.delay) {
        this.due = true;
        return this.delay - age;
      }
      if (age !== null) {
        await seal(context);
        await publishJournal(context, LOCK_TIMEOUT);
      }
      [this.failures, this.warned] = [0, undefined];
      return this.delay;
    } catch (error) {
      this.due = true;
      if (!this.closed) this.warn(error);
      return Math.min(this.delay * ++this.failures, LONGEST_RETRY);
    }
  }

  private async copyLast(): Promise<void> {
    const context = this.context();
    if ((await backlogAge(context.db)) === null) return;
    await seal(context);
    const { url } = await context.store();
    const done = new AbortController();
    const copying = Promise.resolve(this.running).then(async () => {
      if (!done.signal.aborted) await publishJournal(context, LOCK_TIMEOUT);
      return true;
    });
    if (await Promise.race([copying, sleep(LAST_WAIT, done.signal)]).finally(() => done.abort())) return;
    await this.dropStore();
    throw new UnavailableError(`${url} did not take them within ${LAST_WAIT / SECOND} seconds`, {
      hint: "Run `coldthread journal verify` once it answers.",
    });
  }

  /** The timer keeps no process alive, so one that ends by itself copies on its way out. */
  private setBacklog(has: boolean): void {
    if (has && withBacklog.size === 0) process.on("beforeExit", finishCopying);
    if (has) withBacklog.add(this);
    else withBacklog.delete(this);
    if (withBacklog.size === 0) process.off("beforeExit", finishCopying);
  }

  private warn(cause: unknown): void {
    const error = toProblem(cause).message;
    if (error !== this.warned)
      this.context().log.warn({ error }, "The journal's newest entries are not yet in the store");
    this.warned = error;
  }
}

/** Before the store is asked, since it needs none. */
async function seal(context: Context): Promise<void> {
  await requireCatalog(context);
  await sealJournal(context, LOCK_TIMEOUT);
}
