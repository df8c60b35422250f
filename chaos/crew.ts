import { Actor, type Watcher } from "./actor.js";
import { Operators } from "./operators.js";
import type { Random } from "./random.js";
import type { Site } from "./site.js";
import { type Chat, Users } from "./users.js";
import { eventually, repeat, within } from "./waiting.js";

const WIND_DOWN = 120_000;

/** Everyone who works on a site at once: users, operators, `worker`, `serve`, the queue's clients and the command line. */
export class Crew {
  readonly users: Users;
  readonly operators: Operators;
  readonly actors: Actor[];
  private readonly services: Map<Actor, string[]>;
  private readonly command: Actor;
  private readonly asking = new AbortController();
  private readonly sweeping = new AbortController();
  private working = true;
  private askers: Promise<unknown>[] = [];
  private running: Promise<unknown>[] = [];

  constructor(
    readonly site: Site,
    private readonly random: Random,
  ) {
    const [operator, wrapper] = [new Actor(site, "operator", true), new Actor(site, "application", true)];
    this.command = new Actor(site, "command", false);
    this.services = new Map([
      [new Actor(site, "worker", true), ["worker"]],
      [new Actor(site, "worker", false), ["serve", "--port", `${site.serve.port}`]],
      [operator, []],
    ]);
    this.actors = [...this.services.keys(), this.command, wrapper];
    this.users = new Users(site, random.fork("users"), wrapper, operator);
    this.operators = new Operators(site, random.fork("operators"), this.users, operator, () => this.restartServices());
  }

  async start(watcher: Watcher): Promise<void> {
    const { signal } = this.asking;
    for (const actor of this.actors) await actor.connect(watcher);
    this.running = [...this.services].map(([actor, args]) => this.keepRunning(actor, args));
    this.users.startApplications();
    const talking = this.users.keepTalking(signal);
    await eventually(() => [...this.services.keys()].every(({ ready }) => ready), WIND_DOWN);
    this.askers = [
      talking,
      this.operators.keepWorking(signal),
      this.every("commands", 40_000, (random) => this.runCommand(random)),
      this.every("sweeps", 12_000, () => this.sweep()),
      this.every("named sweeps", 4000, () => this.sweep(this.users.someRecent(6))),
      this.every("restores", 3000, () => this.restore()),
    ];
  }

  /** Gives each operator `patience` for a first success. Then every job that was asked for must come to an end. */
  async stop(patience = 0): Promise<void> {
    const { problems } = this.site.findings;
    this.sweeping.abort();
    const undone = await this.operators.finish(patience);
    if (patience > 0 && undone.length > 0) problems.push(`The round had none of: ${undone.join("; ")}`);
    this.asking.abort();
    const ended = Promise.all(this.askers).then(() => this.users.settled());
    if (!(await within(ended, WIND_DOWN))) problems.push("A job or a turn never came to an end");
    this.working = false;
    await Promise.all(this.actors.map((actor) => actor.kill()));
    await Promise.all(this.running);
  }

  private async keepRunning(actor: Actor, args: string[]): Promise<void> {
    while (this.working) {
      await actor.run(args.length > 0 ? args : undefined);
      // A worker that starts during a disaster would only be refused.
      if (actor.role === "worker") await eventually(() => this.site.unsettledUntil < Infinity, WIND_DOWN);
    }
  }

  private async restartServices(): Promise<void> {
    for (const actor of this.services.keys()) {
      if (actor.role === "worker" && actor.ready) actor.signal("SIGTERM");
      else await actor.kill();
    }
  }

  private every(name: string, longestPause: number, work: (random: Random) => Promise<unknown>): Promise<void> {
    const random = this.random.fork(name);
    // These would only be refused during a disaster, and slow its end.
    const attempt = async (): Promise<unknown> =>
      this.site.unsettledUntil === Infinity ||
      work(random).catch((error: unknown) => this.site.log(`${name}: ${error}`));
    return repeat(this.sweeping.signal, () => random.below(longestPause), attempt);
  }

  private runCommand(random: Random): Promise<void> {
    const ids = this.users.idsToRestore();
    if (ids.length > 0 && random.oneIn(4)) return this.command.run(["restore", ...ids]);
    const copy = random.oneIn(4) ? ["--keep-rows"] : [];
    return this.command.run(["archive", "--older-than", "0s", "--include", "all", ...copy]);
  }

  private async sweep(chats?: Chat[]): Promise<void> {
    const { product, context, log } = this.site;
    if (chats?.length === 0) return;
    const { failures, error } = await product.archiveOnQueue(context, this.operators.sweepRequest(chats));
    for (const { message } of [...failures, ...(error ? [error] : [])]) log(`sweep: ${message}`);
  }

  private async restore(): Promise<void> {
    const { product, context, log } = this.site;
    const threadIds = this.users.idsToRestore();
    if (threadIds.length === 0) return;
    for (const { message } of (await product.restoreOnQueue(context, { threadIds })).failures)
      log(`restore: ${message}`);
  }
}
