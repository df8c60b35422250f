import { catalogAccess } from "../../catalog/access.js";
import { countUnlabelled, unreadKeys } from "../../catalog/listing.js";
import { valuesOf } from "../../checkpoints/labels.js";
import type { Layout } from "../../checkpoints/layout.js";
import { openLabelLists } from "../../checkpoints/listed-labels.js";
import { findLongTermStores } from "../../checkpoints/long-term-store.js";
import { scanThreadIds } from "../../checkpoints/scan.js";
import { qualified } from "../../db/sql.js";
import { labelKeys } from "../../policy/labels.js";
import { counted, quoted } from "../../text.js";
import type { Context } from "../context.js";
import { openErasureTables, otherTables } from "../erasing/tables.js";
import { readLabels } from "../labels/read-labels.js";
import type { Finding } from "./check.js";
import { ASK_FOR_GRANTS, failure, orElse, warning } from "./check.js";

/** So many live threads of each schema are looked at. */
const SAMPLE = 5000;

const HOW_TO_LABEL =
  "Wrap the saver, which records labels from `configurable`, `metadata` and `context`. For threads that are already " +
  "there, set labels.table or labels.idPattern, then run `coldthread reindex`.";

/** Whether a person's threads can be found. */
export async function checkLabels(context: Context, layout: Layout): Promise<Finding[]> {
  const { db, settings } = context;
  const keys = labelKeys(settings);
  const source = { schema: layout.schema, layout, hasCatalog: (await catalogAccess(db)) === "readable" };
  const lists = [await openLabelLists(db, settings.labels, source)];
  const ids: string[] = (await scanThreadIds(db, layout, { pageSize: SAMPLE }).next()).value ?? [];
  const labelsOf = await db.transaction((tx) => readLabels(tx, source, ids, { keys, sources: settings.labels }), {
    snapshot: true,
  });
  const archived = { schemas: [layout.schema], statuses: ["archived" as const, "forgotten" as const], lists };
  const findings: Finding[] = [];
  for (const key of keys) {
    const live = ids.filter((id) => valuesOf(labelsOf(id).labels, key).length === 0).length;
    const cold = source.hasCatalog ? await countUnlabelled(db, { ...archived, where: { [key]: "" } }) : 0;
    const unread = source.hasCatalog && (await unreadKeys(db, { schemas: [layout.schema] }, [key])).length > 0;
    if (unread)
      findings.push(warning(`Some archives have not been read for ${quoted(key)}`, "Run `coldthread reindex`."));
    if (live + (unread ? 0 : cold) === 0) continue;
    const counts = `${live} of ${ids.length === SAMPLE ? "the first " : ""}${counted(ids.length, "live thread")}${cold > 0 ? `, and ${cold} archived` : ""}`;
    findings.push(
      warning(`No hold, export or erasure by ${quoted(key)} can find ${counts}, for want of that label`, HOW_TO_LABEL),
    );
  }
  return keys.length === 0 ? [] : orElse(findings, `Every thread has ${keys.map(quoted).join(" and ")}`);
}

/** Whether an erasure reaches all that the database has of a person. */
export async function checkErasure(context: Context, layout: Layout): Promise<Finding[]> {
  const { db, settings } = context;
  const findings: Finding[] = [];
  const others = await otherTables(context, { schema: layout.schema, layout });
  if (others.length > 0) {
    findings.push(
      warning(
        `An erasure leaves ${others.join(", ")}, which may hold something of a thread`,
        "If so, name each under erasure.tables.",
      ),
    );
  }
  const stores = (await findLongTermStores(db)).filter(
    ({ schema, besideThreads }) => schema === layout.schema || !besideThreads,
  );
  if (stores.length > 0 && settings.erasure.store.length === 0) {
    findings.push(
      warning(
        "An erasure leaves LangGraph's long-term store",
        `Name a person's namespaces under erasure.store, as in [[memories, "{user_id}"]].`,
      ),
    );
  }
  const names = [
    ...(await openErasureTables(db, settings, { schema: layout.schema, layout })).map(({ name }) => name),
    ...(settings.erasure.store.length > 0 ? stores.map(({ schema }) => qualified(schema, "store")) : []),
  ];
  const denied = await db.query<{ name: string }>(
    "select name from unnest($1::text[]) name where not (has_table_privilege(name, 'select') and has_table_privilege(name, 'delete'))",
    [names],
  );
  for (const { name } of denied)
    findings.push(failure(`An erasure needs SELECT and DELETE on ${name}`, ASK_FOR_GRANTS));
  return findings;
}
