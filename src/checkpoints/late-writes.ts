import type { Sql } from "../db/sql.js";
import { timeOfCheckpointId } from "./activity.js";
import { ASKED_THREADS, askedRows, askedValues } from "./asked-threads.js";
import type { Layout } from "./layout.js";
import { rootCaller, showsRoot } from "./namespaces.js";
import { isShallow } from "./tables.js";

/** `late`: all of the rows carry on the erased conversation. `mixed`: some do, beside a new conversation or turn. */
export type Lateness = "late" | "mixed";

/**
 * Finds rows that a run in flight wrote after its thread was erased: they name a checkpoint that is gone, and that is
 * no newer than the thread's last activity before the erasure. The shallow layout keeps no such links.
 */
export async function findLateWrites(
  sql: Sql,
  layout: Layout,
  lastActivity: Map<string, Date>,
): Promise<Map<string, Lateness>> {
  if (lastActivity.size === 0 || isShallow(layout.tables)) return new Map();
  const rows = await sql.query<{ id: string; missing: string | null; started: boolean }>(
    `select asked.as_text as id,
       (select min(named collate "C") from (
          (select coalesce(r.parent_checkpoint_id::text collate "C", ${rootCaller("r")}) as named ${askedRows(layout, "checkpoints")}
           union select r.checkpoint_id::text collate "C" ${askedRows(layout, "checkpoint_writes")})
          except select r.checkpoint_id::text collate "C" ${askedRows(layout, "checkpoints")}) gone) as missing,
       exists (select ${askedRows(layout, "checkpoints")} and ${showsRoot("r")} and (r.parent_checkpoint_id is null
         or r.metadata::jsonb->>'source' = 'input'
           and r.parent_checkpoint_id in (select r.checkpoint_id ${askedRows(layout, "checkpoints")}))) as started
     from ${ASKED_THREADS}`,
    askedValues(layout, [...lastActivity.keys()]),
  );
  const isLate = ({ id, missing }: (typeof rows)[number]): boolean => {
    const [named, end] = [timeOfCheckpointId(missing ?? ""), lastActivity.get(id)];
    return named !== null && end !== undefined && named <= end;
  };
  return new Map(rows.filter(isLate).map(({ id, started }) => [id, started ? "mixed" : "late"]));
}
