import { duePages } from "../../catalog/due-checks.js";
import { countDamaged } from "../../catalog/listing.js";
import { databaseTime } from "../../db/clock.js";
import type { Context } from "../context.js";
import { requireCatalog } from "../init.js";
import { notify } from "../results/notify.js";
import type { Watch } from "../results/outcomes.js";
import { checkArchives, type VerifyReport } from "../verify.js";
import { readUnlessCold } from "./cold-archives.js";

/** An archive falls due this far into its period, which leaves the rest of it for the reading. */
const DUE_AT = 0.8;

/** Checks, longest unchecked first, every archive of any schema that would otherwise outlast `scrub.every`. */
export async function scrub(context: Context, watch: Watch = {}): Promise<VerifyReport> {
  const { db, settings, log } = context;
  const { every } = settings.scrub;
  await requireCatalog(context);
  const due = new Date(every === "never" ? 0 : (await databaseTime(db)).getTime() - DUE_AT * every);
  const report = await checkArchives(context, () => duePages(db, due), null, watch, readUnlessCold);
  const { damages, failures, ...totals } = report;
  for (const { key, message } of damages) log.error({ key }, message);
  for (const { message } of failures) log.error({}, message);
  // Damage found earlier is reported again by every scrub, until it is mended.
  const damaged = await countDamaged(db);
  if (damaged > 0 || report.failed > 0) {
    const trouble = `${damaged} archives are damaged and ${report.failed} could not be read. Run \`coldthread verify\`.`;
    log.error(totals, trouble);
    await notify(context, { event: "scrub", trouble, totals });
  }
  return report;
}
