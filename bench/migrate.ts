// Upgrades a generated catalog of the first release, while that release's wrappers read it and restore threads.
// Usage: npm run bench:migrate [-- ARCHIVES]     1,000,000 by default, with as many journal entries.
import { setTimeout as sleep } from "node:timers/promises";
import { migrate, migrationsAfter } from "../src/catalog/migrate.js";
import { Database } from "../src/db/database.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { printTable } from "./rig.js";
import { archiveRows } from "./synthetic-catalog.js";

const ARCHIVES = Number(process.argv[2] ?? 1_000_000);
const FIRST_RELEASE = 4;
/** The default of `limits.lockTimeout`, after which a restore gives up. */
const TARGET_MS = 2000;

const COLUMNS = `schema_name, thread_id, generation, needs_parent, kind, format_version, key, stored_bytes, sha256,
  content_digest, source_bytes, row_counts, state, head_checkpoint_id, first_activity, last_activity, archived_at,
  retain_until, metadata`;
const THREAD = "md5('1')::uuid::text";
const CALLS = {
  "a chat's check": "call coldthread.check_thread('public', 'new', '')",
  "a restore's writes": `update coldthread.threads set epoch = epoch + 1 where (schema_name, thread_id) = ('public', ${THREAD});
    insert into coldthread.journal (actor, action, details) values ('bench', 'restore', '{}')`,
  "a change to an archive": `update coldthread.archives set checked_at = now() where (schema_name, thread_id) = ('public', ${THREAD})`,
};

const server = await startPostgres({ settings: { max_wal_size: "4GB" } });
const db = new Database({ databaseUrl: server.url }, { lockTimeout: 0, statementTimeout: 0 });
try {
  await db.query(`create schema coldthread; ${migrationsAfter(0)
    .slice(0, 1 + FIRST_RELEASE)
    .join("\n")}
    insert into coldthread.archives (${COLUMNS}) select ${COLUMNS} from (${archiveRows(1, ARCHIVES, ARCHIVES)}) generated;
    insert into coldthread.threads select schema_name, thread_id, 'archived', 1 from coldthread.archives;
    insert into coldthread.journal (actor, action, thread_digest, details)
      select 'bench', 'archive', sha256, jsonb_build_object('key', key, 'sha256', sha256, 'rows', row_counts) from coldthread.archives`);
  await db.query("vacuum analyze");

  let done = false;
  const longestWaits = Object.entries(CALLS).map(async ([name, statement]) => {
    let longest = 0;
    while (!done) {
      const start = performance.now();
      await db.query(statement);
      longest = Math.max(longest, performance.now() - start);
      await sleep(20);
    }
    if (longest > TARGET_MS) process.exitCode = 1;
    return { call: name, "longest, ms": Math.round(longest) };
  });
  const start = performance.now();
  await migrate(db).finally(() => {
    done = true;
  });
  console.log(
    `${ARCHIVES.toLocaleString("en-US")} archives took ${((performance.now() - start) / 1000).toFixed(1)} s.`,
  );
  printTable(await Promise.all(longestWaits));
} finally {
  await db.close();
  await server.destroy();
}
