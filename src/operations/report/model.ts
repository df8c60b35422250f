import type { JournalVerdict } from "../journal/verify.js";

export const SECTIONS = ["archived", "verified", "read", "held", "erased", "overdue", "other"] as const;
export type Section = (typeof SECTIONS)[number];

/** One journal entry, or one thing that is so when the report is made. */
export interface ReportLine {
  section: Section;
  /** ISO 8601 in UTC: when it was done, or since when it has been so. */
  at: string;
  action: string;
  schema: string | null;
  /** Null for an entry on no single thread, and for a thread that no longer exists. */
  threadId: string | null;
  digest: string | null;
  actor: string | null;
  case: string | null;
  details: string;
  /** Its number in the journal. */
  entry: number | null;
}

/** In the order that they are shown. */
export const TOTALS = {
  archived: "Archives written or reused",
  verified: "Archives read back later and checked",
  damaged: "Checks that found damage",
  read: "Readings: replays, search hits, exports and restores",
  held: "Holds placed",
  released: "Holds released",
  erased: "Threads erased",
  expired: "Archives destroyed after their retention",
  holdsInForce: "Holds in force now",
  overdue: "Overdue now",
} as const;

export interface Report extends Record<keyof typeof TOTALS, number> {
  since: Date | null;
  /** Exclusive. */
  until: Date;
  madeAt: Date;
  journal: JournalVerdict;
  /** `count` is whole; `lines` stops at `LINES_KEPT`. */
  sections: Record<Section, { count: number; lines: ReportLine[] }>;
}

export const LINES_KEPT = 500;

export function totalsOf(report: Report): [label: string, count: string][] {
  return Object.entries(TOTALS).map(([name, label]) => [
    label,
    report[name as keyof typeof TOTALS].toLocaleString("en-US"),
  ]);
}

export function describePeriod({ since, until }: Report): string {
  return `${since ? `From ${showTime(since.toISOString())}` : "From the beginning"} until ${showTime(until.toISOString())} UTC`;
}

export function showTime(iso: string): string {
  return iso.slice(0, 19).replace("T", " ");
}
