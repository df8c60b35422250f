import { cpSync } from "node:fs";
import { expect } from "vitest";
import type { Context, SettingsInput } from "../../src/index.js";
import { archive, list } from "../../src/index.js";
import { reopenIntents, STATEMENT } from "./catalog.js";
import { withClient } from "./cluster.js";
import { collect, EVERYTHING, testContext } from "./coldthread.js";
import { aroundStore, beforeStatement, THREAD_KEY } from "./interference.js";
import { pathOf } from "./objects.js";
import { createDatabase, type TestDatabase } from "./postgres.js";
import { servers } from "./servers.js";
import { folderTarget } from "./stores.js";

/** The database as it is now, by `CREATE DATABASE … TEMPLATE`. Pools on the original have to connect again. */
export async function cloneOf(db: TestDatabase) {
  const clone = await createDatabase();
  await withClient(servers().postgres.url, async (admin) => {
    await admin.query(`drop database ${clone.name} with (force)`);
    await admin.query("select pg_terminate_backend(pid) from pg_stat_activity where datname = $1", [db.name]);
    await admin.query(`create database ${clone.name} template ${db.name}`);
    const roles = [clone.url, clone.ownerUrl].map((url) => new URL(url).username);
    await admin.query(`grant all on database ${clone.name} to ${roles.join()}`);
  });
  return clone;
}

/** A copy of a folder store, or of one part of it. */
export function copyOfStore(context: Context, part = "") {
  const { url, path } = folderTarget();
  cpSync(pathOf(context, part), `${path}/${part}`, { recursive: true });
  return url;
}

/** Every archive, without what differs between two honest catalogs. */
export async function catalogOf(context: Context) {
  return (await collect(list(context))).map(({ checkedAt, versionId, ...archive }) => archive);
}

/** Runs `work` with a store that removes no upload. */
export async function leavingUploads<T>(context: Context, work: () => Promise<T>) {
  const mend = await aroundStore(context, "remove", THREAD_KEY, async () => {});
  return work().finally(mend);
}

/** Uploads the thread and never commits it. Its intent is left pending, as a killed process leaves it. */
export async function abandonUpload(context: Context, threadId: string) {
  const seen = beforeStatement(STATEMENT.tryThreadLocks, () => Promise.reject(new Error("killed")));
  const report = await leavingUploads(context, () => archive(context, { ...EVERYTHING, threadIds: [threadId] }));
  expect([seen.fired, report.archived]).toEqual([true, 0]);
  await reopenIntents(context);
}

/** Another database's context on the same store. */
export function onStoreOf(original: Context, db: Pick<TestDatabase, "url">, overrides: SettingsInput = {}) {
  return testContext(db, { store: original.settings.store, ...overrides });
}
