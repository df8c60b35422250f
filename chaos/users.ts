// The people who use a site's applications: they talk, approve one another's refunds, come back, and delete chats.

import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { onCleanup } from "../test/support/cleanup.js";
import type { Actor } from "./actor.js";
import { type Agent, createAgent, type Order } from "./agent.js";
import { type Application, begin, type Thread, type Turn } from "./check/record.js";
import { numbersIn, tagOf } from "./check/tags.js";
import type { Random } from "./random.js";
import type { Site } from "./site.js";
import { eventually, repeat } from "./waiting.js";

const WRAPPED: Application = { name: "JavaScript, wrapped", schema: "public", wrapped: true };

/** In the order in which threads are started. */
export const APPLICATIONS: Application[] = [
  WRAPPED,
  { name: "JavaScript, unwrapped", schema: "public" },
  { name: "Python, wrapped", schema: "python", python: true, wrapped: true },
  { name: "Python, unwrapped", schema: "python", python: true },
  WRAPPED,
  { name: "JavaScript, guarded, with `remove: whole`", schema: "guarded", leavesWhole: true },
  { name: "JavaScript, unwrapped, with `remove: whole`", schema: "public", leavesWhole: true },
];

export interface Chat extends Thread {
  owner: string;
  /** For an approval. */
  waiting: boolean;
  busy: boolean;
}

/** Users come back to the threads that were started last. */
const RECENT = 14;
const PEOPLE = 5;
const AT_ONCE = 4;
const MOST_DUE = 12;
const THREAD_IS_ARCHIVED = "CT001";
/** Once packed, more than one part of an upload. */
const ATTACHMENT_BYTES = 9 << 20;

export class Users {
  /** By the number in their id. */
  readonly chats: Chat[] = [];
  /** Those who have not asked to be erased. */
  readonly people: string[] = [];
  /** While set, the application is down. */
  stopped = false;
  private readonly agents = new Map<Application, Agent>();
  private readonly running = new Set<Promise<unknown>>();
  private recent: Chat[] = [];
  /** Those that were archived lately, and that nobody has been asked to restore since. */
  private archived: Chat[] = [];
  private born = 0;
  private said = 0;
  private turnsDue = MOST_DUE;

  constructor(
    private readonly site: Site,
    private readonly random: Random,
    private readonly wrapper: Actor,
    private readonly operator: Actor,
  ) {
    while (this.people.length < PEOPLE) this.people.push(`person${this.born++}`);
  }

  /** Also after the keys have changed. */
  startApplications(): void {
    const { app, product, python, folder } = this.site;
    for (const application of new Set(APPLICATIONS)) {
      const { schema, wrapped } = application;
      const saver = new PostgresSaver(app, undefined, { schema });
      const options = { env: this.wrapper.env, configFile: `${folder}/coldthread.yaml`, actor: "application" };
      const wrapper = wrapped && !application.python ? product.rehydrating(saver, options) : undefined;
      onCleanup(() => wrapper?.close());
      const agent: Agent = application.python
        ? (order) => python({ ...order, wrapped })
        : createAgent(wrapper ?? saver);
      this.agents.set(application, agent);
    }
  }

  keepTalking(signal: AbortSignal): Promise<void> {
    const { random } = this;
    return repeat(
      signal,
      () => random.below(300),
      async () => {
        if (this.running.size >= AT_ONCE || (this.turnsDue === 0 && !random.oneIn(6))) return;
        this.turnsDue = Math.max(this.turnsDue - 1, 0);
        if (this.recent.length < APPLICATIONS.length || random.oneIn(7)) return void this.takeTurn(this.start());
        if (random.oneIn(8)) return void this.look(random.pick(this.chats));
        const returning = this.archived.findLast((chat) => this.recent.includes(chat));
        const chat = returning && random.oneIn(3) ? returning : random.pick(this.recent);
        void (random.oneIn(9) ? this.deleteChat(chat) : this.takeTurn(chat));
      },
    );
  }

  /** Users never stop, but talk at full speed only while the product keeps up, or they would starve a slow machine. */
  noteArchived(numbers: number[]): void {
    this.archived = [...new Set([...this.archived, ...numbers.flatMap((number) => this.chats[number] ?? [])])].slice(
      -RECENT,
    );
    this.turnsDue = Math.min(this.turnsDue + 3, MOST_DUE);
  }

  async settled(): Promise<void> {
    await Promise.all(this.running);
  }

  someRecent(count: number): Chat[] {
    return this.random.shuffled(this.recent).slice(0, count);
  }

  /** Mostly threads in use, so that a restore may meet a user, a sweep or another restore. */
  idsToRestore(): string[] {
    return [...this.archived.splice(-2), ...this.someRecent(this.random.below(2))].map(({ id }) => id);
  }

  /** The person says nothing more, but a run that is in flight goes on. */
  closeAccount(person: string): void {
    if (!this.people.includes(person)) return;
    this.people.splice(this.people.indexOf(person), 1, `person${this.born++}`);
    this.recent = this.recent.filter(({ owner }) => owner !== person);
  }

  /** Someone else starts a conversation under an erased id, which a repeat of that erasure must leave alone. */
  reuse(chat: Chat, closedAt: number): void {
    const wasAtRest = chat.turns.every(({ speaker, ended }) => !speaker || ended < closedAt);
    if (!chat.application.wrapped || this.people.includes(chat.owner) || !wasAtRest) return;
    Object.assign(chat, { owner: this.random.pick(this.people), waiting: false });
    this.recent = [...this.recent, chat].slice(-RECENT);
  }

