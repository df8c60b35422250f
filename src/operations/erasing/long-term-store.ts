import type { Hold } from "../../catalog/holds.js";
import { readFilterHolds } from "../../catalog/holds.js";
import { appendJournal } from "../../catalog/journal.js";
import { shareGlobalLock } from "../../catalog/locks.js";
import { refuseIfPaused } from "../../catalog/pause.js";
import type { Labels } from "../../checkpoints/labels.js";
import { valuesOf } from "../../checkpoints/labels.js";
import type { LongTermStore, Namespace, StoreItems } from "../../checkpoints/long-term-store.js";
import { findLongTermStores, takeItems } from "../../checkpoints/long-term-store.js";
import type { Sql } from "../../db/sql.js";
import { hasLabels } from "../../policy/labels.js";
import { keyOf } from "../../settings/patterns.js";
import type { Where } from "../../settings/where.js";
import type { Context } from "../context.js";
import { casesOf, readCover, underHold } from "../holding/coverage.js";
import { schemasWithCheckpoints } from "../schemas.js";
import { bySchema } from "../selection/ids.js";
import type { Selection } from "../selection/select.js";
import { isNarrowed, openSelection, openSources, selectThreads } from "../selection/select.js";
import type { StoreErasure } from "./receipt.js";

/** The part of LangGraph's long-term store that a request covers. */
export interface StorePlan {
  stores: LongTermStore[];
  namespaces: Namespace[];
  notes: string[];
}

/** Only a request for all that a person has covers their namespaces, and only those that are no one else's. */
export async function planStoreErasure(context: Context, selection: Selection): Promise<StorePlan> {
  const { db, settings } = context;
  const { where = {} } = selection;
  const schemas = (await openSources(context, selection)).map(({ schema }) => schema);
  const all = (await findLongTermStores(db)).filter(
    ({ schema, besideThreads }) => schemas.includes(schema) || !besideThreads,
  );
  const nothing = (why: string): StorePlan => ({
    stores: [],
    namespaces: [],
    notes: all.map(({ schema }) => `${schema}.store is left as it is: ${why}.`),
  });
  if (settings.erasure.store.length === 0) return nothing("erasure.store names no namespace");
  if (!selection.where || isNarrowed(selection)) return nothing("only a request by label alone reaches it");

  const notes: string[] = [];
  const coversAll = (await schemasWithCheckpoints(db)).every((schema) => schemas.includes(schema));
  const stores = all.filter(({ schema }) => schemas.includes(schema) || coversAll);
  for (const { schema } of all.filter((store) => !stores.includes(store))) {
    notes.push(`${schema}.store is left as it is: schemas that this request does not cover may share it.`);
  }
  if (all.length === 0)
    notes.push(
      "This database has no long-term store, though erasure.store is set. One that is elsewhere was not reached.",
    );
  const namespaces = settings.erasure.store.flatMap((parts) => {
    const absent = Object.keys(where).find((key) => !parts.some((part) => keyOf(part) === key));
    if (absent === undefined)
      return [
        parts.map((part) =>
          keyOf(part) === undefined ? part : (valuesOf(listsOf(where), keyOf(part) ?? "")[0] ?? null),
        ),
      ];
    notes.push(
      `The namespace ${parts.join("/")} is left as it is: it is not divided by ${absent}, so it may be other people's too.`,
    );
    return [];
  });
  return { stores, namespaces, notes };
}

export function isEmpty({ stores, namespaces }: StorePlan): boolean {
  return stores.length === 0 || namespaces.length === 0;
}

export async function countStoreItems(
  sql: Sql,
  plan: StorePlan,
  verb: "select" | "delete" = "select",
): Promise<StoreItems> {
  const total = { items: 0, vectors: 0 };
  for (const store of plan.stores) {
    const { items, vectors } = await takeItems(sql, store, plan.namespaces, verb);
    total.items += items;
    total.vectors += vectors;
  }
  return total;
}

/** Destroys the person's items, unless a hold covers the person or any thread that has their labels. */
export async function eraseStoreItems(
  context: Context,
  selection: Selection,
  plan: StorePlan,
  dryRun: boolean,
): Promise<StoreErasure> {
  const { db, settings, author } = context;
  const { where = {} } = selection;
  if (isEmpty(plan)) return { outcome: "left", items: 0, vectors: 0, notes: plan.notes };
  const parts = await openSelection(context, selection, { anyKey: true });
  const threads = new Map(bySchema((await selectThreads(context, parts)).threads));
  return db.transaction(
    async (tx) => {
      if (!dryRun) await shareGlobalLock(tx);
      await refuseIfPaused(tx);
      const holds: Hold[] = [];
      for (const { source } of parts) {
        const threadIds = threads.get(source.schema) ?? [];
        const filters = await readFilterHolds(tx, source.schema);
        holds.push(
          ...filters.filter(({ filter }) => hasLabels(listsOf(where), filter) || hasLabels(listsOf(filter), where)),
        );
        const coverOf = await readCover(tx, settings, source, threadIds);
        holds.push(...threadIds.flatMap((id) => coverOf(id).holds));
      }
      if (holds.length > 0) {
        const waits = `The person's items in the long-term store are ${underHold(casesOf(holds))}, and go when that is released.`;
        return { outcome: "pending", items: 0, vectors: 0, notes: [waits, ...plan.notes] };
      }
      const taken = await countStoreItems(tx, plan, dryRun ? "select" : "delete");
      if (!dryRun && taken.items + taken.vectors > 0)
        await appendJournal(tx, author, [{ action: "erase-store", details: { ...taken } }]);
      return { outcome: dryRun ? "would-erase" : "erased", ...taken, notes: plan.notes };
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
}

function listsOf(where: Where): Labels {
  return Object.fromEntries(Object.entries(where).map(([key, value]) => [key, [value]]));
}
