import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, describe, expect, it, vi } from "vitest";
import { toProblem } from "../../src/base/errors.js";
import { parseLocation } from "../../src/store/open.js";
import { putBytes } from "../../src/store/store.js";
import { folderTarget, hasServer } from "../support/stores.js";
import { open, proxied, read } from "./helpers.js";

afterEach(() => {
  vi.unstubAllEnvs();
});

it.each([
  ["s3://bucket", { bucket: "bucket", prefix: "", url: "s3://bucket" }],
  [" S3://bucket//a/b/\r\n", { bucket: "bucket", prefix: "a/b/", url: "s3://bucket/a/b" }],
  ["s3://bucket/my%20threads/é@1", { prefix: "my threads/é@1/" }],
  ["AZ://my-container/a/", { kind: "az", bucket: "my-container", prefix: "a/", url: "az://my-container/a" }],
  ["file:///var/my%20threads/", { path: "/var/my threads", url: "file:///var/my%20threads" }],
  ["file://localhost/var/a b", { path: "/var/a b" }],
])("understands %j", (url, expected) => {
  expect(parseLocation(url)).toMatchObject(expected);
});

it.each([
  ["", /is not an s3:/],
  ["/var/archives", /file:\/\/\/folder/],
  ["https://s3.example.com/bucket", /AWS_ENDPOINT_URL/],
  ["postgres://me:hunter2@db/app", /is not an s3:/],
  ["s3://key:hunter2@bucket/p", /holds credentials/],
  ["s3://key:hunter2/more@bucket/p", /holds credentials/],
  ["s3://bucket/p?secret=hunter2", /holds a \?/],
  ["s3:///prefix", /bucket's name/],
  ["s3://localhost:9000/bucket", /bucket's name/],
  ["s3://bucket/a/%2e%2e/b", /prefix/],
  ["az://account.blob.core.windows.net/container", /container's name/],
  ["az://container/p?sig=hunter2", /holds a \?/],
  ["s3://bucket/100%", /%25/],
  ["file://archives", /three slashes/],
  ["file://./archives", /three slashes/],
  ["file://~/archives", /three slashes/],
  ["file:///a%00b", /control character/],
])("refuses %j", async (url, why) => {
  const problem = toProblem(await open({ url }).catch((error) => error));
  expect(problem).toMatchObject({ exitCode: 2, message: expect.stringMatching(why) });
  expect(problem.message).not.toContain("hunter2");
});

it.each([
  [{ AWS_ACCESS_KEY_ID: "only" }, /Only one/],
  [{ AWS_ENDPOINT_URL: "localhost:9000" }, /AWS_ENDPOINT_URL is not/],
  [{ AWS_ENDPOINT_URL_S3: "http://a:hunter2@127.0.0.1" }, /AWS_ENDPOINT_URL_S3 is not/],
  [{ AWS_REGION: "EU (Ireland)" }, /AWS_REGION/],
])("refuses the environment %j", async (env, why) => {
  await expect(open({ url: "s3://bucket", env })).rejects.toThrow(why);
});

describe.skipIf(!hasServer("seaweedfs"))("the SDK's own chain", () => {
  /** Leaves the SDK nothing but this profile to find. */
  function isolate(profile: string) {
    const file = join(folderTarget().path, "config");
    writeFileSync(file, `[default]\n${profile}`);
    for (const name of Object.keys(process.env)) if (name.startsWith("AWS_")) vi.stubEnv(name, undefined);
    vi.stubEnv("AWS_EC2_METADATA_DISABLED", "true");
    vi.stubEnv("AWS_CONFIG_FILE", file);
    vi.stubEnv("AWS_SHARED_CREDENTIALS_FILE", `${file}.none`);
  }

  it("says in one line that there are no credentials", async () => {
    const { target, proxy, requests } = await proxied();
    isolate("");
    const store = await open({ url: target.url, env: { AWS_ENDPOINT_URL: proxy.url } });
    const problem = toProblem(await read(store, "k").catch((error) => error));
    expect(problem).toMatchObject({ exitCode: 2, message: expect.stringMatching(/^.*no usable credentials.*$/) });
    expect(requests).toEqual([]);
  });

  it.each([
    ["region = eu-west-1", "eu-west-1"],
    ["", "us-east-1"],
  ])("signs with a profile that says %j, and asks nothing until it is used", async (line, region) => {
    const { target, proxy, requests } = await proxied();
    const { AWS_ACCESS_KEY_ID: id, AWS_SECRET_ACCESS_KEY: secret } = target.env;
    isolate(`aws_access_key_id = ${id}\naws_secret_access_key = ${secret}\n${line}`);
    const store = await open({ url: target.url, env: { AWS_ENDPOINT_URL: proxy.url } });
    expect(proxy.connections.opened).toBe(0);
    await putBytes(store, "k", Buffer.from("x"));
    expect(requests.at(-1)?.headers.authorization).toContain(`/${region}/s3/`);
  });

  it("uses path style with a named endpoint, and trims saved secrets", async () => {
    const { target, env, proxy, sent } = await proxied();
    const named = {
      ...env,
      AWS_ENDPOINT_URL: `${proxy.url.replace("127.0.0.1", "localhost")}/`,
      AWS_SECRET_ACCESS_KEY: `${target.env.AWS_SECRET_ACCESS_KEY}\r\n`,
    };
    await putBytes(await open({ url: target.url, env: named }), "k", Buffer.from("x"));
    expect(sent("PutObject")).toMatchObject([{ key: `${target.prefix}/k` }]);
  });
});
