import { type CatalogAccess, unlessDenied } from "../catalog/access.js";
import { readCursor } from "../catalog/cursors.js";
import { refuseIfPaused } from "../catalog/pause.js";
import { findHazards } from "../checkpoints/hazards.js";
import { bytesOnDisk } from "../checkpoints/table-sizes.js";
import { totalOf } from "../checkpoints/tables.js";
import { RefusedError, toProblem } from "../errors.js";
import type { Choice } from "../policy/choice.js";
import { decide } from "../policy/decide.js";
import { retainUntil } from "../policy/retention.js";
import type { Remove } from "../settings/settings.js";
import { DEFAULT_LABEL_KEY } from "../settings/settings.js";
import { cleanWhere } from "../settings/where.js";
import type { Context } from "./context.js";
import { Coverage, type CoverageReport } from "./plan/coverage.js";
import { beginReading, type Reading } from "./plan/reading.js";
import { extendSpan, noSpan, type RetentionOutlook, retentionOutlook } from "./plan/retention.js";
import { addThread, noTotals, type PlannedThread, type PlanTotals } from "./plan/totals.js";
import { estimateWal, type WalEstimate } from "./plan/wal.js";
import { LISTED } from "./results/outcomes.js";
import type { Judging } from "./rules/judge.js";
import { type Candidate, candidatePages } from "./sweep/candidates.js";
import { isRepackWorthwhile, measureTables } from "./sweep/disk.js";
import { absentThreads, checkChoice } from "./sweep/named-threads.js";
import { findReturned } from "./upkeep/heal.js";

export interface PlanRequest extends Choice {
  threadIds?: string[];
  limit?: number;
  /** Judge today's rows by this clock. */
  asOf?: Date;
}

export interface PlanSummary extends PlanTotals, CoverageReport {
  asOf: Date;
  remove: Remove;
  /** At most: an earlier copy that is still right is reused. */
  objects: number;
  wal: WalEstimate;
  disk: { tableBytes: number; reusableBytes: number; repackWorthwhile: boolean };
  retention: RetentionOutlook;
  /** If `denied`, the plan knows nothing of holds, rests, first sightings or a pause. */
  catalog: CatalogAccess;
  /** Why a sweep would not start now. */
  refusals: string[];
  /** Named threads that have no rows. The list stops at `LISTED`. */
  absent: number;
  absences: { threadId: string; reason: string }[];
}

/** What a sweep would do. Writes nothing. `onPage` is given every thread, kept ones too, and is waited for. */
export async function plan(
  context: Context,
  request: PlanRequest = {},
  onPage: (threads: PlannedThread[]) => unknown = () => {},
): Promise<PlanSummary> {
  const { db, settings } = context;
  const { olderThan, include, remove, limit = Infinity } = request;
  const where = cleanWhere(request.where);
  const reading = await beginReading(context, { olderThan, include, where, remove }, request.asOf);
  const { layouts, catalog, judging } = reading;
  judging.measureFreed = true;
  judging.allLabels = settings.index.some((key) => key !== DEFAULT_LABEL_KEY);
  const threadIds = await checkChoice(
    context,
    layouts,
    { threadIds: request.threadIds, where },
    catalog === "readable",
  );
  const absent = await absentThreads(db, { layouts, threadIds }, judging.withoutCatalog);
  // Which threads come within a limit depends on where the last sweep stopped.
  const resumes = limit < Infinity && !threadIds && catalog === "readable";
  const cursor = resumes
    ? await unlessDenied(
        readCursor(
          db,
          "archive",
          layouts.map(({ schema }) => schema),
        ),
      )
    : undefined;

  const totals = noTotals();
  const retained = noSpan();
  const coverage = new Coverage(judging);
  for await (const page of candidatePages(db, { layouts, threadIds, cursor }, judging)) {
    await foreseeHealing(context, reading, page);
    const threads = page.map((candidate) => {
      const thread = planned(candidate, judging, totals.archive >= limit);
      addThread(totals, thread);
      coverage.add({ ...candidate, threadId: thread.threadId, labels: candidate.labels.labels });
      if (thread.retainUntil) extendSpan(retained, thread.retainUntil, judging.now);
      return thread;
    });
    await onPage(threads);
  }

  const sizes = await measureTables(context, layouts);
  const { archive, freedRows: rows, freedDiskBytes: diskBytes } = totals;
  const tableBytes = bytesOnDisk(sizes);
  const withoutIndexes = sizes.reduce((sum, size) => sum + size.tableBytes, 0);
  return {
    asOf: judging.now,
    remove: remove ?? settings.policy.remove,
    ...totals,
    ...coverage.report(),
    objects: archive,
    wal: await estimateWal(db, { threads: archive, rows, diskBytes }, withoutIndexes),
    disk: { tableBytes, reusableBytes: diskBytes, repackWorthwhile: isRepackWorthwhile(diskBytes, withoutIndexes) },
    retention: retentionOutlook(settings.retention, retained, judging.now),
    catalog,
    refusals: await refusals(context, reading),
    absent: absent.length,
    absences: absent.slice(0, LISTED).map(({ threadId, reason }) => ({ threadId, reason })),
  };
}

