// What pg_repack keeps in the database while it rewrites a table, and leaves there if it is killed: a copy of the
// table, and a log of changes that a trigger fills.

import type { Sql } from "../db/database.js";
import { TABLE_NAMES } from "./layout.js";

/** SQL: the function of pg_repack's trigger. It only adds to the log, which of a deleted row gets the key. */
export const REPACK_TRIGGER_FUNCTION = `select p.oid from pg_proc p
  join pg_depend d on (d.classid, d.objid, d.deptype) = ('pg_proc'::regclass, p.oid, 'e')
  join pg_extension e on e.oid = d.refobjid where e.extname = 'pg_repack' and p.proname = 'repack_trigger'`;

export interface CopiedTable {
  oid: number;
  /** Qualified, and quoted where SQL needs it. */
  name: string;
}

/** The tables, LangGraph's in any schema or the catalog's, of which pg_repack has a copy or a log. Any role may ask. */
export function tablesCopiedByRepack(sql: Sql): Promise<CopiedTable[]> {
  return sql.query<CopiedTable>(
    `select distinct c.oid, format('%I.%I', n.nspname, c.relname) as name
      from pg_class copy join pg_class c on c.oid::text = substring(copy.relname from '^(?:table|log)_(\\d+)$')
        join pg_namespace n on n.oid = c.relnamespace
        join pg_class root on root.oid = coalesce(pg_partition_root(c.oid), c.oid)
      where copy.relnamespace = (select oid from pg_namespace where nspname = 'repack')
        and (root.relname = any($1::name[]) or n.nspname = 'coldthread')
      order by name`,
    [TABLE_NAMES],
  );
}
