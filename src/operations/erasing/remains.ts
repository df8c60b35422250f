import pLimit from "p-limit";
import { settleTombstone, type Tombstone } from "../../catalog/erasures.js";
import { casesHoldingDigest } from "../../catalog/holds.js";
import { endUploads, strayUploads } from "../../catalog/intents.js";
import { appendJournal } from "../../catalog/journal.js";
import { lockRemains, shareGlobalLock } from "../../catalog/locks.js";
import { readPause } from "../../catalog/pause.js";
import { latest } from "../../checkpoints/activity.js";
import { databaseTime } from "../../db/clock.js";
import type { Sql } from "../../db/sql.js";
import { type ColdthreadError, type ErrorDetails, RefusedError, UnavailableError } from "../../errors.js";
import { generationStem, threadPrefix } from "../../store/object-names.js";
import type { Destroyed, Remaining, Store } from "../../store/store.js";
import { counted } from "../../text.js";
import type { Context } from "../context.js";
import { underHold } from "../holding/coverage.js";
import { holdsPrefix } from "../holding/stored.js";
import { waitingOnStore } from "../storage/timeouts.js";
import { requestsPrefix, storeTombstone } from "./stored.js";

export interface Remains extends Destroyed {
  /** Why something is left. A refusal will pass by itself. */
  obstacle: ColdthreadError | null;
}

const PREFIXES_AT_ONCE = 8;

/**
 * Puts the tombstone in the store, then destroys every version of what it covers. It goes by generation, so that
 * a new conversation under the same id keeps its archives.
 */
export async function destroyRemains(context: Context, tombstone: Tombstone): Promise<Remains> {
  const { db, settings, author } = context;
  const { digest, throughGeneration } = tombstone;
  const store = await context.store();
  await storeTombstone(context, tombstone);
  return db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await lockRemains(tx, [digest]);
    const refusal = await refusalOf(tx, digest);
    if (refusal) return { removed: 0, remaining: [], obstacle: refusal };
    const stray = await uploadsStillToLand(tx, store, tombstone);
    const stems = Array.from({ length: throughGeneration }, (_, index) => generationStem(digest, index + 1));
    const prefixes = [...stems, holdsPrefix(digest), requestsPrefix(digest)];
    const results = await pLimit(PREFIXES_AT_ONCE).map(prefixes, (prefix) => store.destroy(prefix));
    const removed = results.reduce((sum, result) => sum + result.removed, 0);
    const remaining = results.flatMap((result) => result.remaining);
    for (const key of await stillListed(store, tombstone)) {
      if (!remaining.some((object) => object.key === key))
        remaining.push({ key, versionId: null, lockedUntil: null, legalHold: false });
    }
    const lockedUntil = lastUnlock(remaining);
    const obstacle =
      remaining.length > 0
        ? obstacleOf(remaining, lockedUntil)
        : awaitedWrite(tombstone, stray, await databaseTime(tx));
    await settleTombstone(tx, tombstone, { finished: obstacle === null, lockedUntil });
    if (
      removed > 0 ||
      (tombstone.finishedAt === null && (obstacle === null || (remaining.length > 0 && !tombstone.lockedUntil)))
    ) {
      const details = { removed, remaining: remaining.length, lockedUntil };
      await appendJournal(tx, author, [{ action: "erase-objects", thread: { digest }, details }]);
    }
    return { removed, remaining, obstacle };
  }, waitingOnStore(settings));
}

/** When each upload that was called off can no longer land. One that is in the store has landed, and goes now. */
async function uploadsStillToLand(sql: Sql, store: Store, { digest }: Tombstone): Promise<Date[]> {
  const stray = await strayUploads(sql, threadPrefix(digest));
  if (stray.length === 0) return [];
  const landed: string[] = [];
  for await (const { key } of store.list(threadPrefix(digest))) landed.push(key);
  await endUploads(sql, landed);
  return stray.filter(({ key }) => !landed.includes(key)).map(({ until }) => until);
}

/** Some gateways answer a listing of versions with nothing, so a plain listing must agree that all is gone. */
async function stillListed(store: Store, { digest, throughGeneration }: Tombstone): Promise<string[]> {
  const keys: string[] = [];
  const prefix = threadPrefix(digest);
  for await (const { key } of store.list(prefix))
    if (Number(/^\d{6,}/.exec(key.slice(prefix.length))?.[0]) <= throughGeneration) keys.push(key);
  return keys;
}

function thenFinish(step: string): ErrorDetails {
  return {
    hint: `${step}; the next run of the pending erasures then finishes the erasure.`,
    cliHint: `${step}; \`coldthread erase --pending --yes\` or \`expire\` then finishes the erasure.`,
  };
}

function awaitedWrite({ watchUntil }: Tombstone, stray: Date[], now: Date): RefusedError | null {
  const running = watchUntil && watchUntil > now ? [watchUntil] : [];
  const until = latest([...running, ...stray]);
  if (!until) return null;
  const what =
    running.length > 0 ? "a run that was in flight may write it back" : "a sweep's upload of it may still land";
  return new RefusedError(
    `Its content is gone, but ${what}`,
    thenFinish(`Wait until that has ended, at the latest until ${until.toISOString()}`),
  );
}

async function refusalOf(sql: Sql, digest: string): Promise<RefusedError | null> {
  if (await readPause(sql)) {
    return new RefusedError(
      "Deletion is paused, so the store keeps what is left of it",
      thenFinish("Run `coldthread resume`"),
    );
  }
  const cases = await casesHoldingDigest(sql, digest);
  if (cases.length === 0) return null;
  return new RefusedError(`What is left of it is ${underHold(cases)}`, thenFinish("Release the hold"));
}

function lastUnlock(remaining: Remaining[]): Date | null {
  const times = remaining.flatMap(({ lockedUntil }) => lockedUntil?.getTime() ?? []);
  return times.length > 0 ? new Date(Math.max(...times)) : null;
}

function obstacleOf(remaining: Remaining[], lockedUntil: Date | null): ColdthreadError {
  const versions = `The store still has ${counted(remaining.length, "object version")} of it`;
  if (remaining.some(({ legalHold }) => legalHold)) {
    return new RefusedError(`${versions}, under the store's own legal hold`, thenFinish("Lift that hold"));
  }
  if (!lockedUntil) return new UnavailableError(versions, { hint: "Run it again." });
  return new RefusedError(`${versions}, locked until ${lockedUntil.toISOString()}`, thenFinish("Wait until then"));
}
