// Finds a thread's rows in the application's own tables, which `erasure.tables` names.

import { chunksOf } from "../base/collections.js";
import { RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ThreadName } from "../catalog/journal.js";
import { threadsNotedWith } from "../catalog/labels.js";
import { knownSchemas, readRestoredCopies } from "../catalog/threads.js";
import {
  type CheckedTable,
  checkTable,
  countThreadRowsIn,
  findRelatedTables,
  isAcceptablyMissing,
} from "../checkpoints/application-tables.js";
import { findLayout } from "../checkpoints/layout.js";
import type { Context } from "../core/context.js";
import { schemasWithCheckpoints, type ThreadSource, threadsWithContent } from "../core/find-threads.js";
import { readLabels } from "../core/labels.js";
import type { UnlabelledCount } from "../core/select.js";
import { qualified, type Sql } from "../db/database.js";
import { isOwnedBy, matchLabels } from "../policy/labels.js";
import type { Settings } from "../settings/settings.js";
import type { Where } from "../settings/where.js";

const THREADS_PER_LABEL_READ = 1000;

export async function openErasureTables(
  sql: Sql,
  { erasure }: Settings,
  source: Pick<ThreadSource, "schema" | "layout">,
): Promise<CheckedTable[]> {
  const tables: CheckedTable[] = [];
  for (const [at, table] of erasure.tables.entries()) {
    if (!(await isAcceptablyMissing(sql, table, source)))
      tables.push(await checkTable(sql, `erasure.tables[${at}]`, table, source.schema));
  }
  return tables;
}

/** The tables that a receipt must name, since the erasure leaves them as they are. */
export async function tablesNotErased(
  { db, settings }: Pick<Context, "settings"> & { db: Sql },
  source: Pick<ThreadSource, "schema" | "layout">,
): Promise<string[]> {
  const erased = (await openErasureTables(db, settings, source)).map(({ name }) => name);
  const named = [settings.labels.table, settings.policy.table].flatMap((table) =>
    table ? qualified(table.schema ?? source.schema, table.name) : [],
  );
  return findRelatedTables(db, source.schema, erased, named);
}

/** A shared table's rows cannot be told from those of another schema's thread with the same id, which may be held. */
export async function refuseSharedRows(
  sql: Sql,
  tables: CheckedTable[],
  { schema, threadId }: ThreadName,
): Promise<void> {
  const shared = tables.filter((table) => table.shared);
  if ((await countThreadRowsIn(sql, shared, threadId)) === 0) return;
  const copies = (await readRestoredCopies(sql, schema, threadId)).filter(
    (copy) => !copy.server && copy.threadId === threadId,
  );
  const readable = await schemasWithCheckpoints(sql, { readable: true });
  for (const other of new Set([...readable, ...(await knownSchemas(sql))])) {
    if (other === schema || copies.some((copy) => copy.schema === other)) continue;
    const source = { schema: other, layout: await findLayout(sql, other), hasCatalog: true };
    if ((await threadsWithContent(sql, source, [threadId])).size === 0) continue;
    throw new RefusedError(
      `The schema ${quoted(other)} also has a thread ${quoted(threadId)}, and both have their rows in ${shared.map(({ name }) => name).join(", ")}`,
      {
        hint: "Nothing of it was erased. Delete this thread's rows there yourself, or leave that table out of erasure.tables.",
      },
    );
  }
}

/**
 * The person's threads that have neither rows nor an archive, but still have a noted label or a row in
 * `erasure.tables`. A table that schemas share is searched only if `withShared`, so that its rows are counted for one
 * schema alone.
 */
export function findLeftoverThreads(
  { db, settings }: Context,
  source: ThreadSource,
  where: Where,
  withShared: boolean,
): Promise<UnlabelledCount & { threads: ThreadName[] }> {
  const { schema } = source;
  return db.transaction(
    async (tx) => {
      const inTables = new Set<string>();
      for (const table of await openErasureTables(tx, settings, source)) {
        if (withShared || !table.shared) for (const id of await idsWithoutThread(tx, table, source)) inTables.add(id);
      }
      const leftovers = { threads: [] as ThreadName[], unlabelled: 0 };
      for (const ids of chunksOf(
        [...new Set([...(await threadsNotedWith(tx, schema, where)), ...inTables])],
        THREADS_PER_LABEL_READ,
      )) {
        const labelsOf = await readLabels(tx, source, ids, { keys: Object.keys(where), sources: settings.labels });
        for (const threadId of ids) {
          const labels = labelsOf(threadId);
          if (isOwnedBy(labels, where)) leftovers.threads.push({ schema, threadId });
          else if (inTables.has(threadId) && matchLabels(labels, where) === "unlabelled") leftovers.unlabelled++;
        }
      }
      return leftovers;
    },
    // No timeout: the query reads whole tables, and locks no row.
    { snapshot: true, statementTimeout: 0 },
  );
}

/** The ids in the table that have neither checkpoints nor an archive. */
export async function idsWithoutThread(
  sql: Sql,
  table: CheckedTable,
  { schema, layout }: ThreadSource,
): Promise<string[]> {
  const schemas = table.shared ? await schemasWithCheckpoints(sql, { readable: true }) : layout ? [schema] : [];
  const threadTables = [
    ...schemas.map((name) => qualified(name, "checkpoints")),
    "coldthread.archives where $2 or schema_name = $1",
  ];
  const keys = threadTables.map(
    (threadTable) =>
      `select (${table.keySql("id")})::text collate "C" from (select distinct thread_id::text as id from ${threadTable}) ids`,
  );
  const rows = await sql.query<{ id: string }>(
    `select ${table.idText} collate "C" as id from ${table.name} where ${table.idText} is not null except ${keys.join(" except ")}`,
    [schema, table.shared],
  );
  return rows.map(({ id }) => id);
}
