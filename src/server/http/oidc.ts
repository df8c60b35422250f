import * as client from "openid-client";
import { z } from "zod";
import { proxiedFetch } from "../../base/proxy.js";
import { printable } from "../../base/text.js";
import type { OidcSettings } from "../../settings/settings.js";
import { MINUTE } from "../../settings/units.js";
import { ROUTES } from "../api/routes.js";
import { ROLES, type Role } from "../api/session.js";
import { type Identity, oidcBasis } from "./authenticator.js";
import { fromCursor, type Http, toCursor } from "./requests.js";
import type { Site } from "./site.js";

/** Why someone was not signed in: a word for the sign-in page, and a sentence for the log. */
export interface SignInRefusal {
  refused: "expired" | "no-role" | "too-many-groups";
  why?: string;
}

type Claims = Record<string, unknown>;

const TIMEOUT = 10_000;
const PENDING_COOKIE = "oidc";
const pendingSignIn = z.object({ verifier: z.string(), state: z.string(), nonce: z.string(), next: z.string() });
/** A page of the console. A sign-in leads back to nothing else, such as another site. */
const CONSOLE_PAGE = /^#\/[!-~]*$/;

/** The authorization code flow, with PKCE, state and nonce. A sign-in in progress lives in the browser's cookie. */
export class Oidc {
  private discovered: Promise<client.Configuration> | undefined;

  constructor(
    private readonly settings: OidcSettings,
    private readonly site: Site,
    private readonly clientSecret: string | undefined,
  ) {}

  /** Returns where to send the browser. */
  async start(http: Http, next = ""): Promise<string> {
    const configuration = await this.discover();
    const [verifier, state, nonce] = [client.randomPKCECodeVerifier(), client.randomState(), client.randomNonce()];
    // Lax, since the browser comes back from the provider's site.
    this.site.setCookie(http, PENDING_COOKIE, toCursor({ verifier, state, nonce, next }), 10 * MINUTE, "Lax");
    return client.buildAuthorizationUrl(configuration, {
      ...{ redirect_uri: this.callbackUrl(""), scope: this.settings.scope, state, nonce },
      ...{ code_challenge: await client.calculatePKCECodeChallenge(verifier), code_challenge_method: "S256" },
    }).href;
  }

  /** Takes the browser's return from the provider. `next` is the page of the console that it set out for. */
  async finish(http: Http): Promise<{ identity: Identity; next: string } | SignInRefusal> {
    const pending = fromCursor(pendingSignIn, this.site.cookie(http, PENDING_COOKIE));
    if (!pending) return { refused: "expired" };
    this.site.setCookie(http, PENDING_COOKIE, "", 0, "Lax");
    const configuration = await this.discover();
    const callback = new URL(this.callbackUrl(new URL(http.req.url).search));
    const tokens = await client.authorizationCodeGrant(configuration, callback, {
      pkceCodeVerifier: pending.verifier,
      expectedState: pending.state,
      expectedNonce: pending.nonce,
    });
    const { nameClaim, rolesClaim } = this.settings;
    let claims: Claims = tokens.claims() ?? {};
    const lacking = [nameClaim, rolesClaim].some((name) => claimOf(claims, name) === undefined);
    if (lacking && configuration.serverMetadata().userinfo_endpoint) {
      claims = { ...(await client.fetchUserInfo(configuration, tokens.access_token, String(claims.sub))), ...claims };
    }
    const roles = this.rolesIn(claims);
    if (roles.length === 0) return this.noRole(claims);
    const identity = { name: this.nameIn(claims), roles, basis: oidcBasis(this.settings) };
    return { identity, next: CONSOLE_PAGE.test(pending.next) ? pending.next : "" };
  }

  private rolesIn(claims: Claims): Role[] {
    const values = [trustedClaim(claims, this.settings.rolesClaim)].flat();
    const given = Object.entries(this.settings.roles).filter(([value]) => values.includes(value));
    return ROLES.filter((role) => given.some(([, granted]) => granted === role));
  }

  private noRole(claims: Claims): SignInRefusal {
    const { rolesClaim } = this.settings;
    const who = this.nameIn(claims);
    if (trustedClaim(claims, rolesClaim) !== undefined) {
      return { refused: "no-role", why: `No value of ${rolesClaim} that ${who} has is in server.oidc.roles.` };
    }
    // Above 200 groups, Entra says where they could be fetched instead.
    if (Object.hasOwn(Object(claims._claim_names), rolesClaim)) {
      const advice =
        "Have it send only the groups assigned to the application, or use app roles and rolesClaim: roles.";
      return { refused: "too-many-groups", why: `${who} is in too many groups for the provider to send. ${advice}` };
    }
    const advice = "Check server.oidc.rolesClaim and scope.";
    return { refused: "no-role", why: `The provider sent no verified ${rolesClaim} for ${who}. ${advice}` };
  }

  private nameIn(claims: Claims): string {
    const name = trustedClaim(claims, this.settings.nameClaim);
    return `oidc:${printable(typeof name === "string" && name ? name : String(claims.sub))}`;
  }

  private callbackUrl(search: string): string {
    return `${this.site.origin}${ROUTES.finishOidc.path}${search}`;
  }

  /** Fetches the provider's metadata on first use, so that tokens still work while the provider is down. */
  private discover(): Promise<client.Configuration> {
    const { issuer, clientId } = this.settings;
    // The settings allow plain HTTP only on loopback.
    const execute = issuer.startsWith("http:") ? [client.allowInsecureRequests] : [];
    const options = { timeout: TIMEOUT / 1000, execute, [client.customFetch]: fetchFromProvider };
    this.discovered ??= client
      .discovery(new URL(issuer), clientId, undefined, this.authentication(), options)
      .catch((error: unknown) => {
        this.discovered = undefined;
        throw error;
      });
    return this.discovered;
  }

  /** HTTP Basic is the standard's default, and what a client is registered with unless someone chose otherwise. */
  private authentication(): client.ClientAuth {
    const secret = this.clientSecret;
    if (!secret) return client.None();
    return (server, metadata, body, headers) => {
      const id = metadata.client_id;
      const takesBasic = server.token_endpoint_auth_methods_supported?.includes("client_secret_basic") ?? true;
      // Google advertises Basic, but documents only the form.
      if (!takesBasic || id.endsWith(".apps.googleusercontent.com")) {
        return client.ClientSecretPost(secret)(server, metadata, body, headers);
      }
      // The library's Basic also encodes `-`, `.` and `_`, which a provider that does not decode then refuses.
      headers.set("authorization", `Basic ${btoa([id, secret].map(encodeURIComponent).join(":"))}`);
    };
  }
}

/** Goes through the configured proxy. openid-client's only bodies are forms, so they can be sent as text. */
function fetchFromProvider(url: string, options: client.CustomFetchOptions): Promise<Response> {
  const { method, headers, body, signal = AbortSignal.timeout(TIMEOUT) } = options;
  return proxiedFetch(new URL(url), { method, headers, body: body?.toString(), signal });
}

/** An email address that the provider calls unverified could be anyone's. */
function trustedClaim(claims: Claims, name: string): unknown {
  return name === "email" && String(claims.email_verified) === "false" ? undefined : claimOf(claims, name);
}

/** A name with dots is a claim's own name, as a URL is, or else a path into nested claims. */
function claimOf(claims: Claims, name: string): unknown {
  return claims[name] ?? name.split(".").reduce<unknown>((value, key) => Object(value)[key], claims);
}
