import pLimit from "p-limit";
import type { ArchiveRecord } from "../../catalog/archives.js";
import { clearOwedLocks, INTENT_HOURS, type OwedLock, readOwedLocks } from "../../catalog/intents.js";
import { NotFoundError } from "../../errors.js";
import type { Lock } from "../../store/store.js";
import type { Context } from "../context.js";
import type { Subject } from "./subjects.js";
import type { Verified } from "./upload.js";

// A lock cannot be taken back, and an upload may never be committed. So an upload is locked only for as long as its
// intent lasts. The commit records that the full lock is owed, and it is set right afterwards, or by the next sweep.

const PAGE = 200;

export function lockAtUpload({ lock, header }: Subject): Lock | undefined {
  const intentEnds = Date.parse(header.archivedAt) + INTENT_HOURS * 3_600_000;
  return lock && { mode: lock.mode, until: new Date(Math.min(lock.until.getTime(), intentEnds)) };
}

export function locksOwedFor(committed: Verified[]): OwedLock[] {
  return committed.flatMap(({ subject: { lock }, archive: { key, versionId }, reused }) =>
    lock && !reused ? { key, versionId, ...lock } : [],
  );
}

/** An earlier archive is committed already, so it is locked in full at once. Says whether it is now safe to rely on. */
export async function lockEarlier(context: Context, { lock }: Subject, archive: ArchiveRecord): Promise<boolean> {
  if (!lock || archive.retainUntil.getTime() <= Date.now()) return true;
  const store = await context.store();
  const running = (await store.protectionOf(archive)).lock;
  if (running?.mode === "governance" && lock.mode === "compliance") return false;
  await store.extendLock(archive, { mode: lock.mode, until: archive.retainUntil });
  return true;
}

/** Sets the locks that are owed on these keys, or on all. Throws if some could not be set; they stay owed. */
export async function setOwedLocks(context: Context, keys?: string[]): Promise<void> {
  let failure: { error: unknown } | undefined;
  for (let after = ""; ; ) {
    const owed = await readOwedLocks(context.db, { keys, after, limit: PAGE });
    if (owed.length === 0) break;
    const store = await context.store();
    const settled: string[] = [];
    await pLimit(16).map(owed, async ({ key, versionId, mode, until }) => {
      try {
        await store.extendLock({ key, versionId }, { mode, until });
        settled.push(key);
      } catch (error) {
        // It was erased meanwhile, or is lost, which is for `verify` to say.
        if (error instanceof NotFoundError) settled.push(key);
        else failure = { error };
      }
    });
    await clearOwedLocks(context.db, settled);
    if (settled.length === 0 || owed.length < PAGE) break;
    after = owed.at(-1)?.key ?? "";
  }
  if (failure) throw failure.error;
}
