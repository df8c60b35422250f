import assert from "node:assert/strict";
import { archive, type Context, createContext, loadSettings, type SettingsInput } from "../../src/index.js";
import { onCleanup } from "./cleanup.js";
import { copyJournalAfter } from "./internals.js";
import type { TestDatabase } from "./postgres.js";
import { folderTarget, temporaryFolder } from "./stores.js";

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

export const DEFAULT_REMOVAL = { policy: { remove: "auto" } } as const;

/** The choice that takes every thread. */
export const EVERYTHING = { olderThan: 0, include: "all" } as const;

/**
 * A context on the database, with a folder store of its own unless `overrides.store` names one. It copies the journal
 * only when asked or closed, so that no test depends on how long it takes. Threads go whole unless `overrides` has
 * `DEFAULT_REMOVAL`: most tests are about archives, and write their threads with no wrapper.
 */
export function testContext(db: Pick<TestDatabase, "url">, overrides: SettingsInput = {}, env = process.env) {
  const settings = loadSettings({
    env: { COLDTHREAD_REMOVE: "whole" },
    cwd: temporaryFolder(),
    overrides: { databaseUrl: db.url, store: overrides.store ?? folderTarget().url, ...overrides },
  });
  const context = createContext(settings, { actor: "tester", env });
  copyJournalAfter(context, DAY);
  onCleanup(() => context.close());
  return context;
}

/** The environment in which the command line acts on the same database and store as the context. */
export function envOf({ settings }: ReturnType<typeof testContext>) {
  return { COLDTHREAD_DATABASE_URL: settings.databaseUrl, COLDTHREAD_STORE: settings.store };
}

/** A sweep for which no thread is old enough. It still heals, and cleans up. */
export async function idleSweep(context: Context) {
  const report = await archive(context, { olderThan: 36_500 * DAY, include: "all" });
  // A sweep that failed would also say that there was nothing to heal.
  assert.deepEqual([report.error, report.archived], [null, 0]);
  return report;
}

export async function collect<T>(items: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}
