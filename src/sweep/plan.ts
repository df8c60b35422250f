import { RefusedError, toProblem, UsageError } from "../base/errors.js";
import { PausedError, refuseIfPaused } from "../catalog/control.js";
import { type CatalogReadability, checkCatalogReadable, unlessDenied } from "../catalog/migrate.js";
import { readCursor } from "../catalog/runs.js";
import { findUnsafeDeletes } from "../checkpoints/delete.js";
import { valuesOf } from "../checkpoints/labels.js";
import { type Layout, readLayout, totalOf } from "../checkpoints/layout.js";
import { earliest, latest } from "../checkpoints/lineage.js";
import { bytesOnDisk } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import { type Candidate, candidatePages, type DecisionInputs, rulesOf } from "../core/decide-threads.js";
import { sweptSchemas } from "../core/find-threads.js";
import { MAX_LISTED } from "../core/outcomes.js";
import { databaseTime, type Sql } from "../db/database.js";
import {
  CAUSES,
  type Cause,
  decide,
  isTrimDue,
  matchingRules,
  type PolicyOverrides,
  type Removal,
  type RuleInputs,
  retainUntil,
} from "../policy/decide.js";
import { ruleKeys } from "../policy/labels.js";
import { estimateReclaim } from "../reclaim/estimate.js";
import { findThreadsToHeal } from "../restore/heal.js";
import { compileCron } from "../settings/schedule.js";
import {
  DEFAULT_LABEL_KEY,
  type Policy,
  type PolicyRule,
  type Remove,
  type Retention,
  type Settings,
  THREAD_STATES,
  type ThreadState,
} from "../settings/settings.js";
import { cleanWhere } from "../settings/where.js";
import { type Duration, estimateDuration, readTimedSweeps } from "./duration.js";
import { isRepackWorthwhile, measureTables } from "./report.js";
import { absentThreads, checkIdsAndKeys } from "./sweep.js";

const POSTGRES_PAGE_BYTES = 8192;
/** One record locks the row and one deletes it. */
const WAL_PER_ROW = 2 * 56;
/** Its rows in the catalog and the journal, with their index entries. */
const WAL_PER_THREAD = 3400;
/** A large value lies in TOAST chunks of about 2 kB, and each is deleted by a record of its own. */
const WAL_PER_STORED_BYTE = 56 / 2000;
/** Page headers, padding and the chunks' own headers. */
const PAGE_OVERHEAD = 1.08;

export interface PlanRequest extends PolicyOverrides {
  threadIds?: string[];
  limit?: number;
  /** Apply the policy to today's rows as if it were this time. */
  asOf?: Date;
}

/** What a sweep would do at one time. */
export interface PlanOutlook extends PlanTotals {
  asOf: Date;
  duration: Duration | null;
}

export interface PlanSummary extends PlanOutlook, RuleUsageReport {
  /**
   * The same threads at the next scheduled sweep, if none is used until then. It would stop after `stopAfter` seconds.
   * Null with no schedule, and for a request that differs from the policy.
   */
  nextSweep: (PlanOutlook & { stopAfter: number | null }) | null;
  remove: Remove;
  /** At most: an earlier archive that is still right is reused. */
  objects: number;
  wal: WalEstimate;
  /** `reusableBytes` is what this sweep would free, and `reclaimableBytes` about what `reclaim` would return before it. */
  disk: { tableBytes: number; reusableBytes: number; reclaimableBytes: number; repackWorthwhile: boolean };
  retention: RetentionPreview;
  /** If `denied`, the plan knows nothing of holds, recent restores, first-seen times or a pause. */
  catalog: CatalogReadability;
  /** Why a sweep would not start now. */
  refusals: string[];
  /** Named threads that have no rows. The list stops at `MAX_LISTED`. */
  absent: number;
  absences: { threadId: string; reason: string }[];
}

