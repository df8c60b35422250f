// What an end user feels on returning to an archived thread.
// Usage: npm run bench:users
import { pipeline } from "node:stream/promises";
import { GetObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import pg from "pg";
import copyStreams from "pg-copy-streams";
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import { rehydrating } from "../src/langgraph/index.js";
import { withCleanup } from "../test/support/cleanup.js";
import { CLI, measure, median } from "./measure.js";
import { ARCHIVE_ALL, printTable, startRig, times } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const rig = await startRig();

async function milliseconds(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

async function timeReturns(): Promise<void> {
  const db = await rig.databaseWith({ ...WORKLOADS.support, threads: 100 });
  const env = rig.envFor(db);
  const client = new pg.Client(db.ownerUrl);
  await client.connect();
  const ids = (await db.query("select distinct thread_id from checkpoints")).map((row) => row.thread_id);
  const files = new Map<string, Buffer[]>();
  for (const id of ids) {
    for (const table of TABLE_NAMES) {
      const select = `copy (select * from ${table} where thread_id = '${id}') to stdout (format binary)`;
      files.set(table + id, [Buffer.concat(await client.query(copyStreams.to(select)).toArray())]);
    }
  }
  await measure(CLI, ARCHIVE_ALL, env);
  const keys = new Map(
    (await db.admin("select thread_id, key from coldthread.archives")).map((row) => [row.thread_id, row.key]),
  );
  Object.assign(process.env, env);
  const s3 = new S3Client({ forcePathStyle: true });
  const prefix = new URL(env.COLDTHREAD_STORE).pathname.slice(1);
  async function bare(id: string): Promise<void> {
    const { Body } = await s3.send(new GetObjectCommand({ Bucket: rig.bucket, Key: `${prefix}/${keys.get(id)}` }));
    await Body.transformToByteArray();
    await client.query("begin");
    for (const table of TABLE_NAMES) {
      await pipeline(files.get(table + id), client.query(copyStreams.from(`copy ${table} from stdin (format binary)`)));
    }
    await client.query("commit");
  }
  const saver = rehydrating(PostgresSaver.fromConnString(db.ownerUrl));
  const read = async (thread_id: string) => {
    if (!(await saver.getTuple({ configurable: { thread_id } }))) throw new Error("A thread came back empty");
  };
  const [floor, wrapped, again] = [[], [], []];
  while (ids.length > 0) {
    const [one, other] = ids.splice(0, 2);
    floor.push(await milliseconds(() => bare(one)));
    wrapped.push(await milliseconds(() => read(other)));
    again.push(await milliseconds(() => read(other)));
  }
  await Promise.all([saver.end(), client.end()]);
  printTable([
    {
      "bare GET and COPY, ms": median(floor).toFixed(1),
      "first read, ms": median(wrapped).toFixed(1),
      ratio: times(median(wrapped) / median(floor)),
      "the process's very first, ms": wrapped[0].toFixed(0),
      "a later read, ms": median(again).toFixed(1),
    },
  ]);
}

console.log(`Node ${process.versions.node}\n`);
await withCleanup(timeReturns);
await rig.stop();
