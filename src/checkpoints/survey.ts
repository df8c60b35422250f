import { groupBy } from "../chunks.js";
import type { Sql } from "../db/sql.js";
import type { ApplicationTable } from "../settings/settings.js";
import { earliest, latest } from "./activity.js";
import { readListings } from "./application-table.js";
import { activityOf, classify } from "./classify.js";
import { type Evidence, readEvidence } from "./evidence.js";
import type { ThreadFacts } from "./facts.js";
import type { Layout } from "./layout.js";

export interface SurveyOptions {
  table?: ApplicationTable;
}

/** The facts of those threads that have any row, in the order given. Call it inside a snapshot. */
export async function surveyThreads(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  options: SurveyOptions = {},
): Promise<ThreadFacts[]> {
  const evidence = await readEvidence(sql, layout, threadIds);
  const roots = groupBy(evidence, ({ threadId }) => threadId);
  const found = new Map([...roots].map(([threadId, own]) => [threadId, toFacts(threadId, own)]));
  const facts = [...new Set(threadIds)].flatMap((id) => found.get(id) ?? []);
  if (!options.table) return facts;
  const listings = await readListings(sql, options.table, layout.schema, [...found.keys()]);
  return facts.map((thread) => ({ ...thread, listed: listings.get(thread.threadId) ?? null }));
}

function toFacts(threadId: string, roots: Evidence[]): ThreadFacts {
  const times = roots.flatMap(activityOf);
  const newest = roots.reduce((a, b) => ((b.headId ?? "") > (a.headId ?? "") ? b : a));
  return {
    threadId,
    state: classify(roots),
    firstActivity: earliest(times),
    lastActivity: latest(times),
    headCheckpointId: newest.headId,
  };
}
