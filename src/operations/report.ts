import { type NamedEntry, namelessDigests, type Period, streamPeriod } from "../catalog/journal-period.js";
import { databaseTime } from "../db/clock.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";
import { sealForListing } from "./journal/list.js";
import { nameLiveThreads } from "./journal/thread-names.js";
import { type JournalVerdict, verifyJournal } from "./journal/verify.js";
import { describeDetails } from "./journal/wording.js";
import { LINES_KEPT, type Report, type ReportLine, SECTIONS, type Section, TOTALS } from "./report/model.js";
import { tellStanding } from "./report/standing.js";
import { storeIdentity } from "./storage/ownership.js";

type Total = keyof typeof TOTALS;

/** Each action's section, and the total that it adds one to. Any other goes under `other`. */
const ACTIONS = new Map<string, [Section, Total?]>([
  ["archive", ["archived", "archived"]],
  ["trim", ["archived", "archived"]],
  ["copy", ["archived", "archived"]],
  ["forget", ["archived"]],
  ["verify", ["verified"]],
  ["drill", ["verified"]],
  ["damage", ["verified", "damaged"]],
  ["replay", ["read", "read"]],
  ["search", ["read"]],
  ["search-hit", ["read", "read"]],
  ["export", ["read", "read"]],
  ["bundle", ["read"]],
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
const MAX_LIVE_NAMES = 200_000;
/** One query reads the whole period, as fast as its lines are taken. */
const STREAMING = { snapshot: true, statementTimeout: 0, idleTimeout: 600_000 };

/**
 * Sums up a period for an auditor, from a journal that it has checked. `onVerdict` is told of that check first. `onLine`
 * is then given every line, and waited for.
 */
export async function report(
  context: Context,
  period: Period = {},
  onLine: (line: ReportLine) => unknown = () => {},
  onVerdict: (verdict: JournalVerdict) => void = () => {},
): Promise<Report> {
  const { db } = context;
  await requireCatalog(context);
  const { salt } = await storeIdentity(context);
  const madeAt = await databaseTime(db);
  await sealForListing(context);
  const journal = await verifyJournal(context);
  onVerdict(journal);
  const result: Report = {
    ...{ since: period.since ?? null, until: period.until ?? madeAt, madeAt },
    ...each(Object.keys(TOTALS) as Total[], () => 0),
    journal,
    sections: each(SECTIONS, () => ({ count: 0, lines: [] })),
  };
  const add = async (line: ReportLine): Promise<void> => {
    const section = result.sections[line.section];
    if (section.count++ < LINES_KEPT) section.lines.push(line);
    await onLine(line);
  };

  result.holdsInForce = await tellStanding(context, { salt, now: madeAt, journal }, add);
  result.overdue = result.sections.overdue.count;
  const liveNames = await nameLiveThreads(context, await namelessDigests(db, period, MAX_LIVE_NAMES), Infinity);
  await db.transaction(async (tx) => {
    for await (const entry of streamPeriod(tx, period, journal.head.seq)) {
      const [section, total] = ACTIONS.get(entry.action) ?? ["other"];
      if (total && !isPartOfFilter(entry)) result[total]++;
      if (entry.action === "verify") result.verified += Number(entry.details.checked) || 0;
      // A thread that was already archived is forgotten without a new archive.
      if (entry.action === "forget" && "key" in entry.details) result.archived++;
      await add(lineOf(section, { ...entry, ...liveNames.get(entry.thread ?? "") }));
    }
  }, STREAMING);
  return result;
}

/** A hold on a filter also has an entry for each further schema, and for each thread that it brought in. */
function isPartOfFilter({ details }: NamedEntry): boolean {
  return details.sameFilter === true || "filterHold" in details;
}

function lineOf(section: Section, entry: NamedEntry): ReportLine {
  const { at, action, schema, threadId, thread: digest, actor, seq, erased } = entry;
  return {
    section,
    at,
    action,
    schema: erased ? null : schema,
    threadId: erased ? null : threadId,
    digest,
    actor,
    case: entry.case,
    details: describeDetails(entry),
    entry: seq,
  };
}

function each<Key extends string, Value>(keys: readonly Key[], make: () => Value): Record<Key, Value> {
  return Object.fromEntries(keys.map((key) => [key, make()])) as Record<Key, Value>;
}
