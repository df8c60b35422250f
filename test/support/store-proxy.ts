import { createHash } from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";

export interface ProxiedRequest {
  /** The S3 operation, such as `PutObject` or `ListObjectsV2`. */
  operation: string;
  method: string;
  /** With the store's prefix, without the bucket. */
  key: string;
  query: URLSearchParams;
  headers: http.IncomingHttpHeaders;
  body: Buffer;
}

/** What to do to one request. With nothing set, it passes through. */
export interface Fault {
  /** Milliseconds to wait first. */
  delay?: number;
  /** Answers with this status and S3 error code (or this very body), and does not ask the server. */
  answer?: { status: number; code?: string; body?: string; headers?: Record<string, string> };
  /** Never answers. */
  stall?: boolean;
  /** Closes the connection: before the server sees the request, or after the server has carried it out. */
  reset?: "before" | "after";
  /** Acknowledges a write that the server never sees. */
  drop?: boolean;
  /** Flips one bit in the middle of that body. */
  corrupt?: "request" | "response";
  /** Sends this many bytes of the answer's body, then closes the connection. */
  cutAfter?: number;
  /** Sends this many bytes of the answer's body, then goes silent. */
  stallAfter?: number;
}

export type Hook = (request: ProxiedRequest) => Fault | undefined | Promise<Fault | undefined>;

export interface StoreProxy {
  /** For `AWS_ENDPOINT_URL`. */
  url: string;
  /** Sees every request. May be replaced at any time. */
  hook: Hook | undefined;
  /** How many connections clients have opened, and how many of those are still open. */
  connections: { opened: number; open: number };
  close(): Promise<void>;
}

const CODES: Record<number, string> = {
  403: "AccessDenied",
  409: "OperationAborted",
  429: "SlowDown",
  501: "NotImplemented",
  503: "SlowDown",
};

/** A loopback proxy in front of a real, path-style S3 server. It keeps the Host header, so signatures stay valid. */
export async function startStoreProxy(upstream: string, hook?: Hook): Promise<StoreProxy> {
  const { hostname, port } = new URL(upstream);
  const agent = new http.Agent({ keepAlive: true });

  async function serve(incoming: http.IncomingMessage, response: http.ServerResponse): Promise<unknown> {
    const request = describe(incoming, await buffer(incoming));
    const fault = (await proxy.hook?.(request)) ?? {};
    if (fault.delay) await sleep(fault.delay);
    if (fault.stall) return;
    if (fault.reset === "before") return response.destroy();
    if (fault.answer) return answer(response, fault.answer);
    if (fault.drop) return response.writeHead(200, { etag: `"${md5(request.body)}"`, "content-length": 0 }).end();

    const { method, headers, url: path } = incoming;
    const real = await new Promise<http.IncomingMessage>((resolve, reject) => {
      const body = fault.corrupt === "request" ? flipped(request.body) : request.body;
      http.request({ hostname, port, agent, method, headers, path }, resolve).on("error", reject).end(body);
    });
    if (fault.reset === "after") return buffer(real).then(() => response.destroy());
    response.writeHead(real.statusCode ?? 502, real.headers);
    if (fault.corrupt === "response") return response.end(flipped(await buffer(real)));
    const length = fault.cutAfter ?? fault.stallAfter;
    if (length === undefined) return pipeline(real, response);
    response.flushHeaders();
    response.write((await buffer(real)).subarray(0, length));
    return fault.cutAfter === undefined || response.socket?.end();
  }

  const server = http.createServer({ keepAliveTimeout: 60_000 }, (incoming, response) => {
    serve(incoming, response).catch(() => response.destroy());
  });
  server.on("connection", (socket) => {
    proxy.connections.opened++;
    proxy.connections.open++;
    socket.on("close", () => proxy.connections.open--);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const proxy: StoreProxy = {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    hook,
    connections: { opened: 0, open: 0 },
    async close() {
      const closed = once(server.close(), "close");
      server.closeAllConnections();
      agent.destroy();
      await closed;
    },
  };
  return proxy;
}

/** A hook that applies the fault to the first `times` requests of one operation. */
export function failing(operation: string, fault: Fault, times = Number.POSITIVE_INFINITY): Hook {
  let left = times;
  return (request) => (request.operation === operation && left-- > 0 ? fault : undefined);
}

export interface ColdStorage {
  hook: Hook;
  /** The keys whose thaw has begun and not finished. */
  thawing: Set<string>;
  finishThaws(): void;
}

/** Pretends that the chosen objects are in GLACIER, as AWS documents it. */
export function coldStorage(isCold: (key: string) => boolean = () => true): ColdStorage {
  const thawing = new Set<string>();
  const thawed = new Set<string>();
  return {
    thawing,
    finishThaws() {
      for (const key of thawing) thawed.add(key);
      thawing.clear();
    },
    hook({ operation, key }) {
      if (operation === "GetObject" && isCold(key) && !thawed.has(key)) {
        return { answer: { status: 403, code: "InvalidObjectState" } };
      }
      if (operation !== "RestoreObject") return undefined;
      if (!isCold(key)) return { answer: { status: 403, code: "InvalidObjectState" } };
      if (thawed.has(key)) return { answer: { status: 200, body: "" } };
      if (thawing.has(key)) return { answer: { status: 409, code: "RestoreAlreadyInProgress" } };
      thawing.add(key);
      return { answer: { status: 202, body: "" } };
    },
  };
}

function describe({ method = "", url = "", headers }: http.IncomingMessage, body: Buffer): ProxiedRequest {
  const [path = "", search] = url.split("?");
  const key = decodeURIComponent(path.split("/").slice(2).join("/"));
  const query = new URLSearchParams(search);
  return { operation: operationOf(method, key, query), method, key, query, headers, body };
}

function operationOf(method: string, key: string, query: URLSearchParams): string {
  if (query.has("list-type")) return "ListObjectsV2";
  if (query.has("versions")) return "ListObjectVersions";
  if (query.has("restore")) return "RestoreObject";
  if (query.has("uploads")) return method === "POST" ? "CreateMultipartUpload" : "ListMultipartUploads";
  if (query.has("uploadId") && method === "POST") return "CompleteMultipartUpload";
  if (method === "HEAD") return key ? "HeadObject" : "HeadBucket";
  return query.get("x-id") ?? method;
}

function answer(response: http.ServerResponse, { status, code, body, headers }: NonNullable<Fault["answer"]>): void {
  const name = code ?? CODES[status] ?? "InternalError";
  const text = body ?? `<Error><Code>${name}</Code><Message>Injected by the proxy</Message></Error>`;
  response.writeHead(status, { "content-length": Buffer.byteLength(text), ...headers }).end(text);
}

function flipped(body: Buffer): Buffer {
  const copy = Buffer.from(body);
  const middle = copy.length >> 1;
  if (copy.length > 0) copy.writeUInt8(copy.readUInt8(middle) ^ 1, middle);
  return copy;
}

function md5(body: Buffer): string {
  return createHash("md5").update(body).digest("hex");
}
