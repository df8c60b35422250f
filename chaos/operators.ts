// What a site's operators ask for, over and over. Each writes down what they were told, for the check.

import { setTimeout as sleep } from "node:timers/promises";
import pLimit from "p-limit";
import type { ArchiveRequest, Context, ErasureReceipt } from "../src/index.js";
import { findTool } from "../test/support/tools.js";
import type { Actor } from "./actor.js";
import { type Acknowledgement, begin, type Hold, type Span } from "./check/record.js";
import type { Random } from "./random.js";
import type { Site } from "./site.js";
import type { Chat, Users } from "./users.js";
import { eventually, repeat } from "./waiting.js";

/** A round goes on until each of these has happened. */
const DONE = {
  sweep: "Sweeps by an operator that archived something",
  restore: "Restores by an operator",
  hold: "Holds placed",
  release: "Holds released",
  waited: "Erasures that had to wait for a hold",
  erase: "Requests by person that erased threads",
  spared: "Erasures that left the threads in which the person had only taken part",
  expire: "Archives expired",
  kept: "Expiries that left a held archive",
  rebuild: "Rebuilds with nothing wrong",
  reclaim: "Tables reclaimed",
  rotate: "Keys rotated",
} as const;

type Author = Required<Context["author"]>;
type Done = keyof typeof DONE;

const MOST_HOLDS = 3;
/** Operators take turns, so that a slow machine is asked for less. */
const AT_ONCE = 2;
const REASON = "A chaos round asked for it";

export class Operators {
  private readonly due = (Object.keys(DONE) as Done[]).filter((done) => done !== "reclaim" || findTool("pg_repack"));
  /** Every hold that was asked for and is not known to be released. One that failed may be in force all the same. */
  private readonly standing = new Set<Omit<Hold, "copied">>();
  private readonly oneExpiryAtATime = pLimit(1);
  private orders = 0;
  private finishing = false;

  constructor(
    private readonly site: Site,
    private readonly random: Random,
    private readonly users: Users,
    private readonly process: Actor,
    private readonly restartEverything: () => Promise<void>,
  ) {}

  /** Goes on with only what has not happened yet. Returns what still has not when the time is up. */
  async finish(milliseconds: number): Promise<string[]> {
    this.finishing = true;
    const undone = (): Done[] => this.due.filter((done) => this.lacks(done));
    this.site.log(`Still to come: ${undone()}`);
    await eventually(() => undone().length === 0, milliseconds);
    return undone().map((done) => DONE[done]);
  }

  async keepWorking(signal: AbortSignal): Promise<void> {
    const { site, random } = this;
    const inTurn = pLimit(AT_ONCE);
    /** The pause is about `seconds`, but short until `awaited` has happened. */
    const every = (seconds: number, awaited: Done, work: () => Promise<unknown>): Promise<void> => {
      const pause = (): number => (this.lacks(awaited) ? Math.min(seconds, 2) : seconds) * (500 + random.below(1000));
      return repeat(signal, pause, async () => {
        if (this.finishing && !this.lacks(awaited) && !(awaited === "sweep" && this.lacks("restore"))) return;
        await work().catch((error: unknown) => site.log(`${awaited}: ${error}`));
      });
    };
    const queued = (work: () => Promise<unknown>): Promise<unknown> => inTurn(() => signal.aborted || work());
    await Promise.all([
      every(1.5, "sweep", () => this.sweep()),
      every(1.5, "restore", () => queued(() => this.restore())),
      every(6, "waited", () => queued(() => this.holdAndErase())),
      every(6, "release", () => queued(() => this.releaseOldest())),
      every(25, "spared", () => queued(() => this.eraseApprover())),
      every(12, "erase", () => queued(() => this.eraseAgain())),
      every(6, "expire", () => queued(() => this.sweepAndExpire())),
      every(40, "kept", () => queued(() => this.holdAndExpire())),
      every(60, "rebuild", () => site.oneRebuildAtATime(() => queued(() => this.rebuild()))),
      findTool("pg_repack") && every(60, "reclaim", () => this.reclaim(this.lacks("reclaim") ? 1 : 3)),
      every(80, "rotate", () => this.rotateKeys()),
    ]);
  }

