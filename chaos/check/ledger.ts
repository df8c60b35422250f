import type pg from "pg";

export const TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"] as const;

/** One thing that happened to one exact row, recorded in the transaction that did it. */
export interface Entry {
  event: "written" | "overwritten" | "deleted" | "restored";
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
    checkpoint text, parent text, blobs text[]);
  create function chaos.record() returns trigger language plpgsql security definer as $$
  declare
    restoring boolean := session_user <> 'app';
    key text; checkpoint text; parent text; blobs text[];
  begin
    if tg_table_name = 'checkpoint_blobs' then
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

export async function installLedger(db: pg.Pool, schemas: string[]): Promise<void> {
  await db.query(LEDGER);
  for (const table of tablesOf(schemas)) {
    await db.query(
      `create trigger ledger after insert or update on ${table} for each row execute function chaos.record()`,
    );
  }
}

/** Deletes a thread as `deleteThread` would, and excuses just the rows that this removed. Returns how many. */
export async function deleteFromOutside(db: pg.Pool, schema: string, thread: string): Promise<number> {
  const deletes = TABLES.map(
    (table) =>
      `${table}_gone as (delete from ${schema}.${table} r where thread_id = $1 returning ${digestOf("r")} as digest)`,
  );
  const { rowCount } = await db.query(
    `with ${deletes.join()} insert into chaos.ledger (event, thread, digest)
      select 'deleted', $1, digest from (${TABLES.map((table) => `table ${table}_gone`).join(" union all ")}) gone`,
    [thread],
  );
  return rowCount ?? 0;
}

export async function readLedger(db: pg.Pool): Promise<Entry[]> {
  return (await db.query<Entry>("select * from chaos.ledger order by id")).rows;
}

export async function liveDigests(db: pg.Pool, schemas: string[]): Promise<Set<string>> {
  const selects = tablesOf(schemas).map((table) => `select ${digestOf("r")} as digest from ${table} r`);
  return new Set((await db.query<{ digest: string }>(selects.join(" union all "))).rows.map((row) => row.digest));
}

function tablesOf(schemas: string[]): string[] {
  return schemas.flatMap((schema) => TABLES.map((table) => `${schema}.${table}`));
}
