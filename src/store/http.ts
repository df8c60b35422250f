// What the S3 and Azure stores share of a request: sending it, repeating it, and explaining that no answer came.
import type { Agent, ClientRequest, IncomingHttpHeaders, IncomingMessage } from "node:http";
import https from "node:https";
import { ColdthreadError, UnavailableError, UsageError } from "../base/errors.js";
import { http, proxyAgent, proxyFor, proxyRefusal } from "../base/proxy.js";
import { sleep, waitAfter } from "../base/retry.js";

/** The parts of an SDK's signed request that go on the wire. */
export interface SignedRequest {
  protocol: string;
  hostname: string;
  port?: number;
  method: string;
  path: string;
  query?: Record<string, string | string[] | null>;
  headers: Record<string, string>;
  body?: string | Uint8Array;
  /** For an SDK that does not name the operation in the query, as that of S3 does. */
  isDownload?: boolean;
}

export interface Answer {
  statusCode: number;
  headers: IncomingHttpHeaders;
  body: IncomingMessage | Buffer;
}

const SLICE_BYTES = 256 * 1024;
const MAX_XML_BYTES = 32 * 1024 * 1024;

/** Sockets are not capped: a request that queued behind unread downloads would time out through no fault of the store. */
const AGENT = { keepAlive: true, maxFreeSockets: 256, timeout: 15_000 };

export function networkError(code: string): Error {
  return Object.assign(new Error(code), { code });
}

/**
 * Carries the requests of the S3 and Azure SDKs, through a proxy if one is set, and fails one that makes no progress.
 * The S3 SDK's own handler can only time a whole request, which fails a large part on a slow link, or an idle socket,
 * which fails a download whose reader is slow; and an abort signal turns off its middleware cache.
 */
export class Transport {
  /** Told of each request that was answered with 200. */
  onAccepted: ((request: SignedRequest) => void) | undefined;
  private readonly agents = new Map<string, Agent>();
  private readonly destroyed = new AbortController();

  constructor(
    private readonly timeout: number,
    private readonly env: NodeJS.ProcessEnv,
  ) {}

  async handle(signed: SignedRequest): Promise<{ response: Answer }> {
    const request = this.open(signed);
    let timer: NodeJS.Timeout | undefined;
    try {
      return await new Promise((resolve, reject) => {
        timer = setTimeout(() => reject(networkError("ETIMEDOUT")), this.timeout);
        const progress = (): unknown => timer?.refresh();
        request.on("error", reject);
        request.on("response", (message) => {
          progress();
          if (message.statusCode === 407) return reject(proxyRefusal(407));
          if (message.statusCode === 200) this.onAccepted?.(signed);
          receive(message, signed.isDownload ?? signed.query?.["x-id"] === "GetObject", progress).then(resolve, reject);
        });
        send(request, typeof signed.body === "string" ? Buffer.from(signed.body) : signed.body, progress);
      });
    } catch (error) {
      request.destroy();
      throw error;
    } finally {
      clearTimeout(timer);
      timer = undefined;
      // The answer came before the whole body had gone, so the connection is of no further use.
      if (!request.writableEnded) request.destroy();
    }
  }

  destroy(): void {
    for (const agent of this.agents.values()) agent.destroy();
    this.destroyed.abort();
  }

  private agentFor(origin: string): Agent {
    let agent = this.agents.get(origin);
    if (agent) return agent;
    const target = new URL(origin);
    const proxy = proxyFor(target, this.env);
    if (proxy) agent = proxyAgent(proxy, target, { ...AGENT, signal: this.destroyed.signal });
    else agent = new (target.protocol === "https:" ? https : http).Agent(AGENT);
    this.agents.set(origin, agent);
    return agent;
  }

  private open({ protocol, hostname, port, method, path, query = {}, headers }: SignedRequest): ClientRequest {
    const host = hostname.replace(/^\[(.*)\]$/, "$1");
    return (protocol === "https:" ? https : http).request({
      protocol,
      host,
      port,
      method,
      path: targetOf(path, query),
      headers: { ...headers, "user-agent": "coldthread" },
      agent: this.agentFor(`${protocol}//${hostname}${port ? `:${port}` : ""}`),
    });
  }
}

export function targetOf(path: string, query: NonNullable<SignedRequest["query"]>): string {
  const search = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => `${encode(name)}=${encode(value ?? "")}`))
    .join("&");
  return search ? `${path}?${search}` : path;
}

