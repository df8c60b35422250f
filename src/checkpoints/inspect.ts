import type { Sql } from "../db/sql.js";
import { type Layout, tableOf } from "./layout.js";
import { TABLE_NAMES } from "./tables.js";

const TABLE_PRIVILEGES = ["select", "insert", "update", "delete"] as const;
export type TablePrivilege = (typeof TABLE_PRIVILEGES)[number];

/** One of LangGraph's tables as the connected role finds it. */
export interface TableInspection {
  /** Quoted. */
  name: string;
  /** Whether the role may use the table's schema. */
  reachable: boolean;
  denied: TablePrivilege[];
  /** Whether row-level security applies to this role. */
  rowsHidden: boolean;
  partitioned: boolean;
  /** Whether the table, or each of its partitions, has an index that starts with `thread_id`. */
  indexed: boolean;
}

/** Something that destroys nothing, but can keep a thread from leaving or from coming back as it was. */
export interface Snag {
  kind: "inbound key" | "outbound key" | "insert trigger";
  name: string;
  /** The table that has the trigger, or the one at the key's other end. */
  table: string;
}

const INSERT_TRIGGER_BIT = 4;

/** Reads only Postgres's own catalog, so it needs no privilege. */
export function inspectTables(sql: Sql, layout: Layout): Promise<TableInspection[]> {
  return sql.query<TableInspection>(
    `select t.quoted as name, has_schema_privilege(n.oid, 'usage') as reachable,
        array(select p from unnest($4::text[]) p where not has_table_privilege(c.oid, p)) as denied,
        row_security_active(c.oid) as "rowsHidden", c.relkind = 'p' as partitioned,
        not exists (select from (select c.oid where c.relkind = 'r'
            union all select relid from pg_partition_tree(c.oid) where isleaf) leaf
          where not exists (select from pg_index i join pg_class x on x.oid = i.indexrelid
              join pg_am m on m.oid = x.relam join pg_attribute a on (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0])
            where i.indrelid = leaf.oid and i.indisvalid and i.indpred is null and m.amname = 'btree'
              and a.attname = 'thread_id')) as indexed
      from unnest($2::name[], $3::text[]) with ordinality t(name, quoted, place)
        join pg_class c on c.relname = t.name join pg_namespace n on n.oid = c.relnamespace
      where n.nspname = $1::text order by t.place`,
    [layout.schema, TABLE_NAMES, TABLE_NAMES.map((table) => tableOf(layout, table)), TABLE_PRIVILEGES],
  );
}

/** The copies that partitions hold of a key or trigger are left out, and so is coldthread's own guard. */
export function findSnags(sql: Sql, layout: Layout): Promise<Snag[]> {
  return sql.query<Snag>(
    `with family as (select root::oid from unnest($1::regclass[]) root
        union select relid from unnest($1::regclass[]) root, pg_partition_tree(root)),
      keys as (select * from pg_constraint where contype = 'f' and conparentid = 0)
      select 'inbound key' as kind, conname as name, conrelid::regclass::text as "table" from keys
        where confdeltype in ('a', 'r') and confrelid in (table family) and conrelid not in (table family)
      union all select 'outbound key', conname, confrelid::regclass::text from keys
        where conrelid in (table family) and confrelid not in (table family)
      union all select 'insert trigger', tgname, tgrelid::regclass::text
        from pg_trigger join pg_proc p on p.oid = tgfoid join pg_namespace n on n.oid = p.pronamespace
        where tgrelid in (table family) and not tgisinternal and tgenabled in ('O', 'A') and tgparentid = 0
          and tgtype & ${INSERT_TRIGGER_BIT} > 0 and n.nspname <> 'coldthread'
      order by 1, 2`,
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
}
