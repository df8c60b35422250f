import type { IncomingMessage, ServerResponse } from "node:http";
import { isIP } from "node:net";
import { parse, serialize } from "hono/utils/cookie";
import { HttpError } from "../problems.js";

export function isLoopback(address: string): boolean {
  return address === "::1" || /^(::ffff:)?127\./.test(address);
}

/** Where browsers reach this server, and the checks and cookies that follow from that. */
export class Site {
  readonly origin: string;
  private readonly secure: boolean;

  constructor(
    url: string,
    /** Whether it listens on loopback alone. */
    private readonly local: boolean,
  ) {
    this.origin = new URL(url).origin;
    this.secure = this.origin.startsWith("https:");
  }

  /** A page that has pointed its own name at 127.0.0.1 must not reach a server that relies on being local. */
  requireKnownHost({ headers: { host = "" } }: IncomingMessage): void {
    const name = host.toLowerCase().replace(/:\d+$/, "");
    if (!this.local || isIP(name.replace(/^\[|\]$/g, ""))) return;
    if (name === "localhost" || name === new URL(this.origin).hostname) return;
    throw new HttpError("wrong-host", "This server does not go by that name", "Behind a proxy, set `server.url`.");
  }

  /** A browser names the page that a POST comes from. */
  requireOwnOrigin({ headers: { origin, host } }: IncomingMessage): void {
    if (origin === undefined || [this.origin, `http://${host}`, `https://${host}`].includes(origin)) return;
    throw new HttpError("csrf", "The request comes from another site's page", "Behind a proxy, set `server.url`.");
  }

  cookie(request: IncomingMessage, name: string): string | undefined {
    const full = this.cookieName(name);
    return parse(request.headers.cookie ?? "", full)[full] || undefined;
  }

  /** `lifetime` is in milliseconds; 0 removes the cookie. */
  setCookie(response: ServerResponse, name: string, value: string, lifetime: number, sameSite: "Strict" | "Lax"): void {
    // Browsers keep none for over 400 days.
    const maxAge = Math.min(Math.ceil(lifetime / 1000), 400 * 86_400);
    const options = { path: "/", httpOnly: true, secure: this.secure, sameSite, maxAge };
    response.appendHeader("Set-Cookie", serialize(this.cookieName(name), value, options));
  }

  /** Cookies are shared by all of a host's ports. */
  private cookieName(name: string): string {
    return `${this.secure ? "__Host-" : ""}coldthread${new URL(this.origin).port}-${name}`;
  }
}
