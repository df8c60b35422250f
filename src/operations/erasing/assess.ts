import { type ArchiveRecord, readArchives } from "../../catalog/archives.js";
import { latest } from "../../checkpoints/activity.js";
import { findLayout, type Layout } from "../../checkpoints/layout.js";
import { countRows } from "../../checkpoints/presence.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import { RefusedError } from "../../errors.js";
import { metadataKeys } from "../../policy/match.js";
import { retainUntil } from "../../policy/retention.js";
import type { Settings } from "../../settings/settings.js";
import { quoted } from "../../text.js";
import { casesHolding, underHold } from "../holding/coverage.js";

export interface Order {
  schema: string;
  threadId: string;
  overrideRetention: boolean;
}

/** What there is of a thread, and what protects it. */
export interface Assessment {
  layout: Layout | null;
  rows: number;
  archives: ArchiveRecord[];
  lastActivity: Date | null;
  now: Date;
  obstacle: Obstacle | null;
}

/** Why a thread cannot be erased now. */
export interface Obstacle {
  error: RefusedError;
  /** The end of a hold will be enough. */
  waits: boolean;
}

export async function assess(sql: Sql, settings: Settings, order: Order): Promise<Assessment> {
  const { schema, threadId } = order;
  const threadIds = [threadId];
  const now = await databaseTime(sql);
  const layout = await findLayout(sql, schema);
  const archives = await readArchives(sql, schema, threadIds);
  const live = layout ? await surveyThreads(sql, layout, threadIds, { metadataKeys: metadataKeys(settings) }) : [];
  const cases = (await casesHolding(sql, { schema, layout, threadIds, archives })).get(threadId);
  // A conversation that has not been archived yet must be kept as long as its archive would be.
  const dates = [
    ...archives.map((archive) => archive.retainUntil),
    ...live.map((facts) => retainUntil(schema, facts, settings, now)),
  ];
  const until = latest(dates) ?? now;
  const lastActivity = latest([...archives, ...live].flatMap((part) => part.lastActivity ?? []));
  const retained = until > now && !order.overrideRetention ? until : undefined;
  const rows = layout ? await countRows(sql, layout, threadIds) : 0;
  return { layout, rows, archives, lastActivity, now, obstacle: obstacleOf(threadId, cases, retained) };
}

function obstacleOf(threadId: string, cases: string[] | undefined, retained: Date | undefined): Obstacle | null {
  const thread = `Thread ${quoted(threadId)}`;
  if (retained) {
    const message = `${thread} must be retained until ${retained.toISOString().slice(0, 10)}${cases ? `, and is ${underHold(cases)}` : ""}`;
    const hint = cases
      ? "With --override-retention its erasure waits for the hold to be released."
      : "Add --override-retention to erase it all the same.";
    return { error: new RefusedError(message, { hint }), waits: false };
  }
  if (!cases) return null;
  const hint = "Once the hold is released, `coldthread erase --pending --yes` or `expire` erases it.";
  return { error: new RefusedError(`${thread} is ${underHold(cases)}`, { hint }), waits: true };
}
