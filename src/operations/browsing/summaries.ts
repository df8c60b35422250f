import { readCurrentArchives } from "../../catalog/archives.js";
import { archivedThreadIds } from "../../catalog/listing.js";
import { readThreads, type ThreadStatus } from "../../catalog/threads.js";
import type { ThreadFacts } from "../../checkpoints/facts.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import type { Context } from "../context.js";
import type { Source } from "../reading/gather-rows.js";

/** Live rows, where there are any, speak for the state and the times. The last five are of the current archive. */
export interface ThreadSummary extends Pick<ThreadFacts, "threadId" | "state" | "firstActivity" | "lastActivity"> {
  schema: string;
  status: ThreadStatus;
  metadata: Record<string, string | null>;
  held: boolean;
  damaged: boolean;
  generation: number | null;
  sourceBytes: number | null;
  storedBytes: number | null;
  archivedAt: Date | null;
  retainUntil: Date | null;
}

/** Of those threads that have rows or an archive, in the order given. */
export async function summarize(
  { db, settings }: Context,
  { schema, layout }: Source,
  threadIds: string[],
  moreKeys: string[] = [],
): Promise<ThreadSummary[]> {
  if (threadIds.length === 0) return [];
  const metadataKeys = [...new Set([...settings.index, ...moreKeys])];
  return db.transaction(
    async (tx) => {
      const recordOf = await readThreads(tx, schema, threadIds);
      const archives = await readCurrentArchives(tx, schema, threadIds);
      const damaged = await archivedThreadIds(tx, schema, { threadIds, damaged: true }, { limit: threadIds.length });
      const liveIds = threadIds.filter((id) => ["live", "trimmed"].includes(recordOf(id).status));
      const facts = layout && liveIds.length > 0 ? await surveyThreads(tx, layout, liveIds, { metadataKeys }) : [];
      const live = new Map(facts.map((thread) => [thread.threadId, thread]));
      return threadIds.flatMap((threadId) => {
        const archive = archives.get(threadId);
        const known = live.get(threadId) ?? archive;
        if (!known) return [];
        const { status, held } = recordOf(threadId);
        const { state, firstActivity, lastActivity, metadata } = known;
        const { generation = null, sourceBytes = null, storedBytes = null } = archive ?? {};
        const { archivedAt = null, retainUntil = null } = archive ?? {};
        return {
          ...{ schema, threadId, status, state, firstActivity, lastActivity, metadata, held },
          ...{ damaged: damaged.includes(threadId), generation, sourceBytes, storedBytes, archivedAt, retainUntil },
        };
      });
    },
    { snapshot: true },
  );
}
