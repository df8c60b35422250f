// What a one-turn thread leaves in the catalog, by table and index, and the WAL that `verify` then writes.
// Usage: npm run bench:catalog [-- THREADS]     5,000 by default.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { createContext } from "../src/core/create-context.js";
import { init } from "../src/core/init.js";
import { verify } from "../src/maintenance/verify.js";
import { loadSettings } from "../src/settings/load.js";
import { archive } from "../src/sweep/sweep.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase, type TestDatabase } from "../test/support/postgres.js";
import { dependencyProse } from "./prose.js";
import { printTable } from "./rig.js";
import { WORKLOADS, writeWorkload } from "./workloads.js";

const THREADS = Number(process.argv[2] ?? 5000);
const TARGET_BYTES = 1000;
/** Any other table counts with its indexes, under "other tables". */
const ITEMISED = "{packed_archives,threads}";

/**
 * Copies of a thread share its times, which an index would store once. So each thread moves to a moment of its own, 40 to
 * 400 days ago, and gets one of a fifth as many users. The first eight digits of a checkpoint's id count units of 26.8 s.
 */
async function spreadThreads(db: TestDatabase): Promise<void> {
  const units = "(129000 + abs(hashtext(thread_id) % 1160000))";
  const moved = (id: string): string => `to_hex(('x' || left(${id}, 8))::bit(32)::int - ${units}) || substr(${id}, 9)`;
  await db.query(`
    update checkpoint_writes set checkpoint_id = ${moved("checkpoint_id")};
    update checkpoints set checkpoint_id = ${moved("checkpoint_id")}, parent_checkpoint_id = ${moved("parent_checkpoint_id")},
      checkpoint = checkpoint || jsonb_build_object('id', ${moved("checkpoint_id")},
        'ts', (checkpoint->>'ts')::timestamptz - ${units} * interval '26.8435456 s'),
      metadata = metadata || jsonb_build_object('user_id', md5(abs(hashtext(thread_id || 'user') % ${Math.ceil(THREADS / 5)})::text)::uuid)`);
  await db.query("vacuum analyze");
}

/** Makes the call that a wrapper makes for each checkpoint that it writes, so that a sweep takes the threads whole. */
async function noteAsWrapped(db: TestDatabase): Promise<void> {
  for (let step = -1; step <= 3; step++) {
    await db.admin(`select count(coldthread.saver_call('public', thread_id, jsonb_build_object('alone', true,
        'write', case metadata->>'source' when 'input' then 'input' else 'other' end, 'own', checkpoint_id,
        'needs', parent_checkpoint_id, 'labels', jsonb_build_array(array['user_id', metadata->>'user_id']))))
      from (select * from checkpoints where metadata->'step' = '${step}' order by checkpoint_id) c`);
    // In a year of such writes, autovacuum would have run.
    await db.admin("vacuum coldthread.live_threads");
  }
}

/** Bytes for each thread: of the largest tables' rows, of each of their indexes, and of everything. */
async function readSizes(db: TestDatabase): Promise<Map<string, number>> {
  const rows = await db.admin(`
    with tables as (select oid, relname::text, pg_total_relation_size(oid) as total, relname = any('${ITEMISED}') as itemised
      from pg_class where relnamespace = 'coldthread'::regnamespace and relkind = 'r')
    select name, sum(bytes)::float8 as bytes from (
      select 1, relname, pg_table_size(oid) from tables where itemised
      union all select 1, case when pg_relation_size(indexrelid) > 8192 then c.relname else t.relname || ', empty indexes' end,
          pg_total_relation_size(indexrelid)
        from tables t join pg_index on indrelid = t.oid join pg_class c on c.oid = indexrelid where itemised
      union all select 2, case when relname ~ '^journal' then 'journal tables' when relname in ('intents', 'live_threads')
          then relname else 'other tables' end, total from tables where not itemised
      union all select 3, 'total', total from tables) parts(place, name, bytes)
    group by place, name order by place, name`);
  return new Map(rows.map(({ name, bytes }) => [name, Math.round(bytes / THREADS)]));
}

async function measure(db: TestDatabase, folder: string, wrapped: boolean): Promise<Map<string, number>> {
  const overrides = { databaseUrl: db.url, store: pathToFileURL(folder).href };
  const context = createContext(loadSettings({ env: {}, cwd: folder, overrides }));
  const walPosition = async (): Promise<number> =>
    Number((await db.admin("select pg_current_wal_insert_lsn() - '0/0' as at"))[0].at);
  try {
    await init(context);
    const empty = (await readSizes(db)).get("total");
    if (wrapped) await noteAsWrapped(db);
    await archive(context, { olderThan: 0 });
    const status = wrapped ? "archived" : "trimmed";
    const [{ count }] = await db.admin("select count(*)::int from coldthread.threads where status = $1", [status]);
    if (count !== THREADS) throw new Error(`Only ${count} threads are ${status}`);
    const figures = await readSizes(db);

    // Keeps the clean-up after the sweep out of the WAL, and has the first change to each page log all of it.
    await db.admin("vacuum");
    await db.admin("checkpoint");
    const before = await walPosition();
    const { checked, storedBytes } = await verify(context);
    const wal = (await walPosition()) - before;
    if (checked !== THREADS) throw new Error(`Only ${checked} archives were checked`);
    return figures
      .set("of which before the sweep", empty)
      .set("total after `verify`", (await readSizes(db)).get("total"))
      .set("the archive", Math.round(storedBytes / THREADS))
      .set("WAL of `verify`", Math.round(wal / THREADS))
      .set("WAL ÷ archive", Number((wal / storedBytes).toFixed(2)));
  } finally {
    await context.close();
  }
}

// Without autovacuum, so that no figure depends on when it happens to run.
const server = await startPostgres({ settings: { full_page_writes: "on", autovacuum: "off", max_wal_size: "4GB" } });
try {
  const columns: Map<string, number>[] = [];
  for (const wrapped of [false, true]) {
    const db = await createDatabase({ clusterUrl: server.url });
    await writeWorkload(db, { ...WORKLOADS.chat, written: 10, threads: THREADS }, dependencyProse());
    await spreadThreads(db);
    const folder = await mkdtemp(join(tmpdir(), "coldthread-catalog-"));
    columns.push(await measure(db, folder, wrapped).finally(() => rm(folder, { recursive: true })));
  }
  const [trimmed, whole] = columns;
  printTable(
    [...trimmed.keys()].map((name) => ({
      "bytes a thread": name,
      trimmed: trimmed.get(name) ?? "",
      "whole, by a wrapper": whole.get(name) ?? "",
    })),
  );
  if (columns.some((figures) => figures.get("total") > TARGET_BYTES)) process.exitCode = 1;
} finally {
  await server.destroy();
}
