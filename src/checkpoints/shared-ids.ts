import { RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Sql } from "../db/sql.js";
import { keyColumns, type Layout, TABLE_NAMES, type TableName, tableOf } from "./layout.js";

/** A unique index of one of the three tables, or what it or one of its partitions is partitioned by. */
interface Key {
  table: TableName;
  /** Null for a partition key. */
  index: string | null;
  /** Whether it holds for every row of the table. */
  whole: boolean;
  /** The columns that it names, also through an expression or a generated column. */
  columns: { name: string; isTime: boolean; default: string | null }[];
}

/** Columns that the savers fill, beside those of their own keys. They differ between rows, never between tenants. */
const SAVERS_COLUMNS = ["thread_id", "checkpoint_ns", "checkpoint_id", "parent_checkpoint_id", "task_path", "channel"];
/** The default of a surrogate key, or of a time that is kept as a number or text. */
const MADE_UP = /^identity$|nextval\(|uuid\w*\(|now\(\)|_timestamp\(\)|CURRENT_(DATE|TIME)|LOCALTIME/;

const KEYS = `
  with family as (
    select relname as name, c.oid as root, coalesce(relid, c.oid) as member
    from pg_class c join pg_namespace n on n.oid = relnamespace left join pg_partition_tree(c.oid) on true
    where nspname = $1::text and relname = any($2::name[])),
  keys as (
    select name, member, indexrelid::regclass::text as index, member = root and indpred is null and indisvalid as whole,
        (indkey::int2[])[:indnkeyatts - 1] as numbers, pg_get_expr(indexprs, member) as expressions
      from family join pg_index on indrelid = member where indisunique
    union all select name, member, null, false, partattrs::int2[], pg_get_expr(partexprs, member)
      from family join pg_partitioned_table on partrelid = member)
  select name as "table", index, whole, coalesce((
      select json_agg(json_build_object('name', attname, 'isTime', typcategory = 'D',
        'default', case when attidentity = '' then pg_get_expr(adbin, adrelid) else 'identity' end) order by attnum)
      from pg_attribute join pg_type t on t.oid = atttypid left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
      where attrelid = member and attnum > 0 and attgenerated = ''
        and (attnum = any(numbers) or quote_ident(attname) = any(words))), '[]') as columns
    from keys, lateral (select array(
      select (regexp_matches(concat_ws(' ', expressions, string_agg(pg_get_expr(adbin, adrelid), ' ')), '"[^"]*"|\\w+', 'g'))[1]
      from pg_attribute join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
      where attrelid = member and attnum = any(numbers) and attgenerated <> '') as words) read
    order by 1, 2`;

/**
 * A thread is told from others by its id alone. Where a column such as a tenant's is part of a row's identity, two
 * conversations can share an id, and would be judged, archived and erased as one.
 */
export async function refuseSharedIds(sql: Sql, layout: Layout): Promise<void> {
  const keys = await sql.query<Key>(KEYS, [layout.schema, TABLE_NAMES]);
  for (const table of TABLE_NAMES) {
    const own = keyColumns(table, layout.tables[table]);
    const added = ({ columns }: Key): Key["columns"] =>
      columns.filter(({ name, isTime }) => !isTime && !own.includes(name) && !SAVERS_COLUMNS.includes(name));
    const tenants = (key: Key): Key["columns"] => added(key).filter((column) => !MADE_UP.test(column.default ?? ""));
    const has = ({ columns }: Key, names: string[]): boolean => columns.some(({ name }) => names.includes(name));
    const identities = keys.filter(
      (key) => key.table === table && (key.index === null || (has(key, ["thread_id"]) && has(key, own))),
    );
    if (identities.some((key) => key.whole && added(key).length === 0)) continue;
    const shared = identities.find((key) => tenants(key).length > 0);
    if (!shared) continue;
    const where = shared.index === null ? "partition key" : `unique index ${shared.index}`;
    const names = tenants(shared)
      .map(({ name }) => quoted(name))
      .join(", ");
    throw new RefusedError(
      `${tableOf(layout, table)} has ${names} in its ${where}, so different conversations can share one thread id`,
      {
        hint:
          "coldthread tells threads apart by their id alone. Give each tenant a schema of its own; or, if no id is " +
          `shared, add a unique index on (${["thread_id", ...own].join(", ")}).`,
      },
    );
  }
}
