import { createRequire } from "node:module";
import type * as IORedis from "ioredis";
import { ColdthreadError, UnavailableError, UsageError } from "../errors.js";
import { answered, type Backend, bullmq, CONNECT_TIMEOUT } from "./backend.js";

const { Redis }: typeof IORedis = createRequire(import.meta.url)("ioredis");
const CHECK_URL = "Check COLDTHREAD_QUEUE_URL.";

export function redisBackend(given: string): Backend {
  // The client knows the scheme in lower case only, and would otherwise leave out TLS.
  const url = given.replace(/^\w+/, (scheme) => scheme.toLowerCase());
  const options = { lazyConnect: true, connectTimeout: CONNECT_TIMEOUT, disconnectTimeout: 100 };
  const client = new Redis(url, {
    ...options,
    maxRetriesPerRequest: null,
    retryStrategy: (tries) => Math.min(100 * tries, 2000),
  });
  client.setMaxListeners(0).on("error", () => {});
  const server = `${client.options.host}:${client.options.port}/${client.options.db}`;

  const backend: Backend = {
    kind: "redis",
    server,
    connection: client,
    factory: bullmq.createRedisBackend as Backend["factory"],
    check: () => inspect(new Redis(url, { ...options, retryStrategy: () => null, commandTimeout: CONNECT_TIMEOUT })),
    prepare: async () => void (await answered(backend, backend.check())),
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

async function inspect(probe: IORedis.Redis): Promise<string[]> {
  // The client reports the cause as an event, and after a failed SELECT it even carries on in database 0.
  let cause: Error | undefined;
  probe.on("error", (error) => {
    cause ??= error;
  });
  try {
    await probe.connect();
    const policy = /maxmemory_policy:(\S+)/.exec(await probe.info("memory"))?.[1] ?? "noeviction";
    if (cause) throw cause;
    return policy === "noeviction"
      ? []
      : [`Redis may evict jobs: set its maxmemory-policy to noeviction, not ${policy}.`];
  } catch (error) {
    throw cause ?? error;
  } finally {
    probe.disconnect();
  }
}
