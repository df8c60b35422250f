import {
  BlobServiceClient,
  type HttpOperationResponse,
  type StoragePipelineOptions,
  StorageSharedKeyCredential,
  type WebResource,
} from "@azure/storage-blob";
import { UsageError } from "../../base/errors.js";
import type { Transport } from "../transport.js";
import { CredentialsError } from "./failures.js";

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
