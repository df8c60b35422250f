import type { Problem } from "../../errors.js";
import type { StoreIdentity } from "../../store/marker.js";
import type { Store } from "../../store/store.js";
import type { Context } from "../context.js";
import type { JournalRecovery } from "../journal/recover.js";
import { LISTED, type Watch } from "../results/outcomes.js";

/** What each step works with. */
export interface Rebuild {
  context: Context;
  store: Store;
  identity: StoreIdentity;
  report: RebuildReport;
  watch: Watch;
  partial: boolean | undefined;
}

/** The counts are whole; the lists stop at `LISTED`. */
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
  reindexed: number;
  /** Null if the journal could not be brought back. */
  journal: JournalRecovery | null;
  /** Legal holds that the store has. */
  holds: number;
  /** Objects of erased threads that the store still has. They stay out of the catalog. */
  erased: number;
  /** What someone should know, though nothing failed. */
  notices: string[];
  problems: (Problem & { key?: string; schema?: string; threadId?: string })[];
}

export function newReport(start: Pick<RebuildReport, "store" | "tookOver" | "saltLost">): RebuildReport {
  return {
    ...start,
    inService: false,
    ...{ archives: 0, adopted: 0, storedBytes: 0, leftovers: 0, foreign: 0, damaged: 0, cold: 0, failed: 0 },
    ...{ merged: 0, reindexed: 0, holds: 0, erased: 0, journal: null, notices: [], problems: [] },
  };
}

export function addNotice({ notices }: RebuildReport, notice: string): void {
  if (notices.length < LISTED) notices.push(notice);
}

/** A new kind is always listed, since the exit code is taken from the list. */
export function addProblem({ problems }: RebuildReport, problem: RebuildReport["problems"][number]): void {
  if (problems.length < LISTED || !problems.some(({ code }) => code === problem.code)) problems.push(problem);
}
