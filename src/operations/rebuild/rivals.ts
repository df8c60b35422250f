import { createHash } from "node:crypto";
import { type ArchiveRecord, isUnread } from "../../catalog/archives.js";
import { splitRows } from "../../db/copy-format.js";
import type { Context } from "../context.js";
import { claimedGeneration, inOrderOfWriting } from "../reading/chain.js";
import { readPinned } from "../reading/read-pinned.js";

// Two objects claim one generation when a process died between its upload and its commit, or when two databases
// used one store. Nothing in the store says which was committed, so only the rows can decide.

/** Those of a thread's `found` archives whose every row is in another of the same generation, which is kept. */
export async function redundant(
  context: Context,
  pinned: ArchiveRecord[],
  found: ArchiveRecord[],
): Promise<ArchiveRecord[]> {
  const kept = pinned.filter((archive) => !isUnread(archive));
  const spare: ArchiveRecord[] = [];
  for (const archive of inOrderOfWriting(found).reverse()) {
    const keeper = kept.find((other) => claimedGeneration(other) === archive.generation);
    const contained = keeper && (await holdsEveryRow(context, keeper, archive).catch(() => false));
    (contained ? spare : kept).push(archive);
  }
  return spare;
}

/** The latest claimant has the generation, unless it is taken. Each other one gets the next number that is free. */
export function numbered(pinned: ArchiveRecord[], found: ArchiveRecord[]): ArchiveRecord[] {
  const taken = new Set(pinned.map(({ generation }) => generation));
  const take = (archive: ArchiveRecord): ArchiveRecord => {
    let { generation } = archive;
    while (taken.has(generation)) generation++;
    taken.add(generation);
    return { ...archive, generation };
  };
  const first: ArchiveRecord[] = [];
  const others: ArchiveRecord[] = [];
  for (const archive of inOrderOfWriting(found).reverse()) {
    if (taken.has(archive.generation)) others.push(archive);
    else first.push(take(archive));
  }
  return [...first, ...others.reverse().map(take)];
}

async function holdsEveryRow(context: Context, keeper: ArchiveRecord, other: ArchiveRecord): Promise<boolean> {
  const lacking = new Set<string>();
  await eachRow(context, other, (digest) => lacking.add(digest));
  await eachRow(context, keeper, (digest) => lacking.delete(digest));
  return lacking.size === 0;
}

function eachRow(context: Context, archive: ArchiveRecord, visit: (digest: string) => void): Promise<void> {
  return readPinned(context, archive, {
    async member(table, file) {
      for await (const rows of splitRows(file)) {
        for (const { pieces } of rows) {
          visit(
            pieces.reduce((hash, piece) => hash.update(piece), createHash("sha256").update(table)).digest("base64"),
          );
        }
      }
    },
  });
}
