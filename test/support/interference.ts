import pg from "pg";
import { expect, vi } from "vitest";
import type { Context } from "../../src/index.js";
import { onCleanup } from "./cleanup.js";

/** Runs `act` once, when the first archive is about to be read back: after the snapshot, before the commit. */
export async function beforeReadBack(context: Context, act: (key: string) => Promise<unknown>) {
  const store = await context.store();
  const download = store.download.bind(store);
  let acted: Promise<unknown> | undefined;
  vi.spyOn(store, "download").mockImplementation(async (object) => {
    if (object.key.includes(".tar.zst")) {
      acted ??= act(object.key);
      await acted;
    }
    return download(object);
  });
  onCleanup(() => expect(acted, "No archive was read back, so the hook never fired").toBeDefined());
}

type Around = (run: () => Promise<pg.QueryResult>, client: pg.Client) => Promise<pg.QueryResult>;

/**
 * Lets `around` run the first of coldthread's statements that matches, on a connection that has run `after`.
 * The test fails if none does, since its race would not have happened.
 */
export function aroundStatement(pattern: RegExp, around: Around, after = /^/) {
  const query = pg.Client.prototype.query;
  const primed = new WeakSet<pg.Client>();
  const seen = { fired: false };
  pg.Client.prototype.query = function (this: pg.Client, ...args: unknown[]) {
    const run = () => Reflect.apply(query, this, args);
    const [text] = args;
    const ours = Reflect.get(this, "connectionParameters").application_name === "coldthread";
    if (seen.fired || !ours || typeof text !== "string" || typeof args.at(-1) === "function") return run();
    if (after.test(text)) primed.add(this);
    if (!primed.has(this) || !pattern.test(text)) return run();
    seen.fired = true;
    return around(run, this);
  } as typeof query;
  onCleanup(() => {
    pg.Client.prototype.query = query;
    expect(seen.fired, `No statement matched ${pattern}, so the hook never fired`).toBe(true);
  });
  return seen;
}

export function beforeStatement(pattern: RegExp, act: () => Promise<unknown>, after?: RegExp) {
  return aroundStatement(pattern, (run) => act().then(run), after);
}

/** A connection that stays open, for holding locks and transactions. */
export async function connect(url: string) {
  const client = new pg.Client(url).on("error", () => {});
  await client.connect();
  onCleanup(() => client.end());
  return client;
}

/** Resolves once some session of the database is waiting for a lock. */
export function untilBlocked(db: { admin(text: string): Promise<unknown[]> }) {
  return vi.waitUntil(
    async () =>
      (await db.admin("select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"))
        .length > 0,
    { timeout: 10_000, interval: 10 },
  );
}
