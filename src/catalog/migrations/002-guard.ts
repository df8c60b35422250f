export const guard: string = `
-- When a read-through saver last worked on each schema.
create table coldthread.savers (
  schema_name text collate "C" primary key,
  seen_at timestamptz not null default now()
);

-- Whether a new conversation has begun under the id of an archived or forgotten thread. No restore can go under it.
create function coldthread.started_anew(in_schema text, id text) returns boolean
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  checkpoints regclass := to_regclass(format('%I.checkpoints', in_schema));
  id_type regtype;
  linked boolean;
  head text;
  anew boolean;
begin
  select min(atttypid) filter (where attname = 'thread_id'), bool_or(attname = 'checkpoint_id') into id_type, linked
    from pg_attribute where attrelid = checkpoints;
  select coalesce(a.head_checkpoint_id, '') into head
    from coldthread.threads t join coldthread.archives a using (schema_name, thread_id, generation)
    where t.schema_name = in_schema and t.thread_id = id
      -- Writes and a subgraph's rows can land before their conversation's first checkpoint. Alone they are no earlier one.
      and (t.status = 'forgotten' or a.needs_parent
        or case when (a.row_counts->>'checkpoints')::bigint > 0 then a.head_checkpoint_id is not null or not linked
          else (a.row_counts->>'checkpoint_blobs')::bigint > 0 end);
  if head is null or checkpoints is null then return false; end if;
  execute format('select exists (select from %s where thread_id = $1::%s and checkpoint_ns = '''' and %s)',
      checkpoints, id_type,
      case when linked then 'parent_checkpoint_id is null and checkpoint_id::text collate "C" > $2' else 'true' end)
    into anew using id, head;
  return anew;
end $$;

-- The trigger. Its argument is the schema, since a partition may lie in another. It is volatile so that the lookup
-- takes a new snapshot once the lock is held, and runs as its owner so that the application needs no rights here.
create function coldthread.guard() returns trigger
  language plpgsql volatile security definer set search_path = pg_catalog, pg_temp as $$
declare
  in_schema text := tg_argv[0];
  id text := new.thread_id::text;
begin
  if current_setting('coldthread.restoring', true) = 'on' then return new; end if;
  if current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
    raise exception using errcode = 'CT002', message = format(
      'coldthread: a %s transaction cannot see whether a thread is archived. Write checkpoints at READ COMMITTED, or run \`coldthread guard off\`.',
      upper(current_setting('transaction_isolation')));
  end if;
  perform pg_advisory_xact_lock_shared(coldthread.thread_lock_key(in_schema, id));
  perform from coldthread.threads where schema_name = in_schema and thread_id = id and status = 'archived';
  if not found then return new; end if;
  if coldthread.started_anew(in_schema, id) then return new; end if;
  -- The advice is in the message because many drivers drop the hint.
  raise exception using errcode = 'CT001', message = format(
    'coldthread: thread %s in schema %s is archived. Run \`coldthread restore ID\` with this id, then start the turn again.',
    to_json(id), to_json(in_schema));
end $$;

-- The read-through saver's check. A procedure, because only one of those can leave a REPEATABLE READ default behind
-- within a single statement. The status is null while another process is working on the thread.
create procedure coldthread.check_thread(in_schema text, id text, namespace text,
    inout status text default null, inout epoch int default null, inout bound boolean default null,
    inout oldest text default null)
  language plpgsql as $$
declare
  id_type regtype;
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    commit;
    set transaction isolation level read committed;
  end if;
  if not pg_try_advisory_xact_lock_shared(coldthread.thread_lock_key(in_schema, id)) then return; end if;
  select coalesce(t.status, 'live'), coalesce(t.epoch, 0), c.store_id is not null and not c.rebuilding
    into status, epoch, bound
    from coldthread.control c left join coldthread.threads t on t.schema_name = in_schema and t.thread_id = id;
  if status in ('archived', 'forgotten') then
    if coldthread.started_anew(in_schema, id) then status := 'live'; end if;
  elsif status = 'trimmed' then
    select atttypid into id_type from pg_attribute
      where attrelid = format('%I.checkpoints', in_schema)::regclass and attname = 'thread_id';
    execute format('select checkpoint_id::text from %I.checkpoints c where thread_id = $1::%s and checkpoint_ns = $2
        order by c.checkpoint_id limit 1', in_schema, id_type)
      into oldest using id, namespace;
  end if;
end $$;
`;
