// What the store holds of a user who returns again and again, against one archive of the whole thread.
// Usage: npm run bench:generations -- [returns]
import { archive, list, restore } from "../src/index.js";
import { wrap } from "../test/langgraph/support.js";
import { withCleanup } from "../test/support/cleanup.js";
import { collect, DEFAULT_REMOVAL, testContext } from "../test/support/coldthread.js";
import { openSaver } from "../test/support/conversations.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase } from "../test/support/postgres.js";
import { bytesInStore, chat } from "../test/support/returning.js";
import { dependencyProse } from "./prose.js";
import { printTable, times } from "./rig.js";

const RETURNS = Number(process.argv[2] ?? 30);
const SNAPSHOT_EVERY = { plain: undefined, DeltaChannel: 20 };

const prose = dependencyProse();
const postgres = await startPostgres();

/** One turn at each visit, and one default sweep after it. */
async function measure(wrapped: boolean, snapshotEvery: number | undefined) {
  let at = 0;
  const text = (length: number) => {
    at += length;
    return prose.slice(at - length, at);
  };
  const db = await createDatabase({ clusterUrl: postgres.url });
  const [saver, context] = [await openSaver(db), testContext(db, DEFAULT_REMOVAL)];
  await archive(context);
  const agent = chat(wrapped ? wrap(saver, context) : saver, () => text(2000), snapshotEvery);
  for (let visit = 0; visit <= RETURNS; visit++) {
    await agent.say("returning", text(200));
    const { archived, trimmed } = await archive(context, { olderThan: 0 });
    if (archived !== 1 || trimmed !== Number(!wrapped)) throw new Error(`Sweep ${visit} did not take the thread`);
  }
  const [stored, archives] = [await bytesInStore(context), (await collect(list(context))).length];

  // The whole thread's first archive, in another database with a store of its own.
  const other = await createDatabase({ clusterUrl: postgres.url });
  await openSaver(other);
  await restore(context, { threadIds: ["returning"], toUrl: other.ownerUrl });
  const otherContext = testContext(other);
  await archive(otherContext, { olderThan: 0 });
  const whole = await bytesInStore(otherContext);
  return {
    archives,
    "stored, kB": kilobytes(stored),
    "one archive, kB": kilobytes(whole),
    ratio: times(stored / whole),
  };
}

const kilobytes = (bytes: number) => (bytes / 1000).toFixed(1);

await withCleanup(async () => {
  const rows = [];
  for (const [messages, snapshotEvery] of Object.entries(SNAPSHOT_EVERY)) {
    for (const wrapped of [true, false])
      rows.push({ messages, saver: wrapped ? "wrapped" : "unwrapped", ...(await measure(wrapped, snapshotEvery)) });
  }
  printTable(rows);
}).finally(() => postgres.destroy());
