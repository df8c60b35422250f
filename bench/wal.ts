// Compares the WAL that `plan` estimates with what a real sweep writes, on a throwaway Postgres.
// Usage: npm run bench:wal
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { createContext } from "../src/core/create-context.js";
import { init } from "../src/core/init.js";
import { loadSettings } from "../src/settings/load.js";
import { formatSize } from "../src/settings/units.js";
import { plan } from "../src/sweep/plan.js";
import { archive } from "../src/sweep/sweep.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createThreads, type Shape } from "./synthetic-threads.js";

const CASES: (Shape & { limit?: number })[] = [
  { threads: 400, checkpoints: 5 },
  { threads: 200, checkpoints: 30 },
  { threads: 200, checkpoints: 10, messageBytes: 1000 },
  { threads: 60, checkpoints: 10, messageBytes: 50_000 },
  // Ids are random, so a limit takes threads from all over the tables.
  { threads: 3000, checkpoints: 5, limit: 300 },
];

async function measure(url: string, folder: string, limit: number | undefined): Promise<string[]> {
  const overrides = { databaseUrl: url, store: pathToFileURL(folder).href, afterSweep: { vacuum: false } };
  const context = createContext(loadSettings({ env: { COLDTHREAD_REMOVE: "whole" }, cwd: folder, overrides }));
  const { db } = context;
  const walOf = async (work: () => Promise<unknown>): Promise<number> => {
    const position = async (): Promise<number> =>
      Number((await db.query("select pg_current_wal_insert_lsn() - '0/0' as at"))[0]?.at);
    await db.query("checkpoint");
    const before = await position();
    await work();
    return (await position()) - before;
  };
  try {
    await init(context);
    const { wal, archive: due } = await plan(context, { limit });
    const swept = await walOf(async () => {
      const report = await archive(context, { limit });
      if (report.archived !== due) throw new Error(JSON.stringify(report));
    });
    const vacuumed = await walOf(() => db.query("vacuum checkpoints, checkpoint_blobs, checkpoint_writes"));
    const error = `${(100 * (wal.bytes / swept - 1)).toFixed(0)}%`;
    return [formatSize(wal.bytes), formatSize(wal.bytesIfScattered), formatSize(swept), error, formatSize(vacuumed)];
  } finally {
    await context.close();
  }
}

const line = (cells: unknown[]): void => console.log(cells.map((cell) => String(cell).padStart(11)).join(""));
line(["images", "threads", "steps", "message", "estimate", "scattered", "written", "error", "vacuum"]);
for (const images of ["on", "off"]) {
  const server = await startPostgres({ settings: { full_page_writes: images, autovacuum: "off" } });
  try {
    for (const { limit, ...shape } of CASES) {
      const database = await createThreads(server.url, shape);
      const folder = await mkdtemp(join(tmpdir(), "coldthread-wal-"));
      const cells = await measure(database.url, folder, limit).finally(() => rm(folder, { recursive: true }));
      await database.drop();
      const threads = limit ? `${limit}/${shape.threads}` : shape.threads;
      line([images, threads, shape.checkpoints, formatSize(shape.messageBytes ?? 6), ...cells]);
    }
  } finally {
    await server.destroy();
  }
}
