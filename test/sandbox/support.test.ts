import { ListObjectsV2Command, PutObjectCommand } from "@aws-sdk/client-s3";
import { describe, expect, onTestFinished, test } from "vitest";
import { withCleanup } from "../support/cleanup.js";
import { withClient } from "../support/cluster.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { withRedis } from "../support/launch/redis.js";
import { s3Client } from "../support/launch/s3.js";
import { createDatabase, dumpRows, throughPgbouncer } from "../support/postgres.js";
import { redisTarget } from "../support/redis.js";
import { requireServer } from "../support/servers.js";
import { hasServer, s3Target } from "../support/stores.js";

const query = (url: string, text: string) => withClient(url, async (client) => (await client.query(text)).rows);

describe("a test database", () => {
  test("lets coldthread's role use the owner's tables, but not alter them", async () => {
    const db = await createDatabase();
    await db.query("CREATE SCHEMA later; CREATE TABLE later.t (n int)");
    await query(db.url, "CREATE SCHEMA mine; INSERT INTO later.t VALUES (1), (2); DELETE FROM later.t WHERE n = 1");
    expect(await db.query("SELECT n FROM later.t")).toEqual([{ n: 2 }]);
    await expect(query(db.url, "ALTER TABLE later.t ADD m int")).rejects.toThrow("must be owner");
    onTestFinished(async () => void (await db.query("SELECT 'still there for the hooks of the test'")));
  });

  test("refuses a wrong password", async () => {
    const wrong = Object.assign(new URL((await createDatabase()).url), { password: "wrong" }).href;
    await expect(query(wrong, "SELECT")).rejects.toThrow("password authentication failed");
  });

  test("is dropped when its scope ends", async () => {
    const db = await withCleanup(() => createDatabase());
    await expect(db.query("SELECT")).rejects.toThrow("does not exist");
  });

  test.skipIf(!hasServer("pgbouncer"))("can be reached through pgbouncer", async () => {
    const db = await createDatabase();
    expect(await query(throughPgbouncer(db.url), "SELECT current_database() AS name")).toEqual([{ name: db.name }]);
  });
});

test.each(CORPUS_NAMES)("the corpus %s loads with every expected row", async (name) => {
  const [db] = await Promise.all([loadCorpus(name), loadCorpus(name)]);
  const threads = expectedThreads(name);
  for (const schema of new Set(threads.map((thread) => thread.schema))) {
    const dump = await dumpRows(db, schema);
    for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"] as const) {
      const rows = threads.reduce((sum, thread) => sum + (thread.schema === schema ? thread.rows[table] : 0), 0);
      expect(dump[table]).toHaveLength(rows);
    }
  }
  for (const { schema, thread_id, rows } of threads.slice(0, 1)) {
    expect((await dumpRows(db, schema, thread_id)).checkpoints).toHaveLength(rows.checkpoints);
  }
});

for (const server of ["seaweedfs", "minio"] as const) {
  test.skipIf(!hasServer(server))(`${server} stores objects and refuses a wrong key`, async () => {
    const { client, bucket, prefix } = s3Target(server);
    const list = new ListObjectsV2Command({ Bucket: bucket, Prefix: prefix });
    await client.send(new PutObjectCommand({ Bucket: bucket, Key: `${prefix}/a`, Body: "a" }));
    expect((await client.send(list)).Contents).toHaveLength(1);
    const stranger = s3Client({ ...requireServer(server), secretAccessKey: "wrong" });
    await expect(stranger.send(list)).rejects.toMatchObject({ name: "SignatureDoesNotMatch" });
  });
}

test.skipIf(!hasServer("redis"))("Redis targets do not see each other's keys", async () => {
  const [first, second] = await Promise.all([redisTarget(), redisTarget()]);
  await withRedis(first.url, (redis) => redis.set("key", "value"));
  expect(await withRedis(first.url, (redis) => redis.get("key"))).toBe("value");
  expect(await withRedis(second.url, (redis) => redis.get("key"))).toBeNull();
});
