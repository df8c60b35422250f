// Erases a person's items in LangGraph's long-term store.

import { RefusedError, toProblem } from "../base/errors.js";
import { refuseIfPaused } from "../catalog/control.js";
import { readTombstones } from "../catalog/erasures.js";
import { type Hold, readFilterHolds } from "../catalog/holds.js";
import { appendJournal } from "../catalog/journal.js";
import { shareGlobalLock } from "../catalog/locks.js";
import { type Labels, valuesOf } from "../checkpoints/labels.js";
import type { Context } from "../core/context.js";
import { idsBySchema, schemasWithCheckpoints } from "../core/find-threads.js";
import { casesOf, describeHold, readHoldCoverage } from "../core/hold-coverage.js";
import { isNarrowed, openSelection, openSources, type Selection, selectThreads } from "../core/select.js";
import { databaseTime, type Sql } from "../db/database.js";
import { hasLabels } from "../policy/labels.js";
import { keyOf } from "../settings/patterns.js";
import type { Where } from "../settings/where.js";
import {
  countOrDeleteNamespaces,
  findLongTermStores,
  isInvalidNamespacePart,
  type LongTermStore,
  type Namespace,
  type StoreItems,
} from "./long-term-store.js";
import type { ErasureOutcome, LongTermStoreErasure, Receipt } from "./receipts.js";

/** The part of LangGraph's long-term store that a request covers. */
export interface LongTermStorePlan {
  stores: LongTermStore[];
  /** The entries of `erasure.store` that have a placeholder for each of the request's keys. */
  templates: string[][];
  /** The templates, filled in with the person's labels. */
  namespaces: Namespace[];
  /** For an erasure that is repeated: items written since this time are no part of it. */
  until?: Date;
  /** What is left out, and why. */
  notes: string[];
}

/** Only a request by label alone covers the person's namespaces, and only those that no one else can share. */
export async function planLongTermErasure(
  context: Context,
  selection: Selection,
  configured: string[][],
): Promise<LongTermStorePlan> {
  const { db } = context;
  const { where = {} } = selection;
  const schemas = (await openSources(context, selection)).map(({ schema }) => schema);
  const candidates = (await findLongTermStores(db)).filter(
    ({ schema, besideThreads }) => schemas.includes(schema) || !besideThreads,
  );
  const emptyPlan = (why: string): LongTermStorePlan => ({
    stores: [],
    templates: [],
    namespaces: [],
    notes: candidates.map(({ schema }) => `${schema}.store is left as it is: ${why}.`),
  });
  if (configured.length === 0) return emptyPlan("erasure.store names no namespace");
  if (!selection.where || isNarrowed(selection)) return emptyPlan("only a request by label alone reaches it");

  const notes: string[] = [];
  const coversAllSchemas = (await schemasWithCheckpoints(db)).every((schema) => schemas.includes(schema));
  const stores = candidates.filter(({ schema }) => schemas.includes(schema) || coversAllSchemas);
  for (const { schema } of candidates.filter((store) => !stores.includes(store))) {
    notes.push(`${schema}.store is left as it is: schemas that this request does not cover may share it.`);
  }
  if (candidates.length === 0)
    notes.push(
      "This database has no long-term store, though erasure.store is set. One that is elsewhere was not reached.",
    );
  for (const [key, value] of Object.entries(where)) {
    if (stores.some((store) => isInvalidNamespacePart(store, value)))
      notes.push(
        `LangGraph allows no namespace to be named as this ${key} is. What the application keeps under another spelling was not reached.`,
      );
  }
  const templates = configured.filter((parts) => {
    const missingKey = Object.keys(where).find((key) => !isDividedBy(parts, key));
    if (missingKey !== undefined)
      notes.push(
        `The namespace ${parts.join("/")} is left as it is: it is not divided by ${missingKey}, so it may be other people's too.`,
      );
    return missingKey === undefined;
  });
  return { stores, templates, namespaces: fillTemplates(templates, where), notes };
}

