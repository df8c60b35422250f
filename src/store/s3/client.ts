import { S3Client } from "@aws-sdk/client-s3";
import { UsageError } from "../../base/errors.js";
import type { S3Settings } from "../../settings/settings.js";
import type { Transport } from "../transport.js";
import { credentialsFrom, explainedChain } from "./credentials.js";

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
export function createClient(s3: S3Settings, env: NodeJS.ProcessEnv, transport: Transport): S3Client {
  const profile = env.AWS_PROFILE || undefined;
  const defaults = quietly(() => new S3Client({ profile })).config;
  let region: Promise<string> | undefined;
  const client = new S3Client({
    profile,
    endpoint: endpointFrom(env),
    credentials: credentialsFrom(env),
    credentialDefaultProvider: explainedChain(defaults.credentialDefaultProvider, transport),
    region: regionFrom(env) ?? (() => (region ??= defaults.region().catch(() => DEFAULT_REGION))),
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
function quietly(create: () => S3Client): S3Client {
  if (NO_VERSION_WARNING in process.env) return create();
  process.env[NO_VERSION_WARNING] = "true";
  try {
    return create();
  } finally {
    delete process.env[NO_VERSION_WARNING];
  }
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
