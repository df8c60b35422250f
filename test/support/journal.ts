import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { Context } from "../../src/index.js";
import { listJournal } from "../../src/index.js";
import { collect } from "./coldthread.js";
import { appendEntries } from "./internals.js";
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
