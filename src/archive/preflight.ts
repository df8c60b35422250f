import { UsageError } from "../base/errors.js";
import { refuseIfPaused } from "../catalog/control.js";
import { catalogVersion } from "../catalog/migrate.js";
import { refuseUnsafeDeletes } from "../checkpoints/delete.js";
import { type Layout, readLayout, refuseSharedIds, TABLE_NAMES, tableOf } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import type { Mode } from "../core/judge.js";
import type { Sql } from "../db/database.js";

/** Finds, before anything is uploaded, what would stop every batch. The commit checks again under its locks. */
export function preflight({ db, settings }: Context, schemas: string[], mode: Mode): Promise<Layout[]> {
  return db.transaction(async (tx) => {
    const layouts: Layout[] = [];
    for (const schema of schemas) {
      const layout = await readLayout(tx, schema);
      await refuseSharedIds(tx, layout);
      // Fails aloud without SELECT, or under row-level security.
      await threadsWithRows(tx, layout, []);
      if (mode !== "copy") {
        await requireDelete(tx, layout);
        await refuseUnsafeDeletes(tx, layout, settings.allowTriggers);
      }
      layouts.push(layout);
    }
    if (mode !== "copy" && (await catalogVersion(tx)) > 0) await refuseIfPaused(tx);
    return layouts;
  });
}

async function requireDelete(sql: Sql, layout: Layout): Promise<void> {
  const [denied] = await sql.query<{ name: string; role: string }>(
    "select name, current_user as role from unnest($1::text[]) name where not has_table_privilege(name, 'delete')",
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
  if (denied) {
    throw new UsageError(`The role ${denied.role} may not delete from ${denied.name}`, {
      hint: "Run `coldthread doctor`, which says how to get the grants that it needs.",
      cliHint: "Run `coldthread init --print-sql` for the grants that it needs.",
    });
  }
}
