import { identifier, literal, type Sql } from "../db/sql.js";
import { type Layout, rowsOf } from "./layout.js";
import { hasColumn, isShallow, keyColumns, type PerTable, TABLE_NAMES, type TableName } from "./tables.js";

/** One table's rows of a thread, matched by key between a restored copy and the live table. */
export interface TableComparison {
  restored: number;
  live: number;
  /** Equal in every column that both have. */
  same: number;
  changed: number;
  /** Of those changed, the writes that the savers overwrite: errors, interrupts and their answers. */
  overwritten: number;
  changedColumns: string[];
  onlyRestored: number;
  onlyLive: number;
  /** Of those only live, the ones that belong to a checkpoint older than the copy's head. */
  onlyLiveEarlier: number;
}

export interface Comparison {
  tables: PerTable<TableComparison>;
  /** The live thread has a checkpoint newer than any that was restored. */
  advanced: boolean;
  /** Columns that only one side has, as `table.column`. */
  unmatchedColumns: string[];
}

interface Sides {
  restored: Layout;
  live: Layout;
  threadId: string;
  headCheckpointId: string | null;
}

/** Compares the values themselves, with none of the archive's digests. One statement, so one view of the live rows. */
export async function compareThread(sql: Sql, sides: Sides): Promise<Comparison> {
  const tables = TABLE_NAMES.map((table) => `'${table}', (select to_json(t) from (${compareTable(sides, table)}) t)`);
  const newest = (layout: Layout): string => {
    const id = isShallow(layout.tables) ? "(checkpoint::jsonb->>'id')" : "checkpoint_id::text";
    return `(select coalesce(max(${id} collate "C"), '') ${rowsOf(layout, "checkpoints", [sides.threadId])})`;
  };
  const [found] = await sql.query<Omit<Comparison, "unmatchedColumns">>(
    `select json_build_object(${tables.join(", ")}) as tables, ${newest(sides.live)} > ${newest(sides.restored)} as advanced`,
  );
  if (!found) throw new Error("A comparison returned no row");
  const unmatchedColumns = [...columnsOnlyIn(sides.live, sides.restored), ...columnsOnlyIn(sides.restored, sides.live)];
  return { ...found, unmatchedColumns };
}

function compareTable({ restored, live, threadId, headCheckpointId }: Sides, table: TableName): string {
  const shared = restored.tables[table].columns.filter(({ name }) => hasColumn(live.tables[table], name));
  const value = (side: string, name: string): string => `${side}.${identifier(name)}::text collate "C"`;
  const key = keyColumns(table, live.tables[table]).filter((name) => hasColumn(restored.tables[table], name));
  const differences = shared.map(({ name, type }) => {
    const differs =
      type === "bytea"
        ? `r.${identifier(name)} is distinct from l.${identifier(name)}::bytea`
        : `${value("r", name)} is distinct from ${value("l", name)}`;
    return `case when ${differs} then ${literal(name)} end`;
  });
  const dated = key.includes("checkpoint_id") && headCheckpointId !== null;
  return `
    with pairs as materialized (
      select r.thread_id is not null as restored, l.thread_id is not null as live,
        case when r.thread_id is not null and l.thread_id is not null
          then array_remove(array[${differences.join(", ")}], null) end as columns,
        ${table === "checkpoint_writes" ? "l.idx < 0" : "false"} as overwritable,
        ${dated ? `${value("l", "checkpoint_id")} < ${literal(headCheckpointId)}` : "false"} as earlier
      from (select * ${rowsOf(restored, table, [threadId])}) r full join (select * ${rowsOf(live, table, [threadId])}) l
        on ${key.map((name) => `${value("r", name)} = ${value("l", name)}`).join(" and ")})
    select count(*) filter (where restored) as restored, count(*) filter (where live) as live,
      count(*) filter (where columns = '{}') as same, count(*) filter (where columns <> '{}') as changed,
      count(*) filter (where columns <> '{}' and overwritable) as overwritten,
      array(select distinct unnest(columns) from pairs order by 1) as "changedColumns",
      count(*) filter (where not live) as "onlyRestored", count(*) filter (where not restored) as "onlyLive",
      count(*) filter (where not restored and earlier) as "onlyLiveEarlier"
    from pairs`;
}

function columnsOnlyIn(one: Layout, other: Layout): string[] {
  return TABLE_NAMES.flatMap((table) =>
    one.tables[table].columns
      .filter(({ name }) => !hasColumn(other.tables[table], name))
      .map((c) => `${table}.${c.name}`),
  );
}
