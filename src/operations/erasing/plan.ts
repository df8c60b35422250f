import { createHash } from "node:crypto";
import type { ThreadName } from "../../catalog/journal-names.js";
import { threadsNotedWith } from "../../catalog/labels.js";
import { isMentioned } from "../../catalog/removal.js";
import { findLayout } from "../../checkpoints/layout.js";
import type { LabelLists } from "../../checkpoints/listed-labels.js";
import { listedThreadIds } from "../../checkpoints/listed-labels.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { countRowsIn, relatedTables } from "../../checkpoints/thread-table.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import { qualified, storable } from "../../db/sql.js";
import { toProblem, UnavailableError } from "../../errors.js";
import { isOwnedBy } from "../../policy/labels.js";
import type { Where } from "../../settings/where.js";
import type { Context } from "../context.js";
import { readLabels } from "../labels/read-labels.js";
import type { Source } from "../reading/gather-rows.js";
import { chooseThreads } from "../selection/choose.js";
import { bySchema, nameKey } from "../selection/ids.js";
import type { LabelCoverage, Selection } from "../selection/select.js";
import { isNarrowed, openSelection, openSources, selectThreads } from "../selection/select.js";
import { openErasureTables } from "./assess.js";
import type { StorePlan } from "./long-term-store.js";
import { countStoreItems, isEmpty, planStoreErasure } from "./long-term-store.js";
import type { ErasureRecord } from "./records.js";
import { findRecords } from "./records.js";

export interface ErasurePlan {
  /** Has these threads, and those of the earlier try that it carries on. */
  record: ErasureRecord;
  threads: ThreadName[];
  plan: StorePlan;
  isRetry: boolean;
}

const NOT_BEGUN = toProblem(new UnavailableError("Its erasure was interrupted", { hint: "Ask for it again." }));

/** Chooses what a request takes. It carries on the last one like it if that is unfinished, or if nothing is new since. */
export async function planErasure(context: Context, selection: Selection, salt: string): Promise<ErasurePlan> {
  const { db, author } = context;
  const { records, nextId } = await findRecords(db, salt, selection);
  const { threads, participated, unlabelled } = await chooseOwned(context, selection, records.length > 0);
  const plan = await planStoreErasure(context, selection);
  const items = await db.transaction((tx) => countStoreItems(tx, plan), { snapshot: true });
  const preview = createHash("sha256")
    .update(JSON.stringify([threads.map(nameKey).sort(), plan.stores, plan.namespaces]))
    .digest("hex")
    .slice(0, 16);

  const last = records.findLast((record) => JSON.stringify(record.selection) === JSON.stringify(selection));
  const settled = last?.outcome === "erased" && items.items === 0 && !(await hasAnything(context, threads));
  const earlier = last && (settled || last.outcome === "pending" || last.outcome === "failed") ? last : undefined;
  const known = new Set(earlier?.threads.map(nameKey));
  const added = threads
    .filter((thread) => !known.has(nameKey(thread)))
    .map((thread) => ({ ...thread, outcome: "failed" as const, problem: NOT_BEGUN, copy: false }));
  const tables: ErasureRecord["tables"] = [];
  for (const source of await openSources(context, selection))
    tables.push([source.schema, await otherTables(context, source)]);
  const record: ErasureRecord = {
    ...{ id: nextId, at: await databaseTime(db), actor: author.actor, case: author.case ?? null, selection },
    ...{ participated, unlabelled, tables, erasesStore: !isEmpty(plan) },
    longTermStore: { outcome: isEmpty(plan) ? "left" : "failed", items: 0, vectors: 0, notes: plan.notes },
    ...earlier,
    // What an unfinished request leaves may have changed since it was first made.
    ...(!settled && { participated, unlabelled, tables }),
    ...{ preview, outcome: "failed", threads: [...(earlier?.threads ?? []), ...added] },
  };
  return { record, threads, plan, isRetry: earlier !== undefined };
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
  for (const { source, archives } of isNarrowed(selection) ? [] : parts) {
    const traces = await tracesOf(context, source, archives.lists?.[0] ?? source, where);
    owned.push(...traces.filter((thread) => !selected.has(nameKey(thread))));
  }
  return { threads: owned, participated: threads.filter((thread) => !isOwnedBy(thread, where)).map(name), unlabelled };
}

/** The person's threads that have neither rows nor an archive, but still have a noted label or a row in `erasure.tables`. */
function tracesOf({ db, settings }: Context, source: Source, lists: LabelLists, where: Where): Promise<ThreadName[]> {
  const { schema } = source;
  return db.transaction(
    async (tx) => {
      const noted = await threadsNotedWith(tx, schema, where);
      const ids = [...new Set([...noted, ...(await listedThreadIds(tx, lists, where))])];
      const labelsOf = await readLabels(tx, source, ids, { keys: Object.keys(where), sources: settings.labels });
      const tables = await openErasureTables(tx, settings, source);
      const traces: ThreadName[] = [];
      for (const threadId of ids.filter((id) => isOwnedBy(labelsOf(id), where))) {
        if (noted.includes(threadId) || (await countRowsIn(tx, tables, threadId)) > 0)
          traces.push({ schema, threadId });
      }
      return traces;
    },
    { snapshot: true },
  );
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

/** The tables that a receipt must name, since the erasure leaves them as they are. */
export async function otherTables(
  { db, settings }: Pick<Context, "settings"> & { db: Sql },
  source: Pick<Source, "schema" | "layout">,
): Promise<string[]> {
  const erased = (await openErasureTables(db, settings, source)).map(({ name }) => name);
  const named = [settings.labels.table, settings.policy.table].flatMap((table) =>
    table ? qualified(table.schema ?? source.schema, table.name) : [],
  );
  return relatedTables(db, source.schema, erased, named);
}