  /** Whether the turn ran to its end. */
  async takeTurn(chat: Chat, attachment?: string): Promise<boolean> {
    const { random, people } = this;
    if (chat.busy || this.stopped || !people.includes(chat.owner)) return false;
    // A slow model leaves time for a whole archive between a run's read and its next write.
    const think = random.oneIn(5) ? random.below(chat.application.python ? 300 : 1000) : 0;
    if (chat.waiting) {
      // In a thread that has expired meanwhile, whoever answers would be its first speaker and so its owner.
      const others = people.filter((person) => person !== chat.owner);
      const speaker = chat.application.wrapped && !chat.brief ? random.pick(others) : chat.owner;
      return this.converse(chat, { speaker }, { do: "approve", think });
    }
    const said = this.said++;
    const isRefund = random.oneIn(4) || (chat.application.wrapped && chat.turns.length === 0);
    const text = `${tagOf(said)} ${isRefund ? "A refund" : "A question"}: ${random.noise(60)}`;
    return this.converse(chat, { said, speaker: chat.owner }, { do: "say", text, think, attachment });
  }

  /** Opens the chat, even one that was deleted or erased. */
  async look(chat: Chat): Promise<boolean> {
    const isLarge = chat.id.startsWith("large");
    return !chat.busy && !this.stopped && !isLarge && this.converse(chat, { speaker: null }, { do: "look" });
  }

  /** Whether that was acknowledged. Only a wrapper promises anything for a chat that is deleted while it runs. */
  async deleteChat(chat: Chat): Promise<boolean> {
    const { id, application } = chat;
    if (this.stopped || chat.turns.length === 0 || (chat.busy && !application.wrapped)) return false;
    const deletion = { ...begin(), acknowledged: false };
    chat.deletions.push(deletion);
    chat.waiting = false;
    const work = async (): Promise<void> => {
      if (application.leavesWhole) await this.operator.ask("forget", { actor: "application" }, id, application.schema);
      else await this.agents.get(application)?.({ do: "delete", thread: id });
      deletion.acknowledged = true;
      this.site.findings.count("Chats deleted");
    };
    await this.track(chat, "delete", work, !application.wrapped);
    deletion.ended = Date.now();
    return deletion.acknowledged;
  }

  async startLargeThread(): Promise<void> {
    const attachment = this.random.noise(ATTACHMENT_BYTES);
    await eventually(() => this.takeTurn(this.start("large"), attachment), 60_000, 1000);
  }

  /** Nobody comes back to it, so it expires. */
  async startBriefThread(): Promise<Chat> {
    const chat = this.start("brief");
    await this.takeTurn(chat);
    return chat;
  }

  /** After a failover, what the application knew of its threads may be out of date. */
  forgetApprovals(): void {
    for (const chat of this.chats) chat.waiting = false;
  }

  private start(single?: "large" | "brief"): Chat {
    const number = this.chats.length;
    const application = single ? WRAPPED : (APPLICATIONS[number % APPLICATIONS.length] ?? WRAPPED);
    const [owner, brief] = [this.random.pick(this.people), single ? single === "brief" : number % 4 === 1];
    // LangGraph JS stores no labels, so without a wrapper the id has to name the owner.
    const label = application.wrapped || application.python ? "" : `:${owner}`;
    const kind = `${application.python ? "py" : "js"}-${application.wrapped ? "wrapped" : application.leavesWhole ? "whole" : "plain"}`;
    const id = `${single ?? (brief ? "brief" : "kept")}-${kind}-${number}-chat${label}`;
    const chat: Chat = { id, application, brief, owner, turns: [], deletions: [], waiting: false, busy: false };
    this.chats.push(chat);
    this.site.record.threads.set(id, chat);
    if (!single) this.recent = [...this.recent, chat].slice(-RECENT);
    return chat;
  }

  private async converse(
    chat: Chat,
    who: Pick<Turn, "said" | "speaker">,
    order: Omit<Order, "thread">,
  ): Promise<boolean> {
    const { id, application } = chat;
    const turn: Turn = { ...begin(), ...who, owner: chat.owner };
    chat.turns.push(turn);
    const work = async (): Promise<void> => {
      if (who.speaker) chat.waiting = false;
      const view = await this.agents.get(application)?.({ ...order, thread: id, speaker: who.speaker });
      Object.assign(turn, { saw: numbersIn(`${view?.messages}`), opening: view?.opening, ended: Date.now() });
      if (!who.speaker) return;
      chat.waiting = !!view?.waiting && chat.deletions.every(({ ended }) => ended < turn.began);
      this.site.findings.count(`Turns finished: ${application.name}`);
    };
    await this.track(chat, `${order.do} ${who.said ?? ""} by ${who.speaker}`, work, true);
    turn.ended = Math.min(turn.ended, Date.now());
    this.site.log(`${id}: saw [${turn.saw}]`);
    return turn.saw !== undefined;
  }

  private async track(chat: Chat, what: string, work: () => Promise<void>, occupies: boolean): Promise<void> {
    const { site } = this;
    if (occupies) chat.busy = true;
    site.log(`${chat.id}: ${what}`);
    const running = work().catch(async (error: unknown) => {
      site.log(`${chat.id}: ${what} failed: ${error}`);
      site.findings.count("Turns and deletions that failed, mostly in an outage");
      if (Object(error).code !== THREAD_IS_ARCHIVED) return;
      // As the guard's message says to.
      const request = { schema: chat.application.schema, threadIds: [chat.id] };
      await site.product.restore(site.context, request).catch(() => {});
    });
    this.running.add(running);
    await running;
    this.running.delete(running);
    if (occupies) chat.busy = false;
  }
}
