import {
  ListObjectsV2Command,
  type ListObjectsV2CommandOutput,
  ListObjectVersionsCommand,
  type ListObjectVersionsOutput,
  type ListObjectVersionsRequest,
  S3Client,
  type S3ClientConfig,
  type S3ClientResolvedConfig,
} from "@aws-sdk/client-s3";
import { UsageError } from "../base/errors.js";
import type { S3Settings } from "../settings/settings.js";
import { Retrier, Transport } from "./http.js";
import { CredentialsError, explain, isTransient, nullOn, toFailure } from "./s3-errors.js";
import { Shortcut } from "./s3-shortcut.js";
import type { BucketLocation } from "./store.js";

/** Google Cloud Storage names versions only when asked in this way. Other providers ignore the header. */
const LIST_VERSIONS = { "x-amz-interop-list-objects-format": "enabled" };

/** Unversioned objects in a bucket that once had versions are reported as version "null". */
export function versionOf(answer: { VersionId?: string }): string | null {
  return answer.VersionId && answer.VersionId !== "null" ? answer.VersionId : null;
}

/** Sends requests about one bucket and prefix, retries them, and explains their failures. */
export class Bucket {
  readonly retrier: Retrier;
  readonly shortcut: Shortcut;
  private readonly client: S3Client;
  private confirmed = false;
  private confirming: Promise<void> | undefined;

  constructor(
    readonly location: BucketLocation,
    readonly settings: S3Settings,
    env: NodeJS.ProcessEnv,
  ) {
    const transport = new Transport(settings.requestTimeout, env);
    this.client = createClient(settings, env, transport);
    this.shortcut = new Shortcut(this.client, transport);
    this.retrier = new Retrier(location.url, settings.attempts, (thrown, action) => {
      const failure = toFailure(thrown);
      return { error: explain(failure, action, location.bucket), transient: isTransient(failure) };
    });
  }

  address(key: string): { Bucket: string; Key: string } {
    return { Bucket: this.location.bucket, Key: this.location.prefix + key };
  }

  /** `verb` and `key` say in an error what was being done. */
  send<T>(verb: string, key: string, request: (client: S3Client) => Promise<T>): Promise<T> {
    const { url } = this.location;
    return this.retrier.send(key ? `${verb} ${key} in ${url}` : `${verb} ${url}`, () => request(this.client));
  }

  async listPage(prefix: string, token?: string, maxKeys?: number): Promise<ListObjectsV2CommandOutput> {
    const { Bucket, Key: Prefix } = this.address(prefix);
    const input = { Bucket, Prefix, ContinuationToken: token, MaxKeys: maxKeys };
    const page = await this.send(maxKeys ? "open" : "list", "", (s3) => s3.send(new ListObjectsV2Command(input)));
    // A web page, such as the provider's console, must not pass for an empty bucket.
    if (page.IsTruncated === undefined) {
      throw new UsageError(`The server for ${this.location.url} does not answer as S3 does`, {
        hint: "Check that AWS_ENDPOINT_URL names the S3 port.",
      });
    }
    this.confirmed = true;
    return page;
  }

  /** For removing `key`, or what starts with it. */
  versionsPage(key: string, input: ListObjectVersionsRequest): Promise<ListObjectVersionsOutput> {
    const command = new ListObjectVersionsCommand(input);
    command.middlewareStack.add(
      (next) => (args) => {
        Object.assign(Object(args.request).headers, LIST_VERSIONS);
        return next(args);
      },
      { step: "build" },
    );
    return this.send("remove", key, (s3) => s3.send(command));
  }

  /** Throws if the bucket is missing. It lists, because a policy that is limited to a prefix denies HeadBucket. */
  requireBucket(): Promise<void> {
    this.confirming ??= this.listPage("", undefined, 1)
      .catch(nullOn("AccessDenied"))
      .then(() => {
        this.confirmed = true;
      })
      .finally(() => {
        this.confirming = undefined;
      });
    return this.confirming;
  }

