// What end users feel: a graph's resume time during a scheduled sweep, and a return to an archived thread.
// Usage: npm run bench:users -- [--rounds 3] [sweep] [return]
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { GetObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import pg from "pg";
import copyStreams from "pg-copy-streams";
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import { rehydrating } from "../src/langgraph/index.js";
import { withCleanup } from "../test/support/cleanup.js";
import { supportAgent } from "../test/support/conversations.js";
import type { TestDatabase } from "../test/support/postgres.js";
import { temporaryFolder } from "../test/support/stores.js";
import { CLI, measure, median } from "./measure.js";
import { ARCHIVE_ALL, printTable, startRig, times, withWorker } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { rounds: { type: "string", default: "3" } },
});
const rig = await startRig();
const p95 = (all: number[]) => all.toSorted((a, b) => a - b)[Math.ceil(0.95 * all.length) - 1];

async function milliseconds(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** A graph's resume times while nothing else runs, half before and half after, and during a scheduled sweep. */
async function resumesAround(db: TestDatabase, baseEnv: Record<string, string>, pace: string | undefined) {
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
  const env = { ...baseEnv, COLDTHREAD_CONFIG: join(temporaryFolder(), "coldthread.yaml") };
  const cron = `0 ${(new Date().getUTCHours() + 12) % 24} * * *`;
  const policy = { finished: "0s", rules: [{ match: { prefix: "live-" }, finished: "14d" }] };
  writeFileSync(env.COLDTHREAD_CONFIG, JSON.stringify({ schedule: { cron, pace }, policy }));
  await withWorker(env, () => resumes((all) => all.length === 100));
  // A missed night is made up as soon as a worker is back.
  await db.admin(
    "update coldthread.schedules set settled_through = now() - interval '2 days' where name like 'sweep%'",
  );
  const before = await resumes((all) => all.length === 300);
  const during = await withWorker(env, async (logged) => {
    let done = false;
    const finished = logged("Sweep finished").finally(() => (done = true));
    return (await Promise.all([resumes(() => done), finished]))[0];
  });
  const idle = [...before, ...(await resumes((all) => all.length === 300))];
  await saver.end();
  const [{ totals }] = await db.admin("select totals from coldthread.jobs where run is not null");
  if (totals.archived === 0) throw new Error("The sweep archived nothing");
  return { seconds: totals.seconds, idle: p95(idle), during: p95(during), ratio: p95(during) / p95(idle) };
}

const CASES = {
  async sweep() {
    const rows = [];
    for (const [workload, pace] of [["support"], ["chat"], ["support", "full"]]) {
      const source = await rig.databaseWith(WORKLOADS[workload]);
      const rounds: Awaited<ReturnType<typeof resumesAround>>[] = [];
      while (rounds.length < Number(values.rounds)) {
        rounds.push(await rig.onCopy(source, (db, env) => resumesAround(db, env, pace)));
      }
      await source.drop();
      const middle = (figure: string) => median(rounds.map((round) => round[figure]));
      rows.push({
        "scheduled sweep": `${workload}, ${pace ?? "default"} pace`,
        "takes, s": middle("seconds").toFixed(0),
        "idle P95, ms": middle("idle").toFixed(1),
        "P95 during it, ms": middle("during").toFixed(1),
        ratio: times(middle("ratio")),
        "each round": rounds.map(({ ratio }) => times(ratio)).join(" "),
      });
    }
    printTable(rows);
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
for (const name of positionals.length > 0 ? positionals : Object.keys(CASES)) await withCleanup(CASES[name]);
await rig.stop();
