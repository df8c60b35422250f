import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { serveStatic } from "@hono/node-server/serve-static";
import type { MiddlewareHandler } from "hono";
import { every } from "hono/combine";
import { compress } from "hono/compress";
import { secureHeaders } from "hono/secure-headers";
import type { ContentfulStatusCode } from "hono/utils/http-status";
import { jsonFor } from "../../base/errors.js";
import type { Http, HttpEnv } from "./requests.js";

/** Sets the headers that every answer has, downloads and errors included. */
export const commonHeaders: MiddlewareHandler = every(
  secureHeaders({
    contentSecurityPolicy: {
      defaultSrc: ["'none'"],
      scriptSrc: ["'self'"],
      styleSrc: ["'self'"],
      imgSrc: ["'self'", "data:"],
      fontSrc: ["'self'"],
      connectSrc: ["'self'"],
      baseUri: ["'none'"],
      formAction: ["'self'"],
      frameAncestors: ["'none'"],
    },
    referrerPolicy: "same-origin",
    xFrameOptions: "DENY",
    // Whether a whole domain must use TLS is for the proxy in front to say.
    strictTransportSecurity: false,
  }),
  async (http, next) => {
    await next();
    if (!http.res.headers.has("Cache-Control")) http.res.headers.set("Cache-Control", "no-store");
  },
);

/** The size of a compressed answer can give away a secret in it. No answer that holds one is this large. */
const gzip = compress({ encoding: "gzip", threshold: 32 * 1024 });

/** Hono's `compress` ignores its threshold for an answer that has no Content-Length, so it is given none of those. */
export const compressLargeAnswers: MiddlewareHandler = async (http, next) => {
  await next();
  if (http.res.headers.has("Content-Length")) await gzip(http, async () => {});
};

export function textReply(http: Http, text: string, type: string, status: ContentfulStatusCode = 200): Response {
  return http.body(text, status, { "Content-Type": type, "Content-Length": String(Buffer.byteLength(text)) });
}

export function jsonReply(http: Http, value: unknown, status?: ContentfulStatusCode): Response {
  return textReply(http, jsonFor("api", value), "application/json", status);
}

/** For a thread's own data, in which `jsonFor` must reword nothing. */
export function verbatimReply(http: Http, value: unknown): Response {
  return textReply(http, JSON.stringify(value), "application/json");
}

export type Write = (chunk: Uint8Array | string) => Promise<void>;

/**
 * Streams the file that `produce` writes, as fast as the client takes it. A failure before the first write is answered
 * as any other. A later one rejects the request's `download`, and `logRequests` then breaks the connection.
 */
export async function download(
  http: Http,
  file: { kind: string; extension: string; type: string },
  produce: (write: Write, clientGone: AbortSignal) => Promise<unknown>,
): Promise<Response> {
  const time = new Date().toISOString().slice(0, 19).replaceAll(":", "");
  const headers = {
    "Content-Type": file.type,
    "Content-Disposition": `attachment; filename="coldthread-${file.kind}-${time}Z.${file.extension}"`,
  };
  const clientGone = new AbortController();
  if (http.env.outgoing.destroyed) clientGone.abort();
  http.env.outgoing.on("close", () => clientGone.abort());
  // Hono cancels the body of an answer to HEAD, which would fail the first write.
  if (http.req.method === "HEAD") {
    await produce(async () => {}, clientGone.signal);
    return http.body(null, 200, headers);
  }

  const { readable, writable } = new TransformStream<Uint8Array, Uint8Array>({
    // Fails a write that is waiting for the client, so that `produce` lets go of what it holds.
    start: (stream) => clientGone.signal.addEventListener("abort", () => stream.terminate()),
  });
  const writer = writable.getWriter();
  let onWrite = (): void => {};
  const firstWrite = new Promise<void>((resolve) => {
    onWrite = resolve;
  });
  const write: Write = async (chunk) => {
    clientGone.signal.throwIfAborted();
    onWrite();
    await writer.write(typeof chunk === "string" ? Buffer.from(chunk) : chunk);
  };
  const lastWrite = produce(write, clientGone.signal).then(() => writer.close());
  await Promise.race([firstWrite, lastWrite]);
  http.set("download", lastWrite);
  return http.body(readable, 200, headers);
}

/** The build puts a hash of an asset's content in its name. */
const HASHED_NAME = /[-.][A-Z0-9]{8}\.\w+$/;
const NOT_BUILT = "The console has not been built. Run `npm run build`, then start `serve` again.\n";

/** Answers with a file of the built console, if the path names one. These files hold no data. */
export function consoleFiles(folder = builtConsoleFolder()): MiddlewareHandler<HttpEnv> {
  if (!existsSync(join(folder, "index.html"))) {
    return async (http, next) => (http.req.path === "/" ? http.text(NOT_BUILT) : next());
  }
  const serveFile = serveStatic({ root: folder });
  return async (http, next) => {
    // `serveStatic` throws on a range that lies past the end of the file.
    http.req.raw.headers.delete("Range");
    const file = await serveFile(http, async () => {});
    if (!file) return next();
    const unchanging = HASHED_NAME.test(http.req.path);
    file.headers.set("Cache-Control", unchanging ? "private, max-age=31536000, immutable" : "no-cache");
    return file;
  };
}

function builtConsoleFolder(): string {
  return join(dirname(createRequire(import.meta.url).resolve("coldthread/package.json")), "dist", "web");
}
