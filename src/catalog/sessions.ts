import type { Sql } from "../db/sql.js";
import type { Role } from "../settings/roles.js";
import { TOKEN_IS_VALID } from "./tokens.js";

export interface SessionRecord {
  name: string;
  roles: Role[];
  tokenId: string | null;
  proof: string | null;
  expiresAt: Date;
}

const FIELDS = `name, roles, token_id as "tokenId", proof, expires_at as "expiresAt"`;

/** Also clears away those that have expired. `lifetime` is in milliseconds. */
export async function insertSession(
  sql: Sql,
  hash: Buffer,
  { name, roles, tokenId, proof }: Omit<SessionRecord, "expiresAt">,
  lifetime: number,
): Promise<Date> {
  const [session] = await sql.query<SessionRecord>(
    `with expired as (delete from coldthread.sessions where expires_at < now())
      insert into coldthread.sessions values ($1, $2, $3, $4, $5, now() + $6 * interval '1 ms') returning ${FIELDS}`,
    [hash, name, roles, tokenId, proof, lifetime],
  );
  if (!session) throw new Error("An insert returned no row");
  return session.expiresAt;
}

/** Undefined once it has expired, or its token is no longer valid. */
export async function readSession(sql: Sql, hash: Buffer): Promise<SessionRecord | undefined> {
  const [session] = await sql.query<SessionRecord>(
    `select ${FIELDS} from coldthread.sessions where hash = $1 and expires_at > now()
      and (token_id is null or exists (select from coldthread.tokens where id = token_id and ${TOKEN_IS_VALID}))`,
    [hash],
  );
  return session;
}

export async function dropSession(sql: Sql, hash: Buffer): Promise<void> {
  await sql.query("delete from coldthread.sessions where hash = $1", [hash]);
}
