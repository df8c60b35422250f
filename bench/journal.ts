// Time and peak memory of each command that goes through the whole journal.
// Usage: npm run bench:journal -- [entries]
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { withCleanup } from "../test/support/cleanup.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase } from "../test/support/postgres.js";
import { folderTarget } from "../test/support/stores.js";
import { CLI, measure } from "./measure.js";

const entries = Number(process.argv[2] ?? 1_000_000);
const postgres = await startPostgres();

await withCleanup(async () => {
  const db = await createDatabase({ clusterUrl: postgres.url });
  const empty = await createDatabase({ clusterUrl: postgres.url });
  const store = folderTarget();
  const run = async (label: string, args: string[], url = db.url): Promise<void> => {
    const { seconds, megabytes } = await measure(CLI, args, {
      COLDTHREAD_DATABASE_URL: url,
      COLDTHREAD_REMOVE: "whole",
      COLDTHREAD_STORE: store.url,
    });
    console.log(`${label.padEnd(32)}${seconds.toFixed(1).padStart(7)} s${megabytes.toFixed(0).padStart(6)} MB`);
  };
  const saver = PostgresSaver.fromConnString(db.ownerUrl);
  await saver.setup().finally(() => saver.end());
  await run("init", ["init"]);
  await db.admin(
    `insert into coldthread.journal (actor, action, thread_digest, details)
      select 'worker', 'archive', digest, jsonb_build_object('generation', 1, 'sha256', digest, 'reused', false,
        'key', 'threads/00/' || digest || '/000001-0123456789abcdef.tar.zst',
        'rows', '{"checkpoints": 12, "checkpoint_blobs": 20, "checkpoint_writes": 30}'::jsonb)
      from generate_series(1, $1::int) n, encode(sha256(int4send(n)), 'hex') digest`,
    [entries],
  );
  console.log(`${entries.toLocaleString("en-US")} entries`);
  await run("a sweep, which seals and copies", ["archive"]);
  await run("journal verify", ["journal", "verify"]);
  await run("report --csv", ["report", "--csv", "/dev/null"]);
  await run("rebuild, in an empty database", ["rebuild"], empty.url);
}).finally(() => postgres.destroy());
