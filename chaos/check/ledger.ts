import type pg from "pg";
import { numbersIn } from "./tags.js";

export const TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"] as const;

/** One thing that happened to one exact row, recorded in the transaction that did it. */
export interface Entry {
  /** Only the application's own deletes are recorded. */
  event: "written" | "overwritten" | "deleted" | "restored";
  /** Milliseconds, with a fraction. */
  at: number;
  thread: string;
  /** The table and the row's primary key. */
  key: string;
  /** Of every byte of the row. */
  digest: string;
  /** The checkpoint that the row is, or holds writes of. */
  checkpoint: string | null;
  parent: string | null;
  /** For a checkpoint, the keys of the blobs that it names. */
  blobs: string[] | null;
}

const digestOf = (row: string): string => `encode(sha256(record_send(${row})), 'hex')`;

const LEDGER = `
  create schema chaos;
  create table chaos.ledger (id bigint generated always as identity, event text, thread text, key text, digest text,
    checkpoint text, parent text, blobs text[], at float8 default extract(epoch from clock_timestamp()) * 1000);
  create function chaos.record() returns trigger language plpgsql security definer as $$
  declare
    restoring boolean := session_user <> 'app';
    key text; checkpoint text; parent text; blobs text[];
  begin
    if tg_op = 'DELETE' then
      insert into chaos.ledger (event, thread, digest) values ('deleted', old.thread_id, ${digestOf("old")});
      return null;
    elsif tg_table_name = 'checkpoint_blobs' then
      key := concat_ws('/', 'blob', new.checkpoint_ns, new.channel, new.version);
    elsif tg_table_name = 'checkpoint_writes' then
      key := concat_ws('/', 'write', new.checkpoint_ns, new.checkpoint_id, new.task_id, new.idx);
      checkpoint := new.checkpoint_id;
    else
      key := concat_ws('/', 'checkpoint', new.checkpoint_ns, new.checkpoint_id);
      checkpoint := new.checkpoint_id;
      parent := new.parent_checkpoint_id;
      blobs := array(select concat_ws('/', 'blob', new.checkpoint_ns, v.key, v.value)
        from jsonb_each_text(new.checkpoint->'channel_versions') v);
    end if;
    if tg_op = 'UPDATE' and not restoring then
      insert into chaos.ledger values (default, 'overwritten', old.thread_id, key, ${digestOf("old")});
    end if;
    insert into chaos.ledger values (default, case when restoring then 'restored' else 'written' end,
      new.thread_id, key, ${digestOf("new")}, checkpoint, parent, blobs);
    return null;
  end $$;`;

/** For the setting `allowTriggers`. */
export const DELETE_TRIGGER = "ledger_of_deletes";

type Database = Pick<pg.Pool, "query">;

export interface LiveRows {
  digests: Set<string>;
  /** The numbers of the messages in them. */
  said: Set<number>;
}

export async function installLedger(db: Database, schemas: string[]): Promise<void> {
  await db.query(LEDGER);
  for (const table of tablesOf(schemas)) {
    await db.query(`
      create trigger ledger after insert or update on ${table} for each row execute function chaos.record();
      create trigger ${DELETE_TRIGGER} after delete on ${table} for each row when (session_user = 'app')
        execute function chaos.record()`);
  }
}

export async function readLedger(db: Database, since = 0): Promise<Entry[]> {
  return (await db.query<Entry>("select * from chaos.ledger where at >= $1 order by at, id", [since])).rows;
}

export async function readLiveRows(db: Database, schemas: string[]): Promise<LiveRows> {
  const selects = tablesOf(schemas).map((table) => `select ${digestOf("r")} as digest, record_send(r) from ${table} r`);
  const { rows } = await db.query<{ digest: string; record_send: Buffer }>(selects.join(" union all "));
  return {
    digests: new Set(rows.map(({ digest }) => digest)),
    said: new Set(rows.flatMap((row) => numbersIn(row.record_send.toString("latin1")))),
  };
}

/** The type of each column, by `schema.table`. */
export async function readColumnTypes(db: Database, schemas: string[]): Promise<Map<string, number[]>> {
  const { rows } = await db.query<{ name: string; types: number[] }>(
    `select name, array_agg(atttypid::int order by attnum) as types
      from unnest($1::text[]) name join pg_attribute on attrelid = name::regclass and attnum > 0 group by 1`,
    [tablesOf(schemas)],
  );
  return new Map(rows.map(({ name, types }) => [name, types]));
}

function tablesOf(schemas: string[]): string[] {
  return schemas.flatMap((schema) => TABLES.map((table) => `${schema}.${table}`));
}
