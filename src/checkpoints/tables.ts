/** The tables that hold a thread, in the order in which they are archived and restored. */
export const TABLE_NAMES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"] as const;
export type TableName = (typeof TABLE_NAMES)[number];
export type PerTable<T> = Record<TableName, T>;

export interface Column {
  name: string;
  /** As `format_type` prints it. */
  type: string;
  notNull: boolean;
  /** The default's SQL expression. */
  default: string | null;
}

/** What it takes to read a table's rows and to create it again. */
export interface TableShape {
  /** In the table's order. Generated columns are left out, as `COPY` leaves them out. */
  columns: Column[];
  primaryKey: string[];
  /** Plain b-tree indexes on columns. */
  indexes: { name: string; columns: string[] }[];
}

export function perTable<T>(valueFor: (table: TableName) => T): PerTable<T> {
  return {
    checkpoints: valueFor("checkpoints"),
    checkpoint_blobs: valueFor("checkpoint_blobs"),
    checkpoint_writes: valueFor("checkpoint_writes"),
  };
}

export function totalOf(counts: PerTable<number>): number {
  return TABLE_NAMES.reduce((sum, table) => sum + counts[table], 0);
}

export function hasColumn(shape: TableShape, name: string): boolean {
  return shape.columns.some((column) => column.name === name);
}

/** The shallow saver keeps one checkpoint for each namespace, and overwrites it. */
export function isShallow(tables: PerTable<TableShape>): boolean {
  return !hasColumn(tables.checkpoints, "checkpoint_id");
}

const KEY_COLUMNS: PerTable<string[]> = {
  checkpoints: ["checkpoint_ns", "checkpoint_id"],
  checkpoint_blobs: ["checkpoint_ns", "channel", "version"],
  checkpoint_writes: ["checkpoint_ns", "checkpoint_id", "task_id", "idx"],
};

/** What tells a row from the others of its thread, whatever primary key the table was given. */
export function keyColumns(table: TableName, shape: TableShape): string[] {
  return KEY_COLUMNS[table].filter((name) => hasColumn(shape, name));
}
