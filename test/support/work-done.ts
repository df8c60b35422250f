// Counts the work that a command gives Postgres, for tests and benches that compare two sizes.
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { insertion } from "../../bench/synthetic-catalog.js";
import { archive, type Context, expire } from "../../src/index.js";
import { DAY, testContext } from "./coldthread.js";
import { archiveOnly, eraseNow } from "./compliance.js";
import { databaseWith } from "./conversations.js";
import type { TestDatabase } from "./postgres.js";
import { AT_ONCE } from "./requests.js";
import { folderTarget } from "./stores.js";

/** The characters of all the parameters that this process sends to Postgres during `work`. */
export async function parametersSent(work: () => Promise<unknown>): Promise<number> {
  const query = pg.Client.prototype.query;
  let characters = 0;
  pg.Client.prototype.query = function (this: pg.Client, ...args: unknown[]) {
    if (Array.isArray(args[1])) characters += JSON.stringify(args[1]).length;
    return Reflect.apply(query, this, args);
  } as typeof query;
  await work().finally(() => {
    pg.Client.prototype.query = query;
  });
  return characters;
}

/** Adds records of archives that are kept until 2099, and returns the ids of all that there are. */
export async function addKeptArchives(db: TestDatabase, count: number): Promise<string[]> {
  await db.admin(insertion(1, count, count));
  await db.admin("update coldthread.archives set retain_until = '2099-01-01' where retain_until < '2026-06-01'");
  await db.admin("vacuum analyze");
  return (await db.admin("select thread_id from coldthread.threads")).map(({ thread_id }) => thread_id);
}

/** What `expire` reads to destroy two archives, beside `kept` others with a row each still live, and an old erasure. */
export async function readByExpire(kept: number, { byIndex = false } = {}): Promise<{ rows: number; buffers: number }> {
  const { db } = await databaseWith("due-1", "due-2", "erased");
  const store = folderTarget().url;
  const run = async <T>(command: (context: Context) => Promise<T>) => {
    const context = testContext(db, { store, retention: AT_ONCE });
    return command(context).finally(() => context.close());
  };
  await run(async (context) => {
    await archiveOnly(context, "due-1", "due-2");
    await eraseNow(context, "erased");
    await db.admin("update coldthread.tombstones set erased_at = erased_at - interval '2 days'");
    await archive(context, { olderThan: DAY });
  });
  await db.query(
    "insert into checkpoints (thread_id, checkpoint_id, checkpoint) select md5(n::text)::uuid, '1', '{}' from generate_series(1, $1::int) n",
    [kept],
  );
  await addKeptArchives(db, kept);
  // The planner rightly prefers to scan a table as small as a test's.
  if (byIndex) await db.admin(`alter database ${db.name} set enable_seqscan = off`);
  const before = await readSoFar(db);
  const { expired } = await run(expire);
  if (expired !== 2) throw new Error(`${expired} archives expired, not 2`);
  const after = await readSoFar(db);
  return { rows: after.rows - before.rows, buffers: after.buffers - before.buffers };
}

/** A session reports its counts when it ends, and they take a moment to arrive. */
async function readSoFar(db: TestDatabase): Promise<{ rows: number; buffers: number }> {
  const sessions =
    "select from pg_stat_activity where datname = current_database() and application_name = 'coldthread'";
  do await sleep(600);
  while ((await db.admin(sessions)).length > 0);
  const [counts] = await db.admin(
    `select ((select sum(seq_tup_read) from pg_stat_user_tables) + (select sum(idx_tup_read) from pg_stat_user_indexes))::float8 as rows,
       (select sum(heap_blks_read + heap_blks_hit + coalesce(idx_blks_read + idx_blks_hit, 0)) from pg_statio_user_tables)::float8 as buffers`,
  );
  return counts;
}
