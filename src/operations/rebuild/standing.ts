import type { ArchiveRecord } from "../../catalog/archives.js";
import type { StatusChange, ThreadRecord } from "../../catalog/threads.js";
import type { Span } from "../../checkpoints/lineage.js";
import { forgottenKeyOf } from "../../store/object-names.js";
import { newestOf } from "../reading/chain.js";

export interface Evidence {
  /** As the catalog had it. */
  record: ThreadRecord;
  archives: ArchiveRecord[];
  /** Those of `archives` that the catalog has only now learnt of. */
  added: ArchiveRecord[];
  marks: Set<string>;
  /** The keys of archives that another database wrote. */
  setAside: Set<string>;
  /** Of the rows in Postgres. */
  span: Span | undefined;
}

/**
 * A thread keeps its status unless the store knows of something later. Otherwise it is `archived`, even if it has
 * rows: only a merge can show that they are all of it, and until then nothing should take them for that.
 */
export function standingOf({ record, archives, added, marks, setAside, span }: Evidence): StatusChange {
  const { threadId } = record;
  // `forget` marks a thread's newest archive, whoever wrote it.
  const counts = ({ key }: ArchiveRecord): boolean =>
    !setAside.has(key) || (record.epoch === 0 && marks.has(forgottenKeyOf(key)));
  const newest = newestOf(archives.filter(counts));
  if (!newest) return record;
  const { generation, headCheckpointId: head } = newest;
  const usedSince = span !== undefined && head !== null && span.first <= head && span.last > head;
  if (isMarked(newest, archives, marks) && !usedSince) return { threadId, status: "forgotten", generation };
  // A live thread has no generation if its rows continue none of its archives.
  const settled =
    record.generation === null ? record.epoch > 0 : archives.some((each) => each.generation === record.generation);
  if (!added.includes(newest) && settled) return record;
  const trimmed = newest.kind === "trim" && head !== null && span?.keptByTrim.includes(head);
  return { threadId, status: trimmed ? "trimmed" : "archived", generation };
}

/** What a run in flight added to a forgotten conversation has no mark of its own. */
function isMarked(archive: ArchiveRecord, archives: ArchiveRecord[], marks: Set<string>): boolean {
  if (marks.has(forgottenKeyOf(archive.key))) return true;
  const parent = archive.needsParent && archives.find(({ generation }) => generation === archive.parent);
  return parent ? isMarked(parent, archives, marks) : false;
}
