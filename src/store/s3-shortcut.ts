import type { GetObjectCommandOutput, S3Client } from "@aws-sdk/client-s3";
import aws4 from "aws4";
import { type Answer, type SignedRequest, type Transport, targetOf } from "./http.js";
import { THREADS_PREFIX } from "./layout.js";

type Operation = "GetObject" | "PutObject";

/** What the store reads of the SDK's answer to a GET. */
export type ObjectResponse = Pick<GetObjectCommandOutput, "ETag" | "VersionId" | "ContentLength" | "ContentRange"> & {
  Body?: unknown;
};

/** How the SDK addressed and signed a request for an archive that the store then accepted. */
interface AcceptedRequest extends Pick<SignedRequest, "protocol" | "hostname" | "port" | "method" | "headers"> {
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
 * Once the SDK has read or written one archive, this sends later ones in the same way without the SDK's middleware, which
 * makes a sweep of small threads take over 15% longer (docs/performance.md). The SDK repeats and explains any refusal.
 */
export class Shortcut {
  private readonly accepted = new Map<unknown, AcceptedRequest>();

  constructor(
    private readonly client: S3Client,
    private readonly transport: Transport,
  ) {
    transport.onAccepted = (request) => this.remember(request);
  }

  /** Null if the SDK must make this request. */
  async put(
    key: string,
    { Body, ContentMD5 }: { Body: Uint8Array; ContentMD5: string },
  ): Promise<{ VersionId?: string } | null> {
    const headers = { "content-md5": ContentMD5, "content-length": String(Body.length) };
    const answer = await this.send("PutObject", key, { body: Body, headers });
    return answer && { VersionId: answer.headers["x-amz-version-id"]?.toString() };
  }

  /** Null if the SDK must make this request. */
  async get(key: string, versionId: string | null | undefined): Promise<ObjectResponse | null> {
    const answer = await this.send("GetObject", key, { query: versionId ? { versionId } : undefined, headers: {} });
    if (!answer) return null;
    const { etag, "content-length": length, "x-amz-version-id": version } = answer.headers;
    return {
      Body: answer.body,
      ETag: etag,
      VersionId: version?.toString(),
      ContentLength: length === undefined ? undefined : Number(length),
    };
  }

  private async send(
    operation: Operation,
    key: string,
    extra: Pick<SignedRequest, "query" | "body" | "headers">,
  ): Promise<Answer | null> {
    const model = this.accepted.get(operation);
    if (!model || !key.startsWith(THREADS_PREFIX) || !NEEDS_NO_ESCAPING.test(key)) return null;
    const { root, region, method } = model;
    const { body } = extra;
    const [path, query] = [root + key, { ...extra.query, "x-id": operation }];
    const now = new Date(Date.now() + this.client.config.systemClockOffset).toISOString().replace(/[-:]|\.\d+/g, "");
    const headers = { ...model.headers, ...extra.headers, "X-Amz-Date": now };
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
      ...model,
      path,
      query,
      body,
      headers: signed.headers as Record<string, string>,
    });
    if (response.statusCode === 200) return response;
    if (!Buffer.isBuffer(response.body)) response.body.destroy();
    // A missing object does not mean that the request was sent wrongly.
    if (response.statusCode !== 404) this.accepted.delete(operation);
    return null;
  }

  private remember({ protocol, hostname, port, method, path, query, headers }: SignedRequest): void {
    const operation = query?.["x-id"];
    if ((operation !== "GetObject" && operation !== "PutObject") || this.accepted.has(operation)) return;
    const region = PLAIN_SIGNATURE.exec(headers.authorization ?? "")?.[1];
    const root = /^(.*\/)threads\/[0-9a-f]{2}\/[0-9a-f]{64}\/[^/]+$/.exec(path)?.[1];
    if (!region || !root) return;
    const constant = Object.fromEntries(Object.entries(headers).filter(([name]) => CONSTANT.test(name)));
    this.accepted.set(operation, { protocol, hostname, port, method, root, region, headers: constant });
  }
}
