// What the guard adds to a row and to a saver's write, and what the JavaScript wrapper adds to a call.
// Usage: npm run bench:guard -- [calls in a round] [rounds]
import { randomUUID } from "node:crypto";
import { emptyCheckpoint } from "@langchain/langgraph-checkpoint";
import { init } from "../src/core/init.js";
import { setGuard } from "../src/maintenance/guard.js";
import { wrap } from "../test/langgraph/support.js";
import { withCleanup } from "../test/support/cleanup.js";
import { testContext } from "../test/support/coldthread.js";
import { openSaver } from "../test/support/conversations.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase } from "../test/support/postgres.js";
import { median } from "./measure.js";

const [calls = 200, rounds = 9] = process.argv.slice(2).map(Number);
const ARCHIVED_THREADS = 100_000;
const ROWS_IN_BULK = 2000;
const VALUES = { messages: "x".repeat(2000), notes: "y".repeat(200) };

async function microseconds(call: () => Promise<unknown>, times = calls): Promise<number> {
  const samples: number[] = [];
  for (let i = 0; i < times; i++) {
    const start = performance.now();
    await call();
    samples.push(1000 * (performance.now() - start));
  }
  return median(samples);
}

const postgres = await startPostgres();
await withCleanup(async () => {
  const db = await createDatabase({ clusterUrl: postgres.url });
  const saver = await openSaver(db);
  const context = testContext({ url: db.ownerUrl });
  const wrapped = wrap(saver, context);
  await init(context);
  await db.query(`insert into coldthread.threads (schema_name, thread_id, status)
    select 'public', md5(n::text), 'archived' from generate_series(1, ${ARCHIVED_THREADS}) n; analyze`);

  const config = { configurable: { thread_id: "live", checkpoint_id: emptyCheckpoint().id } };
  const put = (through: typeof saver | typeof wrapped) => () => {
    const checkpoint = { ...emptyCheckpoint(), channel_values: VALUES };
    const versions = { messages: randomUUID(), notes: randomUUID() };
    return through.put(config, checkpoint, { source: "loop", step: 1, parents: {} }, versions);
  };
  const get = (through: typeof saver | typeof wrapped) => () =>
    through.getTuple({ configurable: { thread_id: "live" } });
  const bulk = () =>
    context.db.query(`insert into checkpoint_writes (thread_id, checkpoint_id, task_id, idx, channel, blob)
      select 'bulk', '${randomUUID()}', 't', n, 'notes', '' from generate_series(1, ${ROWS_IN_BULK}) n`);

  const cases: Record<string, (added: boolean) => Promise<number>> = {
    async "guard: one row, inside the server"(added) {
      await setGuard(context, added ? "on" : "off");
      return (await microseconds(bulk, 3)) / ROWS_IN_BULK;
    },
    async "guard: `put` of a checkpoint and two blobs"(added) {
      await setGuard(context, added ? "on" : "off");
      return microseconds(put(saver));
    },
    "JavaScript wrapper: the same `put`": (added) => microseconds(put(added ? wrapped : saver)),
    "JavaScript wrapper: `getTuple`": (added) => microseconds(get(added ? wrapped : saver)),
  };

  const [{ server_version }] = await db.query("show server_version");
  console.log(`Node ${process.versions.node}, Postgres ${server_version}, ${rounds} rounds of ${calls} calls\n`);
  console.log("| case | without, µs | with, µs | added, µs |\n|---|--:|--:|--:|");
  for (const [name, time] of Object.entries(cases)) {
    const pairs: number[][] = [];
    // In turns, so that a change in the machine's load falls on both.
    for (let round = 0; round < rounds; round++) pairs.push([await time(false), await time(true)]);
    await setGuard(context, "off");
    const columns = [0, 1].map((side) => median(pairs.map((pair) => pair[side])));
    columns.push(median(pairs.map(([without, added]) => added - without)));
    console.log(`| ${name} | ${columns.map((value) => value.toFixed(0)).join(" | ")} |`);
  }
}).finally(() => postgres.destroy());
