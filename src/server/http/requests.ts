import type { HttpBindings } from "@hono/node-server";
import type { Context as HonoContext, MiddlewareHandler } from "hono";
import { bodyLimit } from "hono/body-limit";
import { z } from "zod";
import { NotFoundError, UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { Route } from "../api/routes.js";
import type { Role } from "../api/session.js";
import { HttpError } from "./problems.js";

/** Who a request has proved to come from. */
export interface Caller {
  name: string;
  roles: Role[];
  /** This and `expiresAt` belong to a session, so both are null for a bearer token. */
  csrfToken: string | null;
  expiresAt: Date | null;
}

/** What the middleware and the handlers of one request share. */
export interface HttpEnv {
  Bindings: HttpBindings;
  Variables: {
    /** The route's name, for the log. Unset for the console's files and for unknown paths. */
    route: string | undefined;
    /** Unset on a public route. */
    caller: Caller | undefined;
    /** Settles when a download that has begun ends. */
    download: Promise<void> | undefined;
  };
}

/** Hono's view of one request. Everywhere else, "context" is coldthread's own. */
export type Http = HonoContext<HttpEnv>;

const limitBody = bodyLimit({
  maxSize: 1024 * 1024,
  onError() {
    throw new HttpError("too-large", "The body is over 1 MiB", "Split the request.");
  },
});

/**
 * Limits the body's size, and hands it on as a JSON object. Hono's validator alone would refuse a missing body and
 * `curl -d`'s Content-Type, and would put U+FFFD for bytes that are not UTF-8, in a thread id too.
 */
export function acceptBody(route: Route): MiddlewareHandler<HttpEnv> {
  return (http, next) => {
    const setBody = (body: RequestInit["body"]): void => {
      const headers = new Headers(http.req.raw.headers);
      headers.set("Content-Type", "application/json");
      http.req.raw = new Request(http.req.url, { method: "POST", headers, body, duplex: "half" });
    };
    // `bodyLimit` copies the request, which fails on the stand-in that @hono/node-server makes.
    setBody(http.req.raw.body);
    return limitBody(http, async () => {
      const bytes = new Uint8Array(await http.req.raw.arrayBuffer());
      const isObject = bytes.length > 0 && parseJsonObject(bytes) !== undefined;
      if (!isObject && bytes.length > 0 && route.body && !route.anyBody) {
        throw badRequest("The body is not a JSON object in UTF-8");
      }
      setBody(isObject ? bytes : "{}");
      await next();
    });
  };
}

/** Names the first few fields of a query or a body that its schema refused. */
export function invalidInput(error: z.ZodError, where: "query" | "body"): UsageError {
  const faults = error.issues.slice(0, 3).map(({ path, message }) => {
    const fault = message.slice(0, 200);
    return path.length > 0 ? `${quoted(path.join("."))} in the ${where}: ${fault}` : `In the ${where}: ${fault}`;
  });
  return badRequest(faults.join("; "));
}

/** The thread or job id in the path, or the `threadId` that the query or the body gives in place of `-`. */
export function readId(route: Route, path: string, threadIds: unknown[]): string {
  const at = route.path.split("/").findIndex((segment) => segment.startsWith("{"));
  if (at < 0) return "";
  const inPath = decodeSegment(path.split("/")[at] ?? "");
  const named = new Set(threadIds.filter((id) => typeof id === "string"));
  if (inPath !== "-" || named.size === 0) named.add(inPath);
  const [id = "", ...others] = named;
  if (others.length > 0) throw badRequest("The request names two threads", "With `threadId`, put `-` in the path.");
  if (id.includes("\0")) throw new NotFoundError("No id holds a NUL character", { hint: "Check the id." });
  return id;
}

/** Hono's `param()` leaves a bad escape as it is, so that `%ff` and `%25ff` would name the same thread. */
function decodeSegment(segment: string): string {
  try {
    return decodeURIComponent(segment);
  } catch (error) {
    if (!(error instanceof URIError)) throw error;
    throw badRequest("The id in the path is not percent-encoded UTF-8", "Encode it, with %25 for a percent sign.");
  }
}

/** A cursor says where the next page of a list begins. Clients treat it as opaque. */
export function toCursor(position: unknown): string {
  return Buffer.from(JSON.stringify(position)).toString("base64url");
}

/** A cursor comes from the client, so it is checked like any other input. */
export function fromCursor<T>(shape: z.ZodType<T>, cursor: string | undefined): T | undefined {
  if (cursor === undefined) return undefined;
  const parsed = shape.safeParse(parseJsonObject(Buffer.from(cursor, "base64url")));
  if (parsed.success) return parsed.data;
  throw badRequest("The cursor is not one that this route gave", "Start again from the first page.");
}

const offsetCursor = z.object({ offset: z.int32().min(0) });

/** One page of a list that is in memory. */
export function slicePage<T>(
  all: T[],
  { cursor, limit }: { cursor?: string | undefined; limit: number },
): { items: T[]; nextCursor: string | null } {
  const from = fromCursor(offsetCursor, cursor)?.offset ?? 0;
  const to = from + limit;
  return { items: all.slice(from, to), nextCursor: to < all.length ? toCursor({ offset: to }) : null };
}

/** A request's `since` and `until` as dates. A date with no time is its midnight in UTC. */
export function periodOf({
  since,
  until,
}: Partial<Record<"since" | "until", string>>): Record<"since" | "until", Date | undefined> {
  return { since: since ? new Date(since) : undefined, until: until ? new Date(until) : undefined };
}

/** Undefined unless the bytes are a JSON object in UTF-8. */
function parseJsonObject(bytes: Uint8Array): object | undefined {
  try {
    const value: unknown = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
    return typeof value === "object" && value !== null && !Array.isArray(value) ? value : undefined;
  } catch (error) {
    // The decoder throws TypeError, and the parser SyntaxError.
    if (error instanceof TypeError || error instanceof SyntaxError) return undefined;
    throw error;
  }
}

function badRequest(message: string, hint = "See /api/v1/openapi.json."): UsageError {
  return new UsageError(message, { hint });
}
