import { readFilterHolds } from "../../catalog/holds.js";
import { archivesHaveKey } from "../../catalog/labels.js";
import { countArchives, countUnlabelled, unreadKeys } from "../../catalog/listing.js";
import { valuesOf } from "../../checkpoints/labels.js";
import { listedKeys, openLabelLists } from "../../checkpoints/listed-labels.js";
import { UsageError } from "../../errors.js";
import { labelKeys } from "../../policy/labels.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { readLabels } from "../labels/read-labels.js";
import type { Source } from "../reading/gather-rows.js";
import { labelArchives } from "../reindex.js";
import { keysOfFilters } from "../rules/judge.js";
import { threadIdPages } from "../sweep/candidates.js";
import type { SchemaSelection } from "./select.js";

/** So many archives are read for a new key without being asked. More are left to `reindex`. */
const READ_UNASKED = 1000;

/** An archive that was never read for a key would be left out without a word. Returns whether all have now been. */
export async function readForKeys(context: Context, parts: SchemaSelection[], keys: string[]): Promise<boolean> {
  const { db, settings } = context;
  let allRead = true;
  for (const { source, conditions } of parts.filter(({ source }) => source.hasCatalog)) {
    const scope = { schemas: [source.schema], threadIds: conditions.threadIds, prefix: conditions.prefix };
    const unread = await unreadKeys(db, scope, keys);
    if (unread.length === 0) continue;
    const recorded = [...labelKeys(settings), ...keysOfFilters(await readFilterHolds(db))];
    const unknown = unread.find((key) => !recorded.includes(key));
    const lacking = { ...scope, lacking: unread };
    if (unknown !== undefined || !settings.store || (await countArchives(db, lacking)) > READ_UNASKED) {
      throw new UsageError(`The archives are not all indexed by the label ${quoted(unknown ?? unread[0] ?? "")}`, {
        hint: `${unknown === undefined ? "Run" : "Add it to `index` in the settings, then run"} \`coldthread reindex\`.`,
      });
    }
    // One that cannot be read stays unread, and is counted as unlabelled.
    await labelArchives(context, lacking, unread, { skipDamaged: true });
    allRead &&= (await countArchives(db, lacking)) === 0;
  }
  return allRead;
}

/** A key that no thread has is a mistake, or an application that stores no labels. Either way "none" would mislead. */
export async function requireKnownKeys(context: Context, sources: Source[], keys: string[]): Promise<void> {
  const key = await unknownKey(context, sources, keys);
  if (key === undefined) return;
  throw new UsageError(`No thread has the label ${quoted(key)}, so nothing can be chosen by it`, {
    hint: "Check its spelling. `coldthread doctor` says how to label threads.",
  });
}

export async function unknownKey(context: Context, sources: Source[], keys: string[]): Promise<string | undefined> {
  for (const key of keys) if (!(await anyThreadHas(context, sources, key))) return key;
  return undefined;
}

async function anyThreadHas({ db, settings }: Context, sources: Source[], key: string): Promise<boolean> {
  const catalogued = sources.filter(({ hasCatalog }) => hasCatalog).map(({ schema }) => schema);
  if (catalogued.length > 0 && (await archivesHaveKey(db, catalogued, key))) return true;
  for (const source of sources) {
    const lists = await openLabelLists(db, settings.labels, source);
    if (lists.table && Object.hasOwn(lists.table.columns, key)) return true;
    const pages = source.layout ? threadIdPages(db, { layouts: [source.layout] }) : [];
    for await (const { ids } of pages) {
      const labelsOf = await db.transaction(
        (tx) => readLabels(tx, source, ids, { keys: [key], sources: settings.labels }),
        { snapshot: true },
      );
      if (ids.some((id) => valuesOf(labelsOf(id).labels, key).length > 0)) return true;
    }
    if (!source.hasCatalog || !listedKeys(lists).includes(key)) continue;
    const all = { schemas: [source.schema], current: true };
    if ((await countUnlabelled(db, { ...all, lists: [lists], where: { [key]: "" } })) < (await countArchives(db, all)))
      return true;
  }
  return false;
}
