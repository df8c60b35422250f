// Sums up one person's threads and the holds on them, for the console.

import { isDeepStrictEqual } from "node:util";
import { readErasureRequests } from "../catalog/erasures.js";
import { type FilterHold, type Hold, readFilterHolds } from "../catalog/holds.js";
import type { ThreadName } from "../catalog/journal.js";
import type { Context } from "../core/context.js";
import type { ThreadSummary } from "../core/describe-threads.js";
import { threadNameKey } from "../core/find-threads.js";
import { readHoldCoverage } from "../core/hold-coverage.js";
import {
  openSelection,
  requireSelection,
  type Selection,
  selectedPages,
  type UnlabelledCount,
} from "../core/select.js";
import { isOwnedBy } from "../policy/labels.js";
import { matchesPattern } from "../settings/patterns.js";
import { cleanWhere, type Where } from "../settings/where.js";

export interface PersonThread extends ThreadSummary {
  /** Whether an erasure by these labels takes it. */
  owned: boolean;
  erasureWaiting: boolean;
}

/** One case's hold on one filter, or on threads by name, in however many schemas. */
export interface PersonHold extends Pick<Hold, "case" | "reason" | "placedBy" | "placedAt" | "filter"> {
  /** Whether the filter is just these labels. */
  own: boolean;
  /** Where it is in force. A filter's may be patterns. */
  schemas: string[];
  /** How many of the selected threads it covers. */
  threads: number;
  /** Those threads, if it has no filter. */
  named: ThreadName[];
}

export interface PersonSummary extends UnlabelledCount {
  threads: number;
  owned: number;
  held: number;
  holds: PersonHold[];
  /** The most recently active of the threads. */
  items: PersonThread[];
}

const MAX_LISTED_THREADS = 500;

/** The threads that have these labels, and the holds on them, in one pass. It reads no conversation. */
export async function describePerson(context: Context, selection: Selection): Promise<PersonSummary> {
  const { db, settings } = context;
  const where = cleanWhere(selection.where) ?? {};
  requireSelection({ where });
  const parts = await openSelection(context, selection);
  const waiting = new Set((await readErasureRequests(db)).map(threadNameKey));
  const filters = await readFilterHolds(db);
  const holds = new HoldGroups(where, filters);
  const person = { threads: 0, owned: 0, held: 0, unlabelled: 0, items: [] as PersonThread[] };

  for (const part of parts) {
    const { source } = part;
    // A hold on the person counts even while it covers nothing.
    for (const hold of filters)
      if (matchesPattern(hold.schema, source.schema) && hasFilter(hold, where)) holds.groupOf(hold);
    for await (const page of selectedPages(context, [part], person)) {
      const threads = page.map((thread) => ({
        ...thread,
        owned: isOwnedBy(thread, where),
        erasureWaiting: waiting.has(threadNameKey(thread)),
      }));
      const held = page.filter((thread) => thread.held).map(({ threadId }) => threadId);
      const holdCoverageOf = await db.transaction((tx) => readHoldCoverage(tx, settings, source, held), {
        snapshot: true,
      });
      for (const threadId of held) holds.count({ schema: source.schema, threadId }, holdCoverageOf(threadId).holds);
      person.threads += threads.length;
      person.owned += threads.filter(({ owned }) => owned).length;
      person.held += held.length;
      person.items = [...person.items, ...threads].sort(newestFirst).slice(0, MAX_LISTED_THREADS);
    }
  }
  return { ...person, holds: holds.all() };
}

/** Joins what was placed as one hold, for which the catalog has a row in each schema and for each thread. */
class HoldGroups {
  private readonly groups = new Map<string, PersonHold>();

  constructor(
    private readonly where: Where,
    private readonly filters: FilterHold[],
  ) {}

  groupOf(row: Hold): PersonHold {
    const hold = this.filters.find(({ id }) => id === row.filterId) ?? row;
    const { reason, placedBy, placedAt, filter } = hold;
    const key = groupKey(hold);
    const group = this.groups.get(key) ?? {
      ...{ case: hold.case, reason, placedBy, placedAt, filter, own: hasFilter(hold, this.where) },
      schemas: this.filters
        .filter((other) => groupKey(other) === key)
        .map(({ schema }) => schema)
        .sort(),
      ...{ threads: 0, named: [] },
    };
    this.groups.set(key, group);
    return group;
  }

  count(thread: ThreadName, rows: Hold[]): void {
    for (const group of new Set(rows.map((row) => this.groupOf(row)))) {
      group.threads++;
      if (group.filter) continue;
      group.named.push(thread);
      if (!group.schemas.includes(thread.schema)) group.schemas.push(thread.schema);
    }
  }

  all(): PersonHold[] {
    return [...this.groups.values()].sort((a, b) => a.placedAt.getTime() - b.placedAt.getTime());
  }
}

/** Equal filters give equal keys, because `jsonb` puts a filter's keys in one order. */
function groupKey(hold: Hold): string {
  return JSON.stringify([hold.case, hold.filter]);
}

function hasFilter({ filter }: Hold, where: Where): boolean {
  return isDeepStrictEqual(filter, where);
}

function newestFirst(a: ThreadSummary, b: ThreadSummary): number {
  return (b.lastActivity?.getTime() ?? 0) - (a.lastActivity?.getTime() ?? 0);
}
