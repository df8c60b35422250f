import type { Sql } from "../db/sql.js";

// A claim is recorded here, then put in the store, and removed only by whoever has put a later one there.

export async function recordClaim(sql: Sql, token: string): Promise<void> {
  await sql.query(
    `insert into coldthread.claims (token, made_at)
      select $1, greatest(clock_timestamp(), max(made_at) + interval '1 microsecond') from coldthread.claims`,
    [token],
  );
}

export async function recordStoredClaim(sql: Sql, token: string): Promise<void> {
  await sql.query("update coldthread.claims set stored = true where token = $1", [token]);
}

export async function recordRemovedClaims(sql: Sql, tokens: string[]): Promise<void> {
  if (tokens.length > 0)
    await sql.query("update coldthread.claims set removed_at = clock_timestamp() where token = any($1)", [tokens]);
}

/** For those that a rebuild finds in the store. */
export async function adoptClaims(sql: Sql, tokens: string[]): Promise<void> {
  await sql.query(
    `insert into coldthread.claims (token, made_at) select unnest($1::text[]), '-infinity'
      on conflict (token) do update set removed_at = null`,
    [tokens],
  );
}

/** Those of the tokens that the catalog knows, and whether each one's upload has ended. */
export async function knownClaims(sql: Sql, tokens: string[]): Promise<Map<string, boolean>> {
  const rows = await sql.query<{ token: string; stored: boolean }>(
    "select token, stored from coldthread.claims where token = any($1)",
    [tokens],
  );
  return new Map(rows.map(({ token, stored }) => [token, stored]));
}

export interface ClaimComparison {
  /** The store has a claim that the catalog never made. */
  strange: boolean;
  /** The store lacks the catalog's newest claim, or has one again that was removed. */
  outdated: boolean;
}

/** The catalog is asked both before and after the store, since other processes stake claims meanwhile. */
export async function compareClaims(sql: Sql, list: () => Promise<string[]>): Promise<ClaimComparison> {
  const [before] = await sql.query<{ now: string; newest: string | null }>(
    "select to_json(clock_timestamp()) as now, to_json(max(made_at)) as newest from coldthread.claims where stored",
  );
  const tokens = await list();
  const [comparison] = await sql.query<ClaimComparison>(
    `select count(*) < cardinality($1::text[]) as strange, coalesce(bool_or(removed_at < $2), false)
        or ($3::timestamptz is not null and not coalesce(bool_or(made_at >= $3), false)) as outdated
      from coldthread.claims where token = any($1)`,
    [tokens, before?.now, before?.newest],
  );
  return comparison as ClaimComparison;
}

/** Whether the store that the catalog is bound to was ever marked. */
export async function hasClaims(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.claims limit 1")).length > 0;
}

export async function dropClaims(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.claims");
}
