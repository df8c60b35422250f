import { expect, test } from "vitest";
import { toProblem } from "../../src/base/errors.js";
import { consume } from "../../src/queue/consume.js";
import { JobQueue, openBackend } from "../../src/queue/job-queue.js";
import { onCleanup } from "../support/cleanup.js";
import { withRedis } from "../support/launch/redis.js";
import { redisTarget } from "../support/redis.js";
import { hasServer } from "../support/servers.js";
import { until } from "./support.js";

test.skipIf(!hasServer("redis"))("a worker that has lost a job says so, and does not blame Redis", async () => {
  const { url } = await redisTarget();
  const backend = await openBackend({ queueUrl: url, databaseUrl: undefined });
  onCleanup(() => backend.close());
  const lane = new JobQueue(backend, "lost");
  onCleanup(() => lane.close());
  const messages: string[] = [];
  const consumer = consume(
    lane,
    async () => {
      await withRedis(url, (redis) => redis.flushdb());
      await until(() => messages.length > 0);
      return { result: null };
    },
    { concurrency: 1, lockDuration: 400, mostCrashes: 1, onError: (error) => messages.push(toProblem(error).message) },
  );
  onCleanup(() => consumer.close());
  await lane.add("job", { order: {} });
  await until(() => messages.length > 1);
  expect([...new Set(messages)]).toEqual([expect.stringContaining("A job is no longer this worker's")]);
});
