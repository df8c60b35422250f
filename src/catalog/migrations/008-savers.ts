export const savers: string = `
-- live_threads says when a wrapper last wrote.
drop table coldthread.savers;

-- An erasure that stands for a user's deletion must not take the next chat under the same id.
alter table coldthread.erasure_requests add while_forgotten boolean;

-- Forgotten only because a sweep found its rows gone. If they come back, it was not deleted.
alter table coldthread.threads add noticed boolean;
create index threads_noticed on coldthread.threads (schema_name, thread_id) where noticed;

create function coldthread.checkpoint_time(id text) returns timestamptz language sql stable parallel safe
  set search_path = pg_catalog, pg_temp
  as $$ select case when id ~* '^[0-9a-f]{8}-[0-9a-f]{4}-6[0-9a-f]{3}-' then timestamptz 'epoch' + interval '1 ms'
    * (('x0' || substr(id, 1, 8) || substr(id, 10, 4) || substr(id, 16, 3))::bit(64)::bigint / 10000 - 12219292800000) end $$;

-- The type of a schema's thread ids, and whether its checkpoints name their parents. Nulls unless it has the table.
-- Callers read that table with their owner's rights, so it must be no view, and its ids of no type that runs code.
create function coldthread.checkpoint_table(in_schema text, out relation oid, out id_type text, out linked boolean)
  language plpgsql stable set search_path = pg_catalog, pg_temp as $$
begin
  select c.oid, case a.atttypid when 'uuid'::regtype then 'uuid' else 'text' end,
      exists (select from pg_attribute where attrelid = c.oid and attname = 'parent_checkpoint_id')
    into relation, id_type, linked
    from pg_class c join pg_namespace n on n.oid = c.relnamespace join pg_attribute a on a.attrelid = c.oid
    where nspname = in_schema::name and relname = 'checkpoints' and relkind in ('r', 'p') and attname = 'thread_id'
      and a.atttypid in ('uuid'::regtype, 'text'::regtype, 'varchar'::regtype);
end $$;

-- Whether the thread has a checkpoint that starts a conversation, in any root namespace, and is newer than this one.
create function coldthread.starts_after(in_schema text, id text, checkpoint text) returns boolean
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  shape record := coldthread.checkpoint_table(in_schema);
  found_start boolean;
begin
  if shape.relation is null then return false; end if;
  execute format('select exists (select from %I.checkpoints where thread_id = $1::%s
        and (checkpoint_ns = '''' or metadata::jsonb->''parents'' = ''{}'' and metadata::jsonb->>''source'' in (''input'', ''loop'')
          and metadata::jsonb->''step'' <> ''-2'')
        and %s)', in_schema, shape.id_type,
      case when shape.linked then 'parent_checkpoint_id is null and checkpoint_id::text collate "C" > $2'
        else 'checkpoint::jsonb->>''id'' is distinct from $2' end)
    into found_start using id, checkpoint;
  return found_start;
end $$;

create or replace function coldthread.started_anew(in_schema text, id text) returns boolean
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  head text;
begin
  select coalesce(a.head_checkpoint_id, '') into head
    from coldthread.threads t join coldthread.archives a using (schema_name, thread_id, generation)
    where t.schema_name = in_schema and t.thread_id = id
      -- Writes and a subgraph's rows can land before their conversation's first checkpoint. Alone they are no earlier one.
      and (t.status = 'forgotten' or a.needs_parent
        or case when (a.row_counts->>'checkpoints')::bigint > 0 then a.head_checkpoint_id is not null
          else (a.row_counts->>'checkpoint_blobs')::bigint > 0 end);
  return head is not null and coldthread.starts_after(in_schema, id, head);
end $$;

-- Whether the thread still has the newest checkpoint of its archive.
create function coldthread.has_archived_head(in_schema text, id text) returns boolean
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  shape record := coldthread.checkpoint_table(in_schema);
  has_head boolean;
begin
  if shape.relation is null then return false; end if;
  execute format('select exists (select from %I.checkpoints where thread_id = $1::%s and %s = $2)', in_schema, shape.id_type,
      case when shape.linked then 'checkpoint_id::text' else 'checkpoint::jsonb->>''id''' end)
    into has_head using id, (select head_checkpoint_id from coldthread.threads
      join coldthread.archives using (schema_name, thread_id, generation) where schema_name = in_schema and thread_id = id);
  return has_head;
end $$;

-- Whether a row that names this checkpoint carries on a conversation that has been erased.
create function coldthread.continues_erased(in_schema text, id text, checkpoint text) returns boolean
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  ended timestamptz;
begin
  select last_activity into ended from coldthread.tombstones where thread_digest = (
    select encode(sha256(salt || convert_to(in_schema, 'UTF8') || decode('00', 'hex') || convert_to(id, 'UTF8')), 'hex')
    from coldthread.control);
  if ended is null then return false; end if;
  return coalesce(coldthread.checkpoint_time(checkpoint) <= ended, false)
    and not exists (select from coldthread.threads where schema_name = in_schema and thread_id = id);
end $$;

-- A thread's labels that its rows do not carry, as they are to be noted for a copy whose oldest checkpoint is this one.
create function coldthread.labels_for_copy(in_schema text, given_id text, oldest text) returns jsonb
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  id text := given_id;
begin
  if (coldthread.checkpoint_table(in_schema)).id_type = 'uuid' then id := given_id::uuid::text; end if;
  return (select coalesce(jsonb_agg(jsonb_build_object('key', label.key, 'value', each_value, 'first', oldest,
        'origin', case when a.owners->>label.key = each_value then 'input' else 'answer' end)), '[]')
      from coldthread.threads t join coldthread.archives a using (schema_name, thread_id, generation),
        jsonb_each(a.labels) label, jsonb_array_elements_text(label.value) each_value
      where t.schema_name = in_schema and t.thread_id = id and not coldthread.started_anew(in_schema, id))
    || coalesce((select labels from coldthread.live_threads where schema_name = in_schema and thread_id = id), '[]');
end $$;

-- Whether a call on a trimmed thread reaches further back than its rows do.
create function coldthread.needs_history(in_schema text, id text, namespace text, needs text, own text, whole boolean)
  returns boolean language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  shape record := coldthread.checkpoint_table(in_schema);
  oldest text;
begin
  if shape.linked is not true or needs is null and whole is not true then return false; end if;
  execute format('select (select checkpoint_id::text from %1$I.checkpoints c where thread_id = $1::%2$s and checkpoint_ns = $2
      order by c.checkpoint_id limit 1)', in_schema, shape.id_type)
    into oldest using id, namespace;
  -- The oldest checkpoint lost its parent to the trim itself, which kept all that it needs.
  if (oldest is not null and (whole or needs collate "C" < oldest and own is distinct from oldest)) is not true then return false; end if;
  -- Without the archive's head these rows are a new chat, or what the application has pruned itself.
  return coldthread.has_archived_head(in_schema, id);
end $$;

-- All that a wrapper asks of coldthread for a live or a new thread. docs/returning-users.md has the two JSON objects.
create function coldthread.saver_call(in_schema text, given_id text, call jsonb) returns jsonb
  language plpgsql volatile security definer set search_path = pg_catalog, pg_temp set row_security = off as $$
declare
  relation oid;
  id_type regtype;
  id text := given_id;
  needs text := call->>'needs';
  own text := call->>'own';
  origin text := call->>'write';
  alone boolean := coalesce(call->'alone' = 'true', false);
  status text;
  epoch int;
  bound boolean;
  keys text[];
  has_tombstone boolean;
  next text := 'ok';
  noticed boolean;
  noted jsonb;
  kept jsonb;
  given jsonb;
  fresh jsonb;
begin
  -- As checkpoint_table, a call of which would take a quarter of this function's time.
  select c.oid, atttypid into relation, id_type from pg_class c join pg_attribute on attrelid = c.oid
    where relnamespace = to_regnamespace(quote_ident(in_schema)) and relname = 'checkpoints' and relkind in ('r', 'p')
      and attname = 'thread_id' and atttypid in ('uuid'::regtype, 'text'::regtype, 'varchar'::regtype);
  if not has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user::text), relation, 'insert') then
    raise exception using errcode = 'insufficient_privilege',
      message = format('coldthread: this role may not write the checkpoints of schema %s', to_json(in_schema));
  end if;
  -- With no table there is no right to check, so nothing may be noted.
  if relation is null then origin := null; own := null; end if;
  -- An older snapshot could miss an archive that committed just before the lock.
  if current_setting('transaction_isolation') in ('repeatable read', 'serializable') then return '{"next": "isolation"}'; end if;
  if id_type = 'uuid'::regtype then id := given_id::uuid::text; end if;
  begin
    if not pg_try_advisory_xact_lock_shared(coldthread.thread_lock_key(in_schema, id)) then return '{"next": "busy"}'; end if;

    select t.status, t.noticed, coalesce(t.epoch, 0), c.store_id is not null and not c.rebuilding, c.label_keys,
        (select true from coldthread.tombstones where thread_digest = encode(
          sha256(c.salt || convert_to(in_schema, 'UTF8') || decode('00', 'hex') || convert_to(id, 'UTF8')), 'hex'))
      into status, noticed, epoch, bound, keys, has_tombstone
      from coldthread.control c left join coldthread.threads t on t.schema_name = in_schema and t.thread_id = id;
    -- Postgres prepares each condition that it reaches anew in every transaction, so the rare ones are nested.
    if status <> 'live' or has_tombstone then
      if status in ('archived', 'forgotten') then
        if not coldthread.started_anew(in_schema, id) then next := status; end if;
        if noticed and coldthread.has_archived_head(in_schema, id) then next := 'ok'; end if;
      elsif status = 'trimmed' then
        if coldthread.needs_history(in_schema, id, coalesce(call->>'namespace', ''), needs, own, call->'history' = 'true') then
          next := 'trimmed';
        end if;
      elsif status is null and needs is not null and (origin is not null or own is not null)
          and coldthread.continues_erased(in_schema, id, needs)
          and not ((coldthread.checkpoint_table(in_schema)).linked and coldthread.starts_after(in_schema, id, '')) then
        next := 'erased';
      end if;
    end if;
    -- Inside the application's transaction the lock would outlast this call, and a restore would wait for it. Only a
    -- write that stands keeps it: leaving this block by an exception gives it back.
    if not alone and (origin is null or next in ('archived', 'trimmed')) then raise sqlstate 'CT000'; end if;
  exception when sqlstate 'CT000' then origin := null;
  end;

  if next = 'erased' then
    -- The wrapper now deletes the rows and ends the run, so the erasure need wait no longer. A run may be some steps
    -- ahead of its writes, so whatever it has begun by now is late too.
    update coldthread.tombstones set last_activity = greatest(last_activity, least(now() + interval '1 min',
          greatest(last_activity, coldthread.checkpoint_time(own), case when origin is not null then clock_timestamp() end))),
        watch_until = case when origin is null then watch_until end
      where thread_digest = coldthread.thread_digest(in_schema, id);
  elsif origin is not null then
    select labels into noted from coldthread.live_threads where schema_name = in_schema and thread_id = id;
    kept := coalesce(noted, '[]');
    if needs is null then
      if call ? 'copyOf' then
        fresh := coldthread.labels_for_copy(in_schema, call->'copyOf'->>0, call->'copyOf'->>1);
      elsif coalesce(call->>'namespace', '') = '' and kept <> '[]' then
        -- What was noted before a conversation's first checkpoint is about one that is gone.
        select coalesce(jsonb_agg(label), '[]') into kept from jsonb_array_elements(kept) label where label->>'first' collate "C" >= own;
      end if;
    end if;
    for place in 0 .. coalesce(jsonb_array_length(call->'labels'), 0) - 1 loop
      given := jsonb_build_object('key', call->'labels'->place->>0, 'value', call->'labels'->place->>1);
      continue when kept @> jsonb_build_array(case origin when 'input' then given || '{"origin": "input"}' else given end);
      fresh := coalesce(fresh, '[]') || (given || jsonb_build_object('origin', origin, 'first', coalesce(own, needs, '')));
    end loop;
    if fresh is not null or own is not null then
      -- Losing the mark alone in a crash only keeps the thread's newest state in Postgres, so it need not wait for the disk.
      if fresh is null and alone then perform set_config('synchronous_commit', 'off', true); end if;
      insert into coldthread.live_threads as t values (in_schema, id, kept || coalesce(fresh, '[]'), own)
        on conflict (schema_name, thread_id) do update set written_at = now(),
          wrapped_checkpoint_id = greatest(t.wrapped_checkpoint_id, own collate "C"),
          labels = case when t.labels = noted then kept else t.labels end || coalesce(fresh, '[]');
    end if;
  end if;
  return jsonb_build_object('next', next, 'epoch', epoch, 'bound', bound, 'keys', keys, 'threadId', id);
end $$;
revoke execute on function coldthread.saver_call from public;

-- Whether a hold covers the thread, or may: it has no owner for a key of a filter, and nothing else rules the filter out.
create function coldthread.may_be_held(in_schema text, thread text) returns boolean
  language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
  shape record;
  wanted jsonb;
  condition record;
  has_value boolean;
  has_owner boolean;
  has_checkpoints boolean;
  possible boolean;
begin
  if exists (select from coldthread.holds where schema_name = in_schema and thread_id = thread and released_at is null) then
    return true;
  end if;
  for wanted in select filter from coldthread.holds
    where thread_id is null and released_at is null and coldthread.matches_pattern(schema_name, in_schema)
  loop
    shape := coldthread.checkpoint_table(in_schema);
    possible := true;
    for condition in select key, btrim(value) as value from jsonb_each_text(wanted) loop
      execute format('select coalesce(bool_or(btrim(value) = $4), false), coalesce(bool_or(owns), false),
          exists (select from %1$I.checkpoints where thread_id = $2::%2$s)
        from (
          select metadata::jsonb->>$3 as value, metadata::jsonb->>''source'' = ''input'' and metadata::jsonb->''parents'' = ''{}'' as owns
            from %1$I.checkpoints where thread_id = $2::%2$s
          union select label->>''value'', label->>''origin'' in (''input'', ''listed'')
            from coldthread.live_threads, jsonb_array_elements(labels) label
            where schema_name = $1 and thread_id = $2 and label->>''key'' = $3
          union select jsonb_array_elements_text(labels->$3), owners->>$3 is not null
            from coldthread.archives where schema_name = $1 and thread_id = $2
        ) labels where btrim(value) <> ''''', in_schema, shape.id_type)
        into has_value, has_owner, has_checkpoints using in_schema, thread, condition.key, condition.value;
      -- A thread's blobs and writes may be deleted after its checkpoints, which had its labels.
      possible := possible and (has_value or has_checkpoints and not has_owner);
    end loop;
    if possible then return true; end if;
  end loop;
  return false;
end $$;
create index holds_filters on coldthread.holds (placed_at) where thread_id is null;

-- The trigger. Its arguments are the schema, since a partition may lie in another, and the column by which a row names
-- an earlier checkpoint. It is volatile so that a lookup takes a new snapshot once the lock is held, and runs as its
-- owner so that the application needs no rights here.
create or replace function coldthread.guard() returns trigger
  language plpgsql volatile security definer set search_path = pg_catalog, pg_temp as $$
declare
  in_schema text := tg_argv[0];
  id text;
  named text;
  status text;
  checked text;
begin
  if current_setting('coldthread.restoring', true) = 'on' then return coalesce(new, old); end if;
  -- Any role may put this function on a table of its own. That must tell it nothing of another schema, and ids are read
  -- with concat, since a cast could run its code.
  if tg_table_schema <> in_schema then
    if (select relnamespace from pg_class where oid = coalesce(pg_partition_root(tg_relid), tg_relid))
      <> to_regnamespace(quote_ident(in_schema)) then return coalesce(new, old); end if;
  end if;
  if tg_op = 'DELETE' then
    id := concat(old.thread_id);
    -- Once for each thread: its labels are in rows that this very statement is deleting.
    checked := concat(in_schema, '/', md5(id));
    if current_setting('coldthread.may_delete', true) is distinct from checked then
      if coldthread.may_be_held(in_schema, id) then
        -- An application may show this to its user, who must not learn of a hold.
        raise exception using errcode = 'CT004', message = format(
          'coldthread: thread %s in schema %s cannot be deleted now. A wrapped saver''s deleteThread hides it instead.',
          to_json(id), to_json(in_schema));
      end if;
      perform set_config('coldthread.may_delete', checked, true);
    end if;
    return old;
  end if;

  id := concat(new.thread_id);
  if current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
    raise exception using errcode = 'CT002', message = format(
      'coldthread: a %s transaction cannot see whether a thread is archived. Write checkpoints at READ COMMITTED, or run \`coldthread guard off\`.',
      upper(current_setting('transaction_isolation')));
  end if;
  perform pg_advisory_xact_lock_shared(coldthread.thread_lock_key(in_schema, id));
  if tg_argv[1] = 'parent_checkpoint_id' then named := concat(new.parent_checkpoint_id);
  elsif tg_argv[1] = 'checkpoint_id' then named := concat(new.checkpoint_id);
  end if;
  if named <> '' and coldthread.continues_erased(in_schema, id, named) then
    raise exception using errcode = 'CT003', message = format(
      'coldthread: thread %s in schema %s was erased while this run was in flight.', to_json(id), to_json(in_schema));
  end if;
  select t.status into status from coldthread.threads t where schema_name = in_schema and thread_id = id;
  if status = 'archived' then
    if coldthread.started_anew(in_schema, id) then return new; end if;
  elsif status = 'trimmed' and tg_argv[1] = 'parent_checkpoint_id' then
    -- A fork from a checkpoint that is only in the archive has run on an empty state, and would become the newest.
    if not coldthread.needs_history(in_schema, id, concat(new.checkpoint_ns), nullif(named, ''), concat(new.checkpoint_id), false) then
      return new;
    end if;
  else return new;
  end if;
  -- The advice is in the message because many drivers drop the hint.
  raise exception using errcode = 'CT001', message = format(
    'coldthread: thread %s in schema %s is archived. Run \`coldthread restore ID\` with this id, then start the turn again.',
    to_json(id), to_json(in_schema));
end $$;
`;
