// The promises, each as a function of what happened and of what is there now.

import { type Events, overlap } from "./events.js";
import type { Findings } from "./findings.js";
import type { Entry, LiveRows } from "./ledger.js";
import { CLONE_ACTOR, deletesRows, type Thread, type Turn } from "./record.js";
import { currentConversation, inventedRows } from "./rows.js";
import type { Archive } from "./store.js";

/** Where rows are at one time. Nothing may be writing meanwhile. */
export interface Holdings {
  when: string;
  live: LiveRows;
  /** Everything in the store that is or may be an archive. Null if it does not unpack. */
  stored: Map<string, Archive | null>;
  /** What `coldthread list` gives. An object that it does not name saves no row. */
  listed: Pick<Archive, "key" | "sha256" | "generation">[];
}

interface Message {
  thread: Thread;
  turn: Turn;
  said: number;
}

/** The listed archives that are in the store, whole. */
export function soundArchives({ stored, listed }: Holdings): Archive[] {
  return listed.flatMap(({ key, sha256, generation }) => {
    const archive = stored.get(key);
    // `rebuild` gives the second of two archives with one number a new one.
    return archive?.sha256 === sha256 ? { ...archive, generation } : [];
  });
}

/**
 * Every row is in Postgres or a sound archive, unless its end was asked for, or a disaster took its only copy. Returns
 * what became of each that is gone.
 */
export function checkRows(events: Events, holdings: Holdings, findings: Findings): Map<Entry, string> {
  const { when, live, listed } = holdings;
  const { lostArchives, threads } = events.record;
  const sound = soundArchives(holdings);
  const archived = new Set(sound.flatMap(({ digests }) => digests));
  const lostWithStore = new Set(lostArchives.flatMap(({ digests }) => digests));
  const fateOf = (row: Entry): string => {
    const [thread, turn] = [threads.get(row.thread), events.turnOf(row)];
    if (!thread || !turn) return "lost";
    const [end] = events.rightfulEnds(thread, turn);
    if (end) return end.action === "expire" ? "expired" : "erased";
    if (events.lostWithPrimary.has(row.digest)) return "only on a lost primary";
    if (lostWithStore.has(row.digest)) return "only in an archive that an older store lacked";
    if (events.timesOf(thread, ["erase"]).some(({ at }) => at >= turn.began)) return "erased unasked";
    return events.holdsOn(thread, Date.now()).length > 0 ? "lost under a hold" : "lost";
  };
  const missing = events.owed.filter(({ digest }) => !live.digests.has(digest) && !archived.has(digest));
  const gone = new Map(missing.map((row) => [row, fateOf(row)]));
  const namesOf = (fate: string): string[] => missing.filter((row) => gone.get(row) === fate).map(nameOf);
  findings.violated("rows", `rows are lost ${when}`, namesOf("lost"));
  findings.violated("held", `rows of held threads are lost ${when}`, namesOf("lost under a hold"));
  findings.violated("others", `rows of people who never asked are erased ${when}`, namesOf("erased unasked"));
  findings.violated("rows", "rows were restored that nobody wrote", inventedRows(events.ledger).map(nameOf));
  const accounted = new Set([...sound, ...lostArchives].map(({ key }) => key));
  const unsound = listed.map(({ key }) => key).filter((key) => !accounted.has(key));
  findings.violated("rows", `listed archives are damaged or missing ${when}`, unsound);
  return gone;
}

/** No upload that the store dropped became an archive. A later erasure or expiry would hide the loss from `checkRows`. */
export function checkDroppedUploads(events: Events, findings: Findings): void {
  const keys = events.threads
    .flatMap((thread) => events.entriesOf(thread))
    .map(({ details }) => `${Object(details).key}`);
  const committed = events.record.droppedUploads.filter((dropped) => keys.includes(dropped));
  findings.violated("rows", "uploads that the store had dropped were committed", committed);
}

/** Nothing took a thread, or one of its archives, between its hold's acknowledgement and the request to release it. */
export function checkHolds(events: Events, findings: Findings): void {
  const destroyed = events.threads.flatMap((thread) =>
    events
      .timesOf(thread, ["erase", "erase-rows", "expire", "supersede"])
      .flatMap(({ action, at }) =>
        events.holdsOn(thread, at).map((hold) => `${action} of ${thread.id} (${hold.case})`),
      ),
  );
  findings.violated("held", "threads were destroyed under a hold", destroyed);
  const wasWanted = (thread: Thread): boolean =>
    [
      ...events.record.erasures.filter(({ person }) => thread.turns.some(({ owner }) => owner === person)),
      ...events.record.acknowledgements.filter(({ actions }) => thread.brief && actions.includes("expire")),
    ].some(({ began }) => events.holdsOn(thread, began + 1).length > 0);
  findings.checked("held", events.threads.filter(wasWanted).length);
}

