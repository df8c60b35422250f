import type { Sql } from "../db/sql.js";
import type { ApplicationTable } from "../settings/settings.js";
import { earliest, latest, timesOf } from "./activity.js";
import { readListings } from "./application-table.js";
import { classify } from "./classify.js";
import { type Evidence, readEvidence } from "./evidence.js";
import type { ThreadFacts } from "./facts.js";
import type { Layout } from "./layout.js";

export interface SurveyOptions {
  metadataKeys: string[];
  table?: ApplicationTable;
}

/** The facts of those threads that have any row, in the order given. Call it inside a snapshot. */
export async function surveyThreads(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  options: SurveyOptions,
): Promise<ThreadFacts[]> {
  const evidence = await readEvidence(sql, layout, threadIds, options.metadataKeys);
  const found = new Map(evidence.map((thread) => [thread.threadId, toFacts(thread)]));
  const facts = [...new Set(threadIds)].flatMap((id) => found.get(id) ?? []);
  if (!options.table) return facts;
  const listings = await readListings(sql, options.table, layout.schema, [...found.keys()]);
  return facts.map((thread) => ({ ...thread, listed: listings.get(thread.threadId) ?? null }));
}

function toFacts(evidence: Evidence): ThreadFacts {
  const times = timesOf(
    [evidence.firstId, evidence.lastId, evidence.firstWriteId, evidence.lastWriteId],
    [evidence.headTs, ...(evidence.otherTs ?? [])],
  );
  const lastActivity = latest(times);
  return {
    threadId: evidence.threadId,
    state: classify(evidence, lastActivity),
    firstActivity: earliest(times),
    lastActivity,
    headCheckpointId: evidence.headId,
    metadata: evidence.metadata ?? {},
  };
}
