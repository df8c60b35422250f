import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { inspect } from "node:util";
import { describe, expect, it, vi } from "vitest";
import { toProblem } from "../../src/base/errors.js";
import { putBytes } from "../../src/store/store.js";
import { startCli } from "../support/cli.js";
import { createDatabase } from "../support/postgres.js";
import { listen } from "../support/proxies.js";
import { failing } from "../support/store-proxy.js";
import { hasServer, temporaryFolder } from "../support/stores.js";
import { open, proxied, read } from "./helpers.js";

const hello = Buffer.from("hello");
const WEB_TOKEN = "a-web-identity-token";

type Reply = { status: number; body?: string } | "reset";

const stsError = (status: number, code: string, message: string) => ({
  status,
  body: `<ErrorResponse><Error><Code>${code}</Code><Message>${message}</Message></Error></ErrorResponse>`,
});

/** Leaves the SDK's chain one source, on loopback. It gives the store's real key once `source.reply` is unset. */
async function withSource(kind: "container" | "sts" | "process", reply?: Reply) {
  const behind = await proxied();
  const { AWS_ACCESS_KEY_ID: AccessKeyId, AWS_SECRET_ACCESS_KEY: SecretAccessKey } = behind.target.env;
  const source = { reply, asked: 0 };
  const server = createServer((_, response) => {
    source.asked++;
    if (source.reply === "reset") return response.destroy();
    if (source.reply) return response.writeHead(source.reply.status).end(source.reply.body);
    const Expiration = new Date(Date.now() + 3_600_000).toISOString();
    return response.end(JSON.stringify({ AccessKeyId, SecretAccessKey, Token: "", Expiration }));
  });
  const url = `http://${await listen(server)}/`;
  const folder = temporaryFolder();
  const [token, config] = [join(folder, "token"), join(folder, "config")];
  writeFileSync(token, WEB_TOKEN);
  writeFileSync(config, `[default]\ncredential_process = echo Vault is sealed >&2; exit 1 # ${WEB_TOKEN}`);
  const sources = {
    container: { AWS_CONTAINER_CREDENTIALS_FULL_URI: url },
    sts: { AWS_ENDPOINT_URL_STS: url, AWS_WEB_IDENTITY_TOKEN_FILE: token, AWS_ROLE_ARN: "arn:aws:iam::1:role/a" },
    process: { AWS_CONFIG_FILE: config },
  };
  const env = {
    AWS_ACCESS_KEY_ID: undefined,
    AWS_SECRET_ACCESS_KEY: undefined,
    AWS_EC2_METADATA_DISABLED: "true",
    AWS_ENDPOINT_URL: behind.proxy.url,
    // Should the SDK ever ignore an endpoint, its request still stays on loopback.
    HTTPS_PROXY: url,
    ...sources[kind],
  };
  for (const [name, value] of Object.entries(env)) vi.stubEnv(name, value);
  return { ...behind, source, store: await open({ url: behind.target.url }, { attempts: 2 }) };
}

describe.skipIf(!hasServer("seaweedfs"))("credentials and throttling", () => {
  it.for<[Parameters<typeof withSource>[0], Reply | undefined, number, RegExp]>([
    ["container", { status: 503 }, 1, /status: 503/],
    ["container", { status: 429 }, 1, /status: 429/],
    ["container", "reset", 1, /socket hang up/],
    ["container", { status: 403 }, 2, /status: 403/],
    ["sts", stsError(400, "Throttling", "Rate exceeded"), 1, /Throttling: Rate exceeded/],
    ["sts", stsError(400, "IDPCommunicationError", "No answer"), 1, /No answer/],
    ["sts", stsError(400, "InvalidIdentityToken", "Couldn't retrieve verification key"), 1, /verification key/],
    ["sts", stsError(503, "ServiceUnavailable", "Come back"), 1, /Come back/],
    ["sts", "reset", 1, /socket hang up/],
    ["sts", stsError(403, "AccessDenied", "Not authorized to assume it"), 2, /AccessDenied: Not authorized to assume/],
    ["sts", stsError(404, "NoSuchKey", "Not an object"), 2, /Not an object/],
    ["process", undefined, 1, /credential_process failed: Vault is sealed/],
  ])("%s answering %j is exit code %i, in its own words", async ([kind, reply, exitCode, words]) => {
    const { store, requests } = await withSource(kind, reply);
    const error = await read(store, "k").catch((thrown) => thrown);
    expect(toProblem(error)).toMatchObject({
      exitCode,
      retryable: exitCode === 1,
      message: expect.stringMatching(words),
    });
    expect(inspect(error, { depth: 9, showHidden: true })).not.toContain(WEB_TOKEN);
    expect(requests).toEqual([]);
  });

  it("a worker waits for the credentials endpoint, and then starts", async () => {
    const { target, source } = await withSource("container", { status: 503 });
    const env = { COLDTHREAD_DATABASE_URL: (await createDatabase()).url, COLDTHREAD_STORE: target.url };
    const cwd = temporaryFolder();
    writeFileSync(join(cwd, "coldthread.yaml"), "s3: { attempts: 1 }");
    const worker = startCli(["worker"], { ...env, COLDTHREAD_WORKER_RETRY: "20ms" }, { cwd });
    await worker.waitForOutput(/status: 503.*Waiting to start/);
    source.reply = undefined;
    await worker.waitForOutput("Worker ready");
    expect((await worker.stop()).code).toBe(0);
  });

  it("an expired token is renewed if it can be, and a mistake if it cannot", async () => {
    const { store, inject, source, env, target } = await withSource("container");
    const expired = { answer: { status: 400, code: "ExpiredToken" } };
    inject(failing("PutObject", expired, 1));
    await putBytes(store, "k", hello);
    expect(source.asked).toBe(2);
    inject(failing("PutObject", expired));
    await expect(putBytes(store, "k", hello)).rejects.toMatchObject({ retryable: true });
    await expect(putBytes(await open({ url: target.url, env }), "k", hello)).rejects.toMatchObject({ exitCode: 2 });
  });

  it.for(["Throttling", "ThrottlingException", "KMS.ThrottlingException", "SlowDown", "RequestLimitExceeded"])(
    "the store's 400 %s is tried again",
    async (code) => {
      const { store, inject, sent } = await proxied({ attempts: 2 });
      inject(failing("PutObject", { answer: { status: 400, code } }, 3));
      await expect(putBytes(store, "k", hello)).rejects.toMatchObject({ retryable: true });
      await putBytes(store, "k", hello);
      expect(sent("PutObject")).toHaveLength(4);
    },
  );
});
