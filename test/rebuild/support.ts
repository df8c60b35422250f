import { type Context, publishJournal, type SettingsInput } from "../../src/index.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import type { TestDatabase } from "../support/postgres.js";
import { cloneOf, onStoreOf } from "../support/recovery.js";

export const ERASE = { reason: "asked", overrideRetention: true };

export const EXPIRING = { retention: { keep: "0s", thenDelete: true, grace: "0s" } } as const;

export async function column(db: TestDatabase, query: string) {
  return (await db.query(query)).map((row) => Object.values(row)[0]);
}

export async function firstWords(db: TestDatabase) {
  return (await supportAgent(await openSaver(db)).transcript("a"))[0];
}

/** Takes a backup, does `meanwhile` in the original, and returns the backup as the database. */
export async function backupBefore(
  db: TestDatabase,
  original: Context,
  meanwhile: () => Promise<unknown>,
  settings: SettingsInput = {},
) {
  const backup = await cloneOf(db);
  await meanwhile();
  await publishJournal(original);
  return { backup, context: onStoreOf(original, backup, settings) };
}
