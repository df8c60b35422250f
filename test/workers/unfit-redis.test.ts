import { describe, expect, test } from "vitest";
import { doctor } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { checkQueue, freePort, LOOPBACK } from "../support/internals.js";
import { startRedis, withRedis } from "../support/launch/redis.js";
import { createDatabase } from "../support/postgres.js";
import { hasServer } from "../support/servers.js";

async function redisWith(...args: string[]) {
  const server = await startRedis({ args });
  onCleanup(() => server.destroy());
  return server.url;
}

describe.skipIf(!hasServer("redis"))("a Redis that cannot hold the queue", () => {
  test("a cluster is refused by name, by doctor and by a worker", async () => {
    const queueUrl = await redisWith("--cluster-enabled", "yes", "--cluster-port", `${await freePort()}`);
    await withRedis(queueUrl, (redis) => redis.call("cluster", "addslotsrange", 0, 16_383));
    const context = testContext(await createDatabase(), { queueUrl });
    const found = (await doctor(context.settings)).checks.find(({ name }) => name === "queue");
    expect(found).toMatchObject({ status: "failure", message: expect.stringMatching(/is a cluster/) });
    const worker = await runCli(["worker"], { ...envOf(context), COLDTHREAD_QUEUE_URL: queueUrl });
    expect([worker.code, worker.stderr]).toEqual([2, expect.stringMatching(/is a cluster.*keep jobs in Postgres/)]);
    await expect(checkQueue({ queueUrl: `${queueUrl}/3` })).rejects.toThrow(/is a cluster/);
  });

  test("a replica is waited for, until it is promoted", async () => {
    const primary = new URL(await redisWith());
    const queueUrl = await redisWith("--replicaof", LOOPBACK, primary.port);
    const waiting = { retryable: true, message: expect.stringMatching(/is a replica/) };
    await expect(checkQueue({ queueUrl })).rejects.toMatchObject(waiting);
    await withRedis(queueUrl, (redis) => redis.call("replicaof", "no", "one"));
    expect(await checkQueue({ queueUrl })).toMatchObject({ warnings: [] });
  });
});
