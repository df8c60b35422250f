// Sums up each thread from its live rows, its archives, its labels and its holds.

import { groupBy } from "../base/collections.js";
import { readArchives } from "../catalog/archives.js";
import { readFilterHolds } from "../catalog/holds.js";
import type { ThreadName } from "../catalog/journal.js";
import { archivedThreadIds } from "../catalog/listing.js";
import { defaultThreadRecord, readThreads, type ThreadStatus } from "../catalog/threads.js";
import type { Layout } from "../checkpoints/layout.js";
import { earliest, latest } from "../checkpoints/lineage.js";
import { readThreadStates, type ThreadFacts } from "../checkpoints/state.js";
import { withMaskedLabels } from "../encodings/credentials.js";
import { matchHoldFilters } from "../policy/decide.js";
import { labelKeys, type ThreadLabels } from "../policy/labels.js";
import type { Context } from "./context.js";
import type { ThreadSource } from "./find-threads.js";
import { keysOfFilters, readLabels } from "./labels.js";

/** A thread as it is now. Its state is that of its live rows, if it has any. */
export interface ThreadSummary
  extends ThreadName,
    ThreadLabels,
    Pick<ThreadFacts, "state" | "firstActivity" | "lastActivity"> {
  status: ThreadStatus;
  /** Each key's newest value. */
  metadata: Record<string, string | null>;
  held: boolean;
  damaged: boolean;
  /** This and the fields below are of its current archive. */
  generation: number | null;
  sourceBytes: number | null;
  storedBytes: number | null;
  archivedAt: Date | null;
  retainUntil: Date | null;
}

interface DescribedThread {
  /** For people to read: labels that are credentials are masked. */
  summary: ThreadSummary;
  /** As they are, to be matched against a filter. */
  labels: ThreadLabels;
  /** Its archives and its live rows, each with the period that it covers. */
  parts: Pick<ThreadFacts, "firstActivity" | "lastActivity">[];
}

/** Those of the threads that have rows or an archive, in the order given. */
export async function describeThreads(
  { db, settings }: Context,
  source: ThreadSource,
  threadIds: string[],
  moreKeys: string[] = [],
): Promise<DescribedThread[]> {
  const { schema, hasCatalog, layout } = source;
  if (threadIds.length === 0) return [];
  return db.transaction(
    async (tx) => {
      const filters = hasCatalog ? await readFilterHolds(tx, schema) : [];
      const recordOf = hasCatalog ? await readThreads(tx, schema, threadIds) : defaultThreadRecord;
      const archives = hasCatalog ? await readArchives(tx, schema, threadIds) : [];
      const damaged = new Set(
        archives.length > 0
          ? await archivedThreadIds(tx, schema, { threadIds, damaged: true }, { limit: threadIds.length })
          : [],
      );
      const live = new Map(
        (layout ? await readThreadStates(tx, layout, threadIds) : []).map((facts) => [facts.threadId, facts]),
      );
      const keys = [...new Set([...labelKeys(settings), ...keysOfFilters(filters), ...moreKeys])];
      const labelsOf = await readLabels(tx, source, threadIds, {
        keys,
        sources: settings.labels,
        archives,
        withRecordedKeys: true,
      });
      const archivesOf = groupBy(archives, ({ threadId }) => threadId);

      return threadIds.flatMap((threadId) => {
        const [record, facts, threadArchives] = [
          recordOf(threadId),
          live.get(threadId),
          archivesOf.get(threadId) ?? [],
        ];
        const current =
          threadArchives.find(({ generation }) => generation === record.generation) ?? threadArchives.at(-1);
        const known = facts ?? current;
        if (!known) return [];
        const thread = labelsOf(threadId);
        const { labels, owners, unread } = thread;
        const parts = facts ? [...threadArchives, facts] : threadArchives;
        const {
          generation = null,
          sourceBytes = null,
          storedBytes = null,
          archivedAt = null,
          retainUntil = null,
        } = current ?? {};
        const summary: ThreadSummary = {
          ...{
            schema,
            threadId,
            status: currentStatus(record.status, facts !== undefined, thread.startedAnew, layout),
            state: known.state,
          },
          firstActivity: earliest(parts.flatMap((part) => part.firstActivity ?? [])),
          lastActivity: latest(parts.flatMap((part) => part.lastActivity ?? [])),
          ...{ labels, owners, unread, metadata: facts ? thread.newest : (current?.metadata ?? {}) },
          held: record.held || matchHoldFilters(thread, filters).holding.length > 0,
          ...{ damaged: damaged.has(threadId), generation, sourceBytes, storedBytes, archivedAt, retainUntil },
        };
        return { summary: withMaskedLabels(summary), labels: thread, parts };
      });
    },
    { snapshot: true },
  );
}

/** The catalog's status may be behind what the application has done with the rows. */
function currentStatus(
  recorded: ThreadStatus,
  hasRows: boolean,
  startedAnew: boolean,
  layout: Layout | null,
): ThreadStatus {
  if (hasRows) return startedAnew ? "live" : recorded;
  return layout && (recorded === "live" || recorded === "trimmed") ? "forgotten" : recorded;
}
