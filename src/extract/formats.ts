// Turns a table's rows into one Parquet or JSON Lines file, and such a file back into the same rows.

import { parquetReadObjects } from "hyparquet";
import { type ColumnSource, parquetWriteBuffer } from "hyparquet-writer";
import { type Cell, COLUMNS, type ColumnType, type Row, type Table } from "./tables.js";

export const FORMATS = ["parquet", "jsonl"] as const;
export type ExtractFormat = (typeof FORMATS)[number];

type AnyRow = Record<string, Cell>;

const PARQUET_TYPES = {
  string: { type: "STRING" },
  integer: { type: "INT32" },
  // The library would choose run-length encoding, which Spark reads only from 3.3 on.
  boolean: { type: "BOOLEAN", encoding: "PLAIN" },
  timestamp: { type: "TIMESTAMP" },
} as const satisfies Record<ColumnType, Partial<ColumnSource>>;

/** By default a decoder drops a byte order mark at the start of each text. */
const UTF8 = new TextDecoder("utf-8", { ignoreBOM: true });

export function encodeTable(format: ExtractFormat, table: Table, rows: AnyRow[]): Buffer {
  if (format === "jsonl") return Buffer.from(rows.map((row) => `${JSON.stringify(row)}\n`).join(""));
  const columnData = columnsOf(table).map(([name, type]) => ({
    name,
    data: rows.map((row) => row[name]),
    ...PARQUET_TYPES[type],
  }));
  return Buffer.from(parquetWriteBuffer({ columnData, rowGroupSize: Math.max(1, rows.length) }));
}

/** Only for a file that `encodeTable` made, as its checksum has shown. */
export async function decodeTable<T extends Table>(format: ExtractFormat, table: T, file: Buffer): Promise<Row<T>[]> {
  if (format === "parquet") {
    const parsers = { stringFromBytes: (bytes: Uint8Array) => bytes && UTF8.decode(bytes) };
    return (await parquetReadObjects({ file: new Uint8Array(file).buffer, parsers })) as Row<T>[];
  }
  const times = columnsOf(table).flatMap(([name, type]) => (type === "timestamp" ? name : []));
  const lines = file.toString().split("\n").slice(0, -1);
  return lines.map((line) => {
    const row = JSON.parse(line);
    for (const name of times) row[name] &&= new Date(row[name]);
    return row;
  });
}

function columnsOf(table: Table): [string, ColumnType][] {
  return Object.entries(COLUMNS[table]);
}
