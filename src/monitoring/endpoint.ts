import { createHash, timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, STATUS_CODES } from "node:http";
import type { AddressInfo } from "node:net";
import { toProblem, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Context } from "../core/context.js";
import { METRICS_TYPE, Monitor } from "./monitor.js";

export interface EndpointAddress {
  host: string;
  /** 0 takes any free one. */
  port: number;
  /** The bearer token for `/metrics`. Needed anywhere but on loopback. */
  token?: string | undefined;
}

interface Answer {
  status: number;
  headers: Record<string, string>;
  body: string;
}

const LOOPBACK = /^(localhost|127(\.\d{1,3}){3}|::1|\[::1\])$/i;
const SHORTEST_TOKEN = 16;

/** Serves `/metrics`, `/healthz` and `/readyz` while `work` runs, with a context whose work is counted. */
export async function withEndpoint<T>(
  context: Context,
  address: EndpointAddress,
  work: (context: Context, port: number) => Promise<T>,
): Promise<T> {
  const { host, token } = address;
  requireProtected(address);
  const monitor = new Monitor(context);
  const server = createServer({ requestTimeout: 10_000 }, async (request, response) => {
    const { status, headers, body } = await answer(monitor, token, request).catch((error: unknown) => {
      context.log.error({ error: toProblem(error).message }, "A request for metrics failed");
      return refusal(500);
    });
    response.writeHead(status, { "cache-control": "no-store", ...headers }).end(body);
  });
  try {
    await once(server.listen(address.port, host), "listening").catch((cause: NodeJS.ErrnoException) => {
      throw new UsageError(`Cannot listen on ${quoted(host)}, port ${address.port} (${cause.code})`, {
        hint: "Choose another --metrics-port or --metrics-host.",
        cause,
      });
    });
    const { port } = server.address() as AddressInfo;
    context.log.info({ host, port }, "Serving metrics");
    return await work(monitor.context, port);
  } finally {
    server.close().closeAllConnections();
    await monitor.close();
  }
}

export function requireProtected({ host, token }: EndpointAddress): void {
  const hint = "Set COLDTHREAD_METRICS_TOKEN to the output of `openssl rand -hex 32`, and give Prometheus the same.";
  if (token === undefined && !LOOPBACK.test(host)) {
    throw new UsageError(`Metrics on ${quoted(host)} would be open to the network`, { hint });
  }
  if (token !== undefined && !(token.length >= SHORTEST_TOKEN && /^[!-~]+$/.test(token))) {
    throw new UsageError(`The metrics token needs ${SHORTEST_TOKEN} or more ASCII characters and no space`, { hint });
  }
}

async function answer(monitor: Monitor, token: string | undefined, request: IncomingMessage): Promise<Answer> {
  const path = request.url?.split("?")[0];
  if (request.method !== "GET" && request.method !== "HEAD") return refusal(405, { allow: "GET, HEAD" });
  if (path === "/healthz") return json(200, { status: "ok" });
  if (path === "/readyz") {
    const readiness = await monitor.readiness();
    return json(readiness.ready ? 200 : 503, readiness);
  }
  if (path !== "/metrics") return refusal(404);
  if (!mayScrape(request, token)) return token ? refusal(401, { "www-authenticate": "Bearer" }) : refusal(403);
  return { status: 200, headers: { "content-type": METRICS_TYPE }, body: await monitor.metrics() };
}

function mayScrape({ headers }: IncomingMessage, token: string | undefined): boolean {
  // With no token, the Host must be a loopback name: another site could point its own name at 127.0.0.1.
  if (token === undefined) return LOOPBACK.test(headers.host?.replace(/:\d+$/, "") ?? "");
  const digest = (text: string): Buffer => createHash("sha256").update(text).digest();
  return timingSafeEqual(digest(/^bearer +(\S+)$/i.exec(headers.authorization ?? "")?.[1] ?? ""), digest(token));
}

function json(status: number, body: object): Answer {
  return { status, headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
}

function refusal(status: number, headers: Answer["headers"] = {}): Answer {
  return { status, headers: { "content-type": "text/plain", ...headers }, body: `${STATUS_CODES[status]}\n` };
}
