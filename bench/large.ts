// Peak memory for a 1 GB thread, a round trip of the largest blob, and the replay of a 150-turn thread.
// Usage: npm run bench:large -- [thread] [blob] [replay]
import { deepStrictEqual } from "node:assert";
import { randomBytes } from "node:crypto";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import type { TestDatabase } from "../test/support/postgres.js";
import { CLI, measure } from "./measure.js";
import { startRig } from "./rig.js";
import { WORKLOADS, writeWorkload } from "./workloads.js";

/** A row must fit in one gigabyte of the server's memory, with its key and the tuple's header. */
const LARGEST_BLOB = 2 ** 30 - 1024;
const DIGESTS = "select thread_id, channel, version, length(blob), md5(blob) from checkpoint_blobs order by 1, 2, 3";

const rig = await startRig();

async function withTables(db: TestDatabase): Promise<void> {
  const saver = PostgresSaver.fromConnString(db.ownerUrl);
  await saver.setup().finally(() => saver.end());
  await db.query("alter table checkpoint_blobs alter blob set storage external");
}

const CASES = {
  /** Random bytes, so that the upload is as large as the rows. */
  async thread(db: TestDatabase) {
    await withTables(db);
    for (let version = 0; version < 1000; version++) {
      await db.query("insert into checkpoint_blobs values ('large', '', 'file', $1, 'bytes', $2)", [
        version,
        randomBytes(1e6),
      ]);
    }
  },
  async blob(db: TestDatabase) {
    await withTables(db);
    // Each copy of the random block lies beyond zstd's window from the last, so none compresses.
    await db.query(
      "insert into checkpoint_blobs select 'large', '', 'file', '1', 'bytes', string_agg($1::bytea, '') from generate_series(1, 64)",
      [randomBytes(LARGEST_BLOB / 64)],
    );
  },
  replay: (db: TestDatabase) => writeWorkload(db, { ...WORKLOADS.long, threads: 1 }, rig.prose),
};

console.log(`Node ${process.versions.node}\n\n| case | command | seconds | peak, MB |\n|---|---|--:|--:|`);
for (const name of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(CASES)) {
  const db = await rig.emptyDatabase();
  await CASES[name](db);
  const before = await db.query(DIGESTS);
  const env = rig.envFor(db);
  const replay = name === "replay" ? [["replay", before[0].thread_id, "--json"]] : [];
  for (const args of [
    ["archive", "--older-than", "0s", "--include", "all"],
    ...replay,
    ["verify"],
    ["restore", "--all"],
  ]) {
    const { seconds, megabytes } = await measure(CLI, args, env);
    if (args[0] === "archive") deepStrictEqual(await db.query(DIGESTS), []);
    console.log(`| ${name} | ${args[0]} | ${seconds.toFixed(1)} | ${megabytes.toFixed(0)} |`);
  }
  deepStrictEqual(await db.query(DIGESTS), before);
  await db.drop();
}
await rig.stop();
