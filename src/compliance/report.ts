// The auditor's report: what the journal shows for a period, and what is held or overdue now.

import { pagesToVerify } from "../catalog/archives.js";
import { readErasureRequests, unfinishedTombstones } from "../catalog/erasures.js";
import { type FilterHold, holdPages, readFilterHolds } from "../catalog/holds.js";
import type { ThreadName } from "../catalog/journal.js";
import type { EntryRange, SealedEntry } from "../catalog/journal-chain.js";
import { archivePages } from "../catalog/listing.js";
import type { Context } from "../core/context.js";
import { requireCatalog } from "../core/init.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { pagesOf, readJournal } from "../core/read-journal.js";
import { databaseTime } from "../db/database.js";
import { formatDuration } from "../settings/units.js";
import { threadDigest } from "../store/layout.js";
import { expire } from "./expire.js";
import { describeDetails, nameEntries, sealForListing } from "./list-journal.js";
import { checkJournal, describeUncopied, type JournalVerdict } from "./verify-journal.js";

export interface Period {
  since?: Date | undefined;
  /** Exclusive. */
  until?: Date | undefined;
}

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

export interface Report extends Record<keyof typeof TOTALS, number> {
  since: Date | null;
  /** Exclusive. */
  until: Date;
  madeAt: Date;
  journal: JournalVerdict;
  /** The entries that the verdict is about, which include the period's. Null if it is about the whole journal. */
  journalPart: EntryRange | null;
  /** `count` is whole; `lines` stops at `LINES_KEPT`. */
  sections: Record<Section, { count: number; lines: ReportLine[] }>;
}

/** A line on how things are when the report is made, as opposed to one from the journal. */
type CurrentLine = Pick<ReportLine, "section" | "action" | "details"> & Partial<Omit<ReportLine, "at">> & { at: Date };

export const SECTIONS = ["archived", "verified", "read", "held", "erased", "overdue", "other"] as const;
export type Section = (typeof SECTIONS)[number];

/** The report's totals, in the order that they are shown. */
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
type Total = keyof typeof TOTALS;

/** Each action's section, and the total that it adds one to. Any other goes under `other`. */
const ACTIONS = new Map<string, [Section, Total?]>([
  ["archive", ["archived", "archived"]],
  ["trim", ["archived", "archived"]],
  ["copy", ["archived", "archived"]],
  ["forget", ["archived"]],
  ["fold", ["archived"]],
  ["supersede", ["archived"]],
  ["verify", ["verified"]],
  ["drill", ["verified"]],
  ["damage", ["verified", "damaged"]],
  ["replay", ["read", "read"]],
  ["search", ["read"]],
  ["search-hit", ["read", "read"]],
  ["export", ["read", "read"]],
  ["bundle", ["read"]],
  ["extract-run", ["read"]],
  ["extract", ["read", "read"]],
  ["extract-removed", ["read"]],
  ["restore", ["read", "read"]],
  ["heal", ["read", "read"]],
  ["hold", ["held", "held"]],
  ["release", ["held", "released"]],
  ["erase", ["erased", "erased"]],
  ["erase-pending", ["erased"]],
  ["erase-cancelled", ["erased"]],
  ["erase-objects", ["erased"]],
  ["erase-store", ["erased"]],
  ["notes-erased", ["erased"]],
  ["expire", ["erased", "expired"]],
]);

export const LINES_KEPT = 500;
/** Naming them may take a pass over the ids of all live threads, so many are named at once. */
const ENTRIES_NAMED_AT_ONCE = 20_000;

/**
 * Sums up a period for an auditor, once it has checked that part of the journal. `onVerdict` is told of the check
 * first. `onLine` is then given every line, and waited for.
 */
