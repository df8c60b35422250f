import { readErasureRequests, unfinishedTombstones } from "../../catalog/erasures.js";
import { holdPages } from "../../catalog/holds.js";
import { archivePages } from "../../catalog/listing.js";
import { formatDuration } from "../../settings/duration.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { expire } from "../expire.js";
import type { ReportLine } from "./model.js";

type Fact = Pick<ReportLine, "section" | "action" | "details"> & Partial<Omit<ReportLine, "at">> & { at: Date };

/** Tells of the holds in force, and of what should have been done by `now`. */
export async function tellStanding(
  context: Context,
  salt: string,
  now: Date,
  onLine: (line: ReportLine) => Promise<void>,
): Promise<void> {
  const { db, settings } = context;
  const tell = ({ at, schema = null, threadId = null, ...fact }: Fact): Promise<void> => {
    const digest = schema !== null && threadId !== null ? threadDigest(salt, schema, threadId) : null;
    return onLine({ at: at.toISOString(), schema, threadId, digest, actor: null, case: null, entry: null, ...fact });
  };
  const overdue = (action: string, fact: Omit<Fact, "section" | "action">): Promise<void> =>
    tell({ section: "overdue", action, ...fact });

  for await (const page of holdPages(db, {})) {
    for (const { schema, threadId, filter, reason, placedBy: actor, placedAt: at, case: caseName } of page) {
      const details = JSON.stringify(reason) + (filter ? `, on threads with ${JSON.stringify(filter)}` : "");
      await tell({ section: "held", action: "hold in force", at, schema, threadId, actor, case: caseName, details });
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
  const { every } = settings.scrub;
  for await (const page of archivePages(db, {})) {
    for (const { schema, threadId, generation, checkedAt: at, damage } of page) {
      const details = `generation ${generation}`;
      if (damage) await overdue("damaged", { at, schema, threadId, details: `${details}: ${damage}` });
      else if (every !== "never" && at.getTime() + every < now.getTime()) {
        await overdue("check due", {
          at,
          schema,
          threadId,
          details: `${details}, not read for ${formatDuration(every)}`,
        });
      }
    }
  }
}