export interface PlannedThread {
  threadId: string;
  schema: string;
  state: ThreadState;
  lastActivity: Date | null;
  action: "archive" | "keep";
  reason: string;
  cause: PlanCause;
  /** All the rest are null for a thread that stays. */
  remove: Removal | null;
  /** Of what would leave Postgres. The others are of all that would be archived. */
  freedRows: number | null;
  freedDiskBytes: number | null;
  rows: number | null;
  bytes: number | null;
  diskBytes: number | null;
  retainUntil: Date | null;
}

interface PlanTotals {
  threads: number;
  archive: number;
  keep: number;
  causes: Record<PlanCause, number>;
  states: Record<ThreadState, Record<PlannedThread["action"], number>>;
  /** Of the threads to be archived. `bytes` is as sent; `diskBytes` is as Postgres stores them, without indexes. */
  rows: number;
  bytes: number;
  diskBytes: number;
  /** Of those to be archived, the ones whose newest state stays. */
  trimmed: number;
  freedRows: number;
  freedDiskBytes: number;
}

interface RuleUsageReport {
  /** Each rule in order, by name or number, and how many threads it applied to. */
  rules: { name: string; threads: number }[];
  /** Keys that a rule, `index` or `--where` needs, and that none of the threads has. The default key is left to `doctor`. */
  unseenKeys: string[];
}

export interface PlanInputs {
  layouts: Layout[];
  catalog: CatalogReadability;
  decisionInputs: DecisionInputs;
}

/** When the retention of the planned archives ends, and for how many it would be over from the start. */
interface RetainedSpan {
  earliest: Date | null;
  latest: Date | null;
  alreadyPast: number;
}

interface RetentionPreview extends Retention, RetainedSpan {
  /** `expire` spares every archive of this sweep until then. */
  graceUntil: Date;
  /** From when `expire` may destroy the first of them. Null if it never may. */
  firstDestruction: Date | null;
}

/** `limit`: due, but left for a later run by `--limit`. */
export type PlanCause = Cause | "limit";

/** The log that a sweep writes, before any vacuum. docs/performance.md has its measured error. */
interface WalEstimate {
  /** If the deleted rows fill their pages together, as those of one period do. */
  bytes: number;
  /** If each shares its page with rows that stay. */
  bytesIfScattered: number;
}

interface Deletion {
  threads: number;
  rows: number;
  diskBytes: number;
}

/**
 * What a sweep would do. Writes nothing. `onPage` is given every thread, kept ones too, and is waited for. If the
 * summary has `nextSweep`, it also gets the same threads in the same order, as they would be judged then.
 */
