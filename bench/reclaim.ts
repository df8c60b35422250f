// From a full database to a small one: archives 80% of the support workload and reclaims the room, while a graph runs.
// Usage: npm run bench:reclaim -- [--threads 300] [--agents 1]. It needs pg_repack for the tests' Postgres.
import { parseArgs } from "node:util";
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import { withCleanup } from "../test/support/cleanup.js";
import { liveAgent, p95, sparingLiveThreads } from "./live-agent.js";
import { CLI, measure } from "./measure.js";
import { printTable, startRig, times } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const { values } = parseArgs({
  options: {
    threads: { type: "string", default: String(WORKLOADS.support.threads) },
    agents: { type: "string", default: "1" },
  },
});
const threads = Number(values.threads);
const megabytes = (bytes: number) => (bytes / 1e6).toFixed(1);
const rig = await startRig();

await withCleanup(async () => {
  const db = await rig.databaseWith({ ...WORKLOADS.support, threads });
  const env = sparingLiveThreads(rig.envFor(db));
  const adminEnv = { ...env, DATABASE_URL: db.adminUrl };
  const run = async (args: string[], as = env) => JSON.parse((await measure(CLI, [...args, "--json"], as)).stdout);
  const size = async (): Promise<number> => {
    const sum = "select sum(pg_total_relation_size(name)) as bytes from unnest($1::regclass[]) name";
    return Number((await db.admin(sum, [TABLE_NAMES]))[0].bytes);
  };
  await db.admin("create extension pg_repack");
  await run(["init"]);
  await run(["guard", "on"], adminEnv);
  const full = await size();

  const agents = Array.from({ length: Number(values.agents) }, (_, at) => liveAgent(db, `live-${at}`));
  const beside = async <T>(work: Promise<T>) => {
    const all = await Promise.all(agents.map((agent) => agent.beside(work)));
    return { result: await work, resumes: all.flatMap(({ resumes }) => resumes) };
  };
  const resumes = async (count: number) => (await Promise.all(agents.map((agent) => agent.resumes(count)))).flat();
  await resumes(30);
  const idle = await resumes(100);
  const due = Math.round(0.8 * threads);
  const { archived } = (await beside(run(["archive", "--limit", String(due)]))).result;
  if (archived !== due) throw new Error(`Only ${archived} threads were archived`);
  const swept = await size();
  const { disk } = (await beside(run(["plan", "--summary"]))).result;
  const { result: report, resumes: during } = await beside(run(["reclaim"], adminEnv));
  const reclaimed = await size();
  let users = 0;
  for (const agent of agents) users += await agent.checkConversations();
  await db.admin("vacuum full");
  const compact = await size();

  printTable([
    {
      ...{ "full, MB": megabytes(full), "swept, MB": megabytes(swept), "reclaimed, MB": megabytes(reclaimed) },
      ...{ "VACUUM FULL, MB": megabytes(compact), ratio: times(reclaimed / compact) },
      "plan's estimate, of what came back": times(disk.reclaimableBytes / (report.bytesBefore - report.bytesAfter)),
      "reclaim, s": report.seconds.toFixed(1),
      "turns, none failed": 2 * users,
      "idle P95, ms": p95(idle).toFixed(1),
      "P95 during reclaim, ms": p95(during).toFixed(1),
      "slowest, ms": Math.max(...during).toFixed(0),
    },
  ]);
}).finally(() => rig.stop());
