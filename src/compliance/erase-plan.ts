import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { chunksOf } from "../base/chunks.js";
import { toProblem, UnavailableError } from "../base/errors.js";
import type { ThreadName } from "../catalog/journal.js";
import { isMentioned, readCopies } from "../catalog/removal.js";
import { countRowsIn } from "../checkpoints/application-tables.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { chooseThreads } from "../core/choose.js";
import type { Context } from "../core/context.js";
import { bySchema, describeThreads, nameKey } from "../core/describe-threads.js";
import type { LabelCoverage, Selection } from "../core/select.js";
import { isNarrowed, openSelection, openSources, schemaEntries, selectThreads } from "../core/select.js";
import { openSource } from "../core/source.js";
import { databaseTime, storable } from "../db/sql.js";
import { isOwnedBy } from "../policy/labels.js";
import type { StorePlan } from "./erase-memories.js";
import { countStoreItems, isEmpty, planStoreErasure } from "./erase-memories.js";
import { openErasureTables, otherTables, tracesOf } from "./erase-tables.js";
import type { ErasureRecord } from "./receipts.js";
import { findRecords, isOpen } from "./receipts.js";

export interface ErasurePlan {
  /** Has these threads, and those of the earlier try that it carries on. */
  record: ErasureRecord;
  threads: ThreadName[];
  plan: StorePlan;
  isRetry: boolean;
}

const PAGE = 500;
const NOT_BEGUN = toProblem(new UnavailableError("Its erasure was interrupted", { hint: "Ask for it again." }));

/** Chooses what a request takes. It carries on the last one like it if that is unfinished, or if nothing is new since. */
export async function planErasure(context: Context, asked: Selection, salt: string): Promise<ErasurePlan> {
  const { db, author, settings } = context;
  // Whoever finishes it may have other settings, so the record has the schemas and the namespaces.
  const selection = { ...asked, schemas: schemaEntries(context, asked) };
  const namespaces = settings.erasure.store;
  const { records, nextId } = await findRecords(db, salt, selection);
  const { threads, participated, unlabelled } = await chooseOwned(context, selection, records.length > 0);
  const plan = await planStoreErasure(context, selection, namespaces);
  const items = await db.transaction((tx) => countStoreItems(tx, plan), { snapshot: true });

  const last = records.findLast((record) => isDeepStrictEqual(asJson(record.selection), asJson(selection)));
  const settled = last?.outcome === "erased" && items.items === 0 && !(await hasAnything(context, threads));
  const earlier = last && (settled || isOpen(last)) ? last : undefined;
  const known = new Set(earlier?.threads.map(nameKey));
  const added = threads
    .filter((thread) => !known.has(nameKey(thread)))
    .map((thread) => ({ ...thread, outcome: "failed" as const, problem: NOT_BEGUN, copy: false }));
  // A retry of a confirmed request repeats its code, though the threads have gone since.
  const preview = earlier && added.length === 0 ? earlier.preview : await previewCode(context, threads, [plan, items]);
  const tables: ErasureRecord["tables"] = [];
  for (const source of await openSources(context, selection))
    tables.push([source.schema, await otherTables(context, source)]);
  const record: ErasureRecord = {
    ...{ id: nextId, at: await databaseTime(db), actor: author.actor, case: author.case ?? null, selection },
    longTermStore: { outcome: isEmpty(plan) ? "left" : "failed", items: 0, vectors: 0, notes: plan.notes },
    ...earlier,
    // What the request leaves may have changed since it was first made.
    ...{ participated, unlabelled, tables, namespaces, erasesStore: !isEmpty(plan) },
    ...{ preview, outcome: "failed", threads: [...(earlier?.threads ?? []), ...added] },
  };
  return { record, threads, plan, isRetry: earlier !== undefined };
}

/** Changes with a new thread, turn, restored copy or store item. A sweep or a restore in between does not change it. */
async function previewCode(context: Context, threads: ThreadName[], storeItems: unknown): Promise<string> {
  const lines = threads.map(nameKey);
  for (const [schema, threadIds] of bySchema(threads)) {
    const source = await openSource(context, schema);
    for (const some of chunksOf(storable(threadIds), PAGE)) {
      for (const { summary } of await describeThreads(context, source, some)) {
        const copies = await readCopies(context.db, schema, summary.threadId);
        lines.push(...[summary.lastActivity, ...copies].map((part) => JSON.stringify([nameKey(summary), part])));
      }
    }
  }
  return createHash("sha256")
    .update(JSON.stringify([lines.sort(), storeItems]))
    .digest("hex")
    .slice(0, 16);
}

function asJson(selection: Selection): unknown {
  return JSON.parse(JSON.stringify(selection));
}

/** With labels, only the threads that the person owns. */
async function chooseOwned(
  context: Context,
  selection: Selection,
  erasedBefore: boolean,
): Promise<LabelCoverage & { threads: ThreadName[]; participated: ThreadName[] }> {
  const { where } = selection;
  const name = ({ schema, threadId }: ThreadName): ThreadName => ({ schema, threadId });
  if (!where) {
    const { threads, unknown } = await chooseThreads(context, selection);
    const order = new Map(selection.threadIds?.map((id, at) => [id, at]));
    const all = [...threads, ...unknown]
      .map(name)
      .sort((a, b) => (order.get(a.threadId) ?? 0) - (order.get(b.threadId) ?? 0));
    return { threads: all, participated: [], unlabelled: 0 };
  }
  // The erasure may have taken the last thread that had the key.
  const parts = await openSelection(context, selection, { anyKey: erasedBefore });
  const { threads, unlabelled } = await selectThreads(context, parts);
  const owned = threads.filter((thread) => isOwnedBy(thread, where)).map(name);
  const selected = new Set(threads.map(nameKey));
  const participated = threads.filter((thread) => !isOwnedBy(thread, where)).map(name);
  const chosen = { threads: owned, participated, unlabelled };
  for (const [at, { source }] of (isNarrowed(selection) ? [] : parts).entries()) {
    const traces = await tracesOf(context, source, where, at === 0);
    for (const thread of traces.threads) if (!selected.has(nameKey(thread))) owned.push(thread);
    chosen.unlabelled += traces.unlabelled;
  }
  return chosen;
}

async function hasAnything({ db, settings }: Context, threads: ThreadName[]): Promise<boolean> {
  for (const [schema, ids] of bySchema(threads)) {
    const [layout, threadIds] = [await findLayout(db, schema), storable(ids)];
    const found = await db.transaction(async (tx) => {
      if (layout && (await threadsWithRows(tx, layout, threadIds)).size > 0) return true;
      const tables = await openErasureTables(tx, settings, { schema, layout });
      for (const id of threadIds)
        if ((await isMentioned(tx, schema, id)) || (await countRowsIn(tx, tables, id)) > 0) return true;
      return false;
    });
    if (found) return true;
  }
  return false;
}
