import { isIP } from "node:net";
import { getCookie, setCookie } from "hono/cookie";
import { HttpError } from "./problems.js";
import type { Http } from "./requests.js";

export function isLoopback(address: string): boolean {
  return address === "::1" || /^(::ffff:)?127\./.test(address);
}

/** Where browsers reach this server, and the checks and cookies that follow from that. */
export class Site {
  readonly origin: string;
  private readonly secure: boolean;

  constructor(
    url: string,
    /** Whether the server listens on loopback alone. */
    private readonly local: boolean,
  ) {
    this.origin = new URL(url).origin;
    this.secure = this.origin.startsWith("https:");
  }

  /** Stops DNS rebinding: another site could point its own name at 127.0.0.1, and so reach a local server. */
  requireKnownHost({ req }: Http): void {
    const name = (req.header("Host") ?? "").toLowerCase().replace(/:\d+$/, "");
    if (!this.local || isIP(name.replace(/^\[|\]$/g, ""))) return;
    if (name === "localhost" || name === new URL(this.origin).hostname) return;
    throw new HttpError("wrong-host", "This server does not go by that name", "Behind a proxy, set `server.url`.");
  }

  /**
   * Refuses a POST that a browser says comes from another site's page. Hono's `csrf` would refuse `curl -d` too, which
   * sends a form's Content-Type and no Origin.
   */
  requireOwnOrigin({ req }: Http): void {
    const [origin, host] = [req.header("Origin"), req.header("Host")];
    if (origin === undefined || [this.origin, `http://${host}`, `https://${host}`].includes(origin)) return;
    throw new HttpError("csrf", "The request comes from another site's page", "Behind a proxy, set `server.url`.");
  }

  cookie(http: Http, name: string): string | undefined {
    return getCookie(http, this.cookieName(name)) || undefined;
  }

  /** `lifetime` is in milliseconds; 0 removes the cookie. */
  setCookie(http: Http, name: string, value: string, lifetime: number, sameSite: "Strict" | "Lax"): void {
    // Browsers keep no cookie for over 400 days.
    const maxAge = Math.min(Math.ceil(lifetime / 1000), 400 * 86_400);
    setCookie(http, this.cookieName(name), value, { path: "/", httpOnly: true, secure: this.secure, sameSite, maxAge });
  }

  /** All of a host's ports share its cookies, so the name includes the port. */
  private cookieName(name: string): string {
    return `${this.secure ? "__Host-" : ""}coldthread${new URL(this.origin).port}-${name}`;
  }
}
