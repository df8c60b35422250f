import type { Sql } from "../../db/sql.js";
import type { Settings } from "../../settings/settings.js";
import { type Finding, ok, warning } from "./check.js";

/** Together, these columns are Aegra's. */
const AEGRA_COLUMNS = ["thread.user_id", "thread.metadata_json", "runs.assistant_id", "assistant.graph_id"];

/** Whether the settings fit the agent server whose tables lie beside the checkpoints, if there is one. */
export async function checkAgentServer(sql: Sql, schema: string, { labels, erasure }: Settings): Promise<Finding[]> {
  const columns = await sql.query(
    `select from pg_attribute join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace
     where nspname = $1::text and relname || '.' || attname = any($2)`,
    [schema, AEGRA_COLUMNS],
  );
  if (columns.length < AEGRA_COLUMNS.length) return [];
  // Its other tables follow `thread`, by their foreign keys.
  const lacks = [
    ...(labels.table ? [] : ["labels.table"]),
    ...(erasure.tables.some(({ name }) => name === "thread") ? [] : ["erasure.tables"]),
    ...(erasure.store.length > 0 ? [] : ["erasure.store"]),
  ];
  if (lacks.length === 0) return [ok("Aegra, and the settings cover its tables")];
  return [
    warning(
      `These are Aegra's tables, which hold users' text too, and the settings do not cover them in ${lacks.join(", ")}`,
      "Start from config/aegra.yaml in the coldthread package. docs/python.md says how to wrap Aegra's saver.",
    ),
  ];
}
