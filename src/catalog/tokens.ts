import type { Sql } from "../db/sql.js";
import type { Role } from "../settings/roles.js";

export interface Token {
  id: string;
  name: string;
  roles: Role[];
  createdBy: string;
  createdAt: Date;
  expiresAt: Date | null;
  /** To within a minute. */
  lastUsedAt: Date | null;
  revokedAt: Date | null;
}

const FIELDS = `id, name, roles, created_by as "createdBy", created_at as "createdAt", expires_at as "expiresAt",
  last_used_at as "lastUsedAt", revoked_at as "revokedAt"`;
export const TOKEN_IS_VALID = "revoked_at is null and coalesce(tokens.expires_at > now(), true)";

/** Undefined if the name is taken. `lifetime` is in milliseconds. */
export async function insertToken(
  sql: Sql,
  token: Pick<Token, "name" | "roles" | "createdBy"> & { hash: Buffer; lifetime: number | undefined },
): Promise<Token | undefined> {
  const [added] = await sql.query<Token>(
    `insert into coldthread.tokens (name, hash, roles, created_by, expires_at)
      values ($1, $2, $3, $4, now() + $5 * interval '1 ms') on conflict do nothing returning ${FIELDS}`,
    [token.name, token.hash, token.roles, token.createdBy, token.lifetime],
  );
  return added;
}

export function readTokens(sql: Sql): Promise<Token[]> {
  return sql.query<Token>(`select ${FIELDS} from coldthread.tokens order by name, created_at`);
}

/** The valid token with that hash, whose use is noted. */
export async function useToken(sql: Sql, hash: Buffer): Promise<Token | undefined> {
  const [token] = await sql.query<Token & { noted: boolean | null }>(
    `select ${FIELDS}, last_used_at > now() - interval '1 min' as noted from coldthread.tokens
      where hash = $1 and ${TOKEN_IS_VALID}`,
    [hash],
  );
  if (token && !token.noted) {
    // Above READ COMMITTED, two first uses conflict. Neither should fail for that.
    await sql.query("update coldthread.tokens set last_used_at = now() where id = $1", [token.id]).catch(() => {});
  }
  return token;
}

export async function hasValidToken(sql: Sql): Promise<boolean> {
  return (await sql.query(`select from coldthread.tokens where ${TOKEN_IS_VALID} limit 1`)).length > 0;
}

export async function markRevoked(sql: Sql, name: string): Promise<Token | undefined> {
  const [token] = await sql.query<Token>(
    `update coldthread.tokens set revoked_at = now() where lower(name) = lower($1) and revoked_at is null
      returning ${FIELDS}`,
    [name],
  );
  return token;
}
