import { createHmac, timingSafeEqual } from "node:crypto";
import { appendJournal } from "../../catalog/journal.js";
import type { Log } from "../../core/context.js";
import type { Database } from "../../db/database.js";
import {
  dropSession,
  hashOfSecret,
  hasValidToken,
  insertSession,
  newSecret,
  readSession,
  useToken,
} from "../../maintenance/tokens.js";
import type { Settings } from "../../settings/settings.js";
import { HOUR, MINUTE } from "../../settings/units.js";
import { type Permission, permissionsOf } from "../api/session.js";
import { HttpError } from "./problems.js";
import type { Caller, Http } from "./requests.js";
import type { Site } from "./site.js";

/** Who someone has proved to be. */
export interface Identity extends Pick<Caller, "name" | "roles"> {
  /** What they proved it with. Their session ends when this is revoked or changed. */
  basis: { tokenId: string } | { secret: string };
}

/** From this length on, COLDTHREAD_API_TOKEN is taken to be beyond guessing. */
export const STRONG_TOKEN_LENGTH = 32;
const SESSION_COOKIE = "session";

/** Decides who is calling, from a bearer token or a session cookie, and opens and ends sessions. */
export class Authenticator {
  private readonly wrongTokens = new WrongTokenCounter();
  /** Only in memory, so that a session from the one-time link ends with this process. */
  private readonly linkSecret = newSecret();
  private link: { code: string; until: number } | undefined;

  constructor(
    private readonly db: Database,
    private readonly site: Site,
    private readonly settings: Settings["server"],
    private readonly apiToken: string | undefined,
    private readonly log: Log,
  ) {}

  /** Makes the one-time link that signs in an admin. Null if a token or an identity provider is set up. */
  async createSignInLink(): Promise<string | null> {
    if (this.apiToken || this.settings.oidc || (await hasValidToken(this.db))) return null;
    this.link = { code: newSecret(), until: Date.now() + HOUR };
    // A browser sends no URL's fragment, so the code reaches no proxy's log.
    return `${this.site.origin}/#/sign-in?code=${this.link.code}`;
  }

  async identify(http: Http): Promise<Caller> {
    // A proxy's own Basic credential may come along with the cookie.
    const bearer = /^bearer +(.*)$/i.exec(http.req.header("Authorization") ?? "")?.[1];
    if (bearer === undefined) return this.checkSession(http);
    const { name, roles } = await this.checkToken(http, bearer);
    return { name, roles, csrfToken: null, expiresAt: null };
  }

  async signIn(http: Http, token: string): Promise<Caller> {
    const identity = this.redeemLink(token) ?? (await this.checkToken(http, token));
    return this.openSession(http, identity);
  }

  async openSession(http: Http, identity: Identity): Promise<Caller> {
    const { name, roles, basis } = identity;
    const { sessionLifetime } = this.settings;
    const cookie = newSecret();
    const tokenId = "tokenId" in basis ? basis.tokenId : null;
    const proof = "secret" in basis ? hmacByCookie(cookie, basis.secret) : null;
    await this.dropCurrentSession(http);
    const expiresAt = await this.db.transaction(async (tx) => {
      await appendJournal(tx, { actor: name }, [{ action: "sign-in", details: { roles } }]);
      return insertSession(tx, hashOfSecret(cookie), { name, roles, tokenId, proof }, sessionLifetime);
    });
    this.site.setCookie(http, SESSION_COOKIE, cookie, sessionLifetime, "Strict");
    return { name, roles, csrfToken: csrfTokenOf(cookie), expiresAt };
  }

  async signOut(http: Http): Promise<void> {
    await this.dropCurrentSession(http);
    this.site.setCookie(http, SESSION_COOKIE, "", 0, "Strict");
  }

  private async dropCurrentSession(http: Http): Promise<void> {
    const cookie = this.site.cookie(http, SESSION_COOKIE);
    if (cookie) await dropSession(this.db, hashOfSecret(cookie));
  }

  private redeemLink(code: string): Identity | undefined {
    if (!this.link || Date.now() > this.link.until || !equalInConstantTime(code, this.link.code)) return undefined;
    this.link = undefined;
    return { name: "link:one-time", roles: ["admin"], basis: { secret: this.linkSecret } };
  }

