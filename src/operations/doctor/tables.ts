import { readListings } from "../../checkpoints/application-table.js";
import { findHazards } from "../../checkpoints/hazards.js";
import { findSnags, inspectTables, type Snag, type TableInspection } from "../../checkpoints/inspect.js";
import { idType, type Layout, readLayout } from "../../checkpoints/layout.js";
import { refuseSharedIds } from "../../checkpoints/shared-ids.js";
import { hasColumn, isShallow } from "../../checkpoints/tables.js";
import { qualified, type Sql } from "../../db/sql.js";
import type { ApplicationTable } from "../../settings/settings.js";
import type { Context } from "../context.js";
import { checkAgentServer } from "./agent-servers.js";
import {
  ASK_FOR_GRANTS,
  type Check,
  check,
  type Finding,
  failure,
  failureFrom,
  ok,
  orElse,
  passed,
  warning,
} from "./check.js";
import { checkErasure, checkLabels } from "./people.js";
import { checkReturningUsers } from "./returning.js";

const SNAGS: Record<Snag["kind"], (snag: Snag) => Finding> = {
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
    return check("layout", () => failureFrom(error), schema);
  }
  const { table } = settings.policy;
  const looks: Record<string, (sql: Sql) => Promise<Finding | Finding[]> | Finding | Finding[]> = {
    layout: (sql) => refuseSharedIds(sql, layout).then(() => ok(nameLayout(layout, tables))),
    privileges: () => checkPrivileges(tables),
    indexes: () => checkIndexes(tables),
    "row security": () => checkRowSecurity(tables),
    ...(tables.every(({ reachable }) => reachable) && {
      hazards: (sql) => checkHazards(sql, layout, settings.allowTriggers),
    }),
    ...(table && { "policy.table": (sql) => checkApplicationTable(sql, table, schema) }),
    "returning users": (sql) => checkReturningUsers(sql, layout, settings),
    "agent server": (sql) => checkAgentServer(sql, schema, settings),
  };
  const checks: Check[] = [];
  for (const [name, look] of Object.entries(looks)) {
    checks.push(...(await check(name, () => db.transaction(async (tx) => look(tx), { snapshot: true }), schema)));
  }
  if (!passed(checks)) return checks;
  checks.push(...(await check("labels", () => checkLabels(context, layout), schema)));
  checks.push(...(await check("erasure", () => checkErasure(context, layout), schema)));
  return checks;
}

function nameLayout({ tables }: Layout, inspections: TableInspection[]): string {
  const full = hasColumn(tables.checkpoint_writes, "task_path") ? "Python or current JS saver" : "JS saver up to 1.0.5";
  return [
    isShallow(tables) ? "Python shallow saver" : full,
    ...(idType(tables.checkpoints) === "uuid" ? ["uuid ids"] : []),
    ...(inspections.some(({ partitioned }) => partitioned) ? ["partitioned"] : []),
  ].join(", ");
}

function checkPrivileges(tables: TableInspection[]): Finding[] {
  const findings: Finding[] = [];
  if (tables.some(({ reachable }) => !reachable)) findings.push(failure("No USAGE on the schema", ASK_FOR_GRANTS));
  const lacking = ({ denied }: TableInspection): string =>
    denied
      .filter((privilege) => privilege !== "update")
      .join(", ")
      .toUpperCase();
  for (const needed of new Set(tables.map(lacking))) {
    const names = namesOf(tables, (table) => lacking(table) === needed);
    if (needed) findings.push(failure(`No ${needed} on ${names}`, ASK_FOR_GRANTS));
  }
  const unlockable = namesOf(tables, ({ denied }) => denied.includes("update"));
  if (unlockable) {
    const message = `No UPDATE on ${unlockable}, which Postgres asks for to lock rows: one busy thread can fail its batch`;
    findings.push(warning(message, ASK_FOR_GRANTS));
  }
  return orElse(findings, "SELECT, INSERT, UPDATE and DELETE on the three tables");
}

function checkIndexes(tables: TableInspection[]): Finding[] {
  const findings = tables
    .filter(({ indexed }) => !indexed)
    .map(({ name, partitioned }) =>
      warning(
        `${name} has no index that starts with thread_id, so every batch reads all of it`,
        `Run: CREATE INDEX ${partitioned ? "" : "CONCURRENTLY "}ON ${name} (thread_id)`,
      ),
    );
  return orElse(findings, "Each table has an index that starts with thread_id");
}

function checkRowSecurity(tables: TableInspection[]): Finding {
  const hidden = namesOf(tables, ({ rowsHidden }) => rowsHidden);
  if (!hidden) return ok("No row is hidden from this role");
  return failure(`Row-level security could hide rows of ${hidden}`, "Connect as a role with BYPASSRLS.");
}

async function checkHazards(sql: Sql, layout: Layout, allowTriggers: string[]): Promise<Finding[]> {
  const hazards = (await findHazards(sql, layout, allowTriggers)).map(({ message, hint }) => failure(message, hint));
  const snags = (await findSnags(sql, layout)).map((snag) => SNAGS[snag.kind](snag));
  return orElse([...hazards, ...snags], "No foreign key, trigger or rule is in the way");
}

async function checkApplicationTable(sql: Sql, table: ApplicationTable, schema: string): Promise<Finding> {
  await readListings(sql, table, schema, []);
  return ok(`${qualified(table.schema ?? schema, table.name)} can be read, and has the columns named`);
}

function namesOf(tables: TableInspection[], test: (table: TableInspection) => boolean): string {
  return tables
    .filter(test)
    .map(({ name }) => name)
    .join(", ");
}
