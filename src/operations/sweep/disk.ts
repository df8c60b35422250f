import type { Layout } from "../../checkpoints/layout.js";
import { bytesOnDisk, estimateLiveBytes, readTableSizes, type TableSize } from "../../checkpoints/table-sizes.js";
import { qualified } from "../../db/sql.js";
import { toProblem } from "../../errors.js";
import type { Context } from "../context.js";

/** Deleting rows frees no disk. This says what did come back, and what only became reusable. */
export interface DiskReport {
  bytesBefore: number;
  bytesAfter: number;
  /** Given back to the operating system. */
  returnedBytes: number;
  /** An estimate of the room inside the tables' files, from this sweep and earlier ones. Indexes are not counted. */
  reusableBytes: number;
  vacuum: "done" | "off" | "not permitted" | "failed";
  repackWorthwhile: boolean;
}

/** Below a gigabyte, or half of the tables, new rows will soon fill the room anyway. */
export function isRepackWorthwhile(reusableBytes: number, tableBytes: number): boolean {
  return reusableBytes > 1e9 && reusableBytes > tableBytes / 2;
}

export function measureTables({ db }: Context, layouts: Layout[]): Promise<TableSize[]> {
  return db.transaction(async (tx) => {
    const sizes: TableSize[] = [];
    for (const layout of layouts) sizes.push(...(await readTableSizes(tx, layout)));
    return sizes;
  });
}

/** Vacuums if the settings ask for it, and compares the tables with how they were. */
export async function reclaim(context: Context, layouts: Layout[], before: TableSize[]): Promise<DiskReport> {
  const vacuum = await vacuumTables(context, before);
  const after = await measureTables(context, layouts);
  let liveBytes = 0;
  for (const layout of layouts) liveBytes += await context.db.transaction((tx) => estimateLiveBytes(tx, layout));
  const [bytesBefore, bytesAfter] = [bytesOnDisk(before), bytesOnDisk(after)];
  const tableBytes = after.reduce((sum, size) => sum + size.tableBytes, 0);
  const returnedBytes = Math.max(0, bytesBefore - bytesAfter);
  const reusableBytes = Math.max(0, tableBytes - liveBytes);
  const repackWorthwhile = isRepackWorthwhile(reusableBytes, tableBytes);
  return { bytesBefore, bytesAfter, returnedBytes, reusableBytes, vacuum, repackWorthwhile };
}

async function vacuumTables({ db, log, settings }: Context, tables: TableSize[]): Promise<DiskReport["vacuum"]> {
  if (!settings.afterSweep.vacuum) return "off";
  // Postgres would skip another's table with a mere warning.
  const names = tables.filter(({ mayVacuum }) => mayVacuum).map(({ schema, table }) => qualified(schema, table));
  try {
    if (names.length > 0) await db.query(`vacuum (analyze, skip_locked) ${names.join(", ")}`);
    return names.length === tables.length ? "done" : "not permitted";
  } catch (error) {
    log.warn({ error: toProblem(error).message }, "The vacuum did not finish");
    return "failed";
  }
}