  /** A sweep of every thread has the default removal. One of named threads may take them whole. */
  sweepRequest(chats?: Chat[]): ArchiveRequest {
    const mode = this.random.oneIn(6) ? "trim" : "archive";
    const request = { mode, olderThan: 0, include: "all" } as const;
    if (!chats) return request;
    const whole = chats.filter(({ application }) => application.wrapped || application.leavesWhole);
    const [named, remove] = whole.length > 0 && this.random.oneIn(2) ? [whole, "whole" as const] : [chats, undefined];
    return { ...request, remove, threadIds: named.map(({ id }) => id) };
  }

  async sweep(chats = this.users.someRecent(5)): Promise<void> {
    if (chats.length === 0) return;
    const [span, author] = [begin(), this.author()];
    const { archived, error } = await this.process.ask("archive", author, this.sweepRequest(chats));
    this.acknowledge(span, { ...author, actions: ["archive", "trim"], count: archived, copiedLater: true });
    this.count("sweep", Math.min(archived, 1));
    if (error) throw new Error(error.message);
  }

  /** Holds the thread, or else all of the person's. Returns once that is acknowledged. */
  async hold(on: { threadId: string } | { person: string }, direct = false): Promise<void> {
    const { site } = this;
    const author = this.author();
    const hold = { ...begin(), ...on, case: author.case, until: Infinity, copied: false };
    const request = { ...selectionOf(hold), case: hold.case, reason: REASON };
    site.log(`Holding ${JSON.stringify(request)}`);
    const placing = direct
      ? site.product.placeHold(site.context, request)
      : this.process.ask("placeHold", author, request);
    const { held, failed } = await placing.finally(() => this.standing.add(hold));
    if ("threadId" in on && held === 0) return;
    site.record.holds.push(Object.assign(hold, { ended: Date.now(), copied: failed === 0 }));
    this.acknowledge(hold, { ...author, actions: ["hold"], count: 1 });
    this.count("hold");
  }

  /** With a context, for when the faults are over. */
  async releaseAll(context: Context): Promise<void> {
    for (const hold of this.standing) await this.release(hold, context);
  }

  async erase(person: string, context?: Context): Promise<ErasureReceipt> {
    const { site, users } = this;
    users.closeAccount(person);
    const erasure = { ...begin(), person, erased: [] as string[], complete: false };
    site.record.erasures.push(erasure);
    site.log(`Erasing ${person}`);
    const request = { where: { user_id: person }, reason: REASON, overrideRetention: true };
    const receipt = await (context
      ? site.product.eraseAll(context, request)
      : this.process.ask("eraseAll", this.author(), request));
    const { threads, outcome, participated, unlabelled } = receipt;
    erasure.erased = threads.flatMap((thread) => (thread.outcome === "erased" ? (thread.threadId ?? []) : []));
    Object.assign(erasure, { ended: Date.now(), complete: outcome === "erased" });
    const outcomes = threads.map((thread) => `${thread.threadId} ${thread.outcome} ${thread.problem?.message ?? ""}`);
    site.log(`Erasure of ${person}: ${outcome}, ${unlabelled} unlabelled: ${outcomes.join("; ")}`);
    if (context) return receipt;

    const attempts = site.record.erasures.filter((attempt) => attempt.person === person);
    if (attempts.find(({ erased }) => erased.length > 0) === erasure) this.count("erase");
    if (participated.length > 0) this.count("spared");
    const cases = site.record.holds.filter((hold) => hold.ended <= erasure.began && hold.until === Infinity);
    if (cases.some((hold) => threads.some(({ problem }) => problem?.message.includes(`"${hold.case}"`))))
      this.count("waited");
    const chat = users.chats.find(({ id, owner }) => owner === person && erasure.erased.includes(id));
    if (chat) users.reuse(chat, attempts[0]?.began ?? 0);
    return receipt;
  }

