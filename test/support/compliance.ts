import { execFileSync } from "node:child_process";
import type { Context, SettingsInput } from "../../src/index.js";
import { archive, type EraseRequest, erase, placeHold, rebuild, releaseHold } from "../../src/index.js";
import { collect, EVERYTHING, testContext } from "./coldthread.js";
import { createDatabase, type TestDatabase } from "./postgres.js";
import { postgresTool } from "./postgres-tools.js";

type Threads = string | { where: Record<string, string> };

const named = (threads: Threads) => (typeof threads === "string" ? { threadIds: [threads] } : threads);

export const hold = (context: Context, threads: Threads, name = "LIT-1") =>
  placeHold(context, { ...named(threads), case: name, reason: "court order" });

export const release = (context: Context, threads: Threads, name = "LIT-1") =>
  releaseHold(context, { ...named(threads), case: name, reason: "settled" });

export const eraseNow = (context: Context, threads: Threads, request: Partial<EraseRequest> = {}) =>
  collect(erase(context, { ...named(threads), reason: "asked", overrideRetention: true, ...request }));

export const archiveOnly = (context: Context, ...threadIds: string[]) => archive(context, { ...EVERYTHING, threadIds });

/** LangGraph JS does not store a run's metadata, as Python does. */
export const tag = (db: TestDatabase, threadId: string, metadata: object) =>
  db.query("update checkpoints set metadata = metadata || $2 where thread_id = $1", [threadId, metadata]);

export async function wholeDump(db: TestDatabase) {
  return execFileSync(await postgresTool("pg_dump"), [db.adminUrl], { encoding: "utf8" });
}

/** The database is lost, and a new one is rebuilt from the store. */
export async function rebuiltElsewhere({ settings }: Context, overrides: SettingsInput = {}, env = process.env) {
  const db = await createDatabase();
  const context = testContext({ url: db.ownerUrl }, { store: settings.store, ...overrides }, env);
  return { db, context, report: await rebuild(context) };
}
