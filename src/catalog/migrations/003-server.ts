export const server: string = `
-- A token has 256 random bits, so a plain SHA-256 hides it.
create table coldthread.tokens (
  id uuid primary key default gen_random_uuid(),
  name text not null,
  hash bytea not null unique,
  roles text[] not null,
  created_by text not null,
  created_at timestamptz not null default now(),
  expires_at timestamptz,
  last_used_at timestamptz,
  revoked_at timestamptz
);
create unique index tokens_name on coldthread.tokens (lower(name)) where revoked_at is null;

-- Each rests on a named token, or has a proof that ties it to a secret which only the server has.
create table coldthread.sessions (
  hash bytea primary key,
  name text not null,
  roles text[] not null,
  token_id uuid references coldthread.tokens on delete cascade,
  proof text check ((proof is null) <> (token_id is null)),
  expires_at timestamptz not null
);

-- The overview's costly figures, as last taken in each hour. They name no thread.
create table coldthread.measurements (
  schemas text[] not null,
  hour timestamptz not null,
  at timestamptz not null,
  took_ms float8 not null,
  figures jsonb not null,
  primary key (schemas, hour)
);

-- Stands for as long as the thread's epoch does, and goes with the thread.
create table coldthread.failed_restores (
  id int generated always as identity unique,
  schema_name text collate "C" not null,
  thread_id text collate "C" not null,
  epoch int not null,
  actor text not null,
  problem jsonb not null,
  failed_at timestamptz not null default now(),
  primary key (schema_name, thread_id),
  foreign key (schema_name, thread_id) references coldthread.threads on delete cascade
);

create index archives_damaged on coldthread.archives (schema_name, thread_id) where damage is not null;
create index threads_not_archived on coldthread.threads (status, schema_name, thread_id) where status <> 'archived';
`;
