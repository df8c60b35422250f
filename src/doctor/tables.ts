// The doctor's checks of one schema: LangGraph's tables, labels, and what an erasure would reach.
import { counted, quoted } from "../base/text.js";
import { lastWrapperWrite } from "../catalog/labels.js";
import { countUnlabelled, unreadLabelKeys } from "../catalog/listing.js";
import { CATALOG_VERSION, catalogVersion, checkCatalogReadable } from "../catalog/migrate.js";
import { readPolicyTable } from "../checkpoints/application-tables.js";
import { findUnsafeDeletes } from "../checkpoints/delete.js";
import { readGuard } from "../checkpoints/guard.js";
import { checkExternalLabelSources, valuesOf } from "../checkpoints/labels.js";
import {
  hasColumn,
  idType,
  isShallow,
  type Layout,
  readLayout,
  refuseSharedIds,
  TABLE_NAMES,
  tableOf,
} from "../checkpoints/layout.js";
import { REPACK_TRIGGER_FUNCTION, tablesCopiedByRepack } from "../checkpoints/repack.js";
import { scanThreadIds } from "../checkpoints/scan.js";
import { openErasureTables, tablesNotErased } from "../compliance/erase-tables.js";
import { findLongTermStores } from "../compliance/long-term-store.js";
import type { Context } from "../core/context.js";
import { readLabels } from "../core/labels.js";
import { databaseTime, qualified, type Sql } from "../db/database.js";
import { labelKeys } from "../policy/labels.js";
import type { ApplicationTable, Settings } from "../settings/settings.js";
import {
  ASK_FOR_GRANTS,
  type Check,
  type CheckResult,
  failure,
  failureFrom,
  ok,
  passed,
  problemsOrOk,
  runCheck,
  warning,
} from "./check.js";
import { readCatalogPrivileges } from "./privileges.js";

const TABLE_PRIVILEGES = ["select", "insert", "update", "delete"] as const;
type TablePrivilege = (typeof TABLE_PRIVILEGES)[number];

/** One of LangGraph's tables as the connected role finds it. */
interface TableInspection {
  /** Quoted. */
  name: string;
  /** Whether the role may use the table's schema. */
  reachable: boolean;
  denied: TablePrivilege[];
  /** Whether row-level security applies to this role. */
  rowsHidden: boolean;
  partitioned: boolean;
  /** Whether the table, or each of its partitions, has an index that starts with `thread_id`. */
  indexed: boolean;
}

/** A key or trigger that destroys nothing, but can keep a thread from being archived, or restored as it was. */
interface TableWarning {
  kind: "inbound key" | "outbound key" | "insert trigger";
  name: string;
  /** The table that has the trigger, or the one at the key's other end. */
  table: string;
}

const TABLE_WARNINGS: Record<TableWarning["kind"], (found: TableWarning) => CheckResult> = {
  "inbound key": ({ name, table }) =>
    warning(
      `A thread that ${table} points at, through its foreign key ${name}, will fail to archive and stay`,
      "Delete those rows first, or drop the key.",
    ),
  "outbound key": ({ name, table }) =>
    warning(
      `Through the foreign key ${name}, a thread can be restored only while ${table} still has its row`,
      "Keep those rows, or restore with --to-schema.",
    ),
  "insert trigger": ({ name, table }) =>
    warning(
      `The trigger ${name} on ${table} runs on insert, so it will run on restored rows and may alter them`,
      "Make it leave coldthread's rows alone, for example with WHEN (current_user <> 'its role').",
    ),
};

/** Everything about LangGraph's tables in one schema. */
export async function checkSchema(context: Context, schema: string): Promise<Check[]> {
  const { db, settings } = context;
  let layout: Layout;
  let tables: TableInspection[];
  try {
    layout = await db.transaction((tx) => readLayout(tx, schema));
    tables = await db.transaction((tx) => inspectTables(tx, layout));
  } catch (error) {
    return runCheck("layout", () => failureFrom(error), schema);
  }
  const { table } = settings.policy;
  const checksByName: Record<string, (sql: Sql) => Promise<CheckResult | CheckResult[]> | CheckResult | CheckResult[]> =
    {
      layout: (sql) => refuseSharedIds(sql, layout).then(() => ok(describeLayout(layout, tables))),
      privileges: () => checkPrivileges(tables),
      indexes: () => checkIndexes(tables),
      "row security": () => checkRowSecurity(tables),
      ...(tables.every(({ reachable }) => reachable) && {
        hazards: (sql) => checkKeysAndTriggers(sql, layout, settings.allowTriggers),
      }),
      ...(table && { "policy.table": (sql) => checkApplicationTable(sql, table, schema) }),
      "returning users": (sql) => checkReturningUsers(sql, layout, settings),
      "agent server": (sql) => checkAgentServer(sql, schema, settings),
    };
  const checks: Check[] = [];
  for (const [name, check] of Object.entries(checksByName)) {
    checks.push(...(await runCheck(name, () => db.transaction(async (tx) => check(tx), { snapshot: true }), schema)));
  }
  if (!passed(checks)) return checks;
  checks.push(...(await runCheck("labels", () => checkLabels(context, layout), schema)));
  checks.push(...(await runCheck("erasure", () => checkErasure(context, layout), schema)));
  return checks;
}

