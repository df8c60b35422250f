import type { Sql } from "../db/sql.js";
import type { ObjectRef } from "../store/store.js";
import { ARCHIVE_FIELDS, type ArchiveRecord } from "./archives.js";

// The archives as the store sees them: by key.

export interface Pin extends ArchiveRecord {
  damage: string | null;
}

export async function readPins(sql: Sql, keys: string[]): Promise<Map<string, Pin>> {
  const pins = await sql.query<Pin>(
    `select ${ARCHIVE_FIELDS}, a.damage from coldthread.archives a where key = any($1)`,
    [keys],
  );
  return new Map(pins.map((pin) => [pin.key, pin]));
}

export async function hasPins(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.archives limit 1")).length > 0;
}

/** A stretch of the store's listing. */
export interface Stretch {
  after: string;
  /** Null for the last. */
  through: string | null;
  keys: string[];
}

const PAGE = 500;

/** The archives that belong in the stretch, and are not in it. */
export async function* unlistedPins(sql: Sql, { after, through, keys }: Stretch): AsyncGenerator<ArchiveRecord[]> {
  for (let from: string | undefined = after; from !== undefined; ) {
    const page: ArchiveRecord[] = await sql.query<ArchiveRecord>(
      `select ${ARCHIVE_FIELDS} from coldthread.archives a
        where key > $1 and ($2::text is null or key <= $2) and key <> all($3) order by key limit ${PAGE}`,
      [from, through, keys],
    );
    if (page.length > 0) yield page;
    from = page.at(PAGE - 1)?.key;
  }
}

/** For an object that has just been read whole and found to be the one that its record describes. A copy has no legal hold. */
export async function repin(sql: Sql, { key, versionId }: ObjectRef): Promise<void> {
  await sql.query(
    `update coldthread.archives set version_id = $2, checked_at = now(), damage = null,
      legal_hold = legal_hold and version_id is not distinct from $2 where key = $1`,
    [key, versionId],
  );
}

/** Makes way for the real records of objects that can now be read. */
export async function dropUnread(sql: Sql, keys: string[]): Promise<void> {
  await sql.query("delete from coldthread.archives where key = any($1) and sha256 = ''", [keys]);
}

export function pinsUnder(sql: Sql, prefix: string): Promise<ArchiveRecord[]> {
  return sql.query(`select ${ARCHIVE_FIELDS} from coldthread.archives a where key > $1 and key < $1 || '~'`, [prefix]);
}

/** Those that are neither an archive nor an upload of this catalog. */
export async function unknownKeys(sql: Sql, keys: string[]): Promise<string[]> {
  if (keys.length === 0) return [];
  const rows = await sql.query<{ key: string }>(
    `select unnest($1::text[]) collate "C" as key except select key from coldthread.archives where key = any($1)
      except select key from coldthread.intents where key = any($1)`,
    [keys],
  );
  return rows.map(({ key }) => key);
}

type LabelFile = Pick<ArchiveRecord, "schema" | "threadId" | "key"> & { file: string };

export async function* labelFilePages(sql: Sql): AsyncGenerator<LabelFile[]> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const page: LabelFile[] = await sql.query<LabelFile>(
      `select schema_name as schema, thread_id as "threadId", key, unnest(label_files) as file from (
        select * from coldthread.archives where key > $1 and label_files is not null order by key limit ${PAGE}) a order by key`,
      [after],
    );
    yield page;
    after = page.at(-1)?.key;
  }
}
