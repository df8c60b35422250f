import { archiveOnQueue, restoreOnQueue } from "../../workers/requests.js";
import { ColdthreadError, fromProblem } from "../base/errors.js";
import { TABLE_NAMES } from "../checkpoints/layout.js";
import type { Context } from "../core/context.js";
import type { Replay } from "../replay/model.js";
import { replay } from "../replay/replay.js";
import type { SweepReport } from "../sweep/report.js";
import type { ArchiveRequest } from "../sweep/sweep.js";
import { REFUND, writeConversations } from "./conversations.js";
import type { Stage } from "./stage.js";

export interface Census {
  threads: number;
  rows: number;
  bytes: number;
}

/** What was measured at each stop of the tour. */
export type Scene =
  | { scene: "written"; live: Census }
  | { scene: "archived"; before: Census; after: Census; stored: Census; kept: number }
  | { scene: "frozen"; threadId: string; question: string | undefined; rowsLeft: number }
  | { scene: "restored"; threadId: string; rows: number }
  | { scene: "resumed"; answer: string; reply: string; ran: string[] }
  | { scene: "replayed"; threadId: string; replay: Replay };

/** Archives, restores, resumes and replays. It leaves live and archived threads on the stage, to be looked at. */
export async function* tour({ context, agent }: Stage): AsyncGenerator<Scene> {
  const question = await writeConversations(agent);
  const before = await census(context);
  yield { scene: "written", live: before };

  const { archived, rows, storedBytes, kept } = await archiveNow(context, {});
  const stored = { threads: archived, rows, bytes: storedBytes };
  yield { scene: "archived", before, after: await census(context), stored, kept };

  const { threadId } = REFUND;
  const threadIds = [threadId];
  const original = await census(context, threadId);
  await archiveNow(context, { threadIds, include: ["waiting"] });
  yield { scene: "frozen", threadId, question, rowsLeft: (await census(context, threadId)).rows };

  const [failure] = (await restoreOnQueue(context, { threadIds })).failures;
  if (failure) throw fromProblem(failure);
  const restored = await census(context, threadId);
  if (restored.digest !== original.digest) throw new ColdthreadError("The restored rows differ from the original");
  yield { scene: "restored", threadId, rows: restored.rows };

  const answer = "approved";
  const { text, ran } = await agent.answer(REFUND, answer);
  yield { scene: "resumed", answer, reply: text, ran };

  await archiveNow(context, { threadIds });
  yield { scene: "replayed", threadId, replay: await replay(context, threadId) };
}

async function archiveNow(context: Context, request: ArchiveRequest): Promise<SweepReport> {
  const report = await archiveOnQueue(context, { olderThan: 0, ...request });
  const problem = report.error ?? report.failures[0];
  if (problem) throw fromProblem(problem);
  if (report.archived === 0) throw new ColdthreadError(`Nothing was archived: ${report.skips[0]?.reason}`);
  return report;
}

/** Asks Postgres directly, so that the demo does not take coldthread's word for what it did. */
async function census({ db }: Context, threadId?: string): Promise<Census & { digest: string }> {
  const rows = TABLE_NAMES.map(
    (table) => `select thread_id, pg_column_size(t.*) as bytes, md5(t::text) as digest from ${table} t`,
  );
  const [found] = await db.query<Census & { digest: string }>(
    `select count(distinct thread_id)::int as threads, count(*)::int as rows, coalesce(sum(bytes), 0)::int as bytes,
        md5(string_agg(digest, '' order by digest)) as digest
      from (${rows.join(" union all ")}) everything where $1::text is null or thread_id = $1`,
    [threadId ?? null],
  );
  return found as Census & { digest: string };
}