/** Erases the person's items, unless the erasure of one of their threads has not begun. */
export async function eraseLongTermItems(
  context: Context,
  selection: Selection,
  threads: Receipt[],
  { plan, dryRun, isRetry }: { plan: LongTermStorePlan; dryRun: boolean; isRetry: boolean },
): Promise<LongTermStoreErasure> {
  const { db } = context;
  if (coversNothing(plan)) return { outcome: "left", items: 0, vectors: 0, notes: plan.notes };
  const notErased = (outcome: ErasureOutcome, note: string): LongTermStoreErasure => ({
    outcome,
    items: 0,
    vectors: 0,
    notes: [note, ...plan.notes],
  });
  const pending = threads.filter(({ outcome }) => outcome === "pending");
  const tombstones = [
    ...(
      await readTombstones(
        db,
        pending.map(({ digest }) => digest),
      )
    ).values(),
  ];
  const begun = tombstones.filter(({ finishedAt }) => !finishedAt);
  const worst =
    (["failed", "refused"] as const).find((candidate) => threads.some(({ outcome }) => outcome === candidate)) ??
    (pending.length > begun.length ? "pending" : undefined);
  if (worst)
    return notErased(worst, "The person's items in the long-term store stay for as long as one of their threads does.");
  const result = await deleteItemsUnlessHeld(context, selection, plan, dryRun).catch((error: unknown) => {
    const outcomeIfRefused = isRetry || threads.length > 0 ? "pending" : "refused";
    return notErased(error instanceof RefusedError ? outcomeIfRefused : "failed", toProblem(error).message);
  });
  const now = await databaseTime(db);
  if (result.outcome !== "erased" || !begun.some(({ watchUntil }) => watchUntil && watchUntil > now)) return result;
  const note =
    "A run in flight may add to the long-term store, so the person's items are taken again once it has ended.";
  return { ...result, outcome: "pending", notes: [note, ...result.notes] };
}

/**
 * A hold covers the items if it is on the person, on a part of their namespaces, or on any thread that has their
 * labels.
 */
async function deleteItemsUnlessHeld(
  context: Context,
  selection: Selection,
  plan: LongTermStorePlan,
  dryRun: boolean,
): Promise<LongTermStoreErasure> {
  const { db, settings, author } = context;
  const { where = {} } = selection;
  const parts = await openSelection(context, selection, { anyKey: true });
  const threads = new Map(idsBySchema((await selectThreads(context, parts)).threads));
  return db.transaction(
    async (tx) => {
      if (!dryRun) await shareGlobalLock(tx);
      await refuseIfPaused(tx);
      const holds: Hold[] = [];
      for (const { source } of parts) {
        const threadIds = threads.get(source.schema) ?? [];
        for (const hold of await readFilterHolds(tx, source.schema))
          if (await filterCoversItems(tx, plan, where, hold.filter)) holds.push(hold);
        const holdCoverageOf = await readHoldCoverage(tx, settings, source, threadIds);
        for (const id of threadIds) holds.push(...holdCoverageOf(id).holds);
      }
      if (holds.length > 0) {
        const note = `The person's items in the long-term store are ${describeHold(casesOf(holds))}, and go when that is released.`;
        return { outcome: "pending", items: 0, vectors: 0, notes: [note, ...plan.notes] };
      }
      const counts = await countOrDeleteItems(tx, plan, dryRun ? "select" : "delete");
      if (!dryRun && counts.items + counts.vectors > 0)
        await appendJournal(tx, author, [{ action: "erase-store", details: { ...counts } }]);
      return { outcome: dryRun ? "would-erase" : "erased", ...counts, notes: plan.notes };
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
}

/** Whether a hold's filter names the person, or a part of their namespaces that has items. */
async function filterCoversItems(sql: Sql, plan: LongTermStorePlan, where: Where, filter: Where): Promise<boolean> {
  const both = { ...where, ...filter };
  if (!hasLabels(asLabels(both), where)) return false;
  if (Object.keys(filter).some((key) => Object.hasOwn(where, key))) return true;
  const templates = plan.templates.filter((parts) => Object.keys(filter).some((key) => isDividedBy(parts, key)));
  return (await countOrDeleteItems(sql, { ...plan, namespaces: fillTemplates(templates, both) })).items > 0;
}

export async function countOrDeleteItems(
  sql: Sql,
  plan: LongTermStorePlan,
  verb: "select" | "delete" = "select",
): Promise<StoreItems> {
  const total = { items: 0, vectors: 0 };
  for (const store of plan.stores) {
    const { items, vectors } = await countOrDeleteNamespaces(sql, store, plan.namespaces, verb, plan.until);
    total.items += items;
    total.vectors += vectors;
  }
  return total;
}

export function coversNothing({ stores, namespaces }: LongTermStorePlan): boolean {
  return stores.length === 0 || namespaces.length === 0;
}

function isDividedBy(template: string[], key: string): boolean {
  return template.some((part) => keyOf(part) === key);
}

function fillTemplates(templates: string[][], where: Where): Namespace[] {
  const fill = (part: string): string | null => {
    const key = keyOf(part);
    return key === undefined ? part : (valuesOf(asLabels(where), key)[0] ?? null);
  };
  return templates.map((parts) => parts.map(fill));
}

function asLabels(where: Where): Labels {
  return Object.fromEntries(Object.entries(where).map(([key, value]) => [key, [value]]));
}
