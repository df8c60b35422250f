import { randomBytes } from "node:crypto";
import { toProblem, UsageError } from "../base/errors.js";
import type { Lock, Store, StoreLog } from "./store.js";
import { NO_UPLOADS, putBytes } from "./store.js";

const PREFIX = "lock-probes/";
const MINUTE = 60_000;

const probed = new WeakMap<Store, { mode: Lock["mode"]; passed: Promise<void> }>();

/** Throws `UsageError` unless the store really keeps a locked object. A store that has passed is not asked again. */
export function requireObjectLock(store: Store, mode: Lock["mode"], log?: StoreLog): Promise<void> {
  const earlier = probed.get(store);
  if (earlier?.mode === mode) return earlier.passed;
  const passed = probe(store, mode, log);
  probed.set(store, { mode, passed });
  // The caller gets the failure. Forgetting it lets the next call probe again.
  passed.catch(() => probed.delete(store));
  return passed;
}

/** Some providers accept every lock and enforce none, so this locks an object for minutes and tries to delete it. */
async function probe(store: Store, mode: Lock["mode"], log?: StoreLog): Promise<void> {
  const key = PREFIX + randomBytes(16).toString("hex");
  const lockFor = (minutes: number): Lock => ({ mode, until: new Date(Date.now() + minutes * MINUTE) });
  const refusal = (why: string): UsageError =>
    new UsageError(`retention.objectLock is ${mode}, but ${store.url} ${why}`, {
      hint: "Use a provider that enforces Object Lock, or set retention.objectLock to off.",
    });

  const object = await putBytes(store, key, Buffer.from("coldthread\n"), { lock: lockFor(4) });
  const { remaining } = await store.destroy(key, NO_UPLOADS);
  if (remaining.length === 0) throw refusal("let a locked object be deleted");
  const longer = lockFor(5);
  await store.extendLock(object, longer);
  const { lock } = await store.protectionOf(object);
  if (lock?.mode !== mode || lock.until < longer.until)
    throw refusal("did not keep the lock that was set, or hides it for want of s3:GetObjectRetention");
  await removeOldProbes(store).catch((error: unknown) =>
    log?.warn({ error: toProblem(error).message }, "Could not remove the objects of earlier Object Lock probes"),
  );
}

async function removeOldProbes(store: Store): Promise<void> {
  for await (const { key, modifiedAt } of store.list(PREFIX)) {
    if (modifiedAt.getTime() < Date.now() - 6 * MINUTE) await store.remove(key);
  }
}
