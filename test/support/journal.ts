import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { Context } from "../../src/index.js";
import { listJournal, publishJournal } from "../../src/index.js";
import { collect } from "./coldthread.js";
import { appendEntries, dropOldEntries, ENTRIES_KEPT } from "./internals.js";
import { mustFire } from "./must-fire.js";
import { pathOf } from "./objects.js";

/** Appends an entry with free text. */
export function note(context: Context, threadId: string, text: string) {
  return appendEntries(context, [{ action: "hold", thread: { schema: "public", threadId }, note: text }]);
}

/** The journal's entries with one of those actions, oldest first. */
export function entriesOf(context: Context, ...actions: string[]) {
  return collect(listJournal(context, { actions }));
}

/** Makes every entry so far old: as many newer ones as Postgres keeps follow, in a copy of their own. */
export async function appendNewer(context: Context) {
  await publishJournal(context);
  await appendEntries(context, Array(ENTRIES_KEPT).fill({ action: "search" }));
  await publishJournal(context);
}

/** Leaves the routine entries so far to the store alone. */
export async function leaveToStore(context: Context) {
  await appendNewer(context);
  await dropOldEntries(context);
}

/** The files of a folder store's journal copies, in order. */
export const copyFiles = (context: Context) => filesUnder(pathOf(context, "journal/chain")).sort();

/** The actions of the rows that Postgres has, in order. Several entries that were appended together are one `batch`. */
export async function actionsInTable({ db }: Context) {
  return (await db.query("select action from coldthread.journal order by seq")).map(({ action }) => action);
}

export function filesUnder(folder: string) {
  const entries = readdirSync(folder, { recursive: true, withFileTypes: true });
  return entries.filter((entry) => entry.isFile()).map((entry) => join(entry.parentPath, entry.name));
}

/** All that a folder store holds. */
export function storeText(context: Context) {
  return filesUnder(pathOf(context, ""))
    .map((path) => readFileSync(path, "latin1"))
    .join();
}

/** A context that runs `act` just before an object under `prefix` comes to be. */
export function beforeUpload(context: Context, prefix: string, act: () => Promise<unknown>): Context {
  const hook = mustFire(`an upload under ${prefix}`);
  return {
    ...context,
    async store() {
      const store = await context.store();
      const upload: typeof store.upload = (key, ...rest) => {
        const real = store.upload(key, ...rest);
        if (!key.startsWith(prefix)) return real;
        return {
          write(chunk) {
            hook.fire();
            return act().then(() => real.write(chunk));
          },
          finish: () => real.finish(),
          abort: () => real.abort(),
        };
      };
      return Object.assign(Object.create(store), { upload });
    },
  };
}