/** As in the signature: RFC 3986. */
function encode(text: string): string {
  return encodeURIComponent(text).replace(/[!'()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`);
}

function send(request: ClientRequest, body: Uint8Array | undefined, progress: () => void): void {
  if (!body || body.length <= SLICE_BYTES) {
    request.end(body, progress);
    return;
  }
  request.write(body.subarray(0, SLICE_BYTES), (error) => {
    if (error || request.destroyed) return;
    progress();
    send(request, body.subarray(SLICE_BYTES), progress);
  });
}

/** An object's bytes are left for the caller to read and to time. Any other body is read here, under the deadline. */
async function receive(
  message: IncomingMessage,
  isObject: boolean,
  progress: () => void,
): Promise<{ response: Answer }> {
  const { statusCode = 0, headers } = message;
  if (isObject && statusCode < 300) {
    // With neither header, a dropped connection would look like the end of the object.
    if (!headers["content-length"] && !headers["transfer-encoding"]) throw networkError("ENOLENGTH");
    return { response: { statusCode, headers, body: message } };
  }
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of message as AsyncIterable<Buffer>) {
    progress();
    bytes += chunk.length;
    if (bytes > MAX_XML_BYTES) throw networkError("EMSGSIZE");
    chunks.push(chunk);
  }
  return { response: { statusCode, headers, body: Buffer.concat(chunks, bytes) } };
}

/** Turns what an SDK threw into an error for the user. `action` completes "Cannot …", as in `read a/b in s3://bucket`. */
type Classify = (thrown: unknown, action: string) => { error: ColdthreadError; transient: boolean };

/** Repeats the requests to one store while their failures are transient. */
export class Retrier {
  private closed = false;

  constructor(
    private readonly url: string,
    private readonly attempts: number,
    private readonly classify: Classify,
  ) {}

  async send<T>(action: string, request: () => Promise<T>): Promise<T> {
    for (let attempt = 1; ; attempt++) {
      if (this.closed) throw new UnavailableError(`${this.url} has been closed`);
      try {
        return await request();
      } catch (error) {
        await this.waitOrThrow(action, error, attempt);
      }
    }
  }

  /** Waits before the next attempt, or throws if there should be none. */
  async waitOrThrow(action: string, thrown: unknown, attempt: number): Promise<void> {
    if (thrown instanceof ColdthreadError) throw thrown;
    const { error, transient } = this.classify(thrown, action);
    if (!transient || attempt >= this.attempts || this.closed) throw error;
    await sleep(waitAfter(attempt, { first: 100, longest: 5000, jitter: true }));
  }

  close(): void {
    this.closed = true;
  }
}

const BAD_TLS = /CERT|^ERR_(SSL|TLS)|^EPROTO$|^UNABLE_TO_/;

/** A request to which the store gave no answer. */
export interface NoResponse {
  /** Node's error code. */
  code: string;
  /** What a proxy answered in the store's place. */
  proxyStatus?: number;
}

export function isTransientStatus(status: number): boolean {
  return status >= 500 || status === 408 || status === 429;
}

/** Whether a later attempt may get an answer. */
export function mayRespondLater({ code, proxyStatus }: NoResponse): boolean {
  if (proxyStatus !== undefined) return isTransientStatus(proxyStatus);
  return /^(E[A-Z_]+|HPE_\w+)$/.test(code) && !BAD_TLS.test(code) && !/^ERR_INVALID/.test(code);
}

/** `address` is the variable that holds the store's address. Undefined if the network is not the cause. */
export function explainNoResponse(cause: NoResponse, action: string, address: string): ColdthreadError | undefined {
  const { code, proxyStatus } = cause;
  const Kind = mayRespondLater(cause) ? UnavailableError : UsageError;
  const because = (why: string, hint: string): ColdthreadError => new Kind(`Cannot ${action}: ${why}`, { hint, cause });
  if (proxyStatus !== undefined) {
    return because(`the proxy answered ${proxyStatus}`, "Check HTTPS_PROXY or HTTP_PROXY, and NO_PROXY.");
  }
  if (BAD_TLS.test(code)) {
    return because(`no TLS connection (${code})`, `Check ${address}; give a private CA in NODE_EXTRA_CA_CERTS.`);
  }
  if (!mayRespondLater(cause)) return undefined;
  const why = code === "ETIMEDOUT" ? "the store made no progress within s3.requestTimeout" : "the connection failed";
  return because(`${why} (${code})`, `Check that the store is running, and check ${address} and any proxy.`);
}

/** What a server said, fit for a message. Later lines can quote the signed request, token included. */
export function firstLine(text: string): string {
  return (String(text).trim().split("\n", 1)[0] ?? "").slice(0, 400).replace(/[\s\p{Cc}]+/gu, " ");
}
