import type { ArchiveRecord } from "../../catalog/archives.js";
import { condemnObjects } from "../../catalog/intents.js";
import { labelFilesOf } from "../../catalog/labels.js";
import { dropArchives, dropStatuses } from "../../catalog/removal.js";
import { setStatuses, type ThreadRecord } from "../../catalog/threads.js";
import type { Sql } from "../../db/sql.js";
import { forgottenKeyOf } from "../../store/object-names.js";

export interface Retirement {
  record: ThreadRecord;
  going: ArchiveRecord[];
  /** Oldest first. */
  staying: ArchiveRecord[];
}

export interface Retired {
  /** Of the objects to remove. */
  keys: string[];
  /** Archives that now end a forgotten thread, and need their mark in the store. */
  forgotten: ArchiveRecord[];
}

/**
 * Takes archives out of the catalog and leaves their objects to clean-up. The caller has each thread's lock.
 */
export async function retire(sql: Sql, schema: string, threads: Retirement[]): Promise<Retired> {
  const affected = threads.filter(({ going }) => going.length > 0);
  const going = affected.flatMap((thread) => thread.going);
  const labelFiles = await labelFilesOf(
    sql,
    going.map(({ key }) => key),
  );
  const keys = [...going.flatMap(({ key }) => [key, forgottenKeyOf(key)]), ...labelFiles];
  await dropArchives(sql, going);
  await dropStatuses(
    sql,
    schema,
    affected.filter(({ staying }) => staying.length === 0).map(({ record }) => record.threadId),
  );
  const forgotten = affected.flatMap(outlasting);
  await setStatuses(
    sql,
    schema,
    forgotten.map(({ threadId, generation }) => ({ threadId, generation, status: "forgotten" })),
  );
  await condemnObjects(sql, keys);
  return { keys, forgotten };
}

/** An older generation that outlasts the current one is kept for auditors: a returning user must not be given it. */
function outlasting({ record, going, staying }: Retirement): ArchiveRecord[] {
  return going.some(({ generation }) => generation === record.generation) ? staying.slice(-1) : [];
}
