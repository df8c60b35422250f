// Times the whole of `coldthread plan --all --json` on a throwaway Postgres.
// Usage: npm run bench:plan [-- --small]     --small leaves out the million.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createThreads } from "./synthetic-threads.js";

const MAIN = fileURLToPath(new URL("../dist/src/cli/main.js", import.meta.url));
const REPORT_MEMORY =
  "data:text/javascript,process.on('exit',()=>console.error('peak',process.resourceUsage().maxRSS))";
const SIZES = process.argv.includes("--small") ? [100_000] : [100_000, 1_000_000];
const TARGET = { seconds: 30, ratio: 12, memoryRatio: 1.5 };

async function timePlan(url: string, threads: number): Promise<{ seconds: number; megabytes: number }> {
  const start = performance.now();
  const child = spawn(process.execPath, ["--import", REPORT_MEMORY, MAIN, "plan", "--all", "--json"], {
    env: { COLDTHREAD_DATABASE_URL: url },
    stdio: ["ignore", "ignore", "pipe"],
  });
  const [stderr, [code]] = await Promise.all([text(child.stderr), once(child, "close")]);
  const seconds = (performance.now() - start) / 1000;
  // Every thread is due, which is the slow case: each is measured as well as judged.
  const count = threads.toLocaleString("en-US");
  if (code !== 0 || !stderr.includes(`archive ${count} of ${count} threads`)) throw new Error(stderr);
  return { seconds, megabytes: (Number(/peak (\d+)/.exec(stderr)?.[1]) * 1024) / 1e6 };
}

const server = await startPostgres({ settings: { autovacuum: "off", max_wal_size: "4GB" } });
try {
  console.log(`Node ${process.version}\ncheckpoints  per thread  seconds  ratio  peak MB`);
  for (const perThread of [5, 30]) {
    let first: { seconds: number; megabytes: number } | undefined;
    for (const checkpoints of SIZES) {
      const threads = Math.ceil(checkpoints / perThread);
      const database = await createThreads(server.url, { threads, checkpoints: perThread });
      const { seconds, megabytes } = await timePlan(database.url, threads);
      await database.drop();
      first ??= { seconds, megabytes };
      const ratio = seconds / first.seconds;
      const met =
        seconds < TARGET.seconds && ratio <= TARGET.ratio && megabytes / first.megabytes <= TARGET.memoryRatio;
      if (!met) process.exitCode = 1;
      const cells = [
        checkpoints.toLocaleString("en-US"),
        perThread,
        seconds.toFixed(1),
        ratio.toFixed(1),
        megabytes.toFixed(0),
      ];
      const widths = [11, 12, 9, 7, 9];
      console.log(cells.map((cell, at) => String(cell).padStart(widths[at] ?? 0)).join("") + (met ? "" : "  MISSED"));
    }
  }
} finally {
  await server.destroy();
}
