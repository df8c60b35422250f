import { setTimeout as sleep } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { archive, restore } from "../../src/index.js";
import { noise } from "../format/build.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { ARCHIVE_KEY, aroundStore } from "../support/interference.js";
import { mustFire } from "../support/must-fire.js";

const MB = 1e6;
const DIGESTS = "select channel, version, md5(blob) from checkpoint_blobs order by 1, 2";

test("one row of 60 MB reaches a slow store while Postgres is still sending it, and comes back", async () => {
  const { db } = await databaseWith("a");
  await db.query("alter table checkpoint_blobs alter blob set storage external");
  await db.query("insert into checkpoint_blobs values ('a', '', 'video', '1', 'bytes', $1)", [noise(60 * MB)]);
  const before = await db.query(DIGESTS);
  const context = testContext(db);

  // Time runs 30 times as fast: for the streaming transaction's idle timeout, and for a link of 1 MB a second.
  const hurried = mustFire("a streaming transaction");
  const transaction = context.db.transaction.bind(context.db);
  vi.spyOn(context.db, "transaction").mockImplementation((work, options) => {
    const streaming = options?.snapshot && options.idleTimeout;
    if (streaming) hurried.fire();
    return transaction(work, streaming ? { ...options, idleTimeout: options.idleTimeout / 30 } : options);
  });

  const copying: boolean[] = [];
  await aroundStore(context, "upload", ARCHIVE_KEY, (run) => {
    const real = run();
    const write = real.write.bind(real);

    real.write = async (chunk) => {
      if (!copying.includes(false)) {
        const active = await db.admin(`select from pg_stat_activity
          where datname = current_database() and state = 'active' and query like 'copy (%checkpoint_blobs%'`);
        copying.push(active.length > 0);
        // Once Postgres has sent all of it, the store takes 105 s over the parts that it has in hand.
        if (active.length === 0) await sleep(105_000 / 30);
      }
      await sleep((1000 * chunk.length) / (30 * MB));
      return write(chunk);
    };
    return real;
  });
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, failures: [] });
  expect([copying[0], copying.at(-1)]).toEqual([true, false]);
  await restore(context, { threadIds: ["a"] });
  expect(await db.query(DIGESTS)).toEqual(before);
});