  /** Erases someone who has answered an approval in another's thread, which must stay. */
  async eraseApprover(): Promise<void> {
    const { chats, people } = this.users;
    const approval = chats
      .filter(({ deletions }) => deletions.length === 0)
      .flatMap(({ turns }) => turns)
      .findLast(
        ({ speaker, owner, saw }) =>
          saw && speaker !== owner && [`${speaker}`, owner].every((it) => people.includes(it)),
      );
    if (approval?.speaker) await this.erase(approval.speaker);
  }

  /**
   * As the superuser and past the proxies, since pg_repack opens connections of its own. A table takes seconds, so it is
   * stopped as by Ctrl-C once it has begun on one more than `most`.
   */
  async reclaim(most: number): Promise<void> {
    const { site } = this;
    const context = site.connect({ COLDTHREAD_DATABASE_URL: site.db.adminUrl });
    const [stop, begun] = [new AbortController(), new Set<string>()];
    const onProgress = ({ table, step }: { table: string; step: string }): void => {
      if (!step.startsWith("removing") && begun.add(table).size > most) stop.abort();
    };
    const watch = { signal: stop.signal, onProgress };
    const reclaiming = site.product.reclaim(context, { freeDisk: 1 << 30, patience: 2000 }, watch);
    const { tables } = await reclaiming.finally(() => context.close());
    for (const { name, result, problem } of tables) site.log(`reclaim: ${name} ${result} ${problem?.message ?? ""}`);
    this.count("reclaim", tables.filter(({ result }) => result === "reclaimed").length);
  }

  async rebuild(): ReturnType<Site["product"]["rebuild"]> {
    const [span, author] = [begin(), this.author()];
    const report = await this.process.ask("rebuild", author);
    if (report.journal && report.failed === 0) this.acknowledge(span, { ...author, actions: ["rebuild"], count: 1 });
    this.site.log(`Rebuilt by an operator: adopted ${report.adopted}, merged ${report.merged}`);
    if (report.inService && !report.tookOver) this.count("rebuild");
    return report;
  }

  /** Left to chance, an expiry seldom has anything to commit. */
  async expireWhile(isWanted: () => boolean): Promise<void> {
    const attempt = async (): Promise<void> => {
      if (this.finishing || !isWanted()) return;
      const { id } = await this.users.startBriefThread();
      const request: ArchiveRequest = { olderThan: 0, include: "all", remove: "whole", threadIds: [id] };
      await this.site.product.archive(this.site.context, request);
      await sleep(1000);
      await this.expire();
    };
    while (!this.finishing && isWanted()) {
      await this.oneExpiryAtATime(() =>
        attempt()
          .catch((error: unknown) => this.site.log(`provoked expiry: ${error}`))
          .then(() => sleep(500)),
      );
    }
  }

  async releaseOldest(): Promise<void> {
    const [oldest] = this.standing;
    if (oldest && (this.standing.size > 1 || (this.lacks("release") && !this.lacks("waited"))))
      await this.release(oldest);
  }

  private async restore(): Promise<void> {
    const threadIds = this.users.idsToRestore();
    if (threadIds.length === 0) return;
    const [span, author] = [begin(), this.author()];
    const { restored } = await this.process.ask("restore", author, { threadIds });
    this.acknowledge(span, { ...author, actions: ["restore"], count: restored, copiedLater: true });
    this.count("restore", restored);
  }

  /** A hold proves little unless something then tries to destroy its threads: their expiry, or their owner. */
  private async holdAndErase(): Promise<void> {
    const chats = this.users.someRecent(Infinity).filter(({ turns }) => turns.some(({ saw }) => saw));
    const chat = chats.find(({ brief }) => brief && this.random.oneIn(2)) ?? chats[0];
    if (!chat) return;
    if (this.standing.size >= MOST_HOLDS && !this.lacks("waited")) return;
    await this.hold(this.random.oneIn(3) ? { person: chat.owner } : { threadId: chat.id });
    if (this.lacks("waited") || (!chat.brief && this.random.oneIn(4))) await this.erase(chat.owner);
  }

