import pg from "pg";
import type { Moment } from "./actor.js";
import type { Crew } from "./crew.js";
import type { Random } from "./random.js";
import type { Step } from "./steps.js";
import { eventually, within } from "./waiting.js";

/** The process is held at its step until the strike is over, or calls `release`. */
export interface Strike extends Moment {
  crew: Crew;
  random: Random;
  release(): void;
  /** Tells of every later step of every process, until the strike is over. */
  follow(listener: (moment: Moment) => void): void;
}

export interface Fault {
  kind: string;
  /** Where it strikes, or how. */
  variant: string;
  step: Step;
  when: Moment["when"];
  /** Its share of a round, beside the others' weights. */
  weight: number;
  /** It takes a second or more, so it never gets more than its share. */
  costly?: boolean;
  /** It hits at least once in every round. */
  essential?: boolean;
  /** Only one strike of a name runs at a time. */
  alone?: string;
  /** No other fault strikes meanwhile, which would blur what it did. */
  undisturbed?: boolean;
  suits?(moment: Moment, crew: Crew): boolean;
  /** Brings about a step that does not happen by itself. `isWanted` holds until the fault has hit in this round. */
  provoke?(crew: Crew, isWanted: () => boolean): Promise<void>;
  /** Whether it hit anything. */
  strike(strike: Strike): Promise<boolean>;
}

/** Strikes are paid for by the product's steps, so that work gets through on a machine of any speed. */
const STRIKES_EARNED: Partial<Record<Step, number>> = {
  COMMIT: 1,
  "restore's COMMIT": 1,
  "any statement": 0.25,
  "any request": 0.25,
};
const MOST_SAVED = 6;
/** How many times its share a cheap fault may take, while rarer ones wait for their steps. */
const MOST_AHEAD = 3;
const GIVE_UP_AFTER = 180_000;

interface Entry {
  fault: Fault;
  hits: number;
  striking: number;
  /** From 0 to 1 at first, so that faults of one weight do not all fall due together. */
  phase: number;
  provoked: boolean;
}

/** Sees every step of every process, and lets a fault strike there if it is behind its share of the round. */
export class Director {
  hits = 0;
  private readonly entries: Entry[];
  private readonly totalWeight: number;
  private readonly listeners = new Set<(moment: Moment) => void>();
  private started = false;
  private allowance = 0;
  private failure: unknown;

  constructor(
    faults: Fault[],
    private readonly count: number,
    private readonly crew: Crew,
    private readonly random: Random,
  ) {
    const phase = (): number => random.below(1000) / 1000;
    this.entries = faults.map((fault) => ({ fault, hits: 0, striking: 0, phase: phase(), provoked: false }));
    this.totalWeight = faults.reduce((total, { weight }) => total + weight, 0);
  }

  get tally(): { kind: string; variant: string; hits: number; share: number }[] {
    return this.entries.map(({ fault: { kind, variant, weight }, hits }) => ({
      ...{ kind, variant, hits },
      share: (weight * this.count) / this.totalWeight,
    }));
  }

  /** Whether all the faults hit. */
  async run(): Promise<boolean> {
    this.started = true;
    for (let seen = 0; seen < this.count; seen = this.hits) {
      for (const entry of this.entries.filter((entry) => !entry.provoked && this.isDue(entry))) {
        entry.provoked = true;
        void entry.fault.provoke?.(this.crew, () => entry.hits === 0 && this.hits < this.count);
      }
      const moved = await eventually(() => this.hits > seen || this.failure !== undefined, GIVE_UP_AFTER);
      if (this.failure) throw this.failure;
      if (!moved) return false;
    }
    return true;
  }

  readonly watch = async (moment: Moment): Promise<void> => {
    for (const listener of this.listeners) listener(moment);
    const { step, when, threads } = moment;
    if (when === "before") this.allowance = Math.min(this.allowance + (STRIKES_EARNED[step] ?? 0), MOST_SAVED);
    if (when === "after" && step === "COMMIT") this.crew.users.noteArchived(threads);
    const lead = ({ fault, hits, striking, phase }: Entry): number =>
      // At a rare step, a light fault would always lose to the heavier ones.
      hits + striking === 0 ? (fault.essential ? -1000 : phase - 1) : (hits + striking + phase) / fault.weight;
    const [entry] = this.entries.filter((entry) => this.mayStrike(entry, moment)).sort((a, b) => lead(a) - lead(b));
    if (entry) await new Promise<void>((release) => this.strike(entry, moment, release).finally(release));
    else if (this.hits < this.count) await this.sometimesRace(moment);
  };

