import type { ClientRequest, IncomingHttpHeaders, IncomingMessage } from "node:http";
import https from "node:https";
import { createRequire } from "node:module";

/** An `import` reads every export, and one of those loads the whole of undici. */
const http: typeof import("node:http") = createRequire(import.meta.url)("node:http");

/** The parts of the SDK's signed request that go on the wire. */
export interface SignedRequest {
  protocol: string;
  hostname: string;
  port?: number;
  method: string;
  path: string;
  query?: Record<string, string | string[] | null>;
  headers: Record<string, string>;
  body?: string | Uint8Array;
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
 * The SDK's `requestHandler`. Its own can only time a whole request, which fails a large part on a slow link, or an
 * idle socket, which fails a download whose reader is slow; and an abort signal turns off its middleware cache.
 */
export class Transport {
  onAccepted: ((request: SignedRequest) => void) | undefined;
  private readonly plain = new http.Agent(AGENT);
  private readonly secure = new https.Agent(AGENT);

  constructor(private readonly timeout: number) {}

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
          if (message.statusCode === 200) this.onAccepted?.(signed);
          receive(message, signed.query?.["x-id"] === "GetObject", progress).then(resolve, reject);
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
    this.plain.destroy();
    this.secure.destroy();
  }

  private open({ protocol, hostname, port, method, path, query = {}, headers }: SignedRequest): ClientRequest {
    const host = hostname.replace(/^\[(.*)\]$/, "$1");
    const options = {
      host,
      port,
      method,
      path: targetOf(path, query),
      headers: { ...headers, "user-agent": "coldthread" },
    };
    return protocol === "https:"
      ? https.request({ ...options, agent: this.secure })
      : http.request({ ...options, agent: this.plain });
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
