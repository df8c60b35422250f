import type { ArchiveRecord } from "../../catalog/archives.js";
import { readFilterHolds, readThreadHolds } from "../../catalog/holds.js";
import type { Layout } from "../../checkpoints/layout.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import type { Sql } from "../../db/sql.js";
import { archiveMatches } from "../../policy/holds.js";
import { matchesWhere } from "../../policy/match.js";
import { quoted } from "../../text.js";
import { keysOfFilters } from "../rules/judge.js";

export interface Threads {
  schema: string;
  layout: Layout | null;
  threadIds: string[];
  archives: ArchiveRecord[];
}

/**
 * For each held thread, the cases that hold it. A filter counts even if it has not yet been seen to match the thread,
 * and even if an archive's index cannot tell. To rely on the answer, share the global lock and take the threads' first.
 */
export async function casesHolding(sql: Sql, threads: Threads): Promise<Map<string, string[]>> {
  const { schema, layout, threadIds, archives } = threads;
  const cases = new Map<string, string[]>();
  const add = (threadId: string, name: string): void =>
    void cases.set(threadId, [...new Set(cases.get(threadId)).add(name)]);
  for (const hold of await readThreadHolds(sql, schema, threadIds)) add(hold.threadId, hold.case);
  const filters = await readFilterHolds(sql, schema);
  if (filters.length === 0) return cases;
  const live = layout ? await surveyThreads(sql, layout, threadIds, { metadataKeys: keysOfFilters(filters) }) : [];
  for (const hold of filters) {
    for (const facts of live) if (matchesWhere(facts, hold.filter)) add(facts.threadId, hold.case);
    for (const archive of archives) if (archiveMatches(archive.metadata, hold.filter)) add(archive.threadId, hold.case);
  }
  return cases;
}

export function underHold(cases: string[]): string {
  return `under a legal hold (${cases.length === 1 ? "case" : "cases"} ${cases.map(quoted).join(", ")})`;
}
