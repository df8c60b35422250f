import { setTimeout as sleep } from "node:timers/promises";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { restore } from "../src/index.js";
import { rehydrating } from "../src/langgraph/index.js";
import { onCleanup } from "../test/support/cleanup.js";
import { type Agent, createAgent, type View } from "./agent.js";
import type { Random } from "./random.js";
import type { Site } from "./site.js";

/** What stands between an application and an archived thread: the wrapper, the guard, or nothing. */
export const PROTECTIONS = ["wrapped", "guarded", "plain"] as const;
export type Protection = (typeof PROTECTIONS)[number];

export interface Thread {
  id: string;
  schema: string;
  protection: Protection;
  /** As the last turn left it. */
  view: View;
  busy: boolean;
  /** A turn failed halfway, or its rows were deleted from outside, so what it should remember is not known. */
  disturbed: boolean;
  deleted: boolean;
}

export interface TurnCounts {
  finished: number;
  /** By the guard. */
  refused: number;
  /** Mostly because Postgres was down. */
  failed: number;
  /** Finished, but without something that was said earlier. */
  forgetful: number;
}

/** Users come back to the threads that were started last. */
const RECENT = 18;
const MOST_DUE = 12;
const THREAD_IS_ARCHIVED = "CT001";
/** Once packed, more than one part of an upload. */
const ATTACHMENT_BYTES = 9 << 20;

/** The users of one site's application. */
export class Conversations {
  readonly threads = new Map<string, Thread>();
  readonly turns = { wrapped: noTurns(), guarded: noTurns(), plain: noTurns() };
  private readonly agents: Record<Protection, Agent>;
  private readonly running = new Set<Promise<unknown>>();
  private recent: Thread[] = [];
  private said = 0;
  private turnsDue = MOST_DUE;

  constructor(
    private readonly site: Site,
    private readonly random: Random,
  ) {
    const saver = (schema: string): PostgresSaver => new PostgresSaver(site.app, undefined, { schema });
    const wrapped = rehydrating(saver("public"), { env: site.env, actor: "chaos" });
    onCleanup(() => wrapped.close());
    // A slow model leaves time for a whole archive between a run's read and its next write.
    const think = (): Promise<unknown> => sleep(random.oneIn(4) ? random.below(1500) : 0);
    this.agents = {
      wrapped: createAgent(wrapped, think),
      guarded: createAgent(saver("guarded"), think),
      plain: createAgent(saver("public"), think),
    };
  }

  async keepTalking(signal: AbortSignal): Promise<void> {
    for (; !signal.aborted; await sleep(this.random.below(400))) {
      if (this.running.size >= 4 || (this.turnsDue === 0 && !this.random.oneIn(10))) continue;
      this.turnsDue = Math.max(this.turnsDue - 1, 0);
      const thread = this.recent.length < 6 || this.random.oneIn(5) ? this.start() : this.random.pick(this.recent);
      if (!this.recent.includes(thread)) this.recent = [...this.recent, thread].slice(-RECENT);
      void this.takeTurn(thread);
    }
  }

  /** Users never stop, but talk at full speed only while the product keeps up, or they would starve a slow machine. */
  hurry(): void {
    this.turnsDue = Math.min(this.turnsDue + 2, MOST_DUE);
  }

  async settled(): Promise<void> {
    await Promise.all(this.running);
  }

  someRecent(count: number): Thread[] {
    return this.random.shuffled(this.recent).slice(0, count);
  }

  /** Whether the turn ran to its end. */
  async takeTurn(thread: Thread): Promise<boolean> {
    if (thread.busy || thread.deleted) return false;
    thread.busy = true;
    const turn = this.converse(thread);
    this.running.add(turn);
    return turn.finally(() => {
      this.running.delete(turn);
      thread.busy = false;
    });
  }

  async startLargeThread(): Promise<void> {
    const attachment = this.random.noise(ATTACHMENT_BYTES);
    const thread = this.start("wrapped");
    // A failed attempt may leave rows, and no user comes back to it.
    Object.assign(thread, { busy: true, disturbed: true });
    for (;;) {
      try {
        return void (await this.agents.wrapped.say(thread.id, "Here is the file", attachment));
      } catch {
        await sleep(500);
      }
    }
  }

  /** Whether the real runtime, with no help, finds the thread as its last turn left it. */
  async remembers({ id, protection, view }: Thread): Promise<boolean> {
    return continues(await this.agents[protection === "guarded" ? "guarded" : "plain"].look(id), view);
  }

  private start(protection = PROTECTIONS[this.threads.size % PROTECTIONS.length] ?? "plain"): Thread {
    const thread: Thread = {
      id: `${protection}-${this.threads.size}-chat`,
      schema: protection === "guarded" ? "guarded" : "public",
      protection,
      view: { messages: [], opening: undefined, waiting: false },
      ...{ busy: false, disturbed: false, deleted: false },
    };
    this.threads.set(thread.id, thread);
    return thread;
  }

  private async converse(thread: Thread): Promise<boolean> {
    const { id, protection, schema } = thread;
    const [agent, counts] = [this.agents[protection], this.turns[protection]];
    const text = `${this.random.oneIn(4) ? "A refund" : "A question"}, number ${this.said++}: ${this.random.noise(60)}`;
    try {
      const view = await (thread.view.waiting ? agent.approve(id) : agent.say(id, text));
      counts.finished++;
      if (!thread.disturbed && !continues(view, thread.view)) {
        counts.forgetful++;
        if (protection === "wrapped") this.site.problems.push(`A turn of ${id} ran without its history`);
      }
      Object.assign(thread, { view, disturbed: thread.deleted });
      return true;
    } catch (error) {
      const refused = Object(error).code === THREAD_IS_ARCHIVED;
      counts[refused ? "refused" : "failed"]++;
      this.site.log(`${id}: ${error}`);
      // As the guard's message says to.
      if (refused) await restore(this.site.context, { schema, threadIds: [id] }).catch(() => {});
      else thread.disturbed = true;
      return false;
    }
  }
}

function continues(now: View, before: View): boolean {
  const sameOpening = before.opening === undefined || now.opening === before.opening;
  return sameOpening && before.messages.every((text, at) => now.messages[at] === text);
}

function noTurns(): TurnCounts {
  return { finished: 0, refused: 0, failed: 0, forgetful: 0 };
}
