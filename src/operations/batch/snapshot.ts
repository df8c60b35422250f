import { MAX_MEMBER_BYTES } from "../../archive/limits.js";
import { recordIntents } from "../../catalog/intents.js";
import { refuseIfPaused } from "../../catalog/pause.js";
import { bufferThreads, streamThread, type TableRows } from "../../checkpoints/copy-out.js";
import { type Layout, readLayout } from "../../checkpoints/layout.js";
import type { Context } from "../context.js";
import type { Skipped } from "../results/outcomes.js";
import { streamingTimeouts } from "../storage/timeouts.js";
import { Throttle } from "../sweep/throttle.js";
import type { BatchJob } from "./job.js";
import { chooseSubjects, type Subject } from "./subjects.js";
import { type Packed, pack } from "./upload.js";

export interface Snapshot {
  layout: Layout;
  skips: Skipped[];
  threads: { subject: Subject; pack(): Promise<Packed> }[];
}

/** Sizes are estimates: compressed jsonb grows when it is read. */
const BUFFER_SLACK = 3;

/**
 * Reads a batch in one REPEATABLE READ transaction. Several threads are held in memory, so that the transaction is
 * over before the store is touched. A thread on its own may be of any size, so it is packed as it streams.
 * `intents` is filled as they are written, since they need settling even when this throws.
 */
export function takeSnapshot(context: Context, job: BatchJob, salt: string, intents: string[]): Promise<Snapshot> {
  const { db, settings } = context;
  const streaming = job.threadIds.length === 1;
  const options = { snapshot: true, byIndex: true, ...(streaming && streamingTimeouts(settings, job.bytes)) };
  return db.transaction(async (tx) => {
    if (job.mode !== "copy") await refuseIfPaused(tx);
    const layout = await readLayout(tx, job.schema);
    const { subjects, skips } = await chooseSubjects(tx, layout, job, salt);
    const [first] = subjects;
    if (!first) return { layout, skips, threads: [] };

    // On another connection, while this one lives: a failover that loses these rows then loses the intents too.
    intents.push(...subjects.map((subject) => subject.key));
    await recordIntents(db, intents);

    if (streaming) {
      const rows = throttled(
        streamThread(tx, layout, first.threadId, MAX_MEMBER_BYTES),
        new Throttle(settings.limits.bytesPerSecond),
      );
      const packed = await pack(context, first, rows, job.bytes);
      return { layout, skips, threads: [{ subject: first, pack: async () => packed }] };
    }
    const threadIds = subjects.map((subject) => subject.threadId);
    const limit = BUFFER_SLACK * Math.max(job.bytes, settings.limits.batchBytes);
    const buffered = await bufferThreads(tx, layout, threadIds, limit);
    const packBuffered = (subject: Subject): Promise<Packed> => {
      const runs = buffered.get(subject.threadId) ?? [];
      buffered.delete(subject.threadId);
      return pack(context, subject, runs, bytesOf(runs));
    };
    return { layout, skips, threads: subjects.map((subject) => ({ subject, pack: () => packBuffered(subject) })) };
  }, options);
}

async function* throttled(runs: AsyncIterable<TableRows>, throttle: Throttle): AsyncGenerator<TableRows> {
  for await (const run of runs) {
    await throttle.take(bytesOf([run]));
    yield run;
  }
}

function bytesOf(runs: TableRows[]): number {
  return runs.reduce((sum, { rows }) => rows.reduce((bytes, row) => bytes + row.bytes, sum), 0);
}
