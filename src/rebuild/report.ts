// What the steps of a rebuild share: its request, its state and its report.
import type { Problem } from "../base/errors.js";
import type { RebuildState, ServerRecognition } from "../catalog/control.js";
import type { ThreadName } from "../catalog/journal.js";
import type { Context } from "../core/context.js";
import { MAX_LISTED, type Watch } from "../core/outcomes.js";
import type { StoreIdentity } from "../store/layout.js";
import type { Store } from "../store/store.js";

export interface RebuildRequest {
  /** Put the catalog into service even if some objects are cold or out of reach. */
  partial?: boolean | undefined;
  /** The other side of the newest fork was the real one: carry out its erasures and releases, and merge its turns. */
  acceptFork?: boolean | undefined;
}

/** What each step works with. */
export interface Rebuild {
  context: Context;
  store: Store;
  identity: StoreIdentity;
  report: RebuildReport;
  watch: Watch;
  request: RebuildRequest;
  state: RebuildState;
  /** The one that took the store over. */
  server: ServerRecognition;
  /** The journal has been read, and this process has the store's key. */
  mayWrite: boolean;
  /** Every hold in the store has been read. */
  knowsHolds: boolean;
  /** The keys of the archives that another database wrote for this one's threads. */
  archivesSetAside: Set<string>;
  /** The digests of the threads that only the other side of this run's fork has erased. */
  erasedElsewhere: Set<string>;
  /** Forgotten threads whose rows a backup or a replica has brought back. */
  forgottenWithRows: ThreadName[];
}

/** The counts are complete; the lists stop at `LISTED`. */
export interface RebuildReport {
  store: string;
  /** This database did not own the store before. */
  tookOver: boolean;
  /** No copy of `coldthread.json` was left, so the store has a new salt. */
  saltLost: boolean;
  /** False while sweeps are refused because the catalog may still lack threads. */
  inService: boolean;
  /** Objects that are named as archives. */
  archives: number;
  /** Of those, the ones that this run read, checked and added to the catalog. */
  adopted: number;
  storedBytes: number;
  /** Uploads that were never committed, and hold no row that an archive lacks. */
  leftovers: number;
  /** Objects under `threads/` that are not named as coldthread names its own. They are left alone. */
  foreign: number;
  /** Archives that are damaged or missing. */
  damaged: number;
  /** Objects in a cold storage class, whose thaw has begun. */
  cold: number;
  /** Objects that could not be read for another reason. */
  failed: number;
  /** Threads whose live rows were behind their archive, and were given the rest. */
  merged: number;
  /** Threads that went on differently in Postgres and in the store. Both are kept, and each is a problem. */
  forked: number;
  /** Null unless another database has used the store. Otherwise what it did, and was not carried out here. */
  fork: Record<"erasures" | "releases" | "deletions" | "archives", number> | null;
  /** Erased threads whose rows a backup or a replica had brought back, and that were erased again. */
  erasedAgain: number;
  /** Holds, marks and other records that the store had lost, and that were written again. */
  rewritten: number;
  reindexed: number;
  /** Null if the journal could not be brought back. */
  journal: JournalRecovery | null;
  /** Legal holds that the store has. */
  holds: number;
  /** Objects of erased threads that the store still had. They stay out of the catalog, and are destroyed. */
  erased: number;
  /** What someone should know, though nothing failed. */
  notices: string[];
  problems: (Problem & { key?: string; schema?: string; threadId?: string })[];
}

export interface JournalRecovery {
  /** Entries that only the store had. */
  recovered: number;
  /** Entries that this database had sealed otherwise than the store. Those that the store lacks now end the chain. */
  resealed: number;
  /** Entries that a copy should hold, and that neither side has. `journal verify` names them. */
  missing: number;
  lostNotes: number;
  /** Copies that the store had lost, and that were written again. */
  recopied: number;
  /** Copies of another history, which two databases using the store at once can leave. They are not read. */
  strayCopies: number;
}

export function newReport(start: Pick<RebuildReport, "store" | "tookOver" | "saltLost">): RebuildReport {
  return {
    ...start,
    inService: false,
    ...{ archives: 0, adopted: 0, storedBytes: 0, leftovers: 0, foreign: 0, damaged: 0, cold: 0, failed: 0 },
    ...{ forked: 0, fork: null, erasedAgain: 0, rewritten: 0 },
    ...{ merged: 0, reindexed: 0, holds: 0, erased: 0, journal: null, notices: [], problems: [] },
  };
}

export function addNotice({ notices }: RebuildReport, notice: string): void {
  if (notices.length < MAX_LISTED) notices.push(notice);
}

/** A new kind is always listed, since the exit code is taken from the list. */
export function addProblem({ problems }: RebuildReport, problem: RebuildReport["problems"][number]): void {
  if (problems.length < MAX_LISTED || !problems.some(({ code }) => code === problem.code)) problems.push(problem);
}
