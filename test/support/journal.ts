import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { appendJournal } from "../../src/catalog/journal.js";
import type { Context } from "../../src/index.js";
import { mustFire } from "./must-fire.js";
import { pathOf } from "./objects.js";
import type { TestDatabase } from "./postgres.js";

/** Appends an entry with free text. */
export function note({ db, author }: Context, threadId: string, text: string) {
  return appendJournal(db, author, [{ action: "hold", thread: { schema: "public", threadId }, note: text }]);
}

/** Runs SQL in the catalog as a superuser can: past the triggers. */
export function tamper(db: TestDatabase, sql: string) {
  return db.admin(`set session_replication_role = replica; set search_path = coldthread; ${sql}`);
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
