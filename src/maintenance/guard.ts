// `coldthread guard`: turns the triggers of checkpoints/guard.ts on and off.
import { RefusedError, UnavailableError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { readStoreIdentity } from "../catalog/control.js";
import { appendJournal, guardOnRecord } from "../catalog/journal.js";
import { takeSetupLock } from "../catalog/locks.js";
import { catalogVersion } from "../catalog/migrate.js";
import {
  createGuardSql,
  defaultIsolation,
  dropGuardSql,
  type GuardedTable,
  guardIsOn,
  readGuard,
} from "../checkpoints/guard.js";
import { type Layout, readLayout, TABLE_NAMES, tableOf } from "../checkpoints/layout.js";
import type { Context } from "../core/context.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { sqlState } from "../db/postgres-errors.js";

export type GuardSwitch = "on" | "off";

export interface GuardStatus {
  schema: string;
  /** `partial`: a table or a partition lacks the trigger, or has it disabled. */
  guard: GuardSwitch | "partial";
}

export interface GuardRequest {
  schema?: string;
  /** Turn it on even where transactions default to an isolation level that it refuses. */
  force?: boolean;
}

export async function guardStatus({ db, settings }: Context, schema = settings.schema): Promise<GuardStatus> {
  const tables = await readGuard(db, await readLayout(db, schema));
  if (tables.every(({ active }) => active)) return { schema, guard: "on" };
  return { schema, guard: tables.some(({ present }) => present) ? "partial" : "off" };
}

/** Adds or removes the trigger that refuses writes to archived threads. Safe to repeat. */
export async function setGuard(
  context: Context,
  wanted: GuardSwitch,
  { schema = context.settings.schema, force = false }: GuardRequest = {},
): Promise<GuardStatus & { changed: boolean }> {
  // From JavaScript, `true` would otherwise turn it off.
  if (wanted !== "on" && wanted !== "off") throw new UsageError('setGuard takes "on" or "off"');
  const { db } = context;
  const layout = await readLayout(db, schema);
  const pending = (await readGuard(db, layout)).filter((table) => needsChange(table, wanted));
  for (const table of pending) requireTriggerPrivilege(layout, table, wanted);
  if (wanted === "on" && pending[0] && !force) await requireReadCommitted(context, pending[0].owner);
  const hasCatalog = (await catalogVersion(db)) > 0;
  if (hasCatalog) await requireCatalog(context);
  // An empty catalog in the place of a lost one would guard nothing, and `init` tells the two apart.
  if (wanted === "on" && !(hasCatalog && (await readStoreIdentity(db)))) await claimStore(context);
  for (const table of pending) await switchTable(context, layout, table, wanted);
  if (hasCatalog || wanted === "on") await journalGuardChange(context, layout);
  return { ...(await guardStatus(context, schema)), changed: pending.length > 0 };
}

/** What `setGuard` would run, for a role that may. */
export async function guardSql(
  { db, settings }: Context,
  wanted: GuardSwitch,
  schema = settings.schema,
): Promise<string> {
  const layout = await readLayout(db, schema);
  const steps = TABLE_NAMES.map((table) => [
    "begin;",
    `set local lock_timeout = ${Math.ceil(settings.limits.lockTimeout)};`,
    dropGuardSql(layout, table),
    ...(wanted === "on" ? [createGuardSql(layout, table)] : []),
    "commit;",
  ]);
  const who =
    wanted === "on"
      ? "-- Run this after `coldthread init`, as a role that owns LangGraph's tables and may use the schema coldthread."
      : "-- Run this as the owner of LangGraph's tables.";
  return [who, `-- Then run \`coldthread guard ${wanted}\`, which puts it in the journal.`, ...steps.flat()].join("\n");
}

function needsChange({ active, present }: GuardedTable, wanted: GuardSwitch): boolean {
  return wanted === "on" ? !active : present;
}

function requireTriggerPrivilege(layout: Layout, found: GuardedTable, wanted: GuardSwitch): void {
  const name = tableOf(layout, found.table);
  const owner = quoted(found.owner);
  const printSql = `\`coldthread guard ${wanted} --print-sql\``;
  if (found.present && !found.mayDrop) {
    throw new UsageError(`Only ${owner}, who owns ${name}, may ${wanted === "on" ? "replace" : "drop"} its trigger`, {
      hint: `Have that role run the output of ${printSql}.`,
    });
  }
  if (wanted === "on" && !found.mayCreate) {
    throw new UsageError(`This role may not create a trigger on ${name}`, {
      hint: `Have ${owner} grant it TRIGGER on the three tables, or give a DBA the output of ${printSql}.`,
    });
  }
}

async function requireReadCommitted({ db }: Context, owner: string): Promise<void> {
  const level = await defaultIsolation(db, owner);
  if (level.startsWith("read ")) return;
  throw new RefusedError(`Transactions default to ${level.toUpperCase()} here, so the guard would refuse every write`, {
    hint: "Have the application write at READ COMMITTED, then add --force; or use the wrapper alone.",
  });
}

/** Each table has its own transaction: locking one while waiting for the next could deadlock the application. */
async function switchTable({ db }: Context, layout: Layout, { table }: GuardedTable, to: GuardSwitch): Promise<void> {
  try {
    await db.transaction(async (tx) => {
      await takeSetupLock(tx);
      const found = (await readGuard(tx, layout)).find((guarded) => guarded.table === table);
      if (!found || !needsChange(found, to)) return;
      if (found.present) await tx.query(dropGuardSql(layout, table));
      if (to === "on") await tx.query(createGuardSql(layout, table));
    });
  } catch (cause) {
    if (sqlState(cause) !== "55P03") throw cause;
    throw new UnavailableError(`${tableOf(layout, table)} stayed in use for longer than limits.lockTimeout`, {
      hint: `Run \`coldthread guard ${to}\` again to finish.`,
      cause,
    });
  }
}

/**
 * Journals the guard's state if it differs from the last entry. That also records a DBA's change, or a killed
 * command's.
 */
function journalGuardChange({ db, author }: Context, layout: Layout): Promise<void> {
  const { schema } = layout;
  return db.transaction(async (tx) => {
    await takeSetupLock(tx);
    const on = await guardIsOn(tx, layout);
    if (on === (await guardOnRecord(tx, schema))) return;
    await appendJournal(tx, author, [{ action: on ? "guard on" : "guard off", details: { schema } }]);
  });
}
