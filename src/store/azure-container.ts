import {
  type BlobItem,
  BlobServiceClient,
  type BlockBlobClient,
  type ContainerClient,
  type ContainerListBlobsOptions,
  type HttpOperationResponse,
  type StoragePipelineOptions,
  StorageSharedKeyCredential,
  type WebResource,
} from "@azure/storage-blob";
import { ColdthreadError, NotReadyError, RefusedError, UnavailableError, UsageError } from "../base/errors.js";
import type { S3Settings } from "../settings/settings.js";
import { explainNoResponse, firstLine, isTransientStatus, type NoResponse, Retrier, type Transport } from "./http.js";
import type { BucketLocation, ObjectRef } from "./store.js";

/** Azure names a version by its time. A catalog that came from another kind of store may have that one's ids. */
const VERSION_ID = /^\d{4}-\d\d-\d\dT/;

/** Sends requests about one container and prefix, retries them, and explains their failures. */
export class Container {
  readonly retrier: Retrier;

  constructor(
    readonly location: BucketLocation,
    readonly settings: S3Settings,
    private readonly client: ContainerClient,
    private readonly transport: Transport,
  ) {
    this.retrier = new Retrier(location.url, settings.attempts, (thrown, action) => {
      const error = explain(thrown, action, location.bucket);
      return { error, transient: error instanceof UnavailableError };
    });
  }

  send<T>(verb: string, { key, versionId }: ObjectRef, request: (blob: BlockBlobClient) => Promise<T>): Promise<T> {
    const blob = this.client.getBlockBlobClient(this.location.prefix + key);
    const version = versionId && VERSION_ID.test(versionId) ? blob.withVersion(versionId).getBlockBlobClient() : blob;
    return this.retrier.send(`${verb} ${key} in ${this.location.url}`, () => request(version));
  }

  /** Each blob whose key starts with `prefix`, in order. */
  async *blobs(prefix: string, include: ContainerListBlobsOptions = {}): AsyncGenerator<BlobItem & { key: string }> {
    const options = { ...include, includeMetadata: true, prefix: this.location.prefix + prefix };
    for (let continuationToken: string | undefined; ; ) {
      const page = await this.retrier.send(`list ${this.location.url}`, async () => {
        const pages = this.client.listBlobsFlat(options).byPage({ continuationToken });
        // The SDK trips over XML that is not a listing.
        return (await pages.next().catch((error) => (error instanceof TypeError ? null : Promise.reject(error))))
          ?.value;
      });
      // A web page must not pass for an empty container.
      if (!page?.containerName) {
        throw new UsageError(`The server for ${this.location.url} does not answer as Blob Storage does`, {
          hint: "Check the AZURE_STORAGE_* variables.",
        });
      }
      for (const blob of page.segment.blobItems as BlobItem[]) {
        // An account with a hierarchical namespace lists its directories.
        if (blob.metadata?.hdi_isfolder !== "true")
          yield { ...blob, key: blob.name.slice(this.location.prefix.length) };
      }
      if (!page.continuationToken) return;
      if (page.continuationToken === continuationToken) {
        throw new UnavailableError(`The listing of ${this.location.url} broke off`, { hint: "Run it again." });
      }
      continuationToken = page.continuationToken;
    }
  }

  close(): void {
    this.retrier.close();
    this.transport.destroy();
  }
}

const CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING";

