import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { HumanMessage } from "@langchain/core/messages";
import { expect, test, vi } from "vitest";
import { addToken } from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { pythonApplication } from "../python/support.js";
import { runCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { wholeDump } from "../support/compliance.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { ownServer } from "../support/copies.js";
import { storeText } from "../support/journal.js";
import { archiveKeys } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";
import { findTool } from "../support/tools.js";

const SCHEMAS = ["public", "eu"];
const [CUSTOMER, MANAGER] = [randomUUID(), randomUUID()];
const SETTINGS = {
  schemas: SCHEMAS,
  policy: { remove: "auto" },
  // Every archive is past its date at once, so that only the hold stands between it and `expire`.
  retention: { keep: "0s", thenDelete: true, grace: "0s" },
  erasure: { store: [["memories", "{user_id}"]] },
} as const;

/** The shared server has no pgvector. */
async function databaseWithVectors(postgres: string) {
  vi.stubEnv("SANDBOX_POSTGRES_BIN", dirname(postgres));
  const server = await ownServer();
  const db = await createDatabase({ clusterUrl: server.url });
  await db.admin("create extension vector");
  return db;
}

test.skipIf(!findTool("python") || !findTool("pgvector"))(
  "a customer's threads from both runtimes and two schemas are held, exported and erased, and nobody else's",
  async () => {
    const db = await databaseWithVectors(findTool("pgvector") ?? "");
    const context = testContext(db, SETTINGS);
    const COLDTHREAD_CONFIG = join(temporaryFolder(), "coldthread.yaml");
    writeFileSync(COLDTHREAD_CONFIG, JSON.stringify(SETTINGS));
    const env = { ...envOf(context), COLDTHREAD_CONFIG, COLDTHREAD_REMOVE: undefined };
    const coldthread = async (code: number, ...args: string[]) => {
      const result = await runCli([...args, "--json"], env);
      expect(result.code, `${args.join(" ")}\n${result.stdout}${result.stderr}`).toBe(code);
      return result;
    };
    const threadsOf = async (...args: string[]) =>
      (await coldthread(0, "threads", ...args))
        .lines()
        .map(({ schema, threadId, status }) => `${schema}/${threadId} ${status}`)
        .sort();
    const named = (...ids: string[]) => ids.flatMap((id) => ["--thread", id]);
    const hers = ["--where", `user_id=${CUSTOMER}`];
    const now = ["--older-than", "0s", "--include", "all"];

    const savers = { public: await openSaver(db), eu: await openSaver(db, "eu") };
    const { url } = await startServer(context, { workers: false });
    const { token } = await addToken(context, { name: "bot", roles: ["application"] });
    const python = pythonApplication(db, { serve: { url, token }, memories: "vectors" });
    const graphs = SCHEMAS.map((schema) => supportAgent(wrap(savers[schema], context)).graph);
    const inJs = (thread_id: string, text: string, { user = CUSTOMER, schema = "public" } = {}) =>
      graphs[SCHEMAS.indexOf(schema)].invoke(
        { messages: [new HumanMessage(text)] },
        { configurable: { thread_id, user_id: user } },
      );

    await python.say("py-earlier", "HER-SECRET", { user: CUSTOMER, schema: "eu" });
    const since = new Date().toISOString();
    await python.say("py-live", "HER-SECRET live", { user: CUSTOMER });
    await python.say("py-trimmed", "HER-SECRET trimmed", { user: CUSTOMER, schema: "eu" });
    await python.say("py-archived", "HER-SECRET refund", { user: CUSTOMER });
    await python.answer("py-archived", "approved", { user: MANAGER });
    await inJs("js-live", "HER-SECRET", { schema: "eu" });
    await inJs("js-trimmed", "HER-SECRET");
    await inJs("js-archived", "HER-SECRET", { schema: "eu" });
    await python.say("his-live", "HIS-OWN", { user: MANAGER });
    await inJs("his-archived", "HIS-OWN", { user: MANAGER, schema: "eu" });
    const until = new Date().toISOString();
    await inJs("js-later", "HER-SECRET");
    await coldthread(0, "trim", ...now, ...named("py-trimmed", "js-trimmed"));
    await coldthread(0, "archive", ...now, ...named("py-archived", "js-archived"));
    const inPeriod = [
      ...["eu/js-archived archived", "eu/js-live live", "eu/py-trimmed trimmed"],
      ...["public/js-trimmed trimmed", "public/py-archived archived", "public/py-live live"],
    ];
    const all = [...inPeriod, "eu/py-earlier live", "public/js-later live"].sort();
    expect(await threadsOf(...hers)).toEqual(all);
    const ids = all.map((line) => line.split(/[/ ]/)[1]);

    await db.query("grant trigger on all tables in schema public, eu to archiver");
    for (const schema of SCHEMAS) await coldthread(0, "guard", "on", "--schema", schema);
    await coldthread(0, "hold", "add", ...hers, "--case", "LIT-1", "--reason", "court order");
    const everything = async () => ({
      rows: await Promise.all(SCHEMAS.map((schema) => dumpRows(db, schema))),
      archives: await archiveKeys(context),
      vectors: await db.admin("select prefix from public.store_vectors union all select prefix from eu.store_vectors"),
    });
    const held = await everything();
    expect(held.vectors).toHaveLength(5);

    const erase = ["erase", ...hers, "--reason", "asked", "--override-retention", "--yes"];
    await coldthread(4, ...erase);
    expect((await coldthread(0, "expire")).json()).toMatchObject({ expired: 0 });
    for (const command of ["trim", "archive"]) {
      expect((await runCli([command, ...now, ...named(...ids), "--json"], env)).json()).toMatchObject({ archived: 0 });
    }
    await Promise.all(ids.map((id) => coldthread(4, "forget", id)));
    for (const [schema, id, status] of all.map((line) => line.split(/[/ ]/))) {
      if (status !== "archived") await expect(savers[schema].deleteThread(id)).rejects.toMatchObject({ code: "CT004" });
    }
    expect(await everything()).toEqual(held);

    const out = join(temporaryFolder(), "bundle");
    await coldthread(0, "export", ...hers, "--since", since, "--until", until, "--out", out);
    const manifest = JSON.parse(readFileSync(join(out, "manifest.json"), "utf8"));
    const exported = manifest.threads.map(({ schema, threadId }) => `${schema}/${threadId}`);
    expect([exported.sort(), manifest.unlabelled]).toEqual([inPeriod.map((line) => line.split(" ")[0]), 0]);
    for (const { folder } of manifest.threads)
      expect(readFileSync(join(out, folder, "transcript.txt"), "utf8")).toContain("HER-SECRET");

    await coldthread(0, "archive", ...now, ...named("his-archived"));
    const his = (await everything()).archives.filter((key) => !held.archives.includes(key));
    const hisRows = await dumpRows(db, "public", "his-live");
    await coldthread(0, "hold", "release", ...hers, "--case", "LIT-1", "--reason", "settled");
    await coldthread(0, ...erase);

    const dump = await wholeDump(db);
    const traces = (text: string) => [text, Buffer.from(text).toString("hex")].filter((each) => dump.includes(each));
    expect([traces("HER-SECRET"), traces(CUSTOMER), traces("HIS-OWN").length]).toEqual([[], [], 2]);
    // An archive is compressed, so it must be gone altogether.
    expect(await everything()).toMatchObject({ archives: his, vectors: [{ prefix: `memories.${MANAGER}` }] });
    expect(storeText(context)).not.toMatch(new RegExp(`HER-SECRET|${CUSTOMER}`));
    expect(await threadsOf()).toEqual(["eu/his-archived archived", "public/his-live live"]);
    expect(await dumpRows(db, "public", "his-live")).toEqual(hisRows);
    expect((await inJs("his-archived", "again", { user: MANAGER, schema: "eu" })).messages).toHaveLength(4);
  },
  400_000,
);