  /** SeaweedFS creates a missing bucket on a write, so a mistyped name would quietly become a new store. */
  async requireBucketOnce(): Promise<void> {
    if (!this.confirmed) await this.requireBucket();
  }

  close(): void {
    this.retrier.close();
    this.client.destroy();
  }
}

const DEFAULT_REGION = "us-east-1";
const NO_VERSION_WARNING = "AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED";

/** A sweep of small threads is bound by the CPU spent on each request, and none of these does anything that it needs. */
const UNUSED_MIDDLEWARE = [
  "addExpectContinueMiddleware",
  "getUserAgentMiddleware",
  "loggerMiddleware",
  "recursionDetectionMiddleware",
  "regionRedirectEndpointMiddleware",
  "regionRedirectMiddleware",
  "validateBucketNameMiddleware",
];

/** What `env` does not say is left to the SDK's usual chain, which is first asked at the first request. */
function createClient(s3: S3Settings, env: NodeJS.ProcessEnv, transport: Transport): S3Client {
  const profile = env.AWS_PROFILE || undefined;
  const defaults = withoutVersionWarning(() => new S3Client({ profile })).config;
  let region: Promise<string> | undefined;
  const client = new S3Client({
    profile,
    endpoint: endpointFrom(env),
    credentials: credentialsFrom(env),
    credentialDefaultProvider: withCredentialsErrors(defaults.credentialDefaultProvider, transport),
    region: regionFrom(env) ?? (() => (region ??= defaults.region().catch(defaultIfMissing))),
    // Decided here because the endpoint may also come from a profile.
    endpointProvider: (params, context) =>
      defaults.endpointProvider({ ...params, ForcePathStyle: s3.forcePathStyle ?? Boolean(params.Endpoint) }, context),
    requestHandler: transport,
    // The SDK's retries share a quota that one burst of failures empties, so `Bucket` does the retrying.
    maxAttempts: 1,
    retryMode: "standard",
    // Several providers reject the SDK's newer checksums. Uploads carry Content-MD5 instead.
    requestChecksumCalculation: "WHEN_REQUIRED",
    responseChecksumValidation: "WHEN_REQUIRED",
    cacheMiddleware: true,
  });
  for (const name of UNUSED_MIDDLEWARE) client.middlewareStack.remove(name);
  return client;
}

/** The first client of a process warns that later SDKs will drop Node 20. Ours is pinned, so users need not act. */
function withoutVersionWarning(create: () => S3Client): S3Client {
  if (NO_VERSION_WARNING in process.env) return create();
  process.env[NO_VERSION_WARNING] = "true";
  try {
    return create();
  } finally {
    delete process.env[NO_VERSION_WARNING];
  }
}

/** Most servers other than Amazon's take any region, and their users set none. */
function defaultIfMissing(error: unknown): string {
  if (/Region is missing/.test(String(error))) return DEFAULT_REGION;
  throw error;
}

function regionFrom(env: NodeJS.ProcessEnv): string | undefined {
  const region = env.AWS_REGION?.trim() || env.AWS_DEFAULT_REGION?.trim() || undefined;
  if (region === undefined || /^[a-z0-9][a-z0-9-]*$/i.test(region)) return region;
  throw new UsageError("AWS_REGION is not the name of a region", { hint: "Write it like eu-west-1." });
}

