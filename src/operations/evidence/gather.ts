import { writeArchive } from "../../archive/write.js";
import { type ArchiveRecord, readArchives } from "../../catalog/archives.js";
import type { TableRows } from "../../checkpoints/copy-out.js";
import type { Layout } from "../../checkpoints/layout.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import { NotFoundError, NotReadyError } from "../../errors.js";
import { buildReplay } from "../../replay/build.js";
import { renderHtml } from "../../replay/html.js";
import { renderTranscript } from "../../replay/transcript.js";
import { quoted } from "../../text.js";
import type { BatchJob } from "../batch/job.js";
import { chooseSubjects } from "../batch/subjects.js";
import type { Context } from "../context.js";
import { gatherThread, type Source } from "../reading/gather-rows.js";
import { startThaw } from "../reading/thaw.js";
import { rulesOf } from "../rules/judge.js";

/** Large enough for the widest window, in which a long conversation finds its earlier versions. */
const SIZE_HINT = 8 << 20;

/** A thread as it stood at one moment. Its archives have been read whole and checked. */
export interface Evidence {
  threadId: string;
  readAt: Date;
  archives: ArchiveRecord[];
  /** Its live rows as an archive file. */
  live: Buffer | null;
  html: string;
  text: string;
  complete: boolean;
}

export async function gatherEvidence(
  context: Context,
  source: Source,
  salt: string,
  threadId: string,
): Promise<Evidence> {
  const { db, settings } = context;
  const { schema } = source;
  const readAt = await databaseTime(db);
  let live: Buffer | null = null;
  const { rows, archives } = await gatherThread(context, source, threadId, async (tx, layout, runs) => {
    live = await packLive(context, tx, layout, salt, threadId, runs);
  }).catch(async (error: unknown) => {
    throw error instanceof NotReadyError ? await startThaw(context, await readArchives(db, schema, [threadId])) : error;
  });
  if (rows.generations.has("live") && !live) throw new Error("The live rows of an exported thread were not packed");
  if (rows.generations.size === 0) throw new NotFoundError(`Thread ${quoted(threadId)} was deleted during the export`);
  const replay = buildReplay(rows, { schema, threadId, aesKey: settings.langgraphAesKey });
  const transcripts = { html: renderHtml(replay), text: renderTranscript(replay), complete: replay.complete };
  return { threadId, readAt, archives, live, ...transcripts };
}

/** The file that `archive --keep-rows` would store now, but never encrypted, and whatever the policy says. */
async function packLive(
  { settings }: Context,
  sql: Sql,
  layout: Layout,
  salt: string,
  threadId: string,
  runs: AsyncIterable<TableRows>,
): Promise<Buffer | null> {
  const job: BatchJob = {
    ...{ mode: "copy", schema: layout.schema, threadIds: [threadId], bytes: SIZE_HINT },
    ...{ rules: rulesOf(settings), choice: { olderThan: 0, include: "all" } },
  };
  const [subject] = (await chooseSubjects(sql, layout, job, salt)).subjects;
  if (!subject) return null;
  const chunks: Uint8Array[] = [];
  await writeArchive(subject.header, runs, async (chunk) => void chunks.push(chunk), SIZE_HINT);
  return Buffer.concat(chunks);
}
