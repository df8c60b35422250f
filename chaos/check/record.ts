// What users and operators asked for and were told, and what the disasters took. The check believes nothing else.

import type { Entry } from "./ledger.js";
import type { JournalEntry } from "./store.js";

/** In milliseconds, by the clock that Postgres reads too. `ended` is infinite until the answer comes. */
export interface Span {
  began: number;
  ended: number;
}

/** How an application saves its threads, and so what it is promised. */
export interface Application {
  name: string;
  schema: string;
  python?: true;
  wrapped?: true;
  /** It has no wrapper, and sweeps take its threads whole all the same. So it deletes a chat with `forget`. */
  leavesWhole?: true;
}

/** A run of the graph, or a look at the thread's state. */
export interface Turn extends Span {
  /** The number in its message. A look and an approval have none. */
  said?: number;
  /** Whose the conversation was, and who spoke. */
  owner: string;
  speaker: string | null;
  /** The numbers of the messages that it found. Unset if it failed. */
  saw?: number[];
  opening?: string | undefined;
}

export interface Deletion extends Span {
  acknowledged: boolean;
}

export interface Thread {
  id: string;
  application: Application;
  /** Its retention is a second, so its archives may expire. */
  brief: boolean;
  turns: Turn[];
  deletions: Deletion[];
}

/** An acknowledged hold on one thread, or on a person's label. */
export interface Hold extends Span {
  case: string;
  threadId?: string;
  person?: string;
  /** The store was said to have a copy of every live row. */
  copied: boolean;
  /** When its release was first asked for. */
  until: number;
}

/** One attempt to erase a person. */
export interface Erasure extends Span {
  person: string;
  /** The threads whose receipts said `erased`. */
  erased: string[];
  /** The whole request's receipt said so. */
  complete: boolean;
}

/** An operator was told that this many things were done. */
export interface Acknowledgement extends Span {
  case: string;
  actions: string[];
  count: number;
  /** Its entries are copied to the store after it has returned, so they can be lost with a primary. */
  copiedLater?: true;
}

/** From when the replica stopped following until the primary crashed. The rest was read from that primary afterwards. */
export interface Failover extends Span {
  ledger: Entry[];
  journal: JournalEntry[];
  /** The digests of its rows that none of its archives had. */
  unarchived: string[];
  /** The threads that `rebuild` said it could not put right. */
  reported: string[];
}

/** The archives that went when an older store was put back, and that `rebuild` then named. */
export interface LostArchive {
  key: string;
  threadId: string;
  digests: string[];
}

export class RunRecord {
  readonly threads = new Map<string, Thread>();
  readonly holds: Hold[] = [];
  readonly erasures: Erasure[] = [];
  readonly acknowledgements: Acknowledgement[] = [];
  readonly failovers: Failover[] = [];
  readonly lostArchives: LostArchive[] = [];
  /** The keys of uploads that the store acknowledged and did not keep. */
  readonly droppedUploads: string[] = [];
}

export const CLONE_ACTOR = "clone";

export function begin(): Span {
  return { began: Date.now(), ended: Infinity };
}

/** With a plain DELETE, of which coldthread is not told. */
export function deletesRows({ wrapped, leavesWhole }: Application): boolean {
  return !wrapped && !leavesWhole;
}
