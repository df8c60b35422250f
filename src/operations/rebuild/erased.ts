import { readArchives } from "../../catalog/archives.js";
import {
  readTombstones,
  recordErasureRequest,
  recordTombstone,
  reopenTombstones,
  type Tombstone,
} from "../../catalog/erasures.js";
import { lockThread } from "../../catalog/locks.js";
import { unlistedPins } from "../../catalog/pins.js";
import { dropArchives, dropThread } from "../../catalog/removal.js";
import { knownSchemas } from "../../catalog/threads.js";
import type { ThreadFacts } from "../../checkpoints/facts.js";
import { findLayout } from "../../checkpoints/layout.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import { databaseTime } from "../../db/clock.js";
import type { Database } from "../../db/database.js";
import { parseThreadKey, threadDigest, threadPrefix } from "../../store/object-names.js";
import { quoted } from "../../text.js";
import type { StoredTombstone } from "../erasing/stored.js";
import { schemasOf } from "../schemas.js";
import { threadIdPages } from "../sweep/candidates.js";
import type { NamedObject } from "./listing.js";
import { addNotice, type Rebuild } from "./report.js";

/** Records an erasure, and takes out of the catalog what an old backup still has of the thread. */
export async function adoptTombstone(db: Database, tombstone: StoredTombstone): Promise<void> {
  const { digest, throughGeneration } = tombstone;
  await recordTombstone(db, { ...tombstone, finishedAt: tombstone.erasedAt });
  const prefix = threadPrefix(digest);
  for await (const pins of unlistedPins(db, { after: prefix, through: `${prefix}~`, keys: [] })) {
    const dead = pins.filter(({ key }) => (parseThreadKey(key)?.generation ?? Infinity) <= throughGeneration);
    if (!dead[0]) continue;
    const { schema, threadId } = dead[0];
    await db.transaction(async (tx) => {
      await lockThread(tx, schema, threadId);
      await dropArchives(tx, dead);
      if ((await readArchives(tx, schema, [threadId])).length === 0) await dropThread(tx, schema, threadId);
    });
  }
}

/** Leaves out what a lock, a failure or a late upload has kept of an erased thread, and has its erasure come up again. */
export async function withoutErased({ context, report }: Rebuild, objects: NamedObject[]): Promise<NamedObject[]> {
  const tombstones = await readTombstones(
    context.db,
    objects.map(({ digest }) => digest),
  );
  const isDead = ({ digest, generation }: NamedObject): boolean =>
    generation <= (tombstones.get(digest)?.throughGeneration ?? 0);
  const dead = objects.filter(isDead);
  if (dead.length > 0)
    await reopenTombstones(
      context.db,
      dead.map(({ digest }) => digest),
    );
  report.erased += dead.length;
  return objects.filter((object) => !isDead(object));
}

/** A backup can bring back the live rows of a thread that was erased since. A rebuild deletes none, so it asks. */
export async function findErasedRows({ context, identity, report }: Rebuild): Promise<void> {
  const { db, author } = context;
  if ((await db.query("select from coldthread.tombstones limit 1")).length === 0) return;
  for (const schema of new Set([...(await schemasOf(context)), ...(await knownSchemas(db))])) {
    const layout = await findLayout(db, schema);
    for await (const { ids } of threadIdPages(db, { layouts: layout ? [layout] : [] })) {
      const digestOf = (threadId: string): string => threadDigest(identity.salt, schema, threadId);
      const tombstones = await readTombstones(db, ids.map(digestOf));
      const erased = ids.filter((id) => tombstones.has(digestOf(id)));
      if (!layout || erased.length === 0) continue;
      for (const facts of await db.transaction((tx) => surveyThreads(tx, layout, erased))) {
        const { threadId } = facts;
        const same = isErasedConversation(facts, tombstones.get(digestOf(threadId)));
        const name = `Thread ${quoted(threadId)} in schema ${quoted(schema)} was erased`;
        if (same === "unknown")
          addNotice(report, `${name}, and has rows with no time. If they are the old ones, erase it again.`);
        if (same !== true) continue;
        const grounds = { reason: "A backup brought it back.", overrideRetention: true, requestedBy: author.actor };
        await recordErasureRequest(db, {
          schema,
          threadId,
          ...grounds,
          case: author.case ?? null,
          requestedAt: await databaseTime(db),
        });
        addNotice(report, `${name}, and a backup has brought its rows back. Run \`coldthread erase --pending --yes\`.`);
      }
    }
  }
}

function isErasedConversation({ firstActivity }: ThreadFacts, tombstone: Tombstone | undefined): boolean | "unknown" {
  return firstActivity && tombstone?.lastActivity ? firstActivity <= tombstone.lastActivity : "unknown";
}