export async function plan(
  context: Context,
  request: PlanRequest = {},
  onPage: (threads: PlannedThread[], atNextSweep?: PlannedThread[]) => unknown = () => {},
): Promise<PlanSummary> {
  const { db, settings } = context;
  const { olderThan, include, remove, limit = Infinity } = request;
  const where = cleanWhere(request.where);
  const inputs = await readPlanInputs(context, { olderThan, include, where, remove }, request.asOf);
  const { layouts, catalog, decisionInputs } = inputs;
  decisionInputs.measureFreed = true;
  decisionInputs.allLabels = settings.index.some((key) => key !== DEFAULT_LABEL_KEY);
  const threadIds = await checkIdsAndKeys(
    context,
    layouts,
    { threadIds: request.threadIds, where },
    catalog === "readable",
  );
  const absent = await absentThreads(db, { layouts, threadIds }, decisionInputs.withoutCatalog);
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

  const byPolicy = [olderThan, include, remove, where, threadIds, request.limit, request.asOf].every(
    (given) => given === undefined,
  );
  const nextSweepAt = byPolicy ? nextSweepTime(settings, decisionInputs.now) : null;
  const [totals, laterTotals] = [noTotals(), noTotals()];
  const retained = noSpan();
  const ruleUsage = new RuleUsage(decisionInputs);
  for await (const page of candidatePages(db, { layouts, threadIds, cursor }, decisionInputs)) {
    await previewHealing(context, inputs, page);
    const threads = page.map((candidate) => {
      const thread = toPlannedThread(candidate, decisionInputs, totals.archive >= limit);
      addThread(totals, thread);
      ruleUsage.add({ ...candidate, threadId: thread.threadId, labels: candidate.labels.labels });
      if (thread.retainUntil) extendSpan(retained, thread.retainUntil, decisionInputs.now);
      return thread;
    });
    const later = nextSweepAt ? await planPageAt(context, inputs, page, nextSweepAt) : undefined;
    for (const thread of later ?? []) addThread(laterTotals, thread);
    await onPage(threads, later);
  }

  const timed = (catalog === "readable" && (await unlessDenied(readTimedSweeps(db)))) || [];
  const durationOf = ({ archive, bytes }: PlanTotals, scheduled: boolean): Duration | null =>
    estimateDuration({ threads: archive, bytes, scheduled }, timed, settings.limits);
  const stopAfter = settings.schedule?.stopAfter;

  const sizes = await measureTables(context, layouts);
  const { archive, freedRows: rows, freedDiskBytes: diskBytes } = totals;
  const tableBytes = bytesOnDisk(sizes);
  const withoutIndexes = sizes.reduce((sum, size) => sum + size.tableBytes, 0);
  return {
    asOf: decisionInputs.now,
    remove: remove ?? settings.policy.remove,
    ...totals,
    duration: durationOf(totals, false),
    nextSweep: nextSweepAt && {
      asOf: nextSweepAt,
      ...laterTotals,
      duration: durationOf(laterTotals, true),
      stopAfter: stopAfter === undefined ? null : stopAfter / 1000,
    },
    ...ruleUsage.report(),
    objects: archive,
    wal: await estimateWal(db, { threads: archive, rows, diskBytes }, withoutIndexes),
    disk: {
      tableBytes,
      reusableBytes: diskBytes,
      reclaimableBytes: await estimateReclaim(
        db,
        layouts.map(({ schema }) => schema),
      ),
      repackWorthwhile: isRepackWorthwhile(diskBytes, withoutIndexes),
    },
    retention: previewRetention(settings.retention, retained, decisionInputs.now),
    catalog,
    refusals: await findRefusals(context, inputs),
    absent: absent.length,
    absences: absent.slice(0, MAX_LISTED).map(({ threadId, reason }) => ({ threadId, reason })),
  };
}

/** What `plan` and `stats` start from. It needs no store, no catalog, and no privilege but SELECT. */
export async function readPlanInputs(
  { db, settings }: Context,
  choice: PolicyOverrides,
  asOf?: Date,
): Promise<PlanInputs> {
  const layouts: Layout[] = [];
  for (const schema of await sweptSchemas({ db, settings })) layouts.push(await readLayout(db, schema));
  const catalog = await checkCatalogReadable(db);
  const now = asOf ?? (await databaseTime(db));
  return {
    layouts,
    catalog,
    decisionInputs: { rules: rulesOf(settings), choice, now, withoutCatalog: catalog !== "readable" },
  };
}

/** Null if there is no schedule. */
export function nextSweepTime({ schedule }: Pick<Settings, "schedule">, now: Date): Date | null {
  return schedule ? compileCron(schedule.cron, schedule.timezone).nextRun(now) : null;
}

/** A page as it would be judged at a later time. Only the threads that pass an age by then are read again. */
async function planPageAt(context: Context, inputs: PlanInputs, page: Candidate[], at: Date): Promise<PlannedThread[]> {
  const { choice, rules, now } = inputs.decisionInputs;
  const later = { ...inputs, decisionInputs: { ...inputs.decisionInputs, now: at } };
  const verdict = (candidate: Candidate, time: Date): string => {
    const thread = { ...candidate, labels: candidate.labels.labels, catalog: { ...candidate.record, held: false } };
    const due = decide(thread, choice, rules.policy, time);
    return isTrimDue(thread, due, rules.policy, time) ? "trim" : due.cause;
  };
  const threadIds = page.filter((it) => verdict(it, now) !== verdict(it, at)).map(({ facts }) => facts.threadId);
  const layouts = inputs.layouts.filter(({ schema }) => schema === page[0]?.schema);
  const changed = new Map<string, Candidate>();
  for await (const again of candidatePages(context.db, { layouts, threadIds }, later.decisionInputs)) {
    await previewHealing(context, later, again);
    for (const candidate of again) changed.set(candidate.facts.threadId, candidate);
  }
  return page.map((it) => toPlannedThread(changed.get(it.facts.threadId) ?? it, later.decisionInputs, false));
}

