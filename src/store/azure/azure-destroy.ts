import type { BlobItem } from "@azure/storage-blob";
import pLimit from "p-limit";
import { DAY } from "../../settings/duration.js";
import type { Destroyed, ObjectRef, Remaining } from "../store.js";
import type { Container } from "./container.js";
import { nullOn } from "./failures.js";

type Entry = BlobItem & { key: string };

const AT_ONCE = 8;
const EVERYTHING = {
  includeVersions: true,
  includeSnapshots: true,
  includeDeleted: true,
  includeUncommitedBlobs: true,
};

/**
 * Deletes every blob, version, snapshot and uncommitted block under `prefix`, or with `exact` of that key alone.
 * Nothing can purge what soft delete keeps, so that remains, as if locked until the account lets it go.
 */
export async function destroy(container: Container, prefix: string, exact = false): Promise<Destroyed> {
  const limit = pLimit(AT_ONCE);
  const list = async (): Promise<Entry[]> => {
    const entries: Entry[] = [];
    for await (const entry of container.blobs(prefix, EVERYTHING)) {
      // A key sorts before every other key that it is a prefix of.
      if (exact && entry.key !== prefix) break;
      entries.push(entry);
    }
    return entries;
  };
  const deleteEach = async (objects: ObjectRef[]): Promise<number> => {
    const deleted = await limit.map(objects, (object) => deleteBlob(container, object)).finally(limit.clearQueue);
    return deleted.filter(Boolean).length;
  };

  let entries = await list();
  const present = entries.filter(({ deleted }) => !deleted);
  // An unfinished upload is listed as empty. It goes first, so that it cannot still become an object.
  for (const { key, properties } of present) if (!properties.contentLength) await dropBlocks(container, key);
  const keys = [...new Set(present.map(({ key }) => key))];
  let removed = await deleteEach(keys.map((key) => ({ key })));
  if (keys.length > 0) entries = await list();
  // With versioning, deleting a blob turns it into a version. Only then can that be deleted.
  const versions = entries.filter(
    ({ deleted, versionId, isCurrentVersion }) => !deleted && versionId && !isCurrentVersion,
  );
  if (versions.length > 0) {
    removed = await deleteEach(versions);
    entries = await list();
  }
  return { removed, remaining: entries.map(remainingOf) };
}

/** Whether there was an object to delete. */
async function deleteBlob(container: Container, object: ObjectRef): Promise<boolean> {
  const options = object.versionId ? {} : { deleteSnapshots: "include" as const };
  const deleted = await container.send("remove", object, (blob) => blob.delete(options)).catch(nullOn("BlobNotFound"));
  return deleted !== null;
}

/** Uncommitted blocks stay for a week, unless a commit leaves them out. */
export async function dropBlocks(container: Container, key: string): Promise<void> {
  const blocks = await container
    .send("remove", { key }, (blob) => blob.getBlockList("uncommitted"))
    .catch(nullOn("BlobNotFound"));
  if (!blocks?.uncommittedBlocks?.length) return;
  const empty = await container
    .send("remove", { key }, (blob) => blob.commitBlockList([], { conditions: { ifNoneMatch: "*" } }))
    .catch(nullOn("BlobAlreadyExists", "ConditionNotMet"));
  if (!empty) return;
  await container
    .send("remove", { key }, (blob) => blob.delete({ conditions: { ifMatch: empty.etag } }))
    .catch(nullOn("BlobNotFound", "ConditionNotMet"));
}

function remainingOf({ key, versionId, deleted, properties }: Entry): Remaining {
  // Azure counts whole days, rounded down.
  const lockedUntil = deleted ? new Date(Date.now() + ((properties.remainingRetentionDays ?? 0) + 1) * DAY) : null;
  return { key, versionId: versionId ?? null, lockedUntil, legalHold: false };
}
