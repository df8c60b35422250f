// HTTP requests through the proxy that the environment names.

import { setMaxListeners } from "node:events";
import type { Agent, AgentOptions, IncomingMessage } from "node:http";
import https from "node:https";
import { createRequire } from "node:module";
import { BlockList, isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { UsageError } from "./errors.js";

const require = createRequire(import.meta.url);
/** Required, because an `import` reads every export of `node:http`, and one of those loads the whole of undici. */
export const http: typeof import("node:http") = require("node:http");

/** The proxy that `HTTPS_PROXY` or `HTTP_PROXY` names for this address, unless `NO_PROXY` excepts it. */
export function proxyFor(target: URL, env: NodeJS.ProcessEnv): URL | undefined {
  const variable = `${target.protocol.slice(0, -1).toUpperCase()}_PROXY`;
  const read = (name: string): string => (env[name.toLowerCase()] || env[name] || "").trim();
  const given = read(variable);
  const noProxy = read("NO_PROXY")
    .toLowerCase()
    .split(/[\s,]+/);
  if (!given || noProxy.some((entry) => matchesNoProxyEntry(entry, target))) return undefined;
  const url = given.includes("://") ? given : `http://${given}`;
  if (/^https?:/i.test(url) && URL.canParse(url)) return new URL(url);
  throw new UsageError(`${variable} is not an http:// or https:// address`, {
    hint: "Write it like http://proxy.example.com:3128, with special characters in a password percent-encoded.",
  });
}

/**
 * An entry of `NO_PROXY` is `*`, a domain with all below it, an address or a range of them. A domain or address may
 * have a port.
 */
function matchesNoProxyEntry(entry: string, target: URL): boolean {
  if (entry === "*") return true;
  const host = target.hostname.replace(/^\[|\]$|\.$/g, "");
  const [, name = entry, port] = /^\[(.+)\](?::(\d+))?$/.exec(entry) ?? /^([^:]+):(\d+)$/.exec(entry) ?? [];
  if (port && port !== (target.port || (target.protocol === "https:" ? "443" : "80"))) return false;
  const [network = "", bits] = name.split("/");
  if (!isIP(host)) return `.${host}`.endsWith(`.${name.replace(/^\*?\./, "")}`);
  const [family, width] = isIP(host) === 4 ? (["ipv4", 32] as const) : (["ipv6", 128] as const);
  if (isIP(network) !== isIP(host) || !/^\d+$/.test(bits ?? "0") || Number(bits) > width) return false;
  const range = new BlockList();
  range.addSubnet(network, Number(bits ?? width), family);
  return range.check(host, family);
}

/** The proxy would not carry a request, so no answer came from the server. */
export function proxyRefusal(status: number): Error {
  return Object.assign(new Error(`the proxy answered ${status}`), { code: "PROXY_REFUSED", proxyStatus: status });
}

/** An agent for `target`, through `proxy`. `signal` closes its connections, also those that the proxy has not answered. */
export function proxyAgent(proxy: URL, target: URL, options: AgentOptions & { signal: AbortSignal }): Agent {
  setMaxListeners(0, options.signal);
  if (target.protocol === "http:") {
    const { HttpProxyAgent }: typeof import("http-proxy-agent") = require("http-proxy-agent");
    return new HttpProxyAgent(proxy, options);
  }
  const { HttpsProxyAgent }: typeof import("https-proxy-agent") = require("https-proxy-agent");
  const agent = new HttpsProxyAgent(proxy, options);
  const connect = agent.connect.bind(agent);
  agent.connect = async (request, given) => {
    let status = 200;
    request.once("proxyConnect", ({ statusCode }: { statusCode: number }) => {
      status = statusCode;
    });
    // On its own the library checks an IP address's certificate against the proxy's name.
    const checked: Partial<https.RequestOptions> = {
      checkServerIdentity: (_, certificate) => checkServerIdentity(given.host ?? "", certificate),
    };
    const socket = await connect(request, Object.assign(given, checked));
    if (status === 200) return socket;
    // The library would pass the proxy's refusal on as the server's answer, and a 404 would look like a missing object.
    socket.destroy();
    throw proxyRefusal(status);
  };
  return agent;
}

export interface SmallRequest {
  method: string;
  headers: Record<string, string>;
  body?: string;
  signal: AbortSignal;
}

/** `fetch` that follows no redirect, and honours the proxy variables, which Node 20's does not. */
export async function proxiedFetch(target: URL, { body, ...request }: SmallRequest): Promise<Response> {
  const proxy = proxyFor(target, process.env);
  if (!proxy) return fetch(target, { ...request, body, redirect: "manual" });
  const agent = proxyAgent(proxy, target, { signal: request.signal });
  const message = await new Promise<IncomingMessage>((resolve, reject) => {
    const client = target.protocol === "https:" ? https : http;
    client
      .request(target, { ...request, agent }, resolve)
      .on("error", reject)
      .end(body);
  });
  const { statusCode: status = 0, headersDistinct } = message;
  const headers = Object.entries(headersDistinct).map(([name, values = []]): [string, string] => [name, values.join()]);
  const isEmpty = [204, 205, 304].includes(status);
  if (isEmpty) message.resume();
  return new Response(isEmpty ? null : message, { status, headers });
}
