// The step of a rebuild that erases again the items that a backup has brought back to LangGraph's long-term store.
// A receipt can be found only by the labels that it was for, and the items' own namespaces give those labels.
import { RefusedError, toProblem } from "../base/errors.js";
import { receiptPages } from "../catalog/erasures.js";
import {
  countOrDeleteItems,
  eraseLongTermItems,
  type LongTermStorePlan,
  planLongTermErasure,
} from "../compliance/erase-long-term-store.js";
import { countOrDeleteNamespaces, findLongTermStores, listNamespaces } from "../compliance/long-term-store.js";
import { type ErasureRequestRecord, findErasureRecords, hashReceiptId, receiptIdOf } from "../compliance/receipts.js";
import type { Sql } from "../db/database.js";
import { keyOf } from "../settings/patterns.js";
import type { Where } from "../settings/where.js";
import { mayErase } from "./erase-again.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

export async function eraseItemsAgain(rebuild: Rebuild): Promise<void> {
  const { context, identity, watch } = rebuild;
  const { db, settings } = context;
  if (settings.erasure.store.length === 0) return;
  const receipts = new Set<string>();
  for await (const page of receiptPages(db)) for (const { idDigest } of page) receipts.add(idDigest);

  for (const store of receipts.size > 0 ? await findLongTermStores(db) : []) {
    for await (const namespace of listNamespaces(db, store)) {
      if (watch.signal?.aborted) return;
      for (const where of settings.erasure.store.flatMap((template) => requestsThatReach(template, namespace))) {
        // A request reaches every store, so it is repeated once.
        if (!receipts.delete(hashReceiptId(receiptIdOf(identity.salt, { where }, 0)))) continue;
        const { records } = await findErasureRecords(db, identity.salt, { where });
        for (const record of records) if (record.longTermStore.outcome === "erased") await repeat(rebuild, record);
      }
    }
  }
}

/** Each choice of one or more of the labels that the namespace has in the template's places. */
function requestsThatReach(template: string[], namespace: string[]): Where[] {
  let choices: Where[] = [{}];
  for (const [at, part] of template.entries()) {
    const [key, value] = [keyOf(part), namespace[at]];
    if (value === undefined || (key === undefined && value !== part)) return [];
    if (key !== undefined) choices = choices.flatMap((where) => [where, { ...where, [key]: value }]);
  }
  return choices.slice(1);
}

/** The person may have come back since, so only items that were last written before the erasure are deleted. */
async function repeat(rebuild: Rebuild, record: ErasureRequestRecord): Promise<void> {
  const { context, report } = rebuild;
  const { selection, namespaces } = record;
  const plan = {
    ...(await planLongTermErasure(context, selection, namespaces)),
    until: record.itemsErasedAt ?? record.at,
  };
  const request = `the erasure of ${record.at.toISOString()}`;
  const { unchanged, used } = await context.db.transaction((tx) => countOldItems(tx, plan), { snapshot: true });
  if (used > 0) {
    const error = new RefusedError(
      `Items of the long-term store that came back after ${request}, and have been used since: ${used}`,
      { hint: "They stay. Ask for that erasure again, which takes the person's newer items and threads too." },
    );
    addProblem(report, toProblem(error));
  }
  if (unchanged === 0) return;
  const result = mayErase(rebuild)
    ? await eraseLongTermItems(context, selection, [], { plan, dryRun: false, isRetry: true })
    : undefined;
  if (result?.outcome === "erased")
    return addNotice(
      report,
      `Items of the long-term store that had come back after ${request}, and were erased again: ${result.items}.`,
    );
  const error = new RefusedError(`Items of the long-term store have come back after ${request}`, {
    hint: `${result?.notes[0] ?? "Not all of the store could be read."} Then run this again.`,
  });
  addProblem(report, toProblem(error));
}

/** Of the items that were made before the erasure, those that have not been written to since, and the others. */
async function countOldItems(sql: Sql, plan: LongTermStorePlan): Promise<{ unchanged: number; used: number }> {
  const { items: unchanged } = await countOrDeleteItems(sql, plan);
  let made = 0;
  for (const store of plan.stores)
    made += (await countOrDeleteNamespaces(sql, store, plan.namespaces, "select", plan.until, "created_at")).items;
  return { unchanged, used: made - unchanged };
}