function describeLayout({ tables }: Layout, inspections: TableInspection[]): string {
  const full = hasColumn(tables.checkpoint_writes, "task_path") ? "Python or current JS saver" : "JS saver up to 1.0.5";
  return [
    isShallow(tables) ? "Python shallow saver" : full,
    ...(idType(tables.checkpoints) === "uuid" ? ["uuid ids"] : []),
    ...(inspections.some(({ partitioned }) => partitioned) ? ["partitioned"] : []),
  ].join(", ");
}

function checkPrivileges(tables: TableInspection[]): CheckResult[] {
  const results: CheckResult[] = [];
  if (tables.some(({ reachable }) => !reachable)) results.push(failure("No USAGE on the schema", ASK_FOR_GRANTS));
  const deniedPrivileges = ({ denied }: TableInspection): string =>
    denied
      .filter((privilege) => privilege !== "update")
      .join(", ")
      .toUpperCase();
  for (const needed of new Set(tables.map(deniedPrivileges))) {
    const names = namesOf(tables, (table) => deniedPrivileges(table) === needed);
    if (needed) results.push(failure(`No ${needed} on ${names}`, ASK_FOR_GRANTS));
  }
  const unlockable = namesOf(tables, ({ denied }) => denied.includes("update"));
  if (unlockable) {
    const message = `No UPDATE on ${unlockable}, which Postgres asks for to lock rows: one busy thread can fail its batch`;
    results.push(warning(message, ASK_FOR_GRANTS));
  }
  return problemsOrOk(results, "SELECT, INSERT, UPDATE and DELETE on the three tables");
}

function checkIndexes(tables: TableInspection[]): CheckResult[] {
  const results = tables
    .filter(({ indexed }) => !indexed)
    .map(({ name, partitioned }) =>
      warning(
        `${name} has no index that starts with thread_id, so every batch reads all of it`,
        `Run: CREATE INDEX ${partitioned ? "" : "CONCURRENTLY "}ON ${name} (thread_id)`,
      ),
    );
  return problemsOrOk(results, "Each table has an index that starts with thread_id");
}

function checkRowSecurity(tables: TableInspection[]): CheckResult {
  const hidden = namesOf(tables, ({ rowsHidden }) => rowsHidden);
  if (!hidden) return ok("No row is hidden from this role");
  return failure(`Row-level security could hide rows of ${hidden}`, "Connect as a role with BYPASSRLS.");
}

async function checkKeysAndTriggers(sql: Sql, layout: Layout, allowTriggers: string[]): Promise<CheckResult[]> {
  const unsafeDeletes = (await findUnsafeDeletes(sql, layout, allowTriggers)).map(({ message, hint }) =>
    failure(message, hint),
  );
  const warnings = (await findTableWarnings(sql, layout)).map((found) => TABLE_WARNINGS[found.kind](found));
  return problemsOrOk([...unsafeDeletes, ...warnings], "No foreign key, trigger or rule is in the way");
}

async function checkApplicationTable(sql: Sql, table: ApplicationTable, schema: string): Promise<CheckResult> {
  await readPolicyTable(sql, table, schema, []);
  return ok(`${qualified(table.schema ?? schema, table.name)} can be read, and has the columns named`);
}

function namesOf(tables: TableInspection[], test: (table: TableInspection) => boolean): string {
  return tables
    .filter(test)
    .map(({ name }) => name)
    .join(", ");
}

/** Together, these columns are Aegra's. */
const AEGRA_COLUMNS = ["thread.user_id", "thread.metadata_json", "runs.assistant_id", "assistant.graph_id"];