  private async release(hold: Omit<Hold, "copied">, context?: Context): Promise<void> {
    const span = begin();
    hold.until = Math.min(hold.until, span.began);
    const request = { ...selectionOf(hold), case: hold.case, reason: REASON };
    this.site.log(`Releasing ${hold.case}`);
    const releasing = context
      ? this.site.product.releaseHold(context, request)
      : this.process.ask("releaseHold", this.author(), request);
    const report = await releasing.catch((error: unknown) => {
      if (Object(error).code !== "not-found") throw error;
    });
    this.standing.delete(hold);
    if (!report || report.failed > 0) return;
    this.acknowledge(span, { case: hold.case, actions: ["release"], count: 1 });
    if (!context) this.count("release");
  }

  /** Repeats a request that is unfinished, and now and then one that is finished. */
  private async eraseAgain(): Promise<void> {
    const { erasures } = this.site.record;
    const finished = new Set(erasures.filter(({ complete }) => complete).map(({ person }) => person));
    const people = [...new Set(erasures.map(({ person }) => person))].slice(-5);
    const person = this.random.shuffled(people).find((person) => !finished.has(person) || this.random.oneIn(4));
    if (person) await this.erase(person);
    // A promoted replica can have the copy of a `reclaim` that went on without it, and that keeps every erasure pending.
    if (this.finishing && findTool("pg_repack")) await this.reclaim(0);
    // Those requests may all be waiting, for a hold or for a killed sweep's upload.
    if (this.lacks("erase") && !this.lacks("spared")) await this.erase(this.random.pick(this.users.people));
  }

  private async sweepAndExpire(): Promise<void> {
    // The other threads that may expire are mostly in use or held.
    if (this.lacks("expire") || this.random.oneIn(2)) await this.sweep([await this.users.startBriefThread()]);
    await this.expire();
  }

  private async expire(): Promise<void> {
    const [span, author] = [begin(), this.author()];
    const { expired, kept } = await this.process.ask("expire", author);
    this.acknowledge(span, { ...author, actions: ["expire"], count: expired });
    this.count("expire", expired);
    this.count("kept", Math.min(kept.held, 1));
  }

  /** Left to chance, a held thread is seldom archived whole and past its date. */
  private async holdAndExpire(): Promise<void> {
    const chat = await this.users.startBriefThread();
    await this.sweep([chat]);
    await Promise.all([this.hold({ threadId: chat.id }), sleep(1000)]);
    await this.expire();
  }

  /** As the manual says, but with no stop: for a while, processes with the old key and the new work side by side. */
  private async rotateKeys(): Promise<void> {
    const { site } = this;
    if (this.lacks("sweep")) return;
    await site.addKey();
    site.log("Rotating the keys");
    site.unsettledUntil = Math.max(site.unsettledUntil, Date.now());
    this.users.startApplications();
    await sleep(this.random.below(1000));
    await this.restartEverything();
    this.count("rotate");
  }

  /** Each order has a case of its own, by which the check finds its entries in the journal. */
  private author(): Author & { case: string } {
    return { actor: "operator", case: `order-${this.orders++}` };
  }

  private acknowledge({ began }: Span, told: Omit<Acknowledgement, keyof Span>): void {
    this.site.record.acknowledgements.push({ ...told, began, ended: Date.now() });
  }

  private lacks(done: Done): boolean {
    return !this.site.findings.work[DONE[done]];
  }

  private count(done: Done, count = 1): void {
    this.site.findings.count(DONE[done], count);
  }
}

export function selectionOf({ threadId, person }: Pick<Hold, "threadId" | "person">): {
  threadIds?: string[];
  where?: Record<string, string>;
} {
  return threadId ? { threadIds: [threadId] } : { where: { user_id: `${person}` } };
}
