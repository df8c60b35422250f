import { type ArchiveRecord, readArchives } from "../../catalog/archives.js";
import { readStatusTimes } from "../../catalog/retention.js";
import { readThreads, type ThreadRecord } from "../../catalog/threads.js";
import { findLayout, type Layout } from "../../checkpoints/layout.js";
import { continuingThreads } from "../../checkpoints/lineage.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { isShallow } from "../../checkpoints/tables.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import { type ExpiryVerdict, judgeExpiry } from "../../policy/expiry.js";
import { retainedByLabels } from "../../policy/retention.js";
import type { Settings } from "../../settings/settings.js";
import { readCover } from "../holding/coverage.js";
import { judgeThreads, rulesOf } from "../rules/judge.js";

export interface JudgedThread {
  record: ThreadRecord;
  /** Oldest first. */
  archives: (ArchiveRecord & { verdict: ExpiryVerdict })[];
  /** It is kept only because its labels cannot show that no hold or rule covers it. */
  unlabelled: boolean;
  /** Its rows are only what a trim left, so they go with the archive. */
  rowsGoToo: boolean;
}

/** What retention says of every archive of these threads. The dry run and the real one both judge here. */
export async function judgeArchives(
  sql: Sql,
  settings: Settings,
  schema: string,
  threadIds: string[],
): Promise<JudgedThread[]> {
  const now = await databaseTime(sql);
  const layout = await findLayout(sql, schema);
  const archives = await readArchives(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const statusTimes = await readStatusTimes(sql, schema, threadIds);
  const coverOf = await readCover(sql, settings, { schema, layout, hasCatalog: true }, threadIds, archives);
  const current = archives.filter(({ threadId, generation }) => recordOf(threadId).generation === generation);
  const continued = layout ? await continuedLive(sql, layout, current, recordOf) : new Set<string>();
  const remnants = layout
    ? await untouchedSinceTrim(
        sql,
        settings,
        layout,
        current.filter(({ threadId }) => recordOf(threadId).status === "trimmed"),
        now,
      )
    : new Set();

  return threadIds.map((threadId) => {
    const record = recordOf(threadId);
    const { holds, undecided, labels } = coverOf(threadId);
    const unlabelled = holds.length === 0 && (undecided.length > 0 || labels.unread.length > 0);
    const own = archives
      .filter((archive) => archive.threadId === threadId)
      .map((archive) => ({
        ...archive,
        retainUntil: retainedByLabels(archive, { schema, threadId, labels: labels.labels }, settings),
      }));
    const standing = {
      held: holds.length > 0 || unlabelled,
      current:
        record.generation === null ? null : { generation: record.generation, since: statusTimes.get(threadId) ?? now },
      continuedLive: continued.has(threadId) && !remnants.has(threadId),
    };
    const verdicts = judgeExpiry(own, standing, settings.retention.grace, now);
    return {
      record,
      unlabelled,
      rowsGoToo: remnants.has(threadId) && verdicts.get(record.generation ?? 0) === "due",
      archives: own.map((archive) => ({ ...archive, verdict: verdicts.get(archive.generation) ?? "retained" })),
    };
  });
}

/** Those that nobody has come back to, and that the policy would take if something could bring them back. */
async function untouchedSinceTrim(
  sql: Sql,
  settings: Settings,
  layout: Layout,
  archives: ArchiveRecord[],
  now: Date,
): Promise<Set<string>> {
  if (archives.length === 0) return new Set();
  const threadIds = archives.map(({ threadId }) => threadId);
  const rules = rulesOf({ ...settings, policy: { ...settings.policy, trim: "never" } });
  const judged = await judgeThreads(sql, layout, threadIds, { rules, choice: { remove: "whole" }, now });
  const untouched = judged.filter(({ unchanged, decision }) => unchanged && decision.action === "archive");
  return new Set(untouched.map(({ facts }) => facts.threadId));
}

/** Live rows count as a continuation unless they are known to be another conversation. */
async function continuedLive(
  sql: Sql,
  layout: Layout,
  current: ArchiveRecord[],
  recordOf: (threadId: string) => ThreadRecord,
): Promise<Set<string>> {
  const live = await threadsWithRows(
    sql,
    layout,
    current.map(({ threadId }) => threadId),
  );
  const gone = current.filter(
    ({ threadId }) => live.has(threadId) && ["archived", "forgotten"].includes(recordOf(threadId).status),
  );
  if (isShallow(layout.tables)) return live;
  const continuing = await continuingThreads(sql, layout, gone);
  for (const { threadId } of gone) if (!continuing.has(threadId)) live.delete(threadId);
  return live;
}
