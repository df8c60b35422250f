import type { Entry } from "./ledger.js";
import { deletesRows, type Hold, type RunRecord, type Span, type Thread, type Turn } from "./record.js";
import { owedRows } from "./rows.js";
import type { JournalEntry } from "./store.js";

/** The journal says that rows of a thread were destroyed. That explains a loss, and the check asks if it was allowed. */
export interface Destruction {
  action: string;
  at: number;
}

const DESTROYING = ["erase", "erase-rows", "expire"];
/** The keys of the pending writes that LangGraph overwrites. */
const QUESTION_OR_ANSWER = /^write\/.*\/-[34]$/;

/** What happened to each thread: the record, the ledger and the journal, joined by time. */
export class Events {
  /** With the entries of the primaries that were lost. */
  readonly ledger: Entry[];
  readonly owed: Entry[];
  /** The digests of the rows that only a lost primary had: no replica, and no archive. */
  readonly lostWithPrimary = new Set<string>();
  private readonly lostTurns = new Set<Turn>();
  private readonly unreplicatedTurns = new Set<Turn>();
  private readonly unreplicatedAnswers = new Set<Entry>();
  private readonly digests = new Map<string, string>();
  private readonly entries = new Map<string | null, JournalEntry[]>();

  constructor(
    readonly record: RunRecord,
    ledger: Entry[],
    readonly journal: JournalEntry[],
    private readonly digestOf: (schema: string, threadId: string) => string,
  ) {
    const nameOf = ({ at, event, digest }: Entry): string => `${at} ${event} ${digest}`;
    const survived = new Set(ledger.map(nameOf));
    const unreplicated = new Map<string, Entry>();
    const placeOf = ({ thread, key }: Entry): string => `${thread} ${key}`;
    const taken = new Set(
      ledger.filter(({ event, key }) => event === "written" && QUESTION_OR_ANSWER.test(key)).map(placeOf),
    );
    for (const failover of record.failovers) {
      const unarchived = new Set(failover.unarchived);
      for (const entry of failover.ledger.filter((entry) => !survived.has(nameOf(entry)))) {
        unreplicated.set(nameOf(entry), entry);
        const turn = entry.event === "written" && this.turnOf(entry);
        if (turn) this.unreplicatedTurns.add(turn);
        if (turn && taken.has(placeOf(entry))) this.unreplicatedAnswers.add(entry);
        if (!turn || !unarchived.has(entry.digest)) continue;
        this.lostWithPrimary.add(entry.digest);
        this.lostTurns.add(turn);
      }
    }
    this.ledger = [...ledger, ...unreplicated.values()].sort((a, b) => a.at - b.at);
    const stored = new Set(journal.map(({ at, action, thread }) => `${at} ${action} ${thread}`));
    const lostEntries = record.failovers
      .flatMap((failover) => failover.journal)
      .filter(({ at, action, thread }) => !stored.has(`${at} ${action} ${thread}`));
    for (const entry of [...journal, ...lostEntries]) {
      this.entries.get(entry.thread)?.push(entry) ?? this.entries.set(entry.thread, [entry]);
    }
    this.owed = owedRows(this.ledger, (row, at) => this.mayDelete(row, at));
  }

  get threads(): Thread[] {
    return [...this.record.threads.values()];
  }

  /** A thread has one run at a time. */
  turnOf({ thread, at }: Entry): Turn | undefined {
    return this.record.threads.get(thread)?.turns.findLast(({ began, speaker }) => speaker && began <= at);
  }

  /** Whether rows of the turn went with a primary, or `rebuild` said that it had to keep them apart. */
  isLost(thread: Thread, turn: Turn): boolean {
    const reported = this.record.failovers.some(
      (failover) => failover.reported.includes(thread.id) && overlap(failover, turn),
    );
    return this.lostTurns.has(turn) || (reported && this.unreplicatedTurns.has(turn));
  }

  /** A question or answer that only a lost primary had, whose key the application has also written on the replica. */
  isAskedAgain(row: Entry): boolean {
    return this.unreplicatedAnswers.has(row);
  }

