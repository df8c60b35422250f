import { duePages } from "../../catalog/due-checks.js";
import { readErasureRequests, unfinishedTombstones } from "../../catalog/erasures.js";
import { type FilterHold, holdPages, readFilterHolds } from "../../catalog/holds.js";
import { archivePages } from "../../catalog/listing.js";
import { formatDuration } from "../../settings/duration.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { expire } from "../expire.js";
import type { JournalVerdict } from "../journal/verify.js";
import { describeUncopied } from "../journal/wording.js";
import type { ReportLine } from "./model.js";

type Fact = Pick<ReportLine, "section" | "action" | "details"> & Partial<Omit<ReportLine, "at">> & { at: Date };

/** Tells of what is wrong with the journal, of the holds in force, and of what is overdue. Returns the number of holds. */
export async function tellStanding(
  context: Context,
  { salt, now, journal }: { salt: string; now: Date; journal: JournalVerdict },
  onLine: (line: ReportLine) => Promise<void>,
): Promise<number> {
  const { db, settings } = context;
  const tell = ({ at, schema = null, threadId = null, ...fact }: Fact): Promise<void> => {
    const digest = schema !== null && threadId !== null ? threadDigest(salt, schema, threadId) : null;
    return onLine({ at: at.toISOString(), schema, threadId, digest, actor: null, case: null, entry: null, ...fact });
  };
  const overdue = (action: string, fact: Omit<Fact, "section" | "action">): Promise<void> =>
    tell({ section: "overdue", action, ...fact });

  for (const { entry, message } of journal.faults)
    await overdue("journal damaged", { at: now, entry, details: message });
  if (journal.uncopied > 0) await overdue("journal not copied", { at: now, details: describeUncopied(journal) });

  let holds = 0;
  for (const [first, ...others] of byFilter(await readFilterHolds(db))) {
    const { schema, filter, reason, placedBy: actor, placedAt: at, case: caseName } = first;
    const also = others.length > 0 ? `, also in ${others.map((hold) => hold.schema).join(", ")}` : "";
    const details = `${JSON.stringify(reason)}, on threads with ${JSON.stringify(filter)}${also}`;
    await tell({ section: "held", action: "hold in force", at, schema, actor, case: caseName, details });
    holds++;
  }
  for await (const page of holdPages(db, {})) {
    for (const { schema, threadId, filterId, reason, placedBy: actor, placedAt: at, case: caseName } of page) {
      if (threadId === null) continue;
      const [action, details] = [filterId ? "held by a filter" : "hold in force", JSON.stringify(reason)];
      await tell({ section: "held", action, at, schema, threadId, actor, case: caseName, details });
      if (!filterId) holds++;
    }
  }
  for (const { schema, threadId, reason, requestedBy: actor, ...request } of await readErasureRequests(db)) {
    const details = JSON.stringify(reason);
    await overdue("erasure waiting", { at: request.requestedAt, schema, threadId, actor, case: request.case, details });
  }
  for (const { digest, erasedAt, lockedUntil } of await unfinishedTombstones(db)) {
    const details = lockedUntil ? `objects are locked until ${lockedUntil.toISOString()}` : "objects may remain";
    await overdue("erasure unfinished", { at: erasedAt, digest, details });
  }
  const why = settings.retention.thenDelete ? "" : ", kept because retention.thenDelete is off";
  await expire(context, {
    dryRun: true,
    async onArchive({ verdict, schema, threadId, generation, retainUntil: at }) {
      if (verdict !== "due") return;
      await overdue("past retention", { at, schema, threadId, details: `generation ${generation}${why}` });
    },
  });
  for await (const page of archivePages(db, {})) {
    for (const { schema, threadId, generation, checkedAt: at, damage } of page) {
      if (damage) await overdue("damaged", { at, schema, threadId, details: `generation ${generation}: ${damage}` });
    }
  }
  const { every } = settings.scrub;
  if (every === "never") return holds;
  for await (const page of duePages(db, new Date(now.getTime() - every))) {
    for (const { schema, threadId, generation, lookedAt: at } of page.filter(({ damaged }) => !damaged)) {
      const details = `generation ${generation}, not read for ${formatDuration(every)}`;
      await overdue("check due", { at, schema, threadId, details });
    }
  }
  return holds;
}

/** A case's hold on one filter has a row for each schema. Oldest first. */
function byFilter(holds: FilterHold[]): Iterable<[FilterHold, ...FilterHold[]]> {
  const groups = new Map<string, [FilterHold, ...FilterHold[]]>();
  for (const hold of holds.sort((a, b) => +a.placedAt - +b.placedAt || (a.schema < b.schema ? -1 : 1))) {
    const key = JSON.stringify([hold.case, hold.filter]);
    const group = groups.get(key);
    if (group) group.push(hold);
    else groups.set(key, [hold]);
  }
  return groups.values();
}