export async function report(
  context: Context,
  period: Period = {},
  onLine: (line: ReportLine) => unknown = () => {},
  onVerdict: (verdict: JournalVerdict) => void = () => {},
): Promise<Report> {
  const { db } = context;
  await requireCatalog(context);
  const { salt } = await requireStoreIdentity(context);
  const madeAt = await databaseTime(db);
  await sealForListing(context);
  const { verdict: journal, part } = await checkJournal(context, period);
  onVerdict(journal);
  const result: Report = {
    ...{ since: period.since ?? null, until: period.until ?? madeAt, madeAt },
    ...recordOf(Object.keys(TOTALS) as Total[], () => 0),
    journal,
    journalPart: part,
    sections: recordOf(SECTIONS, () => ({ count: 0, lines: [] })),
  };
  const add = async (line: ReportLine): Promise<void> => {
    const section = result.sections[line.section];
    if (section.count++ < LINES_KEPT) section.lines.push(line);
    await onLine(line);
  };

  result.holdsInForce = await reportCurrentFacts(context, { salt, now: madeAt, journal }, add);
  result.overdue = result.sections.overdue.count;
  const range = part ?? { first: 1, last: journal.head.seq };
  // A lost copy is among the faults already. One that is lost only now must fail the report.
  const onLost = journal.faults.length > 0 ? () => {} : undefined;
  const scan = { maxPages: Infinity };
  for await (const page of pagesOf(readJournal(context, period, { range, onLost }), ENTRIES_NAMED_AT_ONCE)) {
    const names = await nameEntries(context, page, scan);
    for (const entry of page) {
      const [section, total] = ACTIONS.get(entry.action) ?? ["other"];
      if (total && !isPartOfFilter(entry)) result[total]++;
      if (entry.action === "verify") result.verified += Number(entry.details.checked) || 0;
      // A thread that was already archived is forgotten without a new archive.
      if (entry.action === "forget" && "key" in entry.details) result.archived++;
      await add(toReportLine(section, entry, names.get(entry.seq)));
    }
  }
  return result;
}

/** A hold on a filter also has an entry for each further schema, and for each thread that it brought in. */
function isPartOfFilter({ details }: SealedEntry): boolean {
  return details.sameFilter === true || "filterHold" in details;
}

function toReportLine(section: Section, entry: SealedEntry, name: ThreadName | undefined): ReportLine {
  const { at, action, thread: digest, actor, seq } = entry;
  return {
    section,
    at,
    action,
    schema: name?.schema ?? null,
    threadId: name?.threadId ?? null,
    digest,
    actor,
    case: entry.case,
    details: describeDetails(entry),
    entry: seq,
  };
}

