import pg from "pg";

/** Runs one statement and returns its rows. */
export interface Sql {
  query<Row = Record<string, unknown>>(text: string, values?: unknown[]): Promise<Row[]>;
  /** Told that a statement has added to the journal. */
  onJournalled?: (() => void) | undefined;
}

export const identifier: (name: string) => string = pg.escapeIdentifier;

/** For statements that take no parameters, such as `COPY`. */
export const literal: (text: string) => string = pg.escapeLiteral;

export function qualified(schema: string, name: string): string {
  return `${identifier(schema)}.${identifier(name)}`;
}

export function identifiers(names: string[]): string {
  return names.map((name) => identifier(name)).join(", ");
}

/** For jsonb's functions on objects, which fail on any other value. */
export function objectOrNull(json: string): string {
  return `case when jsonb_typeof(${json}) = 'object' then ${json} end`;
}

/** The LIKE pattern for texts that begin with exactly this. */
export function likePrefix(prefix: string): string {
  return `${prefix.replace(/[\\%_]/g, "\\$&")}%`;
}

/** No row has an id with a NUL, and asking Postgres for one would be an error. */
export function storable(ids: string[]): string[] {
  return ids.filter((id) => !id.includes("\0"));
}

const UUID_DIGITS = /^[0-9a-f]{4}(-?[0-9a-f]{4}){7}$/i;

/** As Postgres prints it, for any spelling that a `uuid` column accepts. Null for any other text. */
export function asUuid(text: string): string | null {
  const digits = text.replace(/^\{(.*)\}$/, "$1");
  if (!UUID_DIGITS.test(digits)) return null;
  return digits
    .toLowerCase()
    .replaceAll("-", "")
    .replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

/** Every age is measured on the database's clock, so that workers cannot disagree. */
export async function databaseTime(sql: Sql): Promise<Date> {
  const [row] = await sql.query<{ now: Date }>("select statement_timestamp() as now");
  return row?.now ?? new Date();
}
