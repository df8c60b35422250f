import { expect, test } from "vitest";
import { CATALOG_VERSION, catalogVersion, migrate, migrationsAfter } from "../../src/catalog/migrate.js";
import type { Context } from "../../src/index.js";
import { testContext } from "../support/coldthread.js";
import { openSaver } from "../support/conversations.js";
import { beforeStatement, connect, untilBlocked } from "../support/interference.js";
import { buildSetupScript } from "../support/internals.js";
import { createDatabase, type TestDatabase } from "../support/postgres.js";
import { psql } from "../support/postgres-tools.js";

const FIRST_RELEASE = 4;
const LAST_UNPACKED = 12;
const STEP = /^do \$step\$/;

const addArchives = (ids: string) => `insert into coldthread.archives
  select 'public', id, 1, null, false, 'whole', 1,
    concat('threads/', left(digest, 2), '/', digest, '/000001-', left(digest, 16), '.tar.zst'), null, 10, digest, digest, 99,
    '{"checkpoints": 1, "checkpoint_blobs": 2, "checkpoint_writes": 3}', 'finished', md5(id)::uuid,
    '2024-01-01', '2024-01-02', '2024-02-01', '2025-01-01', jsonb_build_object('user', ' ' || id, 'team', null), '2024-02-01'
  from ${ids} ids(id), encode(sha256(id::bytea), 'hex') digest`;

/** A catalog of the first release, owned by the application's role, whose ids count up from 0001. */
async function releasedCatalog(archives: number) {
  const db = await createDatabase();
  const migrations = migrationsAfter(0).slice(0, 1 + FIRST_RELEASE);
  await db.query(`create schema coldthread; ${migrations.join("\n")}
    ${addArchives(`(select to_char(generate_series(1, ${archives}), 'FM0000'))`)};
    insert into coldthread.threads select schema_name, thread_id, 'archived', 1 from coldthread.archives`);
  return db;
}

/** Every column that the table had. */
const records = (db: TestDatabase) =>
  db.admin(`select md5(string_agg((schema_name, thread_id, generation, parent, needs_parent, kind, format_version, key,
      version_id, stored_bytes, sha256, content_digest, source_bytes, row_counts, state, head_checkpoint_id, first_activity,
      last_activity, archived_at, retain_until, metadata, checked_at, damage, legal_hold, labels, owners, label_files,
      seen_cold_at)::text, '' order by thread_id)), count(*)::int from coldthread.archives`);

const indexes = (db: TestDatabase) =>
  db.admin("select indexdef from pg_indexes where schemaname = 'coldthread' order by 1");

/** Lets so many steps commit, and cuts the connection just before the next one would. */
async function cutOffUpgrade({ db }: Context, steps: number) {
  const transaction = db.transaction.bind(db);
  let left = steps;
  db.transaction = (work, options) =>
    transaction(async (tx) => {
      const result = await work(tx);
      if (left-- === 0) await tx.query("select pg_terminate_backend(pg_backend_pid())");
      return result;
    }, options);
  await expect(migrate(db)).rejects.toThrow();
}

test("an upgrade that is cut off goes on, with what the old release changed meanwhile", async () => {
  const [db, twin] = await Promise.all([releasedCatalog(2100), releasedCatalog(2100)]);
  const context = testContext({ url: db.ownerUrl });
  await cutOffUpgrade(context, 3);
  expect(await catalogVersion(context.db)).toBe(FIRST_RELEASE);
  expect(await db.query("select count(*)::int from coldthread.packed_archives")).toEqual([{ count: 2000 }]);

  const changes = `delete from coldthread.archives where thread_id in ('0005', '2050');
    update coldthread.archives set damage = 'lost', legal_hold = true where thread_id in ('0006', '2060');
    ${addArchives("unnest('{0000,9999}'::text[])")};`;
  await db.query(changes);
  await twin.query(
    changes +
      migrationsAfter(0)
        .slice(1 + FIRST_RELEASE, 1 + LAST_UNPACKED)
        .join("\n"),
  );

  const applied = await Promise.all([context.db, testContext({ url: db.ownerUrl }).db].map(migrate));
  expect(applied.sort()).toEqual([0, CATALOG_VERSION - FIRST_RELEASE]);
  expect(await records(db)).toEqual(await records(twin));
  const fresh = await createDatabase();
  await migrate(testContext(fresh).db);
  expect(await indexes(db)).toEqual(await indexes(fresh));
});

