import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { toProblem } from "../../src/base/errors.js";
import { proxyFor } from "../../src/base/proxy.js";
import { putBytes } from "../../src/store/store.js";
import { runCli } from "../support/cli.js";
import { databaseWith } from "../support/conversations.js";
import { certificate, listen, startForwardProxy, withTls } from "../support/proxies.js";
import { hasServer, s3Target, temporaryFolder } from "../support/stores.js";
import { digest, MIB, noise, open, read } from "./helpers.js";

it.each([
  ["https://bucket.s3.example.com", "", true],
  ["https://bucket.s3.example.com", "*", false],
  ["https://bucket.s3.example.com", "other.org, Example.com", false],
  ["https://bucket.s3.example.com", ".example.com", false],
  ["https://example.com", "*.example.com", false],
  ["https://badexample.com", "example.com,", true],
  ["https://example.com", "example.com:443", false],
  ["https://example.com:9000", "example.com:443", true],
  ["https://10.1.2.3:9000", "10.0.0.0/8", false],
  ["https://11.1.2.3", "10.0.0.0/8,2.3,10.0.0.0/99,11.0.0.0/x,::1", true],
  ["https://[::1]:9000", "::1", false],
  ["https://[::1]:9000", "[::1]:9000", false],
  ["http://example.com", "", false],
])("HTTPS_PROXY for %s with NO_PROXY=%s is %s", (url, NO_PROXY, proxied) => {
  const proxy = proxyFor(new URL(url), { HTTPS_PROXY: "proxy:3128", NO_PROXY });
  expect(proxy?.href).toBe(proxied ? "http://proxy:3128/" : undefined);
});

it("refuses a proxy that it cannot use, and does not repeat it", () => {
  const asking = () => proxyFor(new URL("https://example.com"), { https_proxy: "socks5://me:hunter2@proxy" });
  expect(asking).toThrow(/^HTTPS_PROXY is not an http:\/\/ or https:\/\/ address$/);
});

describe.skipIf(!hasServer("seaweedfs"))("through a proxy", () => {
  it("a sweep reaches its store, its webhook and its heartbeat over TLS", async () => {
    const [{ db }, files, proxy, target] = [
      await databaseWith("a"),
      await certificate(),
      await startForwardProxy(),
      s3Target(),
    ];
    const heard: string[] = [];
    const hooks = createServer((request, response) => {
      heard.push(`${request.method} ${request.url}`);
      response.writeHead(request.method === "POST" ? 204 : 200).end();
    });
    const hooksUrl = await withTls(`http://${await listen(hooks)}`, files);
    const storeUrl = await withTls(target.env.AWS_ENDPOINT_URL as string, files);
    const cwd = temporaryFolder();
    const afterSweep = { webhookUrl: `${hooksUrl}/hook`, heartbeatUrl: `${hooksUrl}/beat` };
    writeFileSync(join(cwd, "coldthread.yaml"), JSON.stringify({ afterSweep, policy: { finished: "0s" } }));
    const env = {
      COLDTHREAD_DATABASE_URL: db.url,
      COLDTHREAD_STORE: target.url,
      AWS_ENDPOINT_URL: storeUrl,
      HTTPS_PROXY: proxy.url,
    };
    const untrusted = await runCli(["init"], env);
    expect([untrusted.code, untrusted.stderr]).toEqual([2, expect.stringMatching(/no TLS connection/)]);

    proxy.asked.length = 0;
    const sweep = await runCli(["archive", "--json"], { ...env, NODE_EXTRA_CA_CERTS: files.cert }, { cwd });
    expect([sweep.code, sweep.json().archived, heard.sort()]).toEqual([0, 1, ["GET /beat", "POST /hook"]]);
    expect(sweep.stderr).not.toMatch(/webhook|heartbeat|Warning/);
    expect(new Set(proxy.asked)).toEqual(new Set([storeUrl, hooksUrl].map((url) => `CONNECT ${new URL(url).host}`)));
  });

  it("a plain store goes by HTTP_PROXY, unless NO_PROXY names it", async () => {
    const [proxy, { url, env }] = [await startForwardProxy(), s3Target()];
    const bytes = noise(8 * MIB + 1);
    const store = await open({ url, env: { ...env, HTTP_PROXY: proxy.url } });
    expect(digest(await read(store, await putBytes(store, "a b+c/é", bytes)))).toBe(digest(bytes));
    expect(proxy.asked.splice(0).length).toBeGreaterThan(4);
    const direct = await open({ url, env: { ...env, HTTP_PROXY: proxy.url, NO_PROXY: "127.0.0.0/8" } });
    await putBytes(direct, "k", Buffer.from("x"));
    expect(proxy.asked).toEqual([]);
  });

  it.for([
    ["https", 404, 2, /the proxy answered 404/],
    ["https", 407, 2, /the proxy answered 407/],
    ["http", 407, 2, /the proxy answered 407/],
    ["https", 503, 1, /the proxy answered 503/],
    ["https", "silence", 1, /no progress/],
  ] as const)("for %s, its %s is not the store's answer", async ([scheme, refusal, exitCode, why]) => {
    const [proxy, { url, env }] = [await startForwardProxy(), s3Target()];
    proxy.refuseWith = refusal;
    const AWS_ENDPOINT_URL = env.AWS_ENDPOINT_URL?.replace("http", scheme);
    const through = { ...env, AWS_ENDPOINT_URL, HTTP_PROXY: proxy.url, HTTPS_PROXY: proxy.url };
    const store = await open(
      { url, env: through },
      { attempts: 1, ...(refusal === "silence" && { requestTimeout: 200 }) },
    );
    const problem = toProblem(await store.inspect({ key: "k" }).catch((error) => error));
    expect(problem).toMatchObject({ exitCode, message: expect.stringMatching(why) });
  });
});
