// What end users feel: a graph's resume time during a scheduled sweep, and a return to an archived thread.
// Usage: npm run bench:users -- [sweep] [return]
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { GetObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import pg from "pg";
import copyStreams from "pg-copy-streams";
import { TABLE_NAMES } from "../src/checkpoints/tables.js";
import { rehydrating } from "../src/langgraph/index.js";
import { withCleanup } from "../test/support/cleanup.js";
import { supportAgent } from "../test/support/conversations.js";
import { temporaryFolder } from "../test/support/stores.js";
import { CLI, measure, median } from "./measure.js";
import { ARCHIVE_ALL, printTable, startRig, times, withWorker } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const rig = await startRig();
const p95 = (all: number[]) => all.toSorted((a, b) => a - b)[Math.ceil(0.95 * all.length) - 1];

async function milliseconds(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

const CASES = {
  async sweep() {
    const db = await rig.databaseWith({ ...WORKLOADS.support, threads: 1500 });
    const saver = PostgresSaver.fromConnString(db.ownerUrl);
    const agent = supportAgent(saver);
    let count = 0;
    /** A new user every 50 ms or so, whose approval is then answered. Only the answer is timed. */
    async function resumes(until: (sofar: number[]) => boolean): Promise<number[]> {
      const all: number[] = [];
      while (!until(all)) {
        const id = `live-${count++}`;
        await agent.say(id, "a refund, please");
        all.push(await milliseconds(() => agent.answer(id, "yes")));
        await sleep(30);
      }
      return all;
    }
    const COLDTHREAD_CONFIG = join(temporaryFolder(), "coldthread.yaml");
    const cron = `0 ${(new Date().getUTCHours() + 12) % 24} * * *`;
    const policy = { finished: "0s", rules: [{ match: { prefix: "live-" }, finished: "14d" }] };
    writeFileSync(COLDTHREAD_CONFIG, JSON.stringify({ schedule: { cron }, policy }));
    await resumes((all) => all.length === 200);
    const idle = await resumes((all) => all.length === 400);
    const env = { ...rig.envFor(db), COLDTHREAD_CONFIG };
    await withWorker(env, async () => {});
    // A missed night is made up as soon as a worker is back.
    await db.admin(
      "update coldthread.schedules set settled_through = now() - interval '2 days' where name like 'sweep%'",
    );
    const during = await withWorker(env, async (logged) => {
      let done = false;
      const finished = logged("Sweep finished").finally(() => (done = true));
      return (await Promise.all([resumes(() => done), finished]))[0];
    });
    await saver.end();
    const [{ totals }] = await db.admin("select totals from coldthread.runs");
    const row = (resume: string, all: number[]) => ({
      resume,
      samples: all.length,
      "median, ms": median(all).toFixed(1),
      "P95, ms": p95(all).toFixed(1),
    });
    printTable([
      row("idle", idle),
      row(`during a sweep of ${totals.archived} threads in ${totals.seconds.toFixed(0)} s`, during),
    ]);
    console.log(`P95 ratio: ${times(p95(during) / p95(idle))}\n`);
  },

  async return() {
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
        await pipeline(
          files.get(table + id),
          client.query(copyStreams.from(`copy ${table} from stdin (format binary)`)),
        );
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
  },
};

console.log(`Node ${process.versions.node}\n`);
for (const name of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(CASES)) await withCleanup(CASES[name]);
await rig.stop();
