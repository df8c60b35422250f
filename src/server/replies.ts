import type { IncomingMessage, ServerResponse } from "node:http";
import { promisify } from "node:util";
import { gzip } from "node:zlib";
import { jsonFor } from "../base/errors.js";

/** On every answer, downloads and errors included. */
const ALWAYS = {
  "Content-Security-Policy":
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
  "X-Content-Type-Options": "nosniff",
  "Referrer-Policy": "same-origin",
  "Cross-Origin-Opener-Policy": "same-origin",
  "Cross-Origin-Resource-Policy": "same-origin",
  "Cache-Control": "no-store",
};

/** No answer that holds a secret is this large, so compression gives none away. */
const COMPRESS_FROM = 32 * 1024;

export function setCommonHeaders(response: ServerResponse): void {
  for (const [name, value] of Object.entries(ALWAYS)) response.setHeader(name, value);
}

export async function reply(
  request: IncomingMessage,
  body: Buffer,
  headers: Record<string, string>,
  status = 200,
): Promise<Response> {
  if (
    body.length < COMPRESS_FROM ||
    !/\bgzip\b(?!;\s*q=0(?![.\d]*[1-9]))/.test(request.headers["accept-encoding"] ?? "")
  ) {
    return new Response(body, { status, headers });
  }
  const packed = await promisify(gzip)(body, { level: 3 });
  return new Response(packed, { status, headers: { ...headers, "Content-Encoding": "gzip", Vary: "Accept-Encoding" } });
}

export function jsonReply(request: IncomingMessage, value: unknown, status = 200): Promise<Response> {
  return reply(request, Buffer.from(jsonFor("api", value)), { "Content-Type": "application/json" }, status);
}

/** For a conversation's own data, in which nothing may be reworded. */
export function verbatimReply(request: IncomingMessage, value: unknown): Promise<Response> {
  return reply(request, Buffer.from(JSON.stringify(value)), { "Content-Type": "application/json" });
}

export function redirect(location: string): Response {
  return new Response(null, { status: 303, headers: { Location: location } });
}
