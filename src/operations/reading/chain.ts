import type { ArchiveRecord } from "../../catalog/archives.js";
import { DamagedError, NotFoundError } from "../../errors.js";
import { parseThreadKey } from "../../store/object-names.js";
import { quoted } from "../../text.js";

interface Thread {
  schema: string;
  threadId: string;
}

/** One generation among a thread's archives, then the parents that it needs. */
export function chainOf(
  thread: Thread,
  archives: ArchiveRecord[],
  generation: number,
): [ArchiveRecord, ...ArchiveRecord[]] {
  const byGeneration = new Map(archives.map((archive) => [archive.generation, archive]));
  const first = byGeneration.get(generation);
  if (!first) throw noSuchArchive(thread, archives.length > 0 ? generation : undefined);
  const parents: ArchiveRecord[] = [];
  for (let child = first; child.needsParent; ) {
    const parent =
      child.parent !== null && child.parent < child.generation ? byGeneration.get(child.parent) : undefined;
    if (!parent) {
      throw new DamagedError(
        `Generation ${child.parent} of thread ${quoted(thread.threadId)} is missing from the catalog`,
        {
          hint: "Put its object back in the store, then run `coldthread rebuild`.",
        },
      );
    }
    parents.push(parent);
    child = parent;
  }
  return [first, ...parents];
}

export function noSuchArchive({ schema, threadId }: Thread, generation?: number): NotFoundError {
  const what = generation === undefined ? "no archive" : `no generation ${generation}`;
  return new NotFoundError(`Thread ${quoted(threadId)} has ${what} in schema ${quoted(schema)}`, {
    hint: "Run `coldthread list` to see what is archived.",
  });
}

/** The generation that the archive was written as. A rebuild gives it another if two objects claim the same. */
export function claimedGeneration({ key, generation }: ArchiveRecord): number {
  return parseThreadKey(key)?.generation ?? generation;
}

/** Oldest first. */
export function inOrderOfWriting(archives: ArchiveRecord[]): ArchiveRecord[] {
  return [...archives].sort(
    (a, b) => claimedGeneration(a) - claimedGeneration(b) || a.archivedAt.getTime() - b.archivedAt.getTime(),
  );
}

export function newestOf(archives: ArchiveRecord[]): ArchiveRecord | undefined {
  return inOrderOfWriting(archives).at(-1);
}

export function noSuchThread(schema: string, threadId: string): NotFoundError {
  return new NotFoundError(`There is no thread ${quoted(threadId)} in schema ${quoted(schema)}`, {
    hint: "Check the id against the list of threads.",
    cliHint: "Run `coldthread plan --all` to see the threads that there are.",
  });
}
