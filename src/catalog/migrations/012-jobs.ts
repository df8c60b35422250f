import { copyGrants } from "./grants.js";

export const jobs: string = `
create table coldthread.jobs (
  id text primary key,
  kind text not null,
  -- The job that this one is a batch of, and the one that it repeats.
  parent_id text references coldthread.jobs on delete cascade,
  retry_of text,
  -- While a job is unfinished, it answers every request with its key.
  key text,
  -- What its queue's name starts with. Null for a job that runs where it was asked for.
  queue text,
  actor text not null,
  case_name text,
  status text not null default 'waiting' check (status in ('waiting', 'running', 'done', 'partial', 'paused', 'failed')),
  -- Counts the times that it was taken up. Only the latest taker may write.
  attempt int not null default 0,
  failures int not null default 0,
  crashes int not null default 0,
  stop boolean not null default false,
  created_at timestamptz not null default now(),
  due_at timestamptz not null default now(),
  started_at timestamptz,
  seen_at timestamptz not null default now(),
  finished_at timestamptz,
  -- Only these four may name a thread. They are json, since jsonb refuses a NUL and half a surrogate pair.
  request json,
  state json,
  result json,
  problem json,
  -- Null if nobody is watching.
  progress jsonb,
  -- The rest is for sweeps, which are numbered, and stay once they have ended.
  run int unique,
  mode text,
  schemas text[],
  slot timestamptz,
  -- It archives from all threads: the kind of run whose absence monitoring must notice.
  is_full boolean not null default false,
  -- Its limits and the ages that replace the policy's.
  asked jsonb,
  totals jsonb
);
create index jobs_parent on coldthread.jobs (parent_id) where parent_id is not null;
create index jobs_key on coldthread.jobs using hash (key) where key is not null;
create index jobs_unfinished on coldthread.jobs (created_at) where finished_at is null;
create index jobs_scheduled on coldthread.jobs (run) where slot is not null;
create index jobs_with_details on coldthread.jobs (created_at) where request is not null or result is not null or run is null;

insert into coldthread.jobs (id, kind, run, mode, actor, slot, is_full, created_at, started_at, seen_at, finished_at, totals, problem, status)
  select 'sweep-' || id, 'sweep', id, mode, actor, slot, nightly, started_at, started_at, seen_at, finished_at, totals,
    case when error is not null then json_build_object('code', 'failed', 'exitCode', 1, 'retryable', false, 'message', error) end,
    case when finished_at is null then 'running' when error like 'Deletion was paused by %' then 'paused'
      when error is not null then 'failed' when totals->>'stopped' is not null then 'partial' else 'done' end
  from coldthread.runs;

${copyGrants("coldthread.runs", "coldthread.jobs")}

drop table coldthread.runs;
`;
