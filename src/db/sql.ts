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
