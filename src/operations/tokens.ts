import { createHash, randomBytes } from "node:crypto";
import { appendJournal } from "../catalog/journal.js";
import { insertToken, markRevoked, readTokens, type Token } from "../catalog/tokens.js";
import { NotFoundError, RefusedError, UsageError } from "../errors.js";
import { ROLES, type Role } from "../settings/roles.js";
import { quoted } from "../text.js";
import type { Context } from "./context.js";
import { claimStore, requireCatalog } from "./init.js";

export interface TokenRequest {
  /** The journal names the token's caller by it. */
  name: string;
  roles: string[];
  /** Milliseconds. With none, it lasts until it is revoked. */
  lifetime?: number | undefined;
}

/** A colon is kept for the names of callers who have no named token. */
const NAME = /^[\p{L}\p{N}]([\p{L}\p{M}\p{N} ._@+-]{0,78}[\p{L}\p{M}\p{N}])?$/u;

export function newSecret(): string {
  return randomBytes(32).toString("base64url");
}

export function hashOfSecret(secret: string): Buffer {
  return createHash("sha256").update(secret).digest();
}

/** The answer is the only place where the token itself ever appears. */
export async function addToken(context: Context, request: TokenRequest): Promise<Token & { token: string }> {
  const { db, author } = context;
  const { name, lifetime } = request;
  if (!NAME.test(name)) {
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

/** Revoked ones too. */
export async function listTokens(context: Context): Promise<Token[]> {
  await requireCatalog(context);
  return readTokens(context.db);
}

/** From the next request on, on every server, and for the sessions that were opened with it too. */
export async function revokeToken(context: Context, name: string): Promise<Token> {
  await requireCatalog(context);
  return context.db.transaction(async (tx) => {
    const token = NAME.test(name) ? await markRevoked(tx, name) : undefined;
    if (!token) {
      throw new NotFoundError(`No token named ${quoted(name)} is in force`, { hint: "Run `coldthread token list`." });
    }
    await appendJournal(tx, context.author, [{ action: "token revoke", details: { name: token.name } }]);
    return token;
  });
}

function parseRoles(words: string[]): Role[] {
  const given = words.map((word) => word.trim().toLowerCase());
  const unknown = given.find((word) => !ROLES.some((role) => role === word));
  if (given.length > 0 && unknown === undefined) return ROLES.filter((role) => given.includes(role));
  throw new UsageError(unknown === undefined ? "A token needs a role" : `There is no role ${quoted(unknown)}`, {
    hint: `The roles are ${ROLES.join(", ")}.`,
  });
}
