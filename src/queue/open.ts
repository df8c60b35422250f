import { UsageError } from "../base/errors.js";
import { answered, type Backend, CONNECT_TIMEOUT, type QueueSettings } from "./backend.js";

interface QueueCheck extends Pick<Backend, "kind" | "server"> {
  warnings: string[];
}

/** Connects to nothing until it is used. */
export async function backendFor(settings: QueueSettings): Promise<Backend> {
  const { queueUrl, databaseUrl } = settings;
  const url = queueUrl ?? databaseUrl;
  if (!url) throw new UsageError("No queue is set", { hint: "Set COLDTHREAD_DATABASE_URL or COLDTHREAD_QUEUE_URL." });
  if (/^redis/i.test(url)) return (await import("./redis.js")).redisBackend(url);
  return (await import("./postgres.js")).postgresBackend(
    { ...settings, databaseUrl: url },
    queueUrl ? "COLDTHREAD_QUEUE_URL" : "COLDTHREAD_DATABASE_URL",
  );
}

/** Throws, within seconds, if the queue could not work with these settings. Changes nothing. */
export async function checkQueue(settings: QueueSettings): Promise<QueueCheck> {
  const backend = await backendFor(settings);
  try {
    return {
      kind: backend.kind,
      server: backend.server,
      warnings: await answered(backend, backend.check(), 2 * CONNECT_TIMEOUT),
    };
  } finally {
    await backend.close();
  }
}