/** Takes the variables that Azure's command line does. Makes no request. */
export async function createClient(env: NodeJS.ProcessEnv, transport: Transport): Promise<BlobServiceClient> {
  // Secrets that were saved to a file often end in a newline.
  const read = (name: string): string | undefined => env[name]?.trim() || undefined;
  const options: StoragePipelineOptions = {
    // `Container` does the retrying, by the same settings as for S3.
    retryOptions: { maxTries: 1 },
    httpClient: { sendRequest: (request) => sendThrough(transport, request) },
  };
  const connectionString = read(CONNECTION_STRING);
  if (connectionString) return fromConnectionString(connectionString, options);

  const account = read("AZURE_STORAGE_ACCOUNT");
  if (!account || !/^[a-z0-9]{3,24}$/.test(account)) {
    throw new UsageError("An az:// store needs the name of its storage account", {
      hint: `Set AZURE_STORAGE_ACCOUNT to its 3 to 24 small letters and digits, or set ${CONNECTION_STRING}.`,
    });
  }
  const endpoint = read("AZURE_STORAGE_SERVICE_ENDPOINT") ?? `https://${account}.blob.core.windows.net`;
  if (!/^https?:\/\/[^@?#]+$/i.test(endpoint) || !URL.canParse(endpoint)) {
    throw new UsageError("AZURE_STORAGE_SERVICE_ENDPOINT is not a plain http:// or https:// address", {
      hint: "Write it like https://ACCOUNT.blob.core.windows.net, with no credentials or query.",
    });
  }
  const [key, token] = [read("AZURE_STORAGE_KEY"), read("AZURE_STORAGE_SAS_TOKEN")];
  if (key) return new BlobServiceClient(endpoint, new StorageSharedKeyCredential(account, key), options);
  if (token) return new BlobServiceClient(`${endpoint}?${token.replace(/^\?/, "")}`, undefined, options);
  return new BlobServiceClient(endpoint, await entraCredential(), options);
}

function fromConnectionString(text: string, options: StoragePipelineOptions): BlobServiceClient {
  try {
    return BlobServiceClient.fromConnectionString(text, options);
  } catch {
    // The SDK's error is left out, since it can quote the string, and the string holds a key.
    throw new UsageError(`${CONNECTION_STRING} is not a connection string for Blob Storage`, {
      hint: "Copy it whole from the storage account's access keys.",
    });
  }
}

/** A service principal, a workload or managed identity, or the login of Azure's command line. */
async function entraCredential(): Promise<BlobServiceClient["credential"]> {
  const { DefaultAzureCredential } = await import("@azure/identity");
  let chain: InstanceType<typeof DefaultAzureCredential> | undefined;
  let hasWorked = false;
  return {
    async getToken(scopes, options) {
      try {
        chain ??= new DefaultAzureCredential();
        const token = await chain.getToken(scopes, options);
        hasWorked = true;
        return token;
      } catch (error) {
        throw new CredentialsError(error, hasWorked);
      }
    },
  };
}

/** In place of the SDK's own HTTP client, which has no deadline for progress, and other rules for proxies. */
async function sendThrough(transport: Transport, request: WebResource): Promise<HttpOperationResponse> {
  const { protocol, hostname, port, pathname, search } = new URL(request.url);
  const { response } = await transport.handle({
    protocol,
    hostname,
    port: Number(port) || undefined,
    method: request.method,
    path: pathname + search,
    headers: request.headers.toJson({ preserveCase: true }),
    body: request.body,
    isDownload: request.streamResponseStatusCodes?.has(200),
  });
  const headers = request.headers.clone();
  for (const name of headers.headerNames()) headers.remove(name);
  for (const [name, value] of Object.entries(response.headers)) headers.set(name, String(value));
  const { statusCode: status, body } = response;
  return {
    request,
    status,
    headers,
    ...(Buffer.isBuffer(body) ? { bodyAsText: String(body) } : { readableStreamBody: body }),
  };
}

/** What is kept of an SDK error. The error itself holds the request, with its token. */
interface Failure extends NoResponse {
  /** Absent where no answer came. */
  status?: number;
  detail: string;
}

interface SdkError extends Error {
  code?: string;
  statusCode?: number;
  proxyStatus?: number;
  response?: { headers?: { get(name: string): string | undefined } };
}

const ADDRESS = "the AZURE_STORAGE_* variables";
const TRANSIENT = /^(OperationTimedOut|InvalidBlockList)$/;
const NOT_SET_UP = /^ChainedTokenCredential|is unavailable|not available|be found|Unable to execute/;
/** The SDK drops the status of a managed identity's answer, so only an identity that is missing counts as a mistake. */
const NO_TOKEN_YET =
  /ManagedIdentityCredential:(?!.*(not found|Unable to load|invalid_))|network_error|temporarily|server_error|throttl/i;

/** Entra gave no token. */
class CredentialsError extends Error {
  readonly transient: boolean;

  /** Once Entra has given a token, its failing to is taken for an outage. */
  constructor(cause: unknown, hasWorked: boolean) {
    const lines = (cause instanceof Error ? cause.message : String(cause)).split("\n");
    // The chain has a line for each of its sources, most of which were never set up.
    const tried = lines.filter((line) => !NOT_SET_UP.test(line));
    super(firstLine(tried[0] ?? "no identity is set up"));
    this.transient = hasWorked || tried.some((line) => NO_TOKEN_YET.test(line));
  }
}

function toFailure(thrown: unknown): Failure {
  const error = (thrown instanceof Error ? thrown : new Error(String(thrown))) as SdkError;
  return {
    // An answer to HEAD has its code only in a header.
    code: firstLine(error.response?.headers?.get("x-ms-error-code") ?? error.code ?? error.name),
    status: error.statusCode,
    proxyStatus: error.proxyStatus,
    detail: firstLine(error.message),
  };
}

/** For `catch`, after `explain`: null where the store answered with one of these codes. */
export function nullOn(...codes: string[]): (error: unknown) => null {
  return (error) => {
    if (error instanceof ColdthreadError && codes.includes(Object(error.cause).code)) return null;
    throw error;
  };
}

/** `action` completes "Cannot …", as in `read a/b in az://container`. */
function explain(thrown: unknown, action: string, container: string): ColdthreadError {
  const cause = toFailure(thrown);
  const { code, status, detail } = cause;
  const because = (Kind: typeof ColdthreadError, why: string, hint: string): ColdthreadError =>
    new Kind(`Cannot ${action}: ${why}`, { hint, cause });

  if (thrown instanceof CredentialsError) {
    return thrown.transient
      ? because(UnavailableError, `no credentials could be had (${detail})`, "Try again later.")
      : because(UsageError, `found no usable credentials (${detail})`, "Set AZURE_STORAGE_KEY, or set up an identity.");
  }
  if (status === undefined) {
    return explainNoResponse(cause, action, ADDRESS) ?? because(UsageError, detail, `Check ${ADDRESS}.`);
  }
  if (code === "ContainerNotFound") {
    return because(UsageError, `the container ${container} does not exist`, "Create it, or check COLDTHREAD_STORE.");
  }
  if (code === "BlobArchived" || code === "BlobBeingRehydrated") {
    const hint = "Restoring its thread starts the thaw, which takes hours.";
    return because(NotReadyError, "it is in a cold storage class", hint);
  }
  if (/^BlobImmutable|^LeaseId/.test(code)) {
    return because(RefusedError, `the container has locked it (${code})`, "Wait for the lock to end, or lift it.");
  }
  // A failure with a good status is an answer that could not be parsed.
  if (status < 300 || isTransientStatus(status) || TRANSIENT.test(code) || /MD5/.test(detail)) {
    return because(UnavailableError, `the store answered ${status} (${code})`, "Try again later.");
  }
  if (status === 401 || status === 403) {
    const hint = `Check ${ADDRESS} and the account's firewall. An identity needs Storage Blob Data Contributor.`;
    return because(UsageError, `access denied (${code}: ${detail})`, hint);
  }
  return because(UsageError, `the store answered ${status} (${code}: ${detail})`, `Check ${ADDRESS}.`);
}
