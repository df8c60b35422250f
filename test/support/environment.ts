import { devNull } from "node:os";
import { s3Environment } from "./launch/s3-address.js";
import type { Servers } from "./servers.js";

const USERS_OWN =
  /^(AWS_|AZURE_|IDENTITY_|MSI_|COLDTHREAD_|PG|LANGSMITH_|LANGCHAIN_|LANGGRAPH_|DATABASE_URL$|REDIS_URL$)/;

/** Removes every setting that could lead to someone's real service, and points the AWS SDK at SeaweedFS. */
export function isolateEnvironment(env: NodeJS.ProcessEnv, { seaweedfs }: Servers): void {
  for (const name of Object.keys(env)) if (USERS_OWN.test(name)) delete env[name];
  for (const name of Object.keys(env)) if (/^(https?|all|no)_proxy$/i.test(name)) delete env[name];
  Object.assign(env, seaweedfs && s3Environment(seaweedfs), {
    AWS_CONFIG_FILE: devNull,
    AWS_SHARED_CREDENTIALS_FILE: devNull,
    AWS_EC2_METADATA_DISABLED: "true",
    AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: "true",
    // Left to itself, Azure's default credential would probe the metadata address.
    AZURE_TOKEN_CREDENTIALS: "EnvironmentCredential",
    LANGSMITH_TRACING: "false",
    // As in `testContext`.
    COLDTHREAD_REMOVE: "whole",
  });
}
