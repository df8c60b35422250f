import { createContext, loadSettings, type SettingsInput } from "../../src/index.js";
import { onCleanup } from "./cleanup.js";
import type { TestDatabase } from "./postgres.js";
import { folderTarget, temporaryFolder } from "./stores.js";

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
  context.copier.delay = 86_400_000;
  onCleanup(() => context.close());
  return context;
}

/** The environment in which the command line acts on the same database and store as the context. */
export function envOf({ settings }: ReturnType<typeof testContext>) {
  return { COLDTHREAD_DATABASE_URL: settings.databaseUrl, COLDTHREAD_STORE: settings.store };
}

export async function collect<T>(items: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}
