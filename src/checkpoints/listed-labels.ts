import type { Sql } from "../db/sql.js";
import { identifier } from "../db/sql.js";
import { idPatternKeys, idPatternReader, idPatternRegExp } from "../settings/patterns.js";
import type { LabelSources } from "../settings/settings.js";
import type { FoundLabel } from "./labels.js";
import type { Layout } from "./layout.js";
import type { OpenTable } from "./thread-table.js";
import { isExcused, keysIn, openTable } from "./thread-table.js";

// Labels that stand outside a thread's rows: in the application's table, and in its id.

/** `labels` of the settings, for one schema. */
export interface LabelLists {
  schema: string;
  table?: (OpenTable & { columns: Record<string, string> }) | undefined;
  idPattern?: string | undefined;
}

/** What JavaScript's `trim` removes, as a regular expression of Postgres. */
const SPACE = String.raw`[\t-\r \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]+`;

export async function openLabelLists(
  sql: Sql,
  { table, idPattern }: LabelSources,
  { schema, layout }: { schema: string; layout: Layout | null },
): Promise<LabelLists> {
  if (!table || (await isExcused(sql, table, { schema, layout }))) return { schema, idPattern };
  const open = await openTable(sql, "labels.table", table, schema);
  for (const [key, column] of Object.entries(table.columns)) open.typeOf(`columns.${key}`, column);
  return { schema, idPattern, table: { ...open, columns: table.columns } };
}

export function listedKeys({ table, idPattern }: LabelSources | LabelLists): string[] {
  return [...Object.keys(table?.columns ?? {}), ...(idPattern ? idPatternKeys(idPattern) : [])];
}

/** Of several values that the table has for one key, none is taken for the owner. */
export async function readListedLabels(
  sql: Sql,
  { table, idPattern }: LabelLists,
  threadIds: string[],
): Promise<(threadId: string) => FoundLabel[]> {
  const byKey = new Map<string | null, FoundLabel[]>();
  for (const [key, column] of Object.entries(table?.columns ?? {})) {
    if (!table) break;
    const rows = await sql.query<{ id: string; values: string[] }>(
      `select ${table.idText} as id, array_agg(distinct ${identifier(column)}::text) as values from ${table.name}
       where ${table.ofThreads} and ${identifier(column)} is not null group by 1`,
      [keysIn(table, threadIds)],
    );
    for (const { id, values } of rows) {
      const origin = values.length === 1 ? "listed" : "answer";
      byKey.set(id, [
        ...(byKey.get(id) ?? []),
        ...values.map((value): FoundLabel => ({ key, value, origin, first: "" })),
      ]);
    }
  }
  const inId = idPattern === undefined ? () => [] : idPatternReader(idPattern);
  return (threadId) => [
    ...(byKey.get(table?.keyOf(threadId) ?? null) ?? []),
    ...inId(threadId).map(([key, value]): FoundLabel => ({ key, value, origin: "listed", first: "" })),
  ];
}

/**
 * SQL conditions on the thread id `id`, of which one holds if the lists give it this value, or with null any value.
 * They may hold for other threads too.
 */
export function listedLabelSql(
  { table, idPattern }: LabelLists,
  id: string,
  [key, value]: [key: string, value: string | null],
  bind: (value: unknown) => string,
): string[] {
  const terms: string[] = [];
  const trimmed = (text: string): string => `regexp_replace(${text}, ${bind(`^${SPACE}|${SPACE}$`)}, '', 'g')`;
  if (table && Object.hasOwn(table.columns, key)) {
    const column = trimmed(`${identifier(table.columns[key] ?? "")}::text`);
    const test = value === null ? "<> ''" : `= ${bind(value)}`;
    // Not `in`: a list too large to hash would be read again for each thread.
    terms.push(
      `exists (select from ${table.name} listed where ${table.id} = (${table.keySql(id)}) and ${column} ${test})`,
    );
  }
  if (idPattern !== undefined && idPatternKeys(idPattern).includes(key)) {
    const place = idPatternKeys(idPattern).indexOf(key) + 1;
    const expression = bind(idPatternRegExp(idPattern));
    terms.push(
      value === null
        ? `${id} ~ ${expression}`
        : `coalesce(${trimmed(`(regexp_match(${id}, ${expression}))[${place}]`)} = ${bind(value)}, false)`,
    );
  }
  return terms;
}
