import { createRequire } from "node:module";
import type * as IORedis from "ioredis";
import { ColdthreadError, UnavailableError, UsageError } from "../base/errors.js";
import { waitAfter } from "../base/retry.js";
import { type Backend, bullmq, CONNECT_TIMEOUT, withTimeout } from "./backend.js";

const { Redis }: typeof IORedis = createRequire(import.meta.url)("ioredis");
const CHECK_URL = "Check COLDTHREAD_QUEUE_URL.";

export function redisBackend(given: string): Backend {
  // The client knows the scheme in lower case only, and would otherwise leave out TLS.
  const url = given.replace(/^\w+/, (scheme) => scheme.toLowerCase());
  const options = { lazyConnect: true, connectTimeout: CONNECT_TIMEOUT, disconnectTimeout: 100 };
  const client = new Redis(url, {
    ...options,
    maxRetriesPerRequest: null,
    retryStrategy: (attempt) => waitAfter(attempt, { first: 100, longest: 2000 }),
  });
  // The client reconnects by itself, and a call that waits for it times out. Without a listener, it would print each
  // error.
  client.setMaxListeners(0).on("error", () => {});
  const server = `${client.options.host}:${client.options.port}/${client.options.db}`;

  const backend: Backend = {
    kind: "redis",
    server,
    connection: client,
    factory: bullmq.createRedisBackend as Backend["factory"],
    check: () =>
      checkRedis(new Redis(url, { ...options, retryStrategy: () => null, commandTimeout: CONNECT_TIMEOUT }), server),
    prepare: async () => void (await withTimeout(backend, backend.check())),
    explain(cause) {
      if (cause instanceof ColdthreadError || !(cause instanceof Error)) return cause;
      if (/^(NOAUTH|WRONGPASS|NOPERM|ERR (AUTH|DB index|invalid password))|certificate/i.test(cause.message)) {
        return new UsageError(`Redis at ${server} refused: ${cause.message}`, { hint: CHECK_URL, cause });
      }
      const hint = "Check that it is running, and check COLDTHREAD_QUEUE_URL.";
      return new UnavailableError(`Cannot use Redis at ${server} (${"code" in cause ? cause.code : cause.message})`, {
        hint,
        cause,
      });
    },
    close: async () => client.disconnect(),
  };
  return backend;
}

async function checkRedis(probe: IORedis.Redis, server: string): Promise<string[]> {
  // The client reports the cause as an event, and after a failed SELECT it even carries on in database 0.
  let cause: Error | undefined;
  probe.on("error", (error) => {
    cause ??= error;
  });
  try {
    await probe.connect();
    const info = await probe.info();
    await requireStandalonePrimary(probe, info, server);
    const policy = /maxmemory_policy:(\S+)/.exec(info)?.[1] ?? "noeviction";
    if (cause) throw cause;
    return policy === "noeviction"
      ? []
      : [`Redis may evict jobs: set its maxmemory-policy to noeviction, not ${policy}.`];
  } catch (error) {
    throw error instanceof ColdthreadError ? error : (cause ?? error);
  } finally {
    probe.disconnect();
  }
}

/** A sentinel, a cluster and a replica each answer a ping, and then fail every job. */
async function requireStandalonePrimary(probe: IORedis.Redis, info: string, server: string): Promise<void> {
  const hint = "Set COLDTHREAD_QUEUE_URL to a primary with cluster mode off, or unset it to keep jobs in Postgres.";
  if (/_mode:sentinel/.test(info))
    throw new UsageError(`Redis at ${server} is a sentinel, which holds no data`, { hint });
  // Behind a managed service's proxy, a cluster shows only by refusing a command whose keys have different hash slots.
  const replyToTwoHashSlots = (): Promise<string> => probe.exists("coldthread:a", "coldthread:b").then(String, String);
  if (/cluster_enabled:1/.test(info) || /CROSSSLOT/.test(await replyToTwoHashSlots())) {
    throw new UsageError(`Redis at ${server} is a cluster, which the queue does not support`, { hint });
  }
  // This error is retryable, since a failover may yet make the replica the primary.
  if (/^role:slave/m.test(info)) throw new UnavailableError(`Redis at ${server} is a replica`, { hint });
}