/** What each turn found: all that was said before, and nothing that had been deleted or erased. */
export function checkTurns(events: Events, findings: Findings): void {
  const [forgetful, deleted, erased]: [string[], string[], string[]] = [[], [], []];
  for (const thread of events.threads) {
    const { application, turns } = thread;
    const archivings = events.timesOf(thread, ["archive", "trim"]);
    for (const [at, turn] of turns.entries()) {
      const { saw } = turn;
      if (!saw) continue;
      const earlier = messagesOf(thread, turns.slice(0, at));
      const expected = earlier.filter((old) => old.turn.saw && !events.mayHaveEnded(thread, old.turn, turn.ended));
      const last = expected.at(-1)?.turn;
      const lacks = expected.find(({ said }) => !saw.includes(said)) ?? (last && last.opening !== turn.opening);
      const name = (message?: Message): string => `${thread.id} turn ${at}${message ? ` (said ${message.said})` : ""}`;
      if (lacks && application.leavesWhole) findings.count(`Turns without their history: ${application.name}`);
      else if (lacks) forgetful.push(name(lacks === true ? undefined : lacks));
      if (last && !application.leavesWhole && archivings.some(({ at }) => at > last.began && at < turn.ended))
        findings.checked("history", 1);

      const seen = earlier.filter(({ said }) => saw.includes(said));
      deleted.push(...seen.filter((message) => isDeleted(events, message, turn.began)).map(name));
      erased.push(...seen.filter((message) => isErased(events, message, turn.began)).map(name));
    }
  }
  findings.violated("history", "turns ran without their history", forgetful);
  findings.violated("deleted", "times a user was shown what they had deleted", deleted);
  findings.violated("erased", "times a user was shown what had been erased", erased);
}

/** Nothing is left of what a receipt called erased. With `everyone`, nothing of anyone who asked. */
export function checkErased(events: Events, holdings: Holdings, findings: Findings, everyone: boolean): void {
  const { when, live, stored } = holdings;
  const archives = [...stored.values()].flatMap((archive) => archive ?? []);
  const isDue = (thread: Thread, turn: Turn): boolean =>
    everyone
      ? turn.saw !== undefined && events.askedToErase(turn.owner) < Infinity
      : isErased(events, { thread, turn }, Infinity);
  const messages = allMessages(events).filter(({ thread, turn }) => isDue(thread, turn));
  const said = new Set([...live.said, ...archives.flatMap((archive) => archive.said)]);
  const left = messages.filter((message) => said.has(message.said));
  findings.violated("erased", `erased messages are in Postgres or the store ${when}`, left.map(nameOfMessage));

  const digests = new Set([...live.digests, ...archives.flatMap((archive) => archive.digests)]);
  const rows = events.owed.filter((row) => {
    const [thread, turn] = [events.record.threads.get(row.thread), events.turnOf(row)];
    return digests.has(row.digest) && thread && turn && isDue(thread, turn);
  });
  findings.violated("erased", `erased rows are in Postgres or the store ${when}`, rows.map(nameOf));
  if (!everyone) return;
  findings.checked("erased", messages.length);
  const isOthers = ({ speaker, owner, saw, ended }: Turn): boolean =>
    !!saw &&
    !!speaker &&
    ended < events.askedToErase(speaker) &&
    events.askedToErase(speaker) < events.askedToErase(owner);
  findings.checked("others", events.threads.filter(({ turns }) => turns.some(isOthers)).length);
}