/** Reports the journal's faults, the holds in force, and what is overdue. Returns the number of holds. */
export async function reportCurrentFacts(
  context: Context,
  { salt, now, journal }: { salt: string; now: Date; journal: JournalVerdict },
  onLine: (line: ReportLine) => Promise<void>,
): Promise<number> {
  const { db, settings } = context;
  const addLine = ({ at, schema = null, threadId = null, ...line }: CurrentLine): Promise<void> => {
    const digest = schema !== null && threadId !== null ? threadDigest(salt, schema, threadId) : null;
    return onLine({ at: at.toISOString(), schema, threadId, digest, actor: null, case: null, entry: null, ...line });
  };
  const addOverdue = (action: string, line: Omit<CurrentLine, "section" | "action">): Promise<void> =>
    addLine({ section: "overdue", action, ...line });

  for (const { entry, message } of journal.faults)
    await addOverdue("journal damaged", { at: now, entry, details: message });
  if (journal.uncopied > 0) await addOverdue("journal not copied", { at: now, details: describeUncopied(journal) });

  let holds = 0;
  for (const [first, ...others] of groupByFilter(await readFilterHolds(db))) {
    const { schema, filter, reason, placedBy: actor, placedAt: at, case: caseName } = first;
    const also = others.length > 0 ? `, also in ${others.map((hold) => hold.schema).join(", ")}` : "";
    const details = `${JSON.stringify(reason)}, on threads with ${JSON.stringify(filter)}${also}`;
    await addLine({ section: "held", action: "hold in force", at, schema, actor, case: caseName, details });
    holds++;
  }
  for await (const page of holdPages(db, {})) {
    for (const { schema, threadId, filterId, reason, placedBy: actor, placedAt: at, case: caseName } of page) {
      if (threadId === null) continue;
      const [action, details] = [filterId ? "held by a filter" : "hold in force", JSON.stringify(reason)];
      await addLine({ section: "held", action, at, schema, threadId, actor, case: caseName, details });
      if (!filterId) holds++;
    }
  }
  for (const { schema, threadId, reason, requestedBy: actor, ...request } of await readErasureRequests(db)) {
    const details = JSON.stringify(reason);
    await addOverdue("erasure waiting", {
      at: request.requestedAt,
      schema,
      threadId,
      actor,
      case: request.case,
      details,
    });
  }
  for (const { digest, erasedAt, lockedUntil } of await unfinishedTombstones(db)) {
    const details = lockedUntil ? `objects are locked until ${lockedUntil.toISOString()}` : "objects may remain";
    await addOverdue("erasure unfinished", { at: erasedAt, digest, details });
  }
  const why = settings.retention.thenDelete ? "" : ", kept because retention.thenDelete is off";
  await expire(context, {
    dryRun: true,
    async onArchive({ verdict, schema, threadId, generation, retainUntil: at }) {
      if (verdict !== "due") return;
      await addOverdue("past retention", { at, schema, threadId, details: `generation ${generation}${why}` });
    },
  });
  for await (const page of archivePages(db, { damaged: true })) {
    for (const { schema, threadId, generation, checkedAt: at, damage } of page) {
      await addOverdue("damaged", { at, schema, threadId, details: `generation ${generation}: ${damage}` });
    }
  }
  const { every } = settings.scrub;
  if (every === "never") return holds;
  for await (const page of pagesToVerify(db, new Date(now.getTime() - every))) {
    for (const { schema, threadId, generation, lookedAt: at } of page.filter(({ damaged }) => !damaged)) {
      const details = `generation ${generation}, not read for ${formatDuration(every)}`;
      await addOverdue("check due", { at, schema, threadId, details });
    }
  }
  return holds;
}

/** A case's hold on one filter has a row for each schema. Returns each hold's rows, oldest hold first. */
function groupByFilter(holds: FilterHold[]): Iterable<[FilterHold, ...FilterHold[]]> {
  const groups = new Map<string, [FilterHold, ...FilterHold[]]>();
  for (const hold of holds.sort((a, b) => +a.placedAt - +b.placedAt || (a.schema < b.schema ? -1 : 1))) {
    const key = JSON.stringify([hold.case, hold.filter]);
    const group = groups.get(key);
    if (group) group.push(hold);
    else groups.set(key, [hold]);
  }
  return groups.values();
}

function recordOf<Key extends string, Value>(keys: readonly Key[], make: () => Value): Record<Key, Value> {
  return Object.fromEntries(keys.map((key) => [key, make()])) as Record<Key, Value>;
}

export function formatTotals(report: Report): [label: string, count: string][] {
  return Object.entries(TOTALS).map(([name, label]) => [
    label,
    report[name as keyof typeof TOTALS].toLocaleString("en-US"),
  ]);
}

export function describePeriod({ since, until }: Report): string {
  return `${since ? `From ${showTime(since.toISOString())}` : "From the beginning"} until ${showTime(until.toISOString())} UTC`;
}

/** What a check that found no fault allows one to say. */
export function describeSoundJournal({ journalPart }: Report): string {
  if (!journalPart) return "The journal is sound.";
  const { first, last } = journalPart;
  return `The journal is sound for this period: entries ${first} to ${last} were checked, and no others.`;
}

export function showTime(iso: string): string {
  return iso.slice(0, 19).replace("T", " ");
}