  /** A token that cannot be guessed works from a blocked address too, so that nobody can lock out those who share it. */
  private async checkToken(http: Http, token: string): Promise<Identity> {
    const address = http.env.incoming.socket.remoteAddress ?? "";
    const blocked = this.wrongTokens.isBlocked(address);
    const { apiToken } = this;
    if (apiToken && equalInConstantTime(token, apiToken) && !(blocked && apiToken.length < STRONG_TOKEN_LENGTH)) {
      return { name: "env:api-token", roles: ["admin"], basis: { secret: `api-token ${apiToken}` } };
    }
    // Nothing is awaited before a guess is counted, or many could be made at once.
    const named = /^ct_[\w-]{43}$/.test(token) ? await useToken(this.db, hashOfSecret(token), this.log) : undefined;
    if (named) return { name: named.name, roles: named.roles, basis: { tokenId: named.id } };
    if (blocked) throw new HttpError("too-many", "Too many wrong tokens came from this address", "Wait a minute.");
    this.wrongTokens.add(address);
    throw new HttpError(
      "unauthenticated",
      "The token or link is wrong, used up, expired or revoked",
      "Ask for a new one.",
    );
  }

  private async checkSession(http: Http): Promise<Caller> {
    const cookie = this.site.cookie(http, SESSION_COOKIE);
    const session = cookie && (await readSession(this.db, hashOfSecret(cookie)));
    if (!cookie || !session || !(session.tokenId || this.proofsFor(cookie).includes(session.proof ?? ""))) {
      const message = cookie ? "The session has ended" : "This needs a credential";
      throw new HttpError("unauthenticated", message, "Sign in, or send `Authorization: Bearer TOKEN`.");
    }
    const csrfToken = csrfTokenOf(cookie);
    if (http.req.method === "POST" && !equalInConstantTime(http.req.header("X-CSRF-Token") ?? "", csrfToken)) {
      throw new HttpError("csrf", "The session's CSRF token is missing or wrong", "Reload the page.");
    }
    return { name: session.name, roles: session.roles, csrfToken, expiresAt: session.expiresAt };
  }

  /** The proofs that a session with this cookie could have under the secrets that are valid now. */
  private proofsFor(cookie: string): string[] {
    const { apiToken, linkSecret, settings } = this;
    const secrets = [linkSecret, apiToken && `api-token ${apiToken}`, settings.oidc && oidcBasis(settings.oidc).secret];
    return secrets.flatMap((secret) => (secret ? hmacByCookie(cookie, secret) : []));
  }
}

/** Sessions from the provider end when the settings that gave them their roles change. */
export function oidcBasis(oidc: NonNullable<Settings["server"]["oidc"]>): { secret: string } {
  return { secret: JSON.stringify([oidc.issuer, oidc.clientId, oidc.rolesClaim, oidc.roles]) };
}

export function hasPermission({ roles }: Caller, permission: Permission): boolean {
  return permissionsOf(roles).includes(permission);
}

export function requirePermission(caller: Caller, permission: Permission): void {
  if (hasPermission(caller, permission)) return;
  const message = `This needs the \`${permission}\` permission, which the role ${caller.roles.join(" and ")} does not give`;
  throw new HttpError("forbidden", message, "Ask an administrator for another role.");
}

function csrfTokenOf(cookie: string): string {
  return hmacByCookie(cookie, "csrf");
}

/** The catalog has only the cookie's hash, so someone who reads a proof there cannot test guesses at the secret in it. */
function hmacByCookie(cookie: string, text: string): string {
  return createHmac("sha256", cookie).update(text).digest("base64url");
}

function equalInConstantTime(a: string, b: string): boolean {
  return timingSafeEqual(hashOfSecret(a), hashOfSecret(b));
}

const MAX_WRONG_TOKENS_A_MINUTE = 20;
const MAX_ADDRESSES = 10_000;

/** Counts each address's wrong tokens, a minute at a time. It is no cache: an evicted address could guess again. */
class WrongTokenCounter {
  private readonly counts = new Map<string, number>();
  private minuteBegan = performance.now();

  add(address: string): void {
    const key = this.keyOf(address);
    this.counts.set(key, (this.counts.get(key) ?? 0) + 1);
  }

  isBlocked(address: string): boolean {
    return (this.counts.get(this.keyOf(address)) ?? 0) >= MAX_WRONG_TOKENS_A_MINUTE;
  }

  /** Addresses past the limit share one count, so that neither memory nor the number of guesses grows with them. */
  private keyOf(address: string): string {
    if (performance.now() - this.minuteBegan > MINUTE) {
      this.counts.clear();
      this.minuteBegan = performance.now();
    }
    return this.counts.has(address) || this.counts.size < MAX_ADDRESSES ? address : "others";
  }
}