test("an archive that is being deleted as its step begins stays deleted", async () => {
  const db = await releasedCatalog(2);
  const eraser = await connect(db.ownerUrl);
  const context = testContext({ url: db.ownerUrl });
  await cutOffUpgrade(context, 2);
  let committed: Promise<unknown> | undefined;
  const deleteSlowly = async () => {
    await eraser.query("begin; delete from coldthread.archives where thread_id = '0001'");
    committed = untilBlocked(db).then(() => eraser.query("commit"));
  };
  beforeStatement(STEP, deleteSlowly);
  await migrate(context.db);
  await committed;
  expect(await db.query("select thread_id from coldthread.archives")).toEqual([{ thread_id: "0002" }]);
});

test("the journal is indexed before the catalog is locked, also after a build that was cut off", async () => {
  const db = await releasedCatalog(2);
  const [writer, builder] = [await connect(db.ownerUrl), await connect(db.ownerUrl)];
  await writer.query("begin; lock coldthread.journal in row exclusive mode");
  await builder.query("set statement_timeout = 100");
  const build = "create index concurrently early_journal_forks on coldthread.journal (id)";
  await expect(builder.query(build)).rejects.toThrow("timeout");
  await writer.query("commit");
  const built = () =>
    db.query(
      "select indexrelid from pg_index where indisvalid and indexrelid::regclass::text ~ '_policies|_forks' order by 1",
    );
  let early: unknown;
  beforeStatement(/access exclusive/, async () => {
    early = await built();
  });
  await migrate(testContext({ url: db.ownerUrl }).db);
  expect(early).toHaveLength(2);
  expect(await built()).toEqual(early);
});

test("a role's timeout that cuts the indexing off is named, and the script gets past it, once", async () => {
  const db = await releasedCatalog(2);
  await openSaver(db);
  const slow = await connect(db.ownerUrl);
  await slow.query("begin isolation level repeatable read; select");
  await db.admin(`alter database ${db.name} set lock_timeout = 100`);
  const context = testContext({ url: db.ownerUrl });
  await expect(migrate(context.db)).rejects.toMatchObject({
    hint: expect.stringContaining("role's statement_timeout"),
  });
  await slow.query("commit");

  const { sql } = await buildSetupScript(context.settings);
  const run = () => psql(db.adminUrl, sql.replace(/^grant pg_read_all_stats.*$/m, ""));
  await run();
  const upgraded = await indexes(db);
  await expect(run()).rejects.toThrow("has been upgraded");
  expect(await indexes(db)).toEqual(upgraded);
});

test("a long transaction holds up the upgrade, and the upgrade holds up no chat", async () => {
  const db = await releasedCatalog(2);
  const [slow, chat] = [await connect(db.ownerUrl), await connect(db.ownerUrl)];
  await slow.query("begin; table coldthread.holds");
  await chat.query("set lock_timeout = '2s'");
  const upgraded = migrate(testContext({ url: db.ownerUrl }).db);
  const status = async () => (await chat.query("call coldthread.check_thread('public', '0001', '')")).rows[0].status;
  await untilBlocked(db);
  expect(await status()).toBe("archived");
  // The upgrade has this table, and waits for the one that this transaction has.
  await untilBlocked(db);
  await slow.query("table coldthread.control; commit");
  expect(await upgraded).toBe(CATALOG_VERSION - FIRST_RELEASE);
  expect(await status()).toBe("archived");
});

test("an administrator's script upgrades it, and keeps owners, grants and replication", async () => {
  const db = await releasedCatalog(2100);
  // Locked first, since an autovacuum would wait for the grant while it has the table.
  await db.admin(`lock coldthread.archives;
    grant usage on schema coldthread to archiver; grant select on all tables in schema coldthread to archiver;
    grant select on coldthread.archives to pg_monitor;
    alter table coldthread.archives replica identity full; create publication audit for table coldthread.archives;
    alter database ${db.name} set default_transaction_isolation = 'repeatable read'`);
  const context = testContext(db);
  await openSaver(db);
  await expect(migrate(context.db)).rejects.toThrow(/permission/);
  await psql(db.adminUrl, (await buildSetupScript(context.settings)).sql.replace(/^grant pg_read_all_stats.*$/m, ""));

  expect(await records(db)).toMatchObject([{ count: 2100 }]);
  expect(await catalogVersion(context.db)).toBe(CATALOG_VERSION);
  expect(await context.db.query("delete from coldthread.archives where thread_id = '0001' returning 1")).toHaveLength(
    1,
  );
  expect(
    await db.admin(`select relname, relowner::regrole::text as owner, has_table_privilege('pg_monitor', oid, 'select') as granted,
        relreplident = 'f' and oid in (select prrelid from pg_publication_rel) as replicated
      from pg_class where relnamespace = 'coldthread'::regnamespace and relname ~ 'archives$|packing' order by 1`),
  ).toEqual([
    { relname: "archives", owner: "app", granted: true, replicated: false },
    { relname: "packed_archives", owner: "app", granted: true, replicated: true },
  ]);
});
