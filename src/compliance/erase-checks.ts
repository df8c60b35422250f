// Finds what there is of a thread, and what forbids its erasure.

import { RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { type ErasureRequest, lockErasureRequest } from "../catalog/erasures.js";
import type { FilterHold } from "../catalog/holds.js";
import { readThread } from "../catalog/threads.js";
import { type CheckedTable, countThreadRowsIn } from "../checkpoints/application-tables.js";
import { findLayout, type Layout } from "../checkpoints/layout.js";
import { latest } from "../checkpoints/lineage.js";
import { countRows } from "../checkpoints/scan.js";
import { readThreadStates, type ThreadFacts } from "../checkpoints/state.js";
import { stillForgotten } from "../core/deleted-threads.js";
import { casesOf, describeCases, describeHold, readHoldCoverage } from "../core/hold-coverage.js";
import { keysOfFilters, readLabels } from "../core/labels.js";
import { databaseTime, type Sql } from "../db/database.js";
import { retainedByLabels, retainUntil } from "../policy/decide.js";
import { isOwnedBy } from "../policy/labels.js";
import type { Settings } from "../settings/settings.js";
import { MINUTE } from "../settings/units.js";
import { openErasureTables, refuseSharedRows } from "./erase-tables.js";

export interface ErasureOptions {
  salt: string;
  dryRun: boolean;
  /** The request is already in the catalog, so it is dropped if it has been cancelled there meanwhile. */
  alreadyRecorded?: boolean;
  /** Erases the rows that a run wrote after the thread's erasure, and only if the thread has no others. */
  lateWrites?: boolean;
  /** A request by label, or an interrupted one, chose the thread, so its erasure is recorded even if nothing is left of it. */
  evenIfGone?: boolean;
  /** The digests of the threads that this one is a restored copy of, the original first. */
  copyOf?: string[];
  /** The keys with an unfinished upload when the command began. Without it, each thread's erasure lists them. */
  uploads?: string[] | undefined;
  /** Random, and one command's own. Its threads that are erased for the same reason then share one note in the store. */
  noteSecret?: Buffer;
}

/** What there is of a thread, and what protects it. */
export interface ErasureCheck {
  layout: Layout | null;
  /** The application's tables that `erasure.tables` names. */
  tables: CheckedTable[];
  rows: number;
  tableRows: number;
  archives: ArchiveRecord[];
  lastActivity: Date | null;
  /** Set if a run seems to be in flight: when to stop waiting for its writes. */
  watchUntil: Date | null;
  now: Date;
  blocker: ErasureBlocker | null;
}

/** Why a thread cannot be erased now. */
export interface ErasureBlocker {
  error: RefusedError;
  /** Only a hold is in the way, so the erasure waits for its release. */
  waitsForRelease: boolean;
}

/** A run that has written nothing for this long is taken to have ended. What it writes later is still destroyed. */
const LONGEST_GRAPH_STEP = 15 * MINUTE;

/** Refuses to erase a thread that lacks the label by which a filter hold would cover it. */
export class MayBeHeldError extends RefusedError {
  constructor(
    threadId: string,
    readonly cases: string[],
    keys: string[],
  ) {
    super(
      `Thread ${quoted(threadId)} has no ${keys.map(quoted).join(" or ")}, so it may belong to the hold of ${describeCases(cases)}`,
      {
        hint: `If you know that it does not, confirm that it is unrelated to ${describeCases(cases)}.`,
        cliHint: `If you know that it does not, confirm so with ${cases.map((name) => `--unrelated-to ${quoted(name)}`).join(" ")}.`,
      },
    );
  }
}

/** Since the erasure was listed, it has been cancelled, or carried out by another process. */
export class NoLongerWantedError extends Error {}

/** Changes nothing. It runs once to preview an erasure, and again under the thread's lock. */
export async function checkErasure(
  sql: Sql,
  settings: Settings,
  request: ErasureRequest,
  options: ErasureOptions,
): Promise<ErasureCheck> {
  const { schema, threadId } = request;
  const threadIds = [threadId];
  const now = await databaseTime(sql);
  const layout = await findLayout(sql, schema);
  const tables = await openErasureTables(sql, settings, { schema, layout });
  const archives = await readArchives(sql, schema, threadIds);
  const live = layout ? await readThreadStates(sql, layout, threadIds) : [];
  const source = { schema, layout, hasCatalog: true };
  const coverage = (await readHoldCoverage(sql, settings, source, threadIds, archives))(threadId);
  if (request.owner && live.length + archives.length > 0) {
    const labelsOf = await readLabels(sql, source, threadIds, {
      keys: Object.keys(request.owner),
      sources: settings.labels,
      archives,
    });
    if (!isOwnedBy(labelsOf(threadId), request.owner)) {
      throw new RefusedError(
        `Another person has had a conversation under the id ${quoted(threadId)} since its erasure was asked for`,
        { hint: "Erase it by its id if that is to go too, or cancel its erasure." },
      );
    }
  }

  const isForgotten = async (): Promise<boolean> =>
    layout
      ? (await stillForgotten(sql, layout, threadIds)).size > 0
      : (await readThread(sql, schema, threadId)).status === "forgotten";
  if (request.whileForgotten && !(await isForgotten())) {
    throw new RefusedError(`A new chat has begun under the id ${quoted(threadId)} since its user deleted the old one`, {
      hint: "Erase it by its id if that is to go too, or cancel its erasure.",
    });
  }

  // In a table that schemas share, a restored copy's rows are its original's, and are erased with the original.
  if (!options.copyOf) await refuseSharedRows(sql, tables, request);

  // A conversation that has not been archived yet must be kept as long as its archive would be.
  const thread = { schema, threadId, labels: coverage.labels.labels };
  const dates = [
    ...archives.map((archive) => retainedByLabels(archive, thread, settings)),
    ...live.map((facts) => retainUntil(thread, facts.lastActivity ?? now, settings)),
  ];
  const until = latest(dates) ?? now;
  const retained = until > now && !request.overrideRetention ? until : undefined;
  // A thread that has expired since it was chosen has lost its labels, but the request still says whose it was.
  const chosenBy = live.length + archives.length === 0 ? Object.entries(request.owner ?? {}) : [];
  const isUnrelated = (hold: FilterHold): boolean =>
    request.unrelatedTo?.includes(hold.case) ||
    chosenBy.some(([key, value]) => Object.hasOwn(hold.filter, key) && hold.filter[key] !== value);
  const undecided = options.lateWrites ? [] : coverage.undecided.filter((hold) => !isUnrelated(hold));
  return {
    ...{ layout, tables, archives, now },
    rows: layout ? await countRows(sql, layout, threadIds) : 0,
    tableRows: await countThreadRowsIn(sql, tables, threadId),
    lastActivity: latest([...archives, ...live].flatMap((part) => part.lastActivity ?? [])),
    watchUntil: live[0] ? expectWritesUntil(live[0], now) : null,
    blocker:
      retentionOrHoldBlocker(threadId, casesOf(coverage.holds), retained) ?? possibleHoldBlocker(threadId, undecided),
  };
}

/** A run may be in flight if it stopped mid-graph or has no checkpoint yet. Returns until when it may still write. */
function expectWritesUntil({ state, headCheckpointId, lastActivity }: ThreadFacts, now: Date): Date | null {
  if (!lastActivity || (state !== "stopped" && headCheckpointId !== null)) return null;
  const until = new Date(Math.min(lastActivity.getTime(), now.getTime()) + LONGEST_GRAPH_STEP);
  return until > now ? until : null;
}

function retentionOrHoldBlocker(threadId: string, cases: string[], retained: Date | undefined): ErasureBlocker | null {
  const thread = `Thread ${quoted(threadId)}`;
  const held = cases.length > 0;
  if (retained) {
    const message = `${thread} must be retained until ${retained.toISOString().slice(0, 10)}${held ? `, and is ${describeHold(cases)}` : ""}`;
    const hint = held
      ? "If retention is overridden, its erasure waits for the hold to be released."
      : "Override retention to erase it all the same.";
    const cliHint = held
      ? "With --override-retention its erasure waits for the hold to be released."
      : "Add --override-retention to erase it all the same.";
    return { error: new RefusedError(message, { hint, cliHint }), waitsForRelease: false };
  }
  if (!held) return null;
  const hint = "Once the hold is released, the next run of the pending erasures erases it.";
  const cliHint = "Once the hold is released, `coldthread erase --pending --yes` or `expire` erases it.";
  return { error: new RefusedError(`${thread} is ${describeHold(cases)}`, { hint, cliHint }), waitsForRelease: true };
}

function possibleHoldBlocker(threadId: string, undecided: FilterHold[]): ErasureBlocker | null {
  if (undecided.length === 0) return null;
  return {
    error: new MayBeHeldError(threadId, casesOf(undecided), [...new Set(keysOfFilters(undecided))]),
    waitsForRelease: false,
  };
}

export async function requireStillWanted(
  tx: Sql,
  request: ErasureRequest,
  { alreadyRecorded }: ErasureOptions,
): Promise<void> {
  if (alreadyRecorded && !(await lockErasureRequest(tx, request))) throw new NoLongerWantedError();
}
