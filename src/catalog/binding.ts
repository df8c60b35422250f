import type { Sql } from "../db/sql.js";
import type { StoreIdentity } from "../store/marker.js";

export interface Binding extends StoreIdentity {
  /** The catalog was bound in another database, of which this one is a copy. */
  copied: boolean;
}

/** A dump and reload, or `CREATE DATABASE … TEMPLATE`, changes one of the two. A failover changes neither. */
async function databaseId(sql: Sql): Promise<string> {
  const [access] = await sql.query<{ granted: boolean }>(
    "select has_function_privilege('pg_control_system()', 'execute') as granted",
  );
  const cluster = access?.granted ? "(select system_identifier from pg_control_system())" : "''";
  const [row] = await sql.query<{ id: string }>(
    `select concat(${cluster}, '/', oid) as id from pg_database where datname = current_database()`,
  );
  return row?.id ?? "";
}

export async function readBinding(sql: Sql): Promise<Binding | null> {
  const [row] = await sql.query<StoreIdentity & { database: string }>(
    "select store_id as id, encode(salt, 'hex') as salt, database_id as database from coldthread.control where store_id is not null",
  );
  return row ? { id: row.id, salt: row.salt, copied: row.database !== (await databaseId(sql)) } : null;
}

export async function writeBinding(sql: Sql, store: StoreIdentity): Promise<void> {
  await sql.query("update coldthread.control set store_id = $1, salt = decode($2, 'hex'), database_id = $3", [
    store.id,
    store.salt,
    await databaseId(sql),
  ]);
}

/** Whether anything in the catalog points into the store. */
export async function usesStore(sql: Sql): Promise<boolean> {
  const [row] = await sql.query<{ used: boolean }>(
    "select exists (select from coldthread.archives) or exists (select from coldthread.intents) as used",
  );
  return row?.used !== false;
}

export async function recordClaims(sql: Sql, tokens: string[]): Promise<void> {
  await sql.query("insert into coldthread.claims select unnest($1::text[]) on conflict do nothing", [tokens]);
}

export async function unknownClaims(sql: Sql, tokens: string[]): Promise<string[]> {
  const rows = await sql.query<{ token: string }>(
    "select unnest($1::text[]) as token except select token from coldthread.claims where token = any($1)",
    [tokens],
  );
  return rows.map((row) => row.token);
}

/** Whether the store that the catalog is bound to was ever marked. */
export async function hasClaims(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.claims limit 1")).length > 0;
}

export async function dropClaims(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.claims");
}

/** The store and the database that the catalog was bound to, as one name. */
export async function readDeployment(sql: Sql): Promise<string> {
  const [row] = await sql.query<{ name: string }>(
    "select concat(store_id, '/', database_id) as name from coldthread.control",
  );
  return row?.name ?? "";
}

export async function isRebuilding(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.control where rebuilding")).length > 0;
}

export async function setRebuilding(sql: Sql, rebuilding: boolean): Promise<void> {
  await sql.query("update coldthread.control set rebuilding = $1", [rebuilding]);
}
