// Named tokens for `serve`, and the sessions of those who have signed in. The catalog holds only their hashes.

import { createHash, randomBytes } from "node:crypto";
import { NotFoundError, RefusedError, toProblem, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { appendJournal } from "../catalog/journal.js";
import type { Context, Log } from "../core/context.js";
import { claimStore, requireCatalog } from "../core/init.js";
import type { Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { ROLES, type Role } from "../settings/settings.js";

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

export interface TokenRequest {
  /** The journal names the token's caller by it. */
  name: string;
  roles: string[];
  /** Milliseconds. With none, it lasts until it is revoked. */
  lifetime?: number | undefined;
}

/** A name may not hold a colon, which marks the names of callers who have no named token, such as `env:api-token`. */
const TOKEN_NAME = /^[\p{L}\p{N}]([\p{L}\p{M}\p{N} ._@+-]{0,78}[\p{L}\p{M}\p{N}])?$/u;

/** The result is the only place where the token itself ever appears. */
export async function addToken(context: Context, request: TokenRequest): Promise<Token & { token: string }> {
  const { db, author } = context;
  const { name, lifetime } = request;
  if (!TOKEN_NAME.test(name)) {
    throw new UsageError(`${quoted(name)} cannot be a token's name`, {
      hint: "Use up to 80 letters and digits, with spaces or . _ @ + - between them.",
    });
  }
  const roles = parseRoles(request.roles);
  await claimStore(context);
  const token = `ct_${newSecret()}`;
  return db.transaction(async (tx) => {
    const added = await insertToken(tx, { name, roles, lifetime, hash: hashOfSecret(token), createdBy: author.actor });
    if (!added) {
      throw new RefusedError(`There is already a token named ${quoted(name)}`, {
        hint: "Choose another name, or run `coldthread token revoke` first.",
      });
    }
    await appendJournal(tx, author, [{ action: "token add", details: { name, roles } }]);
    return { ...added, token };
  });
}

/** Lists revoked tokens too. */
export async function listTokens(context: Context): Promise<Token[]> {
  await requireCatalog(context);
  return readTokens(context.db);
}

/** Takes effect with the next request, on every server, and also ends the sessions that were opened with the token. */
export async function revokeToken(context: Context, name: string): Promise<Token> {
  await requireCatalog(context);
  return context.db.transaction(async (tx) => {
    const token = TOKEN_NAME.test(name) ? await markRevoked(tx, name) : undefined;
    if (!token) {
      throw new NotFoundError(`No token named ${quoted(name)} is in force`, { hint: "Run `coldthread token list`." });
    }
    await appendJournal(tx, context.author, [{ action: "token revoke", details: { name: token.name } }]);
    return token;
  });
}

export function newSecret(): string {
  return randomBytes(32).toString("base64url");
}

export function hashOfSecret(secret: string): Buffer {
  return createHash("sha256").update(secret).digest();
}

function parseRoles(words: string[]): Role[] {
  const given = words.map((word) => word.trim().toLowerCase());
  const unknown = given.find((word) => !ROLES.some((role) => role === word));
  if (given.length > 0 && unknown === undefined) return ROLES.filter((role) => given.includes(role));
  throw new UsageError(unknown === undefined ? "A token needs a role" : `There is no role ${quoted(unknown)}`, {
    hint: `The roles are ${ROLES.join(", ")}.`,
  });
}

const TOKEN_FIELDS = `id, name, roles, created_by as "createdBy", created_at as "createdAt", expires_at as "expiresAt",
  last_used_at as "lastUsedAt", revoked_at as "revokedAt"`;
export const TOKEN_IS_VALID = "revoked_at is null and coalesce(tokens.expires_at > now(), true)";

/** Undefined if the name is taken. `lifetime` is in milliseconds. */
export async function insertToken(
  sql: Sql,
  token: Pick<Token, "name" | "roles" | "createdBy"> & { hash: Buffer; lifetime: number | undefined },
): Promise<Token | undefined> {
  const [added] = await sql.query<Token>(
    `insert into coldthread.tokens (name, hash, roles, created_by, expires_at)
      values ($1, $2, $3, $4, now() + $5 * interval '1 ms') on conflict do nothing returning ${TOKEN_FIELDS}`,
    [token.name, token.hash, token.roles, token.createdBy, token.lifetime],
  );
  return added;
}

export function readTokens(sql: Sql): Promise<Token[]> {
  return sql.query<Token>(`select ${TOKEN_FIELDS} from coldthread.tokens order by name, created_at`);
}

/** Returns the valid token with that hash, and records its use. */
export async function useToken(sql: Sql, hash: Buffer, log: Log): Promise<Token | undefined> {
  const [token] = await sql.query<Token & { noted: boolean | null }>(
    `select ${TOKEN_FIELDS}, last_used_at > now() - interval '1 min' as noted from coldthread.tokens
      where hash = $1 and ${TOKEN_IS_VALID}`,
    [hash],
  );
  if (token && !token.noted) {
    // The time of last use is only information, so the request goes on if it cannot be written. Three causes are
    // no fault: above READ COMMITTED two uses conflict (40001), and the database (25006) or role (42501) may only read.
    await sql
      .query("update coldthread.tokens set last_used_at = now() where id = $1", [token.id])
      .catch((error: unknown) => {
        if (["40001", "25006", "42501"].includes(sqlState(error) ?? "")) return;
        log.warn({ error: toProblem(error).message }, "A token's use could not be recorded");
      });
  }
  return token;
}

export async function hasValidToken(sql: Sql): Promise<boolean> {
  return (await sql.query(`select from coldthread.tokens where ${TOKEN_IS_VALID} limit 1`)).length > 0;
}

export async function markRevoked(sql: Sql, name: string): Promise<Token | undefined> {
  const [token] = await sql.query<Token>(
    `update coldthread.tokens set revoked_at = now() where lower(name) = lower($1) and revoked_at is null
      returning ${TOKEN_FIELDS}`,
    [name],
  );
  return token;
}

export interface SessionRecord {
  name: string;
  roles: Role[];
  tokenId: string | null;
  proof: string | null;
  expiresAt: Date;
}

const SESSION_FIELDS = `name, roles, token_id as "tokenId", proof, expires_at as "expiresAt"`;

/** Also deletes the sessions that have expired. `lifetime` is in milliseconds. */
export async function insertSession(
  sql: Sql,
  hash: Buffer,
  { name, roles, tokenId, proof }: Omit<SessionRecord, "expiresAt">,
  lifetime: number,
): Promise<Date> {
  const [session] = await sql.query<SessionRecord>(
    `with expired as (delete from coldthread.sessions where expires_at < now())
      insert into coldthread.sessions values ($1, $2, $3, $4, $5, now() + $6 * interval '1 ms') returning ${SESSION_FIELDS}`,
    [hash, name, roles, tokenId, proof, lifetime],
  );
  if (!session) throw new Error("An insert returned no row");
  return session.expiresAt;
}

/** Undefined once it has expired, or its token is no longer valid. */
export async function readSession(sql: Sql, hash: Buffer): Promise<SessionRecord | undefined> {
  const [session] = await sql.query<SessionRecord>(
    `select ${SESSION_FIELDS} from coldthread.sessions where hash = $1 and expires_at > now()
      and (token_id is null or exists (select from coldthread.tokens where id = token_id and ${TOKEN_IS_VALID}))`,
    [hash],
  );
  return session;
}

export async function dropSession(sql: Sql, hash: Buffer): Promise<void> {
  await sql.query("delete from coldthread.sessions where hash = $1", [hash]);
}