  /** An essential fault is due in time to hit in a round of any length. */
  private isDue({ fault, hits, striking, phase }: Entry, ahead = 1): boolean {
    const lacking = this.entries.filter((entry) => entry.fault.essential && entry.hits + entry.striking === 0).length;
    const left = this.count - this.hits - this.entries.reduce((total, entry) => total + entry.striking, 0);
    if (fault.essential && hits + striking === 0 && (left <= lacking || this.hits > phase * this.count))
      return left > 0;
    const lap = Math.min(this.hits + 20, this.count + 10) / this.totalWeight;
    return left > lacking && hits + striking + phase < fault.weight * lap * ahead;
  }

  private mayStrike(entry: Entry, moment: Moment): boolean {
    const { fault } = entry;
    if (
      !this.started ||
      this.failure ||
      fault.step !== moment.step ||
      fault.when !== moment.when ||
      !(fault.suits?.(moment, this.crew) ?? true)
    )
      return false;
    const excludes = (other: Fault): boolean => !!other.undisturbed || (!!fault.alone && other.alone === fault.alone);
    if (this.entries.some((other) => other.striking > 0 && excludes(other.fault))) return false;
    if (fault.essential || fault.provoke) return this.isDue(entry);
    return this.isDue(entry)
      ? this.allowance > -MOST_SAVED
      : !fault.costly && this.allowance > 0 && this.isDue(entry, MOST_AHEAD);
  }

  private async strike(entry: Entry, moment: Moment, release: () => void): Promise<void> {
    const { crew, random, listeners } = this;
    const { fault } = entry;
    const following: ((moment: Moment) => void)[] = [];
    const follow = (listener: (moment: Moment) => void): void => void following.push(listener);
    const tell = (later: Moment): void => following.forEach((listener) => void listener(later));
    const name = `${fault.kind}, ${fault.variant} (${moment.actor.role}) ${moment.threads}`;
    entry.striking++;
    this.allowance--;
    listeners.add(tell);
    crew.site.log(`STRIKE ${name}`);
    const hit = await fault.strike({ ...moment, crew, random, release, follow }).catch((error) => {
      // One fault can take Postgres away from another.
      if (fault.essential || !isOutage(error)) this.failure = error;
      return false;
    });
    listeners.delete(tell);
    entry.striking--;
    entry.provoked = false;
    entry.hits += Number(hit);
    this.hits += Number(hit);
    // What missed now would mostly miss again at once.
    if (!hit) entry.phase += 0.25;
    if (!hit) crew.site.findings.count("Strikes that hit nothing (not counted as faults)");
    crew.site.log(`${hit ? "HIT" : "MISS"} ${name}`);
  }

  /** A user comes back, or a hold is placed, at the worst time. Left to chance, that would be rare. */
  private async sometimesRace({ step, when, threads, actor }: Moment): Promise<void> {
    const { users, operators, site } = this.crew;
    const chat = users.chats[threads[0] ?? -1];
    if (when !== "before" || !chat || actor.role === "application") return;
    const mayBeDestroyed = chat.brief || !users.people.includes(chat.owner);
    if (step.startsWith("thread lock") && actor.role === "operator" && mayBeDestroyed && this.random.oneIn(12)) {
      site.findings.count("Holds placed just before another process locked their thread (not counted as faults)");
      await within(
        operators.hold({ threadId: chat.id }, true).catch(() => {}),
        1000,
      );
    } else if ((step === "thread locks" || step === "delete") && !chat.busy && this.random.oneIn(8)) {
      site.findings.count("Turns started between a snapshot and its delete (not counted as faults)");
      // At the delete a protected turn waits for the thread's lock, which the held process has.
      await within(users.takeTurn(chat), step === "delete" ? 100 : 400);
    }
  }
}

function isOutage(error: unknown): boolean {
  return error instanceof pg.DatabaseError || /ECONN|EPIPE|Connection terminated/.test(`${error}`);
}