  entriesOf({ application, id }: Thread): JournalEntry[] {
    const digest = this.digests.get(id) ?? this.digestOf(application.schema, id);
    this.digests.set(id, digest);
    return this.entries.get(digest) ?? [];
  }

  /** When the store's journal, or by default a lost primary's too, has one of these actions on the thread. */
  timesOf(thread: Thread, actions: string[], where: "stored" | "anywhere" = "anywhere"): Destruction[] {
    return this.entriesOf(thread)
      .filter((entry) => actions.includes(entry.action) && (where === "anywhere" || this.journal.includes(entry)))
      .map(({ action, at }) => ({ action, at: Date.parse(at) }));
  }

  destructionsOf(thread: Thread): Destruction[] {
    return this.timesOf(thread, DESTROYING);
  }

  /** The destructions after the turn began that its owner had asked for, or that its retention allowed. */
  rightfulEnds(thread: Thread, { began, owner }: Turn): Destruction[] {
    return this.destructionsOf(thread).filter(
      ({ action, at }) => at >= began && (action === "expire" ? thread.brief : this.askedToErase(owner) <= at),
    );
  }

  askedToErase(person: string): number {
    return this.record.erasures.find((erasure) => erasure.person === person)?.began ?? Infinity;
  }

  /** The holds that had been acknowledged by then, and not yet been asked to go. */
  holdsOn(thread: Thread, at: number): Hold[] {
    return this.record.holds.filter((hold) => hold.ended < at && at < hold.until && this.covers(hold, thread, at));
  }

  /** The deletions that must last. A plain DELETE is lost with the primary that took it. */
  lastingDeletions({ application, deletions }: Thread): Span[] {
    const isLost = (deletion: Span): boolean =>
      deletesRows(application) && this.record.failovers.some((failover) => overlap(failover, deletion));
    return deletions.filter((deletion) => deletion.acknowledged && !isLost(deletion));
  }

  /** When a receipt said that the turn was erased. A request's own receipt speaks for all of the person's threads. */
  erasuresOf(thread: Thread, turn: Turn): Span[] {
    return this.record.erasures.filter(
      ({ person, erased, complete, began }) =>
        person === turn.owner &&
        turn.ended < began &&
        (erased.includes(thread.id) || (complete && turn.saw !== undefined)),
    );
  }

  /** Whether someone had asked, by then, for what would end the turn's conversation. */
  mayHaveEnded(thread: Thread, turn: Turn, by: number): boolean {
    return (
      thread.deletions.some((deletion) => overlap(deletion, { began: turn.began, ended: by })) ||
      this.rightfulEnds(thread, turn).some(({ at }) => at <= by) ||
      this.isLost(thread, turn)
    );
  }

  private covers({ threadId, person }: Hold, thread: Thread, at: number): boolean {
    if (threadId) return threadId === thread.id;
    const labels = (turn: Turn): boolean =>
      turn.speaker === person &&
      turn.saw !== undefined &&
      turn.ended < at &&
      !this.unreplicatedTurns.has(turn) &&
      !thread.deletions.some((deletion) => deletesRows(thread.application) && deletion.ended >= turn.began) &&
      !this.destructionsOf(thread).some((earlier) => earlier.at >= turn.began && earlier.at < at);
    return thread.turns.some(labels);
  }

  /** The application may delete its rows, but not take from a hold those that it had copied. A wrapper archives them. */
  private mayDelete(row: Entry, at: number): boolean {
    const [thread, turn] = [this.record.threads.get(row.thread), this.turnOf(row)];
    if (!thread || !turn || !deletesRows(thread.application)) return false;
    const copies = ({ copied, began, ended, threadId, person }: Hold): boolean =>
      copied && turn.ended < began && ended < at && (threadId === thread.id || (person === turn.owner && !!turn.saw));
    return !this.record.holds.some(copies);
  }
}

export function overlap(one: Span, other: Span): boolean {
  return one.began <= other.ended && other.began <= one.ended;
}
