import type { S3Client } from "@aws-sdk/client-s3";
import aws4 from "aws4";
import { THREADS_PREFIX } from "../object-names.js";
import { type Answer, type SignedRequest, type Transport, targetOf } from "../transport.js";

type Operation = "GetObject" | "PutObject";

/** How the SDK addressed and signed a request for an archive that the store then accepted. */
interface Precedent extends Pick<SignedRequest, "protocol" | "hostname" | "port" | "method" | "headers"> {
  /** The path up to the key. */
  root: string;
  region: string;
}

/** Neither S3 Express nor a multi-region access point signs like this. */
const PLAIN_SIGNATURE = /^AWS4-HMAC-SHA256 Credential=[^/]+\/\d{8}\/([^/]+)\/s3\/aws4_request,/;
/** The headers that are the same for every archive. */
const CONSTANT = /^(host|content-type|x-amz-storage-class|x-amz-server-side-encryption.*)$/i;
const NEEDS_NO_ESCAPING = /^[\w./-]+$/;

/**
 * A sweep of small threads spends a quarter of its CPU in the SDK's middleware. So once the SDK has read or written
 * one archive, later ones are sent in the same way without it. Any refusal is left to the SDK to repeat and explain.
 */
export class Shortcut {
  private readonly precedents = new Map<unknown, Precedent>();

  constructor(
    private readonly client: S3Client,
    private readonly transport: Transport,
  ) {
    transport.onAccepted = (request) => this.learn(request);
  }

  /** Null if the SDK must make this request. */
  async send(
    operation: Operation,
    key: string,
    extra: Pick<SignedRequest, "query" | "body" | "headers">,
  ): Promise<Answer | null> {
    const precedent = this.precedents.get(operation);
    if (!precedent || !key.startsWith(THREADS_PREFIX) || !NEEDS_NO_ESCAPING.test(key)) return null;
    const { root, region, method } = precedent;
    const { body } = extra;
    const [path, query] = [root + key, { ...extra.query, "x-id": operation }];
    const now = new Date(Date.now() + this.client.config.systemClockOffset).toISOString().replace(/[-:]|\.\d+/g, "");
    const headers = { ...precedent.headers, ...extra.headers, "X-Amz-Date": now };
    const request = {
      service: "s3",
      region,
      method,
      path: targetOf(path, query),
      headers,
      body: body as Buffer | undefined,
    };
    const signed = aws4.sign(request, await this.client.config.credentials());
    const { response } = await this.transport.handle({
      ...precedent,
      path,
      query,
      body,
      headers: signed.headers as Record<string, string>,
    });
    if (response.statusCode === 200) return response;
    if (!Buffer.isBuffer(response.body)) response.body.destroy();
    // A missing object says nothing against the precedent.
    if (response.statusCode !== 404) this.precedents.delete(operation);
    return null;
  }

  private learn({ protocol, hostname, port, method, path, query, headers }: SignedRequest): void {
    const operation = query?.["x-id"];
    if ((operation !== "GetObject" && operation !== "PutObject") || this.precedents.has(operation)) return;
    const region = PLAIN_SIGNATURE.exec(headers.authorization ?? "")?.[1];
    const root = /^(.*\/)threads\/[0-9a-f]{2}\/[0-9a-f]{64}\/[^/]+$/.exec(path)?.[1];
    if (!region || !root) return;
    const constant = Object.fromEntries(Object.entries(headers).filter(([name]) => CONSTANT.test(name)));
    this.precedents.set(operation, { protocol, hostname, port, method, root, region, headers: constant });
  }
}
