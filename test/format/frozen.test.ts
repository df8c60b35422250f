import { createHash } from "node:crypto";
import { cpSync, readdirSync, readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";
import { describe, expect, test } from "vitest";
import { MIGRATIONS } from "../../src/catalog/migrations/index.js";
import { pendingErasures } from "../../src/compliance/erase-pending.js";
import { listHolds } from "../../src/compliance/hold.js";
import { verifyJournal } from "../../src/compliance/verify-journal.js";
import { show } from "../../src/core/browse.js";
import { erasureReceipts, list, listJournal, threads } from "../../src/index.js";
import { verify } from "../../src/maintenance/verify.js";
import { rebuild } from "../../src/rebuild/rebuild.js";
import { replay } from "../../src/replay/replay.js";
import { restore } from "../../src/restore/restore.js";
import { fileHolding } from "../support/age.js";
import { collect, testContext } from "../support/coldthread.js";
import { actionsInTable, leaveToStore } from "../support/journal.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { folderTarget } from "../support/stores.js";

const SAMPLES = new URL("../fixtures/formats/", import.meta.url);

const SOURCES = ["its catalog", "the store alone"];

describe.each(readdirSync(SAMPLES))("what was stored as %s", (name) => {
  const read = (file: string) => readFileSync(new URL(`${name}/${file}`, SAMPLES));
  const expected = JSON.parse(gunzipSync(read("expected.json.gz")).toString());

  test("was made by migrations that have not changed since", () => {
    const digests = MIGRATIONS.map((sql) => createHash("sha256").update(sql).digest("hex"));
    expect(digests.slice(0, expected.migrations.length)).toEqual(expected.migrations);
  });

  async function open(source: string, settings = {}) {
    const [db, store] = [await createDatabase(), folderTarget()];
    cpSync(new URL(`${name}/store`, SAMPLES), store.path, { recursive: true });
    const context = testContext(
      { url: db.ownerUrl },
      { store: store.url, ageIdentityFile: fileHolding(read("test-only-key.txt")), ...settings },
    );
    if (source === "its catalog") await db.query(gunzipSync(read("database.sql.gz")).toString());
    else expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    return { db, context };
  }

  test.each(SOURCES)("opens whole from %s", async (source) => {
    const { db, context } = await open(source);
    expect(await verify(context)).toMatchObject({ checked: expected.archives ?? 6, damaged: 0, failed: 0 });
    expect(await verifyJournal(context)).toMatchObject({ faults: [] });
    expect(await collect(listHolds(context, { schemas: ["public"] }))).toMatchObject([
      { threadId: "held", case: "LIT-1" },
    ]);
    expect(await pendingErasures(context)).toMatchObject({ waiting: [{ threadId: "held" }], unfinished: [] });
    expect(await show(context, "whole")).toMatchObject({ retainUntil: new Date("2099-01-01") });
    expect((await replay(context, "forgotten")).messages[0]).toMatchObject({ content: "hello" });
    expect(await restore(context, { all: true })).toMatchObject({ failed: 0 });
    expect(await dumpRows(db)).toEqual(expected.rows);
  });

  // In these samples the table has every entry, and no generation is superseded.
  const isEarly = !expected.journal;

  test.each(isEarly ? ["its catalog"] : [])(
    "keeps every journal entry and its hash once the old ones are in the store alone",
    async () => {
      const { db, context } = await open("its catalog");
      const hashes = await db.query("select encode(hash, 'hex') as hash from coldthread.journal order by seq");
      await rebuild(context);
      await leaveToStore(context);
      expect(await actionsInTable(context)).not.toContain("archive");
      expect(await collect(listJournal(context, {}, { limit: hashes.length }))).toMatchObject(hashes);
      expect(await verifyJournal(context)).toMatchObject({ sound: true });
    },
  );

  test.each(isEarly ? [] : SOURCES)("has the store's own entries and the superseded rows from %s", async (source) => {
    const { db, context } = await open(source, { schema: "returning" });
    if (source === "its catalog") expect(await actionsInTable(context)).not.toContain("supersede");
    expect(await collect(listJournal(context, {}, { limit: expected.journal.length }))).toMatchObject(expected.journal);
    expect(await collect(listJournal(context, { threadIds: ["folded"], actions: ["fold"] }))).toHaveLength(1);
    expect(await collect(list(context))).toMatchObject([
      { threadId: "folded", generation: 2 },
      { threadId: "superseded", generation: 2 },
    ]);
    const first = await restore(context, { threadIds: ["superseded"], generation: 1 });
    expect(first.failures).toMatchObject([{ message: expect.stringContaining("it was superseded") }]);
    expect(await restore(context, { threadIds: ["superseded", "folded"] })).toMatchObject({ failed: 0 });
    expect(await dumpRows(db, "returning")).toEqual(expected.returningRows);
  });

  // The first release recorded no labels and no receipts.
  test.each(name === "version-1" ? [] : SOURCES)("still knows whose each thread is from %s", async (source) => {
    const { context } = await open(source, { schemas: ["tenant_*"] });
    expect(await collect(threads(context, {}))).toMatchObject([
      { threadId: "answered", labels: { user_id: ["alice", "bob"] }, owners: { user_id: ["alice"] } },
      { threadId: "carol:1", labels: { user_id: ["carol"] } },
    ]);
    expect(await collect(listHolds(context))).toContainEqual(
      expect.objectContaining({ schema: "tenant_*", filter: { user_id: "erin" }, case: "LIT-2" }),
    );
    expect(await erasureReceipts(context, { where: { user_id: "dave" } })).toMatchObject([
      { outcome: "erased", threads: [{ threadId: "gone" }] },
    ]);
  });
});
