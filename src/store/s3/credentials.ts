import type { S3ClientConfig, S3ClientResolvedConfig } from "@aws-sdk/client-s3";
import { UsageError } from "../../base/errors.js";
import { CredentialsError, canRecover, toFailure } from "./failures.js";

type Chain = S3ClientResolvedConfig["credentialDefaultProvider"];

/** The chain moves on from a source that fails, and at most tells its logger why. */
const PROCESS_FAILED = /^@smithy\/property-provider \S+ Command failed: .*\n?(.*)/;
const FOUND_NONE = /from any providers/;
/** A source that is down or busy. STS says `verification key` when it cannot reach the identity provider. */
const MAY_PASS =
  /status: (5\d\d|408|429)|Throttl|TooManyRequests|Timeout|socket hang up|\bE(CONN|TIMEDOUT|AI_|NOTFOUND|HOST|NET|PIPE)|verification key|^credential_process failed(?!.*not found)/;

/** Undefined if `env` has no key, which leaves it to the chain. */
export function credentialsFrom(env: NodeJS.ProcessEnv): S3ClientConfig["credentials"] {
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
export function explainedChain(chain: Chain, requestHandler: S3ClientConfig["requestHandler"]): Chain {
  return (options) => {
    let processFailure: Error | undefined;
    let hasWorked = false;
    const debug = (message: unknown): void => {
      // Only what it printed to stderr, since its command line may hold a secret.
      const said = PROCESS_FAILED.exec(String(message))?.[1];
      if (said !== undefined) processFailure = new Error(`credential_process failed: ${said}`);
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
        throw explain(error, hasWorked);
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

function explain(error: unknown, hasWorked: boolean): CredentialsError {
  const failure = toFailure(error);
  const said = failure.status === undefined ? failure.said : `${failure.code}: ${failure.said}`;
  const isBusy = (failure.status ?? failure.proxyStatus) !== undefined && canRecover(failure);
  // The instance's metadata service fails without a word, so only its having worked tells an outage from no role.
  const hasStopped = hasWorked && FOUND_NONE.test(said);
  return new CredentialsError(said, isBusy || hasStopped || MAY_PASS.test(`${said} ${failure.code}`));
}
