// Writes a sample of everything that this release stores, for later releases to be tested against.
// Usage: npx tsx scripts/freeze-formats.ts NAME    (never write over the sample of a release)
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { cpSync, mkdirSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { gzipSync } from "node:zlib";
import { HumanMessage } from "@langchain/core/messages";
import { Command } from "@langchain/langgraph";
import { MIGRATIONS } from "../src/catalog/migrations/index.js";
import { extend } from "../src/compliance/extend.js";
import { forget } from "../src/compliance/forget.js";
import { eraseAll, list, listJournal, placeHold, reindex } from "../src/index.js";
import { restore } from "../src/restore/restore.js";
import { archive } from "../src/sweep/sweep.js";
import { wrap } from "../test/langgraph/support.js";
import { newKey } from "../test/support/age.js";
import { withCleanup } from "../test/support/cleanup.js";
import { collect, EVERYTHING, testContext } from "../test/support/coldthread.js";
import { archiveOnly, eraseNow, hold } from "../test/support/compliance.js";
import { openSaver, supportAgent } from "../test/support/conversations.js";
import { leaveToStore } from "../test/support/journal.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase, dumpRows } from "../test/support/postgres.js";
import { postgresTool } from "../test/support/postgres-tools.js";
import { folderTarget } from "../test/support/stores.js";

const folder = new URL(`../test/fixtures/formats/${process.argv[2]}/`, import.meta.url);
const write = (name: string, content: string | Buffer) => writeFileSync(new URL(name, folder), content);
mkdirSync(folder);

const postgres = await startPostgres();

await withCleanup(async () => {
  const db = await createDatabase({ clusterUrl: postgres.url });
  const agent = supportAgent(await openSaver(db));
  const key = await newKey();
  const { url: store, path } = folderTarget();
  const context = testContext(db, { store });
  const kept = ["whole", "encrypted", "trimmed", "forgotten", "held"];
  for (const id of [...kept, "erased"]) await agent.say(id, "hello");
  await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["trimmed"] });
  await agent.say("trimmed", "a refund, please");
  await archiveOnly(context, "trimmed", "whole", "erased");
  await forget(context, "forgotten");
  await hold(context, "held");
  for (const id of ["held", "erased"]) await eraseNow(context, id);
  await extend(context, { threadIds: ["whole"], until: new Date("2099-01-01"), reason: "a contract" });

  // Labels of each source, in a schema of their own.
  const people = testContext(db, { store, schemas: ["tenant_*"], labels: { idPattern: "{user_id}:*" } });
  const { graph } = supportAgent(wrap(await openSaver(db, "tenant_a"), context));
  const by = (thread_id: string, user_id?: string) => ({ configurable: { thread_id, user_id } });
  await graph.invoke({ messages: [new HumanMessage("a refund, please")] }, by("answered", "alice"));
  await graph.invoke(new Command({ resume: "yes" }), by("answered", "bob"));
  await graph.invoke({ messages: [new HumanMessage("hello")] }, by("carol:1"));
  await graph.invoke({ messages: [new HumanMessage("hello")] }, by("gone", "dave"));
  await archive(testContext(db, { store, schemas: ["tenant_*"] }), EVERYTHING);
  await reindex(people);
  await eraseAll(people, { where: { user_id: "dave" }, reason: "a request", overrideRetention: true });
  await placeHold(people, { where: { user_id: "erin" }, case: "LIT-2", reason: "a dispute" });
  const keyed = testContext(db, { store, ageIdentityFile: key.file });
  await archiveOnly(keyed, "encrypted");

  // Returning users, whose first generations are superseded: by a whole archive, and by a fold of two trims.
  const returning = testContext(db, { store, schema: "returning", ageIdentityFile: key.file });
  const returningAgent = supportAgent(await openSaver(db, "returning"));
  for (const text of ["hello", "hello again"]) {
    for (const [threadId, mode] of [
      ["superseded", "archive"],
      ["folded", "trim"],
    ] as const) {
      if (mode === "archive" && text !== "hello") await restore(returning, { threadIds: [threadId] });
      await returningAgent.say(threadId, text);
      await archive(returning, { ...EVERYTHING, mode, threadIds: [threadId] });
    }
  }
  await leaveToStore(keyed);
  const journal = (await collect(listJournal(keyed))).map(({ action, hash }) => ({ action, hash }));
  const archives = (await collect(list(keyed))).length;

  const dump = execFileSync(await postgresTool("pg_dump"), ["--no-owner", "--no-acl", "--inserts", db.adminUrl]);
  write("database.sql.gz", gzipSync(String(dump).replace(/^\\.*\n/gm, "")));
  write("test-only-key.txt", key.text);
  cpSync(path, new URL("store", folder), { recursive: true });
  await restore(keyed, { all: true });
  await restore(returning, { threadIds: ["superseded", "folded"] });
  const [rows, returningRows] = [await dumpRows(db), await dumpRows(db, "returning")];
  const migrations = MIGRATIONS.map((sql) => createHash("sha256").update(sql).digest("hex"));
  write("expected.json.gz", gzipSync(JSON.stringify({ migrations, archives, journal, rows, returningRows })));
});
await postgres.destroy();
console.log(`Wrote ${fileURLToPath(folder)}`);
