import { quoted } from "../base/text.js";
import type { Sql } from "../db/database.js";
import type { QueueSettings } from "./backend.js";
import {
  closeQueues,
  decodePayload,
  type EncodedPayload,
  encodePayload,
  type JobPayload,
  JobQueue,
  type JobType,
  openBackend,
  queueNames,
  readQueuePrefix,
  type StoredJob,
} from "./job-queue.js";
import { QUEUE_SCHEMA } from "./postgres.js";

interface QueueErasure {
  /** Jobs that named the thread and were rewritten. */
  rewritten: number;
  /** Jobs that still name it, because a worker is running them. Call again once they are done. */
  busy: number;
}

interface Thread {
  schema: string;
  threadId: string;
}

type Fields = Record<string, unknown>;

const ERASED = "(erased)";
/** The fields of problems and skips whose text may quote a thread's id. */
const TEXT_FIELDS = ["message", "cliMessage", "reason"];

/**
 * Takes a thread's id out of every waiting, delayed and finished job. The jobs are rewritten and not removed: their
 * other threads still need the work, and whoever waits for a job would add it again. Needs a catalog.
 */
export async function eraseFromQueue(
  { db, settings }: { db: Sql; settings: QueueSettings },
  thread: Thread,
): Promise<QueueErasure> {
  if (!settings.queueUrl) {
    const used = await db.query("select from pg_tables where schemaname = $1", [QUEUE_SCHEMA]);
    if (used.length === 0) return { rewritten: 0, busy: 0 };
  }
  const names = queueNames(await readQueuePrefix(db));
  const backend = await openBackend(settings);
  const queues = Object.values(names).map((name) => new JobQueue(backend, name));
  const busy = new Set<string | undefined>();
  let rewritten = 0;
  try {
    await backend.prepare();
    for (const queue of queues) {
      for (const found of await queue.all()) {
        if (!withoutThread(found, thread)) continue;
        if (await queue.call(found.isActive())) {
          busy.add(found.id);
          continue;
        }
        // Read again at the last moment, so as not to undo what a worker has saved since.
        const job = await queue.find(found.id ?? "");
        const redacted = job && withoutThread(job, thread);
        if (!redacted) continue;
        // The update may fail only because the job has just been removed.
        await queue.call(job.updateData(redacted)).catch(async (error: unknown) => {
          if (await queue.find(job.id ?? "")) throw error;
        });
        rewritten++;
      }
    }
    // A second look finds a job that changed state during the first, or that a worker took and wrote again.
    for (const queue of queues) for (const job of await queue.all()) if (withoutThread(job, thread)) busy.add(job.id);
    return { rewritten, busy: busy.size };
  } finally {
    await closeQueues(backend, queues);
  }
}

/** The job's payload without the thread's id. Undefined if the job does not name the thread. */
function withoutThread(job: StoredJob, { schema, threadId }: Thread): EncodedPayload | undefined {
  const payload = decodePayload(job);
  const { request, batch } = payload.order as { request?: Fields; batch?: Fields };
  const scope = request ?? batch ?? {};
  if (![scope.schema, scope.toSchema, scope.schemas].flat().includes(schema)) return undefined;
  const redacted = encodePayload(
    JSON.parse(job.data.json, (key, value) => redact(key, value, threadId)) as JobPayload<JobType>,
  );
  return redacted.json === job.data.json ? undefined : redacted;
}

/**
 * A reviver for `JSON.parse`: it goes by the names of fields, from the inside out. An outcome stays in its list, so
 * that totals stay right.
 */
function redact(key: string, value: unknown, threadId: string): unknown {
  if (typeof value === "string") {
    if (key === "threadId" && value === threadId) return ERASED;
    return TEXT_FIELDS.includes(key) ? value.replaceAll(quoted(threadId), ERASED) : value;
  }
  if (Array.isArray(value))
    return key === "threadIds" || key === "left" ? value.filter((id) => id !== threadId) : value;
  const fields = value as Fields;
  if (key === "request" && fields.as === threadId) return { ...fields, as: undefined, threadIds: [] };
  if (key === "place" && [fields.cursor, fields.after].some((at) => (at as Thread | undefined)?.threadId === ERASED)) {
    // The sweep's saved position was the erased thread, so it scans from the start again.
    return { ...fields, cursor: undefined, after: undefined };
  }
  return value;
}
