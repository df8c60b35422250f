import { chunksOf } from "../base/collections.js";
import { tryShareThreads } from "../catalog/locks.js";
import type { SweepCursor } from "../catalog/runs.js";
import { readThreads } from "../catalog/threads.js";
import { canHoldId, type Layout } from "../checkpoints/layout.js";
import { measureThreads, type ThreadSize } from "../checkpoints/measure.js";
import { comesLaterInScan, type ScanOptions, scanThreadIds, threadsWithRows } from "../checkpoints/scan.js";
import type { Database, Sql } from "../db/database.js";
import { decision } from "../policy/decide.js";
import { type Judged, type Judging, judgeThreads, judgeTrims } from "./judge.js";

/** Which threads to look at. */
export interface Scope {
  layouts: Layout[];
  /** Only these, in any of the schemas. */
  threadIds?: string[] | undefined;
  /** Start after this thread, and come round to it. */
  cursor?: SweepCursor | undefined;
  /** Leave out the part of that round that ends with this thread. */
  after?: SweepCursor | undefined;
}

interface Stretch {
  layout: Layout;
  range?: ScanOptions;
}

export interface Candidate extends Judged {
  schema: string;
  /** Measured only for the threads that are to go. */
  size?: ThreadSize | undefined;
  /** What would leave Postgres. Measured for a plan, and where a thread is taken for its history alone. */
  freed?: ThreadSize | undefined;
}

const PAGE = 1000;
/** So that Postgres judges one page while this process deals with another. */
const PAGES_AHEAD = 1;

export async function* threadIdPages(db: Database, scope: Scope): AsyncGenerator<{ layout: Layout; ids: string[] }> {
  const named = scope.threadIds && [...new Set(scope.threadIds)];
  for (const { layout, range } of await stretchesLeft(db, scope)) {
    if (!named) for await (const ids of scanThreadIds(db, layout, { ...range, pageSize: PAGE })) yield { layout, ids };
    else {
      const first = range?.after === undefined ? 0 : named.indexOf(range.after) + 1;
      for (const ids of chunksOf(named.slice(first), PAGE)) yield { layout, ids };
    }
  }
}

/** Every thread in scope with the policy's verdict, a page to a transaction. */
export async function* candidatePages(db: Database, scope: Scope, judging: Judging): AsyncGenerator<Candidate[]> {
  const ahead: Promise<Candidate[]>[] = [];
  try {
    for await (const { layout, ids } of threadIdPages(db, scope)) {
      const page = judgePage(db, layout, ids, judging);
      // It is awaited in its turn; until then a failure must not count as unhandled.
      page.catch(() => {});
      const due = ahead.push(page) > PAGES_AHEAD ? ahead.shift() : undefined;
      if (due) yield await due;
    }
    for (let due = ahead.shift(); due; due = ahead.shift()) yield await due;
  } finally {
    await Promise.allSettled(ahead);
  }
}

function judgePage(db: Database, layout: Layout, ids: string[], judging: Judging): Promise<Candidate[]> {
  return db.transaction(
    async (tx) => {
      const judged = await judgeThreads(tx, layout, ids, judging);
      const trims = await judgeTrims(
        tx,
        layout,
        judged.filter(({ onlyTrim }) => judging.measureFreed || (onlyTrim && judging.mode !== "trim")),
      );
      const going = judged.filter(({ decision }) => decision.action === "archive").map(({ facts }) => facts.threadId);
      const sizes = going.length > 0 ? await measureThreads(tx, layout, going) : undefined;
      return judged.map((thread) => {
        const [size, trim] = [sizes?.get(thread.facts.threadId), trims.get(thread.facts.threadId)];
        const candidate = { ...thread, schema: layout.schema, size };
        if (trim && "reason" in trim)
          return { ...candidate, decision: decision("untrimmable", `${thread.facts.state}, but ${trim.reason}`) };
        return { ...candidate, freed: trim ? trim.removed : size };
      });
    },
    { snapshot: true },
  );
}

async function stretchesLeft(db: Database, scope: Scope): Promise<Stretch[]> {
  const { after } = scope;
  const all = stretches(scope);
  const [first, second] = all.filter(({ layout }) => layout.schema === after?.schema);
  if (!after || !first) return all;
  const cameRound = second && !(await comesLaterInScan(db, first.layout, after.threadId, first.range?.after ?? ""));
  const current = cameRound ? second : first;
  return [{ ...current, range: { ...current.range, after: after.threadId } }, ...all.slice(all.indexOf(current) + 1)];
}

function stretches({ layouts, cursor }: Scope): Stretch[] {
  const whole = layouts.map((layout) => ({ layout }));
  const at = layouts.findIndex((layout) => layout.schema === cursor?.schema);
  const layout = layouts[at];
  if (!cursor || !layout || !canHoldId(layout.tables.checkpoints, cursor.threadId)) return whole;
  return [
    { layout, range: { after: cursor.threadId } },
    ...whole.slice(at + 1),
    ...whole.slice(0, at),
    { layout, range: { through: cursor.threadId } },
  ];
}

// A sweep holds ids that it saw a while ago. It must not write one down again after its thread has been erased.

const LOCKS_AT_ONCE = 200;

/** Those that still have rows or an archive, in the order given. */
export async function notErased(sql: Sql, layout: Layout, threadIds: string[]): Promise<string[]> {
  const live = await threadsWithRows(sql, layout, threadIds);
  if (live.size === threadIds.length) return threadIds;
  const recordOf = await readThreads(sql, layout.schema, threadIds);
  return threadIds.filter((id) => live.has(id) || recordOf(id).newestGeneration > 0);
}

/** Gives `write` the threads that have not been erased, and cannot be until it has committed. */
export async function unlessErased(
  db: Database,
  layout: Layout,
  threadIds: string[],
  write: (sql: Sql, threadIds: string[]) => Promise<void>,
): Promise<void> {
  for (const some of chunksOf(threadIds, LOCKS_AT_ONCE)) {
    await db.transaction(async (tx) => {
      const known = await notErased(tx, layout, await tryShareThreads(tx, layout.schema, some));
      if (known.length > 0) await write(tx, known);
    });
  }
}