function endpointFrom(env: NodeJS.ProcessEnv): string | undefined {
  const name = env.AWS_ENDPOINT_URL_S3?.trim() ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL";
  const endpoint = env[name]?.trim();
  if (!endpoint || env.AWS_IGNORE_CONFIGURED_ENDPOINT_URLS === "true") return undefined;
  if (/^https?:\/\/[^@?#]+$/i.test(endpoint) && URL.canParse(endpoint)) return endpoint;
  throw new UsageError(`${name} is not a plain http:// or https:// address`, {
    hint: "Write it like https://s3.example.com, with no credentials or query.",
  });
}

type Chain = S3ClientResolvedConfig["credentialDefaultProvider"];

/** The chain moves on from a source that fails, and at most tells its logger why. */
const PROCESS_FAILED = /^@smithy\/property-provider \S+ Command failed: .*\n?(.*)/;
const FOUND_NONE = /from any providers/;
/** A source that is down or busy. STS says `verification key` when it cannot reach the identity provider. */
const SOURCE_IS_DOWN =
  /status: (5\d\d|408|429)|Throttl|TooManyRequests|Timeout|socket hang up|\bE(CONN|TIMEDOUT|AI_|NOTFOUND|HOST|NET|PIPE)|verification key|^credential_process failed(?!.*not found)/;

/** Undefined if `env` has no key, which leaves it to the chain. */
function credentialsFrom(env: NodeJS.ProcessEnv): S3ClientConfig["credentials"] {
  // Secrets that were saved to a file often end in a newline.
  const accessKeyId = env.AWS_ACCESS_KEY_ID?.trim();
  const secretAccessKey = env.AWS_SECRET_ACCESS_KEY?.trim();
  if (!accessKeyId && !secretAccessKey) return undefined;
  if (!accessKeyId || !secretAccessKey) {
    throw new UsageError("Only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set", {
      hint: "Set both, or neither.",
    });
  }
  return { accessKeyId, secretAccessKey, sessionToken: env.AWS_SESSION_TOKEN?.trim() || undefined };
}

/** The SDK's chain, failing with a `CredentialsError`: STS's 403 or 404 must not pass for the bucket's. */
function withCredentialsErrors(chain: Chain, requestHandler: S3ClientConfig["requestHandler"]): Chain {
  return (options) => {
    let processFailure: Error | undefined;
    let hasWorked = false;
    const debug = (message: unknown): void => {
      // Only what it printed to stderr, since its command line may hold a secret.
      const stderr = PROCESS_FAILED.exec(String(message))?.[1];
      if (stderr !== undefined) processFailure = new Error(`credential_process failed: ${stderr}`);
    };
    const logger = { debug, info() {}, warn() {}, error() {} };
    // `Bucket` does the retrying. `clientConfig` takes SSO's requests through the proxy too.
    const provider = chain({ ...options, logger, maxRetries: 0, clientConfig: { requestHandler } });
    const explained: typeof provider = async (properties) => {
      try {
        const credentials = await provider(properties).catch((error: unknown) => {
          if (!FOUND_NONE.test(String(error))) throw error;
          return fromContainer(processFailure ?? error);
        });
        [processFailure, hasWorked] = [undefined, true];
        return credentials;
      } catch (error) {
        throw toCredentialsError(error, hasWorked);
      }
    };
    return Object.defineProperties(explained, Object.getOwnPropertyDescriptors(provider));
  };
}

/** Asks the endpoint of ECS or EKS once more, to hear what the chain did not pass on. With none set, throws `otherwise`. */
async function fromContainer(otherwise: unknown): ReturnType<ReturnType<Chain>> {
  const { AWS_CONTAINER_CREDENTIALS_RELATIVE_URI: relative, AWS_CONTAINER_CREDENTIALS_FULL_URI: full } = process.env;
  if (!relative && !full) throw otherwise;
  const { fromHttp } = await import("@aws-sdk/credential-provider-http");
  return fromHttp({ maxRetries: 0 })();
}

function toCredentialsError(error: unknown, hasWorked: boolean): CredentialsError {
  const failure = toFailure(error);
  const message = failure.status === undefined ? failure.detail : `${failure.code}: ${failure.detail}`;
  const isBusy = (failure.status ?? failure.proxyStatus) !== undefined && isTransient(failure);
  // The instance's metadata service fails without a word, so only its having worked tells an outage from no role.
  const hasStopped = hasWorked && FOUND_NONE.test(message);
  return new CredentialsError(message, isBusy || hasStopped || SOURCE_IS_DOWN.test(`${message} ${failure.code}`));
}
