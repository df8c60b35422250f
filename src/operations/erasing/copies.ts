import { type ArchiveRecord, readArchives } from "../../catalog/archives.js";
import type { ErasureRequest, UnreachedCopy } from "../../catalog/erasures.js";
import { type RestoredCopy, readCopies } from "../../catalog/removal.js";
import { findLayout } from "../../checkpoints/layout.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import type { Sql } from "../../db/sql.js";
import { withoutId } from "./without-id.js";

/** Only a place that still holds the same conversation is erased: its id may have been used again since. */
export async function sortCopies(
  sql: Sql,
  request: ErasureRequest,
  archives: ArchiveRecord[],
): Promise<{ copies: ErasureRequest[]; unreachedCopies: UnreachedCopy[] }> {
  const copies: ErasureRequest[] = [];
  const reason = withoutId(request.reason, request.threadId);
  const unreachedCopies: UnreachedCopy[] = [];
  for (const copy of await readCopies(sql, request.schema, request.threadId)) {
    const { server, schema, threadId } = copy;
    const found = server === null ? await whatIsAt(sql, copy, archives) : "unknown";
    if (found === "copy") copies.push({ ...request, schema, threadId, reason, owner: null, whileForgotten: null });
    if (found === "unknown")
      unreachedCopies.push({
        server,
        schema,
        as: threadId === request.threadId ? null : withoutId(threadId, request.threadId),
      });
  }
  return { copies, unreachedCopies };
}

async function whatIsAt(
  sql: Sql,
  place: RestoredCopy,
  originals: ArchiveRecord[],
): Promise<"nothing" | "copy" | "unknown"> {
  const { schema, threadId } = place;
  const layout = await findLayout(sql, schema);
  const live = layout ? await surveyThreads(sql, layout, [threadId]) : [];
  const parts = [...live, ...(await readArchives(sql, schema, [threadId]))];
  const isCopy = (part: (typeof parts)[number]): boolean =>
    originals.some(
      ({ headCheckpointId, firstActivity }) =>
        (headCheckpointId !== null && headCheckpointId === part.headCheckpointId) ||
        (firstActivity !== null && firstActivity.getTime() === part.firstActivity?.getTime()),
    );
  if (parts.length === 0) return "nothing";
  return parts.every(isCopy) ? "copy" : "unknown";
}
