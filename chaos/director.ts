import pg from "pg";
import type { Moment } from "./actor.js";
import type { Crew } from "./crew.js";
import { type Fault, LARGE_UPLOAD_FAULTS } from "./faults.js";
import type { Random } from "./random.js";
import { eventually, within } from "./waiting.js";

const ARMED_AT_ONCE = 40;
/** Strikes are paid for by commits, so that work gets through on a machine of any speed. */
const STRIKES_PER_COMMIT = 2;
const MOST_SAVED = 4;
const GIVE_UP_AFTER = 180_000;
const LARGE_UPLOAD_EVERY = 250;

interface Striking {
  fault: Fault;
  crew: Crew;
  listener?: (moment: Moment) => void;
}

/** The faults of a run, in order. Each comes up once before any comes up again. */
export function deal(faults: Fault[], count: number, random: Random): Fault[] {
  const round = faults.flatMap((fault) => Array<Fault>(fault.weight ?? 1).fill(fault));
  const deck = random.shuffled(faults);
  while (deck.length < count) deck.push(...random.shuffled(round));
  for (let at = faults.length; at < count; at += LARGE_UPLOAD_EVERY) deck.splice(at, 0, ...LARGE_UPLOAD_FAULTS);
  return deck.slice(0, count);
}

/** Sees every step of every process, and lets each fault strike at the next step that suits it. */
export class Director {
  readonly hits: Fault[] = [];
  /** Strikes that found nothing to hit, and were tried again. */
  misses = 0;
  /** Turns that were made to run between a batch's snapshot and its delete. */
  races = 0;
  private readonly armed: Fault[] = [];
  private readonly striking = new Set<Striking>();
  private readonly allowance = new Map<Crew, number>();
  private failure: unknown;

  constructor(
    private readonly deck: Fault[],
    private readonly crews: Crew[],
    private readonly random: Random,
  ) {}

  /** Returns the faults that never found their step or never ended, which should be none. */
  async run(onHit: (hits: number) => void): Promise<Fault[]> {
    for (let seen = 0; seen < this.deck.length; seen = this.hits.length) {
      this.arm();
      const moved = await eventually(() => this.hits.length > seen || this.failure !== undefined, GIVE_UP_AFTER);
      if (this.failure) throw this.failure;
      if (!moved) return [...this.armed.splice(0), ...[...this.striking].map(({ fault }) => fault)];
      onHit(this.hits.length);
    }
    return [];
  }

  readonly watch = async (moment: Moment): Promise<void> => {
    const crew = this.crews.find(({ site }) => site === moment.actor.site);
    if (!crew) return;
    for (const { listener } of this.striking) listener?.(moment);
    if (moment.step.endsWith("COMMIT") && moment.when === "after") {
      this.allow(crew, STRIKES_PER_COMMIT);
      crew.conversations.hurry();
    }
    const fault = this.armed.find((armed) => this.mayStrike(armed, moment, crew));
    if (fault) await new Promise<void>((release) => this.strike(fault, moment, crew, release).finally(release));
    else await this.sometimesRace(moment, crew);
  };

  private arm(): void {
    const dealt = this.hits.length + this.armed.length + this.striking.size;
    for (const fault of this.deck.slice(dealt, this.hits.length + ARMED_AT_ONCE)) this.armOne(fault);
  }

  private armOne(fault: Fault): void {
    this.armed.push(fault);
    void fault.provoke?.(this.crews);
  }

  private allow(crew: Crew, strikes: number): void {
    this.allowance.set(crew, Math.min((this.allowance.get(crew) ?? 0) + strikes, MOST_SAVED));
  }

  private mayStrike(fault: Fault, moment: Moment, crew: Crew): boolean {
    if (fault.step !== moment.step || fault.when !== moment.when || moment.actor.pid === undefined) return false;
    for (const other of fault.provoke ? [] : this.striking) {
      if (fault.alone && other.fault.alone === fault.alone) return false;
      if (other.fault.undisturbed && other.crew === crew) return false;
    }
    const allowed = fault.light || fault.provoke !== undefined || (this.allowance.get(crew) ?? 0) > 0;
    return allowed && (fault.suits?.(moment, crew) ?? true);
  }

  private async strike(fault: Fault, moment: Moment, crew: Crew, release: () => void): Promise<void> {
    const entry: Striking = { fault, crew };
    const follow = (listener: (moment: Moment) => void): void => void Object.assign(entry, { listener });
    this.armed.splice(this.armed.indexOf(fault), 1);
    this.striking.add(entry);
    if (!fault.light) this.allow(crew, -1);
    const hit = await fault.strike({ ...moment, crew, random: this.random, release, follow }).catch((error) => {
      // One fault can take Postgres away from another.
      if (!isOutage(error)) this.failure = error;
      return false;
    });
    this.striking.delete(entry);
    crew.site.log(`${hit ? "HIT" : "MISS"} ${fault.kind}, ${fault.variant} ${moment.threads}`);
    if (hit) return void this.hits.push(fault);
    this.misses++;
    this.armOne(fault);
  }

  /** A user comes back at the worst time. Left to chance, that would be rare. */
  private async sometimesRace({ step, when, threads }: Moment, { conversations }: Crew): Promise<void> {
    if (when !== "before" || (step !== "thread locks" && step !== "delete") || !this.random.oneIn(8)) return;
    const thread = conversations.threads.get(threads[0] ?? "");
    if (!thread || thread.busy || thread.deleted || this.armed.length === 0) return;
    this.races++;
    // At the delete a protected turn waits for the thread's lock, which the held process has.
    await within(conversations.takeTurn(thread), step === "delete" ? 100 : 400);
  }
}

function isOutage(error: unknown): boolean {
  return error instanceof pg.DatabaseError || /ECONN|EPIPE|Connection terminated/.test(`${error}`);
}