function planned(
  { schema, facts, labels, decision, size, freed, removal }: Candidate,
  judging: Judging,
  pastLimit: boolean,
): PlannedThread {
  const { threadId, state, lastActivity } = facts;
  const { action, reason, cause } =
    pastLimit && decision.action === "archive"
      ? ({ action: "keep", reason: `${decision.reason}, but beyond --limit`, cause: "limit" } as const)
      : decision;
  const going = action === "archive" ? size : undefined;
  return {
    threadId,
    schema,
    state,
    lastActivity,
    action,
    reason,
    cause,
    remove: going ? removal : null,
    rows: going ? totalOf(going.rows) : null,
    freedRows: going && freed ? totalOf(freed.rows) : null,
    freedDiskBytes: (going && freed?.diskBytes) ?? null,
    bytes: going?.bytes ?? null,
    diskBytes: going?.diskBytes ?? null,
    retainUntil: going
      ? retainUntil({ schema, threadId, labels: labels.labels }, lastActivity ?? judging.now, judging.rules)
      : null,
  };
}

/** A sweep first heals the threads that were written to after their archiving, and a healed thread rests. */
async function foreseeHealing({ db }: Context, { layouts, judging }: Reading, page: Candidate[]): Promise<void> {
  const suspects = page.filter(({ record, decision }) => record.status !== "live" && decision.action === "archive");
  const layout = layouts.find(({ schema }) => schema === suspects[0]?.schema);
  if (!layout) return;
  const ids = suspects.map(({ facts }) => facts.threadId);
  const { continued } = await db.transaction((tx) => findReturned(tx, layout, ids), { snapshot: true });
  const { choice, rules, now } = judging;
  for (const thread of suspects.filter(({ facts }) => continued.includes(facts.threadId))) {
    const healed = decide(
      { ...thread, labels: thread.labels.labels, standing: { ...thread.record, restoredAt: now } },
      choice,
      rules.policy,
      now,
    );
    if (healed.action === "archive") continue;
    thread.decision = {
      ...healed,
      reason: `${thread.facts.state}, written to since its archiving: healed, then rests`,
    };
  }
}

async function refusals({ db, settings }: Context, { layouts, catalog }: Reading): Promise<string[]> {
  const errors: unknown[] = [];
  if (catalog === "readable") {
    await unlessDenied(refuseIfPaused(db)).catch((error: unknown) => {
      if (!(error instanceof RefusedError)) throw error;
      errors.push(error);
    });
  }
  for (const layout of layouts) {
    const hazards = await findHazards(db, layout, settings.allowTriggers);
    errors.push(...hazards.map(({ message, hint }) => new RefusedError(message, { hint })));
  }
  return errors.map((error) => toProblem(error).message);
}