/** Whether the settings fit the agent server whose tables lie beside the checkpoints, if there is one. */
async function checkAgentServer(sql: Sql, schema: string, { labels, erasure }: Settings): Promise<CheckResult[]> {
  const columns = await sql.query(
    `select from pg_attribute join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace
     where nspname = $1::text and relname || '.' || attname = any($2)`,
    [schema, AEGRA_COLUMNS],
  );
  if (columns.length < AEGRA_COLUMNS.length) return [];
  // Aegra's other tables lose their rows with `thread`, by their foreign keys.
  const missingSettings = [
    ...(labels.table ? [] : ["labels.table"]),
    ...(erasure.tables.some(({ name }) => name === "thread") ? [] : ["erasure.tables"]),
    ...(erasure.store.length > 0 ? [] : ["erasure.store"]),
  ];
  if (missingSettings.length === 0) return [ok("Aegra, and the settings cover its tables")];
  return [
    warning(
      `These are Aegra's tables, which hold users' text too, and the settings do not cover them in ${missingSettings.join(", ")}`,
      "Start from config/aegra.yaml in the coldthread package. docs/returning-users.md says how to wrap Aegra's saver.",
    ),
  ];
}

/** A wrapper that has not written for this long has probably been taken out of the application. */
const WRAPPER_GONE_AFTER = 7 * 24 * 3_600_000;

/** What becomes of a user who comes back to an archived thread. */
async function checkReturningUsers(
  sql: Sql,
  layout: Layout,
  { policy }: Settings,
): Promise<CheckResult | CheckResult[]> {
  const guard = await readGuard(sql, layout);
  const guarded = guard.every(({ active }) => active);
  if (!guarded && guard.some(({ present }) => present)) {
    return warning(
      "The guard is missing, disabled or outdated on a table or a partition, so it lets some changes through",
      "Run `coldthread guard on`, or `coldthread guard off`.",
    );
  }
  // The catalog's check reports this lack of privileges.
  if ((await readCatalogPrivileges(sql))?.denied.includes("live_threads")) return [];
  const lastWrite = (await catalogVersion(sql)) === CATALOG_VERSION ? await lastWrapperWrite(sql, layout.schema) : null;
  const when = lastWrite?.toISOString().slice(0, 10);
  if (lastWrite && (await databaseTime(sql)).getTime() - lastWrite.getTime() < WRAPPER_GONE_AFTER) {
    return ok(`A wrapped saver restores threads on demand; it last wrote on ${when}`);
  }
  if (policy.remove !== "whole")
    return ok("No wrapped saver has written lately, so each thread's newest state stays in Postgres");
  if (guarded) return ok("The guard refuses writes to an archived thread");
  return warning(
    `Nothing protects a user who returns to an archived thread${lastWrite ? ` (no wrapped saver since ${when})` : ""}: it would start empty`,
    "Wrap the saver, or set policy.remove to auto.",
  );
}

/** How many live threads of each schema are checked for labels. */
const LABEL_SAMPLE = 5000;

const HOW_TO_LABEL =
  "Wrap the saver, which records labels from `configurable`, `metadata` and `context`. For threads that are already " +
  "there, set labels.table or labels.idPattern, then run `coldthread reindex`.";

/** Whether a person's threads can be found. */
async function checkLabels(context: Context, layout: Layout): Promise<CheckResult[]> {
  const { db, settings } = context;
  const keys = labelKeys(settings);
  const source = { schema: layout.schema, layout, hasCatalog: (await checkCatalogReadable(db)) === "readable" };
  const externalSources = [await checkExternalLabelSources(db, settings.labels, source)];
  const ids: string[] = (await scanThreadIds(db, layout, { pageSize: LABEL_SAMPLE }).next()).value ?? [];
  const labelsOf = await db.transaction((tx) => readLabels(tx, source, ids, { keys, sources: settings.labels }), {
    snapshot: true,
  });
  const archived = { schemas: [layout.schema], statuses: ["archived" as const, "forgotten" as const], externalSources };
  const results: CheckResult[] = [];
  for (const key of keys) {
    const live = ids.filter((id) => valuesOf(labelsOf(id).labels, key).length === 0).length;
    const unlabelledArchived = source.hasCatalog ? await countUnlabelled(db, { ...archived, where: { [key]: "" } }) : 0;
    const unread = source.hasCatalog && (await unreadLabelKeys(db, { schemas: [layout.schema] }, [key])).length > 0;
    if (unread)
      results.push(warning(`Some archives have not been read for ${quoted(key)}`, "Run `coldthread reindex`."));
    if (live + (unread ? 0 : unlabelledArchived) === 0) continue;
    const counts = `${live} of ${ids.length === LABEL_SAMPLE ? "the first " : ""}${counted(ids.length, "live thread")}${unlabelledArchived > 0 ? `, and ${unlabelledArchived} archived` : ""}`;
    results.push(
      warning(`No hold, export or erasure by ${quoted(key)} can find ${counts}, for want of that label`, HOW_TO_LABEL),
    );
  }
  return keys.length === 0 ? [] : problemsOrOk(results, `Every thread has ${keys.map(quoted).join(" and ")}`);
}

