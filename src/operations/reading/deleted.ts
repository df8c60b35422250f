import { readCurrentArchives } from "../../catalog/archives.js";
import { readThreads } from "../../catalog/threads.js";
import { readCheckpointLabels } from "../../checkpoints/labels.js";
import type { Layout } from "../../checkpoints/layout.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import type { Sql } from "../../db/sql.js";

/** Those of the threads that had an archive and rows, and whose rows are gone or are now a new conversation. */
export async function deletedByApplication(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const recordOf = await readThreads(sql, layout.schema, threadIds);
  const hadRows = threadIds.filter(
    (id) => recordOf(id).generation !== null && ["live", "trimmed"].includes(recordOf(id).status),
  );
  if (hadRows.length === 0) return new Set();
  const present = await threadsWithRows(sql, layout, hadRows);
  const archives = await readCurrentArchives(sql, layout.schema, [...present]);
  const starts = await readCheckpointLabels(sql, layout, [...present], []);
  const isReplaced = (id: string): boolean => {
    const [start, head] = [starts.get(id)?.start, archives.get(id)?.headCheckpointId];
    return Boolean(start && head && start > head);
  };
  return new Set(hadRows.filter((id) => !present.has(id) || isReplaced(id)));
}
