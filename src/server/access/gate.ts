import { createHmac, timingSafeEqual } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import { appendJournal } from "../../catalog/journal.js";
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
import { HOUR } from "../../settings/duration.js";
import type { Settings } from "../../settings/settings.js";
import { type Permission, permissionsOf, type Role } from "../api/permissions.js";
import { HttpError } from "../problems.js";
import type { Site } from "./site.js";
import { Throttle } from "./throttle.js";

export interface Caller {
  name: string;
  roles: Role[];
  /** Both null for a bearer token. */
  csrfToken: string | null;
  expiresAt: Date | null;
}

/** Who someone has proved to be, and what their session is to rest on: it ends when that is revoked or changed. */
export interface Identity extends Pick<Caller, "name" | "roles"> {
  basis: { tokenId: string } | { secret: string };
}

/** From this length on, COLDTHREAD_API_TOKEN is taken to be beyond guessing. */
export const STRONG_LENGTH = 32;
const SESSION = "session";

/** Decides who is calling. */
export class Gate {
  private readonly throttle = new Throttle();
  /** Gone with the process, and so is the link's session. */
  private readonly linkSecret = newSecret();
  private link: { code: string; until: number } | undefined;

  constructor(
    private readonly db: Database,
    private readonly site: Site,
    private readonly settings: Settings["server"],
    private readonly apiToken: string | undefined,
  ) {}

  /** Null where there is another way in. */
  async openLink(): Promise<string | null> {
    if (this.apiToken || this.settings.oidc || (await hasValidToken(this.db))) return null;
    this.link = { code: newSecret(), until: Date.now() + HOUR };
    // A fragment reaches no log.
    return `${this.site.origin}/#/sign-in?code=${this.link.code}`;
  }

  async identify(request: IncomingMessage): Promise<Caller> {
    const { authorization } = request.headers;
    // A proxy's own Basic credential may come along with the cookie.
    const bearer = /^bearer +(.*)$/i.exec(authorization ?? "")?.[1];
    if (bearer === undefined) return this.sessionOf(request);
    const { name, roles } = await this.prove(request, bearer);
    return { name, roles, csrfToken: null, expiresAt: null };
  }

  async signIn(request: IncomingMessage, response: ServerResponse, token: string): Promise<Caller> {
    const identity = this.redeemLink(token) ?? (await this.prove(request, token));
    return this.openSession(request, response, identity);
  }

  async openSession(request: IncomingMessage, response: ServerResponse, identity: Identity): Promise<Caller> {
    const { name, roles, basis } = identity;
    const { sessionLifetime } = this.settings;
    const cookie = newSecret();
    const tokenId = "tokenId" in basis ? basis.tokenId : null;
    const proof = "secret" in basis ? keyed(cookie, basis.secret) : null;
    await this.dropSessionOf(request);
    const expiresAt = await this.db.transaction(async (tx) => {
      await appendJournal(tx, { actor: name }, [{ action: "sign-in", details: { roles } }]);
      return insertSession(tx, hashOfSecret(cookie), { name, roles, tokenId, proof }, sessionLifetime);
    });
    this.site.setCookie(response, SESSION, cookie, sessionLifetime, "Strict");
    return { name, roles, csrfToken: csrfTokenOf(cookie), expiresAt };
  }

  async signOut(request: IncomingMessage, response: ServerResponse): Promise<void> {
    await this.dropSessionOf(request);
    this.site.setCookie(response, SESSION, "", 0, "Strict");
  }

  private async dropSessionOf(request: IncomingMessage): Promise<void> {
    const cookie = this.site.cookie(request, SESSION);
    if (cookie) await dropSession(this.db, hashOfSecret(cookie));
  }

  private redeemLink(code: string): Identity | undefined {
    if (!this.link || Date.now() > this.link.until || !isSame(code, this.link.code)) return undefined;
    this.link = undefined;
    return { name: "link:one-time", roles: ["admin"], basis: { secret: this.linkSecret } };
  }

  /** A token that cannot be guessed passes a shut address, so that nobody can lock out those who share it. */
  private async prove(request: IncomingMessage, token: string): Promise<Identity> {
    const address = request.socket.remoteAddress ?? "";
    const shut = this.throttle.isShut(address);
    const { apiToken } = this;
    if (apiToken && isSame(token, apiToken) && !(shut && apiToken.length < STRONG_LENGTH)) {
      return { name: "env:api-token", roles: ["admin"], basis: { secret: `api-token ${apiToken}` } };
    }
    // Nothing is awaited before a guess is counted, or many could be made at once.
    const named = /^ct_[\w-]{43}$/.test(token) ? await useToken(this.db, hashOfSecret(token)) : undefined;
    if (named) return { name: named.name, roles: named.roles, basis: { tokenId: named.id } };
    if (shut) throw new HttpError("too-many", "Too many wrong tokens came from this address", "Wait a minute.");
    this.throttle.fail(address);
    throw new HttpError(
      "unauthenticated",
      "The token or link is wrong, used up, expired or revoked",
      "Ask for a new one.",
    );
  }

  private async sessionOf(request: IncomingMessage): Promise<Caller> {
    const cookie = this.site.cookie(request, SESSION);
    const session = cookie && (await readSession(this.db, hashOfSecret(cookie)));
    if (!cookie || !session || !(session.tokenId || this.proofsFor(cookie).includes(session.proof ?? ""))) {
      const message = cookie ? "The session has ended" : "This needs a credential";
      throw new HttpError("unauthenticated", message, "Sign in, or send `Authorization: Bearer TOKEN`.");
    }
    const csrfToken = csrfTokenOf(cookie);
    if (request.method === "POST" && !isSame(String(request.headers["x-csrf-token"]), csrfToken)) {
      throw new HttpError("csrf", "The session's CSRF token is missing or wrong", "Reload the page.");
    }
    return { name: session.name, roles: session.roles, csrfToken, expiresAt: session.expiresAt };
  }

  private proofsFor(cookie: string): string[] {
    const { apiToken, linkSecret, settings } = this;
    const secrets = [linkSecret, apiToken && `api-token ${apiToken}`, settings.oidc && oidcBasis(settings.oidc).secret];
    return secrets.flatMap((secret) => (secret ? keyed(cookie, secret) : []));
  }
}

/** Sessions from the provider end when the settings that gave them their roles change. */
export function oidcBasis(oidc: NonNullable<Settings["server"]["oidc"]>): { secret: string } {
  return { secret: JSON.stringify([oidc.issuer, oidc.clientId, oidc.rolesClaim, oidc.roles]) };
}

export function may({ roles }: Caller, permission: Permission): boolean {
  return permissionsOf(roles).includes(permission);
}

export function requirePermission(caller: Caller, permission: Permission): void {
  if (may(caller, permission)) return;
  const message = `This needs the \`${permission}\` permission, which the role ${caller.roles.join(" and ")} does not give`;
  throw new HttpError("forbidden", message, "Ask an administrator for another role.");
}

function csrfTokenOf(cookie: string): string {
  return keyed(cookie, "csrf");
}

/** The catalog never has the cookie, so what it keeps of a secret confirms no guess at it. */
function keyed(cookie: string, text: string): string {
  return createHmac("sha256", cookie).update(text).digest("base64url");
}

function isSame(a: string, b: string): boolean {
  return timingSafeEqual(hashOfSecret(a), hashOfSecret(b));
}