function toPlannedThread(
  { schema, facts, labels, decision, size, freed, removal }: Candidate,
  decisionInputs: DecisionInputs,
  pastLimit: boolean,
): PlannedThread {
  const { threadId, state, lastActivity } = facts;
  const { action, reason, cause } =
    pastLimit && decision.action === "archive"
      ? ({ action: "keep", reason: `${decision.reason}, but beyond --limit`, cause: "limit" } as const)
      : decision;
  const archivedSize = action === "archive" ? size : undefined;
  return {
    threadId,
    schema,
    state,
    lastActivity,
    action,
    reason,
    cause,
    remove: archivedSize ? removal : null,
    rows: archivedSize ? totalOf(archivedSize.rows) : null,
    freedRows: archivedSize && freed ? totalOf(freed.rows) : null,
    freedDiskBytes: (archivedSize && freed?.diskBytes) ?? null,
    bytes: archivedSize?.bytes ?? null,
    diskBytes: archivedSize?.diskBytes ?? null,
    retainUntil: archivedSize
      ? retainUntil(
          { schema, threadId, labels: labels.labels },
          lastActivity ?? decisionInputs.now,
          decisionInputs.rules,
        )
      : null,
  };
}

/** A sweep first heals the threads that were written to after their archiving, and then leaves them live for a while. */
async function previewHealing(
  { db }: Context,
  { layouts, decisionInputs }: PlanInputs,
  page: Candidate[],
): Promise<void> {
  const returned = page.filter(({ record, decision }) => record.status !== "live" && decision.action === "archive");
  const layout = layouts.find(({ schema }) => schema === returned[0]?.schema);
  if (!layout) return;
  const ids = returned.map(({ facts }) => facts.threadId);
  const { continued } = await db.transaction((tx) => findThreadsToHeal(tx, layout, ids), { snapshot: true });
  const { choice, rules, now } = decisionInputs;
  for (const thread of returned.filter(({ facts }) => continued.includes(facts.threadId))) {
    const healed = decide(
      { ...thread, labels: thread.labels.labels, catalog: { ...thread.record, restoredAt: now } },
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

async function findRefusals({ db, settings }: Context, { layouts, catalog }: PlanInputs): Promise<string[]> {
  const refusals: string[] = [];
  if (catalog === "readable") {
    await unlessDenied(refuseIfPaused(db)).catch((error: unknown) => {
      if (!(error instanceof PausedError)) throw error;
      refusals.push(toProblem(error).message);
    });
  }
  for (const layout of layouts) refusals.push(...(await describeUnsafeDeletes({ db, settings }, layout)));
  return refusals;
}

/** What in LangGraph's tables would keep a sweep from starting: one that is missing, say, or a trigger. */
export async function findSweepObstacles({ db, settings }: Context): Promise<string[]> {
  try {
    const obstacles: string[] = [];
    for (const schema of await sweptSchemas({ db, settings }))
      obstacles.push(...(await describeUnsafeDeletes({ db, settings }, await readLayout(db, schema))));
    return obstacles;
  } catch (error) {
    if (!(error instanceof UsageError)) throw error;
    return [toProblem(error).message];
  }
}

async function describeUnsafeDeletes(
  { db, settings }: Pick<Context, "db" | "settings">,
  layout: Layout,
): Promise<string[]> {
  const hazards = await findUnsafeDeletes(db, layout, settings.allowTriggers);
  return hazards.map(({ message, hint }) => toProblem(new RefusedError(message, { hint })).message);
}

/** A rule that matches nothing is no error, yet leaves its threads to the default ages and retention. */
class RuleUsage {
  private readonly policy: Policy;
  private readonly applied = new Map<PolicyRule, number>();
  private readonly unseenKeys: Set<string>;
  private sawThread = false;

  constructor({ rules, choice }: DecisionInputs) {
    this.policy = rules.policy;
    this.unseenKeys = new Set([
      ...ruleKeys(rules.policy),
      ...rules.index.filter((key) => key !== DEFAULT_LABEL_KEY),
      ...Object.keys(choice.where ?? {}),
    ]);
  }

  add(thread: RuleInputs): void {
    this.sawThread = true;
    for (const key of this.unseenKeys) if (valuesOf(thread.labels, key).length > 0) this.unseenKeys.delete(key);
    for (const rule of matchingRules(thread, this.policy))
      if (rule) this.applied.set(rule, (this.applied.get(rule) ?? 0) + 1);
  }

  report(): RuleUsageReport {
    return {
      rules: this.policy.rules.map((rule, at) => ({
        name: rule.name ?? String(at + 1),
        threads: this.applied.get(rule) ?? 0,
      })),
      unseenKeys: this.sawThread ? [...this.unseenKeys] : [],
    };
  }
}

function noSpan(): RetainedSpan {
  return { earliest: null, latest: null, alreadyPast: 0 };
}

function extendSpan(span: RetainedSpan, retainUntil: Date, now: Date): void {
  span.earliest = earliest([retainUntil, span.earliest ?? retainUntil]);
  span.latest = latest([retainUntil, span.latest ?? retainUntil]);
  if (retainUntil <= now) span.alreadyPast++;
}

function previewRetention(retention: Retention, span: RetainedSpan, now: Date): RetentionPreview {
  const graceUntil = new Date(now.getTime() + retention.grace);
  const firstDestruction = retention.thenDelete && span.earliest ? latest([span.earliest, graceUntil]) : null;
  return { ...retention, ...span, graceUntil, firstDestruction };
}

function noTotals(): PlanTotals {
  const causes = Object.fromEntries([...CAUSES, "limit"].map((cause) => [cause, 0])) as PlanTotals["causes"];
  const states = Object.fromEntries(
    THREAD_STATES.map((state) => [state, { archive: 0, keep: 0 }]),
  ) as PlanTotals["states"];
  return {
    threads: 0,
    archive: 0,
    keep: 0,
    causes,
    states,
    rows: 0,
    bytes: 0,
    diskBytes: 0,
    trimmed: 0,
    freedRows: 0,
    freedDiskBytes: 0,
  };
}

function addThread(totals: PlanTotals, thread: PlannedThread): void {
  totals.threads++;
  totals[thread.action]++;
  totals.causes[thread.cause]++;
  totals.states[thread.state][thread.action]++;
  totals.trimmed += Number(thread.remove === "history");
  totals.freedRows += thread.freedRows ?? 0;
  totals.freedDiskBytes += thread.freedDiskBytes ?? 0;
  totals.rows += thread.rows ?? 0;
  totals.bytes += thread.bytes ?? 0;
  totals.diskBytes += thread.diskBytes ?? 0;
}

async function estimateWal(sql: Sql, deletion: Deletion, tableBytes: number): Promise<WalEstimate> {
  const { threads, rows, diskBytes } = deletion;
  const [server] = await sql.query<{ images: boolean }>("select current_setting('full_page_writes')::bool as images");
  const records = WAL_PER_THREAD * threads + WAL_PER_ROW * rows + WAL_PER_STORED_BYTE * diskBytes;
  // The first change to a page after a checkpoint logs the whole page.
  const withPages = (bytes: number): number => Math.round(records + (server?.images ? Math.min(bytes, tableBytes) : 0));
  return {
    bytes: withPages(PAGE_OVERHEAD * diskBytes),
    bytesIfScattered: withPages(diskBytes + POSTGRES_PAGE_BYTES * rows),
  };
}