/** After `restore --all`: every conversation that nobody ended is back, and none that its user deleted. */
export function checkRestored(events: Events, live: LiveRows, gone: Map<Entry, string>, findings: Findings): void {
  const deleted = allMessages(events).filter((message) => isDeleted(events, message, Infinity));
  const back = deleted.filter(({ said }) => live.said.has(said));
  findings.violated("deleted", "deleted messages came back with `restore --all`", back.map(nameOfMessage));
  findings.checked("deleted", deleted.length);

  const rowsOf = new Map<string, Entry[]>();
  for (const row of events.owed) rowsOf.get(row.thread)?.push(row) ?? rowsOf.set(row.thread, [row]);
  // A thread that lacks one of its archives is refused whole.
  for (const { threadId } of events.record.lostArchives) rowsOf.delete(threadId);
  const due = events.threads.flatMap((thread) => {
    const isDue = (row: Entry): boolean => {
      const turn = events.turnOf(row);
      return (
        !gone.has(row) &&
        !events.isAskedAgain(row) &&
        turn !== undefined &&
        !events.mayHaveEnded(thread, turn, Infinity)
      );
    };
    const mayStartAnew = thread.application.leavesWhole ?? false;
    return currentConversation(rowsOf.get(thread.id) ?? [], mayStartAnew).filter(isDue);
  });
  const missing = due.filter(({ digest }) => !live.digests.has(digest));
  findings.violated("restored", "rows did not come back with `restore --all`", missing.map(nameOf));
  findings.checked("restored", due.length);
}

/** The store's journal has all that an operator or a user was told had been done, and nothing of a clone's. */
export function checkJournal(events: Events, findings: Findings): void {
  const { journal, record } = events;
  const missing: string[] = [];
  const expect = (found: boolean, what: string): void => {
    findings.checked("journal", 1);
    if (!found) missing.push(what);
  };
  for (const told of record.acknowledgements.filter(({ count }) => count > 0)) {
    const lost = record.failovers.filter((failover) => told.copiedLater && overlap(failover, told));
    const found = [...journal, ...lost.flatMap((failover) => failover.journal)]
      .filter((entry) => entry.case === told.case && told.actions.includes(entry.action))
      .map(({ at, thread, details }) => `${at} ${thread} ${Object(details).key}`);
    expect(new Set(found).size >= told.count, `${told.actions[0]} (${told.case})`);
  }
  const isStored = (thread: Thread, action: string, from: number, to: number): boolean =>
    events.timesOf(thread, [action], "stored").some(({ at }) => at >= from && at <= to);
  for (const thread of events.threads) {
    const erasure = record.erasures.find(({ erased }) => erased.includes(thread.id));
    if (erasure) expect(isStored(thread, "erase", 0, erasure.ended), `erase of ${thread.id}`);
    for (const deletion of deletesRows(thread.application) ? [] : events.lastingDeletions(thread)) {
      // Deleting a chat that is already gone is no action.
      const others = { ...thread, deletions: thread.deletions.filter((other) => other !== deletion) };
      const last = thread.turns.findLast(({ said, saw, ended }) => said !== undefined && saw && ended < deletion.began);
      if (last && !events.mayHaveEnded(others, last, deletion.ended))
        expect(isStored(thread, "forget", last.began, deletion.ended), `forget of ${thread.id}`);
    }
  }
  findings.violated("journal", "acknowledged actions are not in the store's journal", missing);
  const clones = journal.filter(({ actor }) => actor === CLONE_ACTOR).map(({ action }) => action);
  findings.violated("clone", "entries of a clone are in the store's journal", clones);
}

function isDeleted(events: Events, { thread, turn }: Message, by: number): boolean {
  return events.lastingDeletions(thread).some(({ began, ended }) => turn.ended < began && ended < by);
}

/** A run in flight may write the conversation back, for the next sweep to destroy. Only a wrapper hides that till then. */
function isErased(events: Events, { thread, turn }: Omit<Message, "said">, by: number): boolean {
  const asked = events.askedToErase(turn.owner);
  const inFlight = thread.turns.some(({ speaker, owner, ended }) => speaker && owner === turn.owner && ended >= asked);
  if (inFlight && (by === Infinity || !thread.application.wrapped)) return false;
  return events.erasuresOf(thread, turn).some(({ ended }) => ended < by);
}

function messagesOf(thread: Thread, turns: Turn[]): Message[] {
  return turns.flatMap((turn) => (turn.said === undefined ? [] : { thread, turn, said: turn.said }));
}

function allMessages({ threads }: Events): Message[] {
  return threads.flatMap((thread) => messagesOf(thread, thread.turns));
}

export function nameOf({ thread, key }: Entry): string {
  return `${thread} ${key}`;
}

function nameOfMessage({ thread, said }: Message): string {
  return `${thread.id} (said ${said})`;
}