/** Whether an erasure reaches all that the database has of a person. */
async function checkErasure(context: Context, layout: Layout): Promise<CheckResult[]> {
  const { db, settings } = context;
  const results: CheckResult[] = [];
  const copied = (await tablesCopiedByRepack(db)).map(({ name }) => name);
  if (copied.length > 0) {
    results.push(
      warning(
        `pg_repack has a copy of ${copied.join(", ")}, and logs each write there. No erasure finishes until that is gone`,
        "Unless pg_repack is running now, run `coldthread reclaim`, which removes what a killed one has left.",
      ),
    );
  }
  const others = await tablesNotErased(context, { schema: layout.schema, layout });
  if (others.length > 0) {
    results.push(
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
    results.push(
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
  for (const { name } of denied) results.push(failure(`An erasure needs SELECT and DELETE on ${name}`, ASK_FOR_GRANTS));
  return results;
}

const INSERT_TRIGGER_BIT = 4;

/** Reads only Postgres's own catalog, so it needs no privilege. */
function inspectTables(sql: Sql, layout: Layout): Promise<TableInspection[]> {
  return sql.query<TableInspection>(
    `select t.quoted as name, has_schema_privilege(n.oid, 'usage') as reachable,
        array(select p from unnest($4::text[]) p where not has_table_privilege(c.oid, p)) as denied,
        row_security_active(c.oid) as "rowsHidden", c.relkind = 'p' as partitioned,
        not exists (select from (select c.oid where c.relkind = 'r'
            union all select relid from pg_partition_tree(c.oid) where isleaf) leaf
          where not exists (select from pg_index i join pg_class x on x.oid = i.indexrelid
              join pg_am m on m.oid = x.relam join pg_attribute a on (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0])
            where i.indrelid = leaf.oid and i.indisvalid and i.indpred is null and m.amname = 'btree'
              and a.attname = 'thread_id')) as indexed
      from unnest($2::name[], $3::text[]) with ordinality t(name, quoted, place)
        join pg_class c on c.relname = t.name join pg_namespace n on n.oid = c.relnamespace
      where n.nspname = $1::text order by t.place`,
    [layout.schema, TABLE_NAMES, TABLE_NAMES.map((table) => tableOf(layout, table)), TABLE_PRIVILEGES],
  );
}

/** The copies that partitions hold of a key or trigger are left out, and so is coldthread's own guard. */
function findTableWarnings(sql: Sql, layout: Layout): Promise<TableWarning[]> {
  return sql.query<TableWarning>(
    `with family as (select root::oid from unnest($1::regclass[]) root
        union select relid from unnest($1::regclass[]) root, pg_partition_tree(root)),
      keys as (select * from pg_constraint where contype = 'f' and conparentid = 0)
      select 'inbound key' as kind, conname as name, conrelid::regclass::text as "table" from keys
        where confdeltype in ('a', 'r') and confrelid in (table family) and conrelid not in (table family)
      union all select 'outbound key', conname, confrelid::regclass::text from keys
        where conrelid in (table family) and confrelid not in (table family)
      union all select 'insert trigger', tgname, tgrelid::regclass::text
        from pg_trigger join pg_proc p on p.oid = tgfoid join pg_namespace n on n.oid = p.pronamespace
        where tgrelid in (table family) and not tgisinternal and tgenabled in ('O', 'A') and tgparentid = 0
          and tgtype & ${INSERT_TRIGGER_BIT} > 0 and n.nspname <> 'coldthread'
          and tgfoid not in (${REPACK_TRIGGER_FUNCTION})
      order by 1, 2`,
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
}
