// Finished threads in the tables of LangGraph's Python saver, made in SQL because a runtime would take hours.
import { Database } from "../src/db/database.js";

export interface Shape {
  threads: number;
  /** In each thread. */
  checkpoints: number;
  /** Of incompressible data in each version of `messages`. By default a few. */
  messageBytes?: number;
}

const NO_LIMITS = { lockTimeout: 0, statementTimeout: 0 };

/** A new database. Thread ids are random, and rows lie in the order in which the threads ran, all in 2024. */
export async function createThreads(serverUrl: string, shape: Shape): Promise<{ url: string; drop(): Promise<void> }> {
  const url = Object.assign(new URL(serverUrl), { pathname: "/threads" }).href;
  // Production databases rarely have the C collation, and comparing ids in any other costs more.
  await run(serverUrl, "create database threads template template0 locale_provider icu icu_locale 'en-US'");
  await run(url, tables(shape), "vacuum analyze", "checkpoint");
  return { url, drop: () => run(serverUrl, "drop database threads with (force)") };
}

async function run(url: string, ...statements: string[]): Promise<void> {
  const db = new Database({ databaseUrl: url }, NO_LIMITS, 1);
  try {
    for (const statement of statements) await db.query(statement);
  } finally {
    await db.close();
  }
}

function tables({ threads, checkpoints, messageBytes }: Shape): string {
  const id = (step: string): string =>
    `'1ef' || lpad(to_hex(t), 5, '0') || '-' || lpad(to_hex(${step}), 4, '0') || '-6000-8000-47de3521f635'`;
  const version = (step: string): string => `lpad((${step})::text, 32, '0') || '.0.6658482685249167'`;
  const message = messageBytes
    ? `(select string_agg(sha256((t || ':' || s || ':' || n)::bytea), '') from generate_series(1, ${messageBytes >> 5}) n)`
    : `'["hi"]'::bytea`;
  return `
    set jit = off; set maintenance_work_mem = '256MB';
    create temporary view steps as select t, md5(t::text)::uuid::text as thread_id, ''::text as checkpoint_ns, s
      from (select t, generate_series(1, ${checkpoints}) s from generate_series(1, ${threads}) t) numbers;
    create table checkpoints as select thread_id, checkpoint_ns, ${id("s")} as checkpoint_id,
      case when s > 1 then ${id("s - 1")} end as parent_checkpoint_id, null::text as type,
      jsonb_build_object('v', 4, 'id', ${id("s")}, 'ts', '2024-04-01T07:48:53.317Z',
        'versions_seen', jsonb_build_object('__input__', '{}'::jsonb,
          '__start__', jsonb_build_object('__start__', ${version("1")}),
          'agent', jsonb_build_object('branch:to:agent', ${version("s - 1")}),
          'tools', jsonb_build_object('branch:to:tools', ${version("s - 1")})),
        'channel_versions', jsonb_build_object('messages', ${version("s")}, '__start__', ${version("least(s, 2)")},
          'branch:to:agent', ${version("s")}, 'branch:to:tools', ${version("s - 1 + s % 2")})) as checkpoint,
      jsonb_build_object('step', s - 2, 'source', 'loop', 'parents', '{}'::jsonb) as metadata
      from steps;
    create table checkpoint_blobs as select thread_id, checkpoint_ns, channel, ${version("s")} as version,
      case when channel = 'messages' then 'json' else 'empty' end as type,
      case when channel = 'messages' then ${message} end as blob
      from (select *, unnest(array['messages', '__start__', 'branch:to:agent', 'branch:to:tools']) channel from steps) c
      where case channel when '__start__' then s < 3 when 'branch:to:tools' then s % 2 = 1 else true end;
    create table checkpoint_writes as select thread_id, checkpoint_ns, ${id("s")} as checkpoint_id, thread_id as task_id,
      idx, (array['messages', 'branch:to:agent'])[idx + 1] as channel, 'json'::text as type, '"x"'::bytea as blob,
      '~__pregel_pull, agent'::text as task_path
      from (select *, generate_series(0, 1) idx from steps where s < ${checkpoints}) w;
    alter table checkpoints add primary key (thread_id, checkpoint_ns, checkpoint_id);
    alter table checkpoint_blobs add primary key (thread_id, checkpoint_ns, channel, version);
    alter table checkpoint_writes add primary key (thread_id, checkpoint_ns, checkpoint_id, task_id, idx);
    create index on checkpoints (thread_id);
    create index on checkpoint_blobs (thread_id);
    create index on checkpoint_writes (thread_id);`;
}
