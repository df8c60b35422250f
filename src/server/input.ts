import type { IncomingMessage } from "node:http";
import { z } from "zod";
import { NotFoundError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Route } from "./api/routes.js";
import { HttpError } from "./problems.js";

const MAX_BODY_BYTES = 1024 * 1024;

type Fields = Record<string, unknown>;

export function readQuery(route: Route, url: URL): Fields {
  if (!route.query) return {};
  const fields = [...new Set(url.searchParams.keys())].map((name) => {
    const values = url.searchParams.getAll(name);
    const field = route.query?.shape[name];
    const repeats = field instanceof z.ZodOptional && field.unwrap() instanceof z.ZodArray;
    if (!repeats && values.length > 1 && field) throw refusal(`The query has ${quoted(name)} more than once`);
    return [name, repeats ? values : values[0]];
  });
  return validated(route.query, Object.fromEntries(fields), "query");
}

export async function readBody(route: Route, request: IncomingMessage): Promise<Fields> {
  if (route.method !== "post") return {};
  const bytes = await bytesOf(request);
  if (!route.body) return {};
  const body = bytes.length === 0 ? {} : jsonObjectOf(bytes);
  if (!body && !route.anyBody) throw refusal("The body is not a JSON object in UTF-8");
  return validated(route.body, body ?? {}, "body");
}

/** The path's one parameter, decoded exactly once. A thread id may be given in its stead. */
export function readId(route: Route, url: URL, query: Fields, body: Fields): string {
  const at = route.path.split("/").findIndex((segment) => segment.startsWith("{"));
  if (at < 0) return "";
  const inPath = decoded(url.pathname.split("/")[at] ?? "");
  const named = new Set([query.threadId, body.threadId].filter((id) => typeof id === "string"));
  if (inPath !== "-" || named.size === 0) named.add(inPath);
  const [id = "", ...others] = named;
  if (others.length > 0) throw refusal("The request names two threads", "With `threadId`, put `-` in the path.");
  if (id.includes("\0")) throw new NotFoundError("No id holds a NUL character", { hint: "Check the id." });
  return id;
}

/** Opaque to clients, and checked like any other input. */
export function toCursor(place: unknown): string {
  return Buffer.from(JSON.stringify(place)).toString("base64url");
}

export function fromCursor<T>(shape: z.ZodType<T>, cursor: string | undefined): T | undefined {
  if (cursor === undefined) return undefined;
  const parsed = shape.safeParse(jsonObjectOf(Buffer.from(cursor, "base64url")));
  if (parsed.success) return parsed.data;
  throw refusal("The cursor is not one that this route gave", "Start again from the first page.");
}

function decoded(segment: string): string {
  try {
    return decodeURIComponent(segment);
  } catch {
    throw refusal("The id in the path is not percent-encoded UTF-8", "Encode it, with %25 for a percent sign.");
  }
}

async function bytesOf(request: IncomingMessage): Promise<Buffer> {
  const tooLarge = (): HttpError => new HttpError("too-large", "The body is over 1 MiB", "Split the request.");
  if (Number(request.headers["content-length"]) > MAX_BODY_BYTES) throw tooLarge();
  const chunks: Buffer[] = [];
  let size = 0;
  // Destroying the request would cut off the answer too.
  for await (const chunk of request.iterator({ destroyOnReturn: false })) {
    size += chunk.length;
    if (size > MAX_BODY_BYTES) throw tooLarge();
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

function jsonObjectOf(bytes: Buffer): object | undefined {
  try {
    const value: unknown = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
    return typeof value === "object" && value !== null && !Array.isArray(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

function validated(shape: z.ZodObject, value: unknown, where: string): Fields {
  const parsed = shape.safeParse(value);
  if (parsed.success) return parsed.data;
  const faults = parsed.error.issues.slice(0, 3).map(({ path, message }) => {
    const fault = message.slice(0, 200);
    return path.length > 0 ? `${quoted(path.join("."))} in the ${where}: ${fault}` : `In the ${where}: ${fault}`;
  });
  throw refusal(faults.join("; "));
}

function refusal(message: string, hint = "See /api/v1/openapi.json."): UsageError {
  return new UsageError(message, { hint });
}
