import { setTimeout as sleep } from "node:timers/promises";
import { archiveOnQueue, restoreOnQueue } from "../workers/requests.js";
import { Actor, type Watcher } from "./actor.js";
import { Conversations, type Thread } from "./conversations.js";
import type { Random } from "./random.js";
import type { Site } from "./site.js";
import { within } from "./waiting.js";

export const EVERY_THREAD = ["--older-than", "0s", "--include", "all"];
const WIND_DOWN = 180_000;

/** Everyone who works on a site at once: users, two workers, those who queue jobs for them, and the command line. */
export class Crew {
  readonly conversations: Conversations;
  readonly actors: Actor[];
  private readonly asking = new AbortController();
  private working = true;
  private askers: Promise<unknown>[] = [];
  private workers: Promise<unknown>[] = [];

  constructor(
    readonly site: Site,
    private readonly random: Random,
  ) {
    this.conversations = new Conversations(site, random.fork("users"));
    this.actors = [new Actor(site, "worker"), new Actor(site, "worker"), new Actor(site, "command")];
  }

  async start(watcher: Watcher): Promise<void> {
    for (const actor of this.actors) {
      await actor.connect(watcher);
      if (actor.role === "worker") this.workers.push(this.keepWorking(actor));
      else this.askers.push(this.repeat("commands", 8000, (random) => this.command(actor, random)));
    }
    this.askers.push(
      this.conversations.keepTalking(this.asking.signal),
      this.repeat("sweeps", 1000, (random) => this.sweep(random)),
      this.repeat("named sweeps", 1000, (random) => this.sweep(random, this.conversations.someRecent(6))),
      this.repeat("restores", 1000, (random) => this.restore(random)),
      this.repeat("other restores", 1000, (random) => this.restore(random)),
    );
  }

  /** Once the faults are over, every job that was asked for must come to an end. */
  async stop(): Promise<void> {
    this.asking.abort();
    const ended = Promise.all(this.askers).then(() => this.conversations.settled());
    if (!(await within(ended, WIND_DOWN))) this.site.problems.push("A job or a turn never came to an end");
    this.working = false;
    await Promise.all(this.actors.map((actor) => actor.kill()));
    await Promise.all(this.workers);
  }

  private async keepWorking(actor: Actor): Promise<void> {
    while (this.working) await actor.run(["worker"]);
  }

  private async repeat(name: string, longestPause: number, work: (random: Random) => Promise<unknown>): Promise<void> {
    const random = this.random.fork(name);
    const { signal } = this.asking;
    for (;;) {
      await sleep(random.below(longestPause), undefined, { signal }).catch(() => {});
      if (signal.aborted) return;
      await work(random).catch((error: unknown) => this.site.log(`${name}: ${error}`));
    }
  }

  private async command(actor: Actor, random: Random): Promise<void> {
    const { schema, threadIds } = await this.someArchived(random);
    const copy = random.oneIn(4) ? ["--keep-rows"] : [];
    const restoring = threadIds.length > 0 && random.oneIn(4);
    await actor.run(restoring ? ["restore", "--schema", schema, ...threadIds] : ["archive", ...EVERY_THREAD, ...copy]);
  }

  private async sweep(random: Random, threads?: Thread[]): Promise<void> {
    const mode = random.oneIn(5) ? "trim" : "archive";
    const remove = random.oneIn(2) ? "auto" : "whole";
    const request = { mode, remove, olderThan: 0, include: "all", threadIds: threads?.map(({ id }) => id) } as const;
    const { failures, error } = await archiveOnQueue(this.site.context, request);
    for (const { message } of [...failures, ...(error ? [error] : [])]) this.site.log(message);
  }

  private async restore(random: Random): Promise<void> {
    const request = await this.someArchived(random);
    if (request.threadIds.length === 0) return;
    for (const { message } of (await restoreOnQueue(this.site.context, request)).failures) this.site.log(message);
  }

  /** Among the threads that are in use, so that a restore may meet a user, a sweep or another restore. */
  private async someArchived(random: Random): Promise<{ schema: string; threadIds: string[] }> {
    const schema = random.oneIn(3) ? "guarded" : "public";
    const { rows } = await this.site.admin.query<{ id: string }>(
      `select thread_id as id from coldthread.threads where schema_name = $1 and status <> 'live'
        and thread_id = any($2) order by array_position($2, thread_id) limit 3`,
      [schema, this.conversations.someRecent(Infinity).map(({ id }) => id)],
    );
    return { schema, threadIds: rows.map(({ id }) => id) };
  }
}
