import pg from "pg";
import { vi } from "vitest";
import { type Context, UnavailableError } from "../../src/index.js";
import { onCleanup } from "./cleanup.js";
import { mustFire } from "./must-fire.js";
import type { Hook } from "./store-proxy.js";

type StoreMethod = "upload" | "download" | "remove" | "destroy";

export const ANY_KEY = /^/;
export const ARCHIVE_KEY = /\.tar\.zst/;
export const THREAD_KEY = /^threads\//;

/**
 * Lets `around` make each call of that method of the contexts' stores whose key or prefix matches.
 * Returns the function that takes the hook off.
 */
export async function aroundStore(
  contexts: Context | Context[],
  method: StoreMethod,
  keys: RegExp,
  around: (run: () => unknown, key: string) => unknown,
) {
  const hook = mustFire(`the store to ${method} ${keys}`);
  let on = true;
  for (const context of [contexts].flat()) {
    const store = await context.store();
    const real = store[method].bind(store);
    store[method] = (target, ...rest) => {
      const key = target.key ?? target;
      const run = () => real(target, ...rest);
      if (!on || !keys.test(key)) return run();
      hook.fire();
      return around(run, key);
    };
  }
  const takeOff = () => {
    on = false;
  };
  onCleanup(takeOff);
  return takeOff;
}

/** Makes each matching call fail. Returns the function that mends the store. */
export function failStore(
  context: Context,
  method: StoreMethod,
  keys: RegExp,
  error: Error = new UnavailableError("The store is down"),
) {
  return aroundStore(context, method, keys, () => {
    // Only `upload` returns no promise.
    if (method === "upload") throw error;
    return Promise.reject(error);
  });
}

/** Runs `act` once, when the first archive is about to be read back: after the snapshot, before the commit. */
export function beforeReadBack(context: Context, act: (key: string) => Promise<unknown>) {
  let acted: Promise<unknown> | undefined;
  return aroundStore(context, "download", ARCHIVE_KEY, async (run, key) => {
    acted ??= act(key);
    await acted;
    return run();
  });
}

/** The same hook for a store's proxy, but the test fails if it injects no fault. */
export function mustInject(faultFor: Hook): Hook {
  const hook = mustFire("a request to the store's proxy");
  return async (request) => {
    const fault = await faultFor(request);
    if (Object.values(fault ?? {}).some(Boolean)) hook.fire();
    return fault;
  };
}

/** Runs `act` before each matching statement that the context sends outside a transaction. */
export function beforeEachQuery({ db }: Context, pattern: RegExp, act: (values: unknown[]) => unknown) {
  const hook = mustFire(`a statement like ${pattern}`);
  const query = db.query.bind(db);
  db.query = async (text, values) => {
    if (pattern.test(text)) {
      hook.fire();
      await act(values);
    }
    return query(text, values);
  };
}

type Around = (run: () => Promise<pg.QueryResult>, client: pg.Client) => Promise<pg.QueryResult>;

/**
 * Lets `around` run the first of coldthread's statements that matches, on a connection that has run `after`.
 * The test fails if none does, since its race would not have happened.
 */
export function aroundStatement(pattern: RegExp, around: Around, after = /^/) {
  const query = pg.Client.prototype.query;
  const primed = new WeakSet<pg.Client>();
  const hook = mustFire(`a statement like ${pattern}`);
  pg.Client.prototype.query = function (this: pg.Client, ...args: unknown[]) {
    const run = () => Reflect.apply(query, this, args);
    const [text] = args;
    const ours = Reflect.get(this, "connectionParameters").application_name === "coldthread";
    if (hook.fired || !ours || typeof text !== "string" || typeof args.at(-1) === "function") return run();
    if (after.test(text)) primed.add(this);
    if (!primed.has(this) || !pattern.test(text)) return run();
    hook.fire();
    return around(run, this);
  } as typeof query;
  onCleanup(() => {
    pg.Client.prototype.query = query;
  });
  return hook;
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
