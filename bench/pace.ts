// A gentle sweep against one at full pace: beside a working agent, and when the database comes under strain.
// Usage: npm run bench:pace -- [--rounds 3] [--threads 300] [--workload support] [working] [strained]
import { spawn } from "node:child_process";
import { once } from "node:events";
import { availableParallelism } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import pg from "pg";
import type { Pace } from "../src/settings/settings.js";
import { onCleanup, withCleanup } from "../test/support/cleanup.js";
import type { TestDatabase } from "../test/support/postgres.js";
import { liveAgent, p95, sparingLiveThreads } from "./live-agent.js";
import { CLI, measure, median } from "./measure.js";
import { printTable, startRig, times } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

/** Sessions for each core that keep the server's processors busy. */
const BUSY_SESSIONS_PER_CORE = 12;
/** Seconds under strain: for the sweep to notice, and then measured. */
const [NOTICE, STRAINED] = [5, 20];

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "3" },
    threads: { type: "string" },
    workload: { type: "string", default: "support" },
  },
});
const workload = { ...WORKLOADS[values.workload], ...(values.threads && { threads: Number(values.threads) }) };
const rig = await startRig();

type Measurement<T> = (db: TestDatabase, env: Record<string, string>, pace: Pace) => Promise<T>;

function onCopy<T>(source: TestDatabase, pace: Pace, work: Measurement<T>): Promise<T> {
  return rig.onCopy(source, (db, env) => withCleanup(() => work(db, sparingLiveThreads(env), pace)));
}

async function besideAgent(db: TestDatabase, env: Record<string, string>, pace: Pace) {
  const agent = liveAgent(db);
  await agent.resumes(20);
  const before = await agent.resumes(60);
  const { result, resumes } = await agent.beside(measure(CLI, ["archive", "--pace", pace, "--json"], env));
  const idle = p95([...before, ...(await agent.resumes(60))]);
  const { archived, seconds } = JSON.parse(result.stdout);
  if (archived !== workload.threads) throw new Error(`Only ${archived} threads were archived`);
  return { perSecond: archived / seconds, idle, during: p95(resumes) };
}

/** Other clients' heavy queries, until the returned function is called. */
function strain(db: TestDatabase): () => Promise<unknown> {
  const sessions = BUSY_SESSIONS_PER_CORE * availableParallelism();
  const pool = new pg.Pool({ connectionString: db.ownerUrl, max: sessions });
  let ending = false;
  const loops = Array.from({ length: sessions }, async () => {
    while (!ending) await pool.query("select count(md5(n::text)) from generate_series(1, 20000) n");
  });
  return () => {
    ending = true;
    return Promise.all(loops).then(() => pool.end());
  };
}

async function underStrain(db: TestDatabase, env: Record<string, string>, pace: Pace) {
  await measure(CLI, ["init"], env);
  const archived = async () => Number((await db.admin("select count(*) from coldthread.threads"))[0].count);
  const untilMoreThan = async (count: number): Promise<void> => {
    while ((await archived()) <= count) {
      if (sweep.exitCode !== null) throw new Error("The sweep ended too soon. Give it more --threads.");
      await sleep(100);
    }
  };
  const agent = liveAgent(db);
  await agent.resumes(20);
  const sweep = spawn(process.execPath, [CLI, "archive", "--pace", pace], { env, stdio: "ignore" });
  const exited = once(sweep, "exit");
  onCleanup(() => (sweep.kill("SIGKILL") ? exited : undefined));
  await agent.beside(untilMoreThan(workload.threads / 5));

  const relieve = strain(db);
  await agent.beside(sleep(1000 * NOTICE));
  const before = await archived();
  const { resumes } = await agent.beside(sleep(1000 * STRAINED));
  const after = await archived();
  await relieve();
  const relieved = performance.now();
  await agent.beside(untilMoreThan(after + workload.threads / 10));
  return { threads: after - before, during: p95(resumes), recovery: (performance.now() - relieved) / 1000 };
}

const CASES = {
  async working(source: TestDatabase) {
    const rounds = [];
    while (rounds.length < Number(values.rounds)) {
      rounds.push({
        full: await onCopy(source, "full", besideAgent),
        gentle: await onCopy(source, "gentle", besideAgent),
      });
    }
    const row = (pace: Pace) => {
      const shares = rounds.map((round) => round[pace].perSecond / round.full.perSecond);
      const ratios = rounds.map((round) => round[pace].during / round[pace].idle);
      const middle = (figure: string) => median(rounds.map((round) => round[pace][figure]));
      return {
        pace,
        "threads an hour": Math.round(3600 * middle("perSecond")),
        "of full pace": `${times(median(shares))} (${shares.map(times).join(" ")})`,
        "idle P95, ms": middle("idle").toFixed(1),
        "P95 during it, ms": middle("during").toFixed(1),
        ratio: `${times(median(ratios))} (${ratios.map(times).join(" ")})`,
      };
    };
    printTable([row("full"), row("gentle")]);
  },

  async strained(source: TestDatabase) {
    const [full, gentle] = [await onCopy(source, "full", underStrain), await onCopy(source, "gentle", underStrain)];
    printTable(
      Object.entries({ full, gentle }).map(([pace, { threads, during, recovery }]) => ({
        pace,
        [`threads in ${STRAINED} s of strain`]: threads,
        "of full pace": times(threads / full.threads),
        "P95 under strain, ms": during.toFixed(0),
        "another tenth of the threads afterwards, s": recovery.toFixed(1),
      })),
    );
  },
};

console.log(`Node ${process.versions.node}\n`);
await withCleanup(async () => {
  const source = await rig.databaseWith(workload);
  for (const name of positionals.length > 0 ? positionals : Object.keys(CASES)) await CASES[name](source);
}).finally(() => rig.stop());
