import { identifier, identifiers, qualified, type Sql } from "../db/sql.js";
import { RefusedError } from "../errors.js";
import { quoted } from "../text.js";
import { readShapes } from "./layout.js";
import { type Column, type PerTable, TABLE_NAMES, type TableShape } from "./tables.js";

const LITERAL = /^('([^'\\]|'')*'(::[a-z ]+(\[\])?)?|-?\d+(\.\d+)?|true|false)$/;
const HARMLESS_CALL = /^(now\(\)|clock_timestamp\(\)|gen_random_uuid\(\)|CURRENT_(TIMESTAMP|DATE)|LOCALTIMESTAMP)$/;

/** The default, if it is a constant. */
export function constantDefault(column: Column): string | null {
  return column.default !== null && LITERAL.test(column.default) ? column.default : null;
}

/** Creates whichever of LangGraph's tables the schema lacks, as they were archived. The caller holds the setup lock. */
export async function createMissingTables(
  sql: Sql,
  schema: string,
  tables: PerTable<TableShape>,
  migrations: number[] | null,
): Promise<void> {
  const [found] = await sql.query("select from pg_namespace where nspname = $1", [schema]);
  if (!found) await sql.query(`create schema ${identifier(schema)}`);
  const existing = await readShapes(sql, schema);
  const created: string[] = [];
  for (const table of TABLE_NAMES.filter((name) => !existing[name])) {
    const { columns, primaryKey, indexes } = tables[table];
    const name = qualified(schema, table);
    await requireTypes(sql, columns);
    const key = primaryKey.length > 0 ? [`primary key (${identifiers(primaryKey)})`] : [];
    await sql.query(`create table ${name} (${[...columns.map(definition), ...key].join(", ")})`);
    for (const index of indexes) {
      await sql.query(
        `create index if not exists ${identifier(index.name)} on ${name} (${identifiers(index.columns)})`,
      );
    }
    created.push(name);
  }
  const ledger = qualified(schema, "checkpoint_migrations");
  const [kept] = await sql.query(
    "select from pg_tables where schemaname = $1 and tablename = 'checkpoint_migrations'",
    [schema],
  );
  if (!kept && created.length > 0) {
    await sql.query(`create table ${ledger} (v integer primary key)`);
    await sql.query(`insert into ${ledger} select distinct unnest($1::int[]) order by 1`, [migrations ?? []]);
    created.push(ledger);
  }
  await revokeDefaultGrants(sql, created);
}

/** An archive's types go into SQL, so each must first pass Postgres's own parser as a type and nothing more. */
export async function requireTypes(sql: Sql, columns: Column[]): Promise<void> {
  const [unknown] = await sql.query<{ type: string }>(
    "select type from unnest($1::text[]) type where to_regtype(type) is null",
    [columns.map((column) => column.type)],
  );
  if (unknown) {
    throw new RefusedError(`The archive has a column of type ${quoted(unknown.type)}, which this database lacks`, {
      hint: "Create that type, or its extension, and restore again.",
    });
  }
}

/** An expression from an archive is never run unless it is known. Without its default, a column must allow NULL. */
function definition(column: Column): string {
  const known =
    column.default !== null && HARMLESS_CALL.test(column.default) ? column.default : constantDefault(column);
  const notNull = column.notNull && (column.default === null || known !== null);
  return `${identifier(column.name)} ${column.type}${notNull ? " not null" : ""}${known ? ` default ${known}` : ""}`;
}

/** Default privileges would open restored conversations to roles that nobody chose for them. */
async function revokeDefaultGrants(sql: Sql, tables: string[]): Promise<void> {
  const grants = await sql.query<{ statement: string }>(
    `select distinct format('revoke all on %s from %s', c.oid::regclass,
        case when grantee = 0 then 'public' else grantee::regrole::text end) as statement
      from pg_class c, aclexplode(c.relacl) where c.oid = any($1::regclass[]) and grantee <> c.relowner`,
    [tables],
  );
  for (const { statement } of grants) await sql.query(statement);
}
