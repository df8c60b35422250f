import { FORMAT_VERSION } from "../../archive/header.js";
import { type ArchiveRecord, recordOf } from "../../catalog/archives.js";
import { perTable } from "../../checkpoints/tables.js";
import type { Unreadable } from "./examine.js";

const NEVER_EXPIRES = new Date("9999-01-01T00:00:00Z");

/**
 * A record for an object that cannot be read, if its header or a `sibling` in its folder says whose it is. Without
 * one, the thread would seem new, or an older generation would pass for the newest. It pins no digest, so every read
 * of it fails until a rebuild has replaced it.
 */
export function standIn({ object, header }: Unreadable, sibling: ArchiveRecord | undefined): ArchiveRecord | undefined {
  const { key, generation, bytes, modifiedAt } = object;
  // Some rows, so that it counts as a conversation.
  const rows = header?.rows ?? perTable((table) => Number(table === "checkpoints"));
  const summary = { storedBytes: bytes, sha256: "", contentDigest: "", sourceBytes: 0, rows };
  if (header) return { ...recordOf(header, summary, { key }), retainUntil: NEVER_EXPIRES };
  if (!sibling) return undefined;
  return {
    ...sibling,
    ...summary,
    ...{ key, versionId: null, generation, parent: null, needsParent: false, formatVersion: FORMAT_VERSION },
    ...{ owners: {}, kind: "whole", state: "unknown", archivedAt: modifiedAt, retainUntil: NEVER_EXPIRES },
  };
}
