import { once } from "node:events";
import { get } from "node:http";
import { expect, test } from "vitest";
import { archive, restoreOnQueue } from "../../src/index.js";
import { requireProtected, withEndpoint } from "../../src/monitoring/endpoint.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING } from "../support/coldthread.js";
import { startServer } from "../support/serving.js";
import { deployment, spawnWorker } from "../workers/support.js";
import { samples } from "./support.js";

const TOKEN = "0123456789abcdef";
const host = "127.0.0.1";

async function status(port: number, path: string, headers = {}, method = "GET") {
  const [response] = await once(get({ host, port, path, headers, method }), "response");
  return response.resume().statusCode;
}

test("a worker serves its metrics behind its token, logs JSON, and still stops when told", async () => {
  const { context, env } = await deployment("postgres", ["a"]);
  await archive(context, EVERYTHING);
  const worker = await spawnWorker({ ...env, COLDTHREAD_METRICS_TOKEN: `${TOKEN}\r\n` }, ["--metrics-port", "0"]);
  const log = () =>
    worker.stderr
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
  const { port, ...line } = log().find(({ msg }) => msg === "Serving metrics");
  expect(line).toMatchObject({ level: "info", host });
  await restoreOnQueue(context, { threadIds: ["a"] });

  expect(await status(port, "/healthz")).toBe(200);
  await expect.poll(() => status(port, "/readyz"), { timeout: 30_000 }).toBe(200);
  expect(await status(port, "/metrics")).toBe(401);
  expect(await status(port, "/metrics", { authorization: `Bearer ${TOKEN}0` })).toBe(401);
  const response = await fetch(`http://${host}:${port}/metrics`, { headers: { authorization: `Bearer ${TOKEN}` } });
  expect(response.headers.get("content-type")).toMatch(/^text\/plain; version=0.0.4/);
  expect(samples(await response.text())).toMatchObject({ restore_duration_seconds_count: 1 });
  expect(await worker.stop()).toMatchObject({ code: 0, stdout: "" });
  expect(log().at(-1)).toMatchObject({ msg: "Worker stopped" });
  expect(worker.stderr).not.toContain(TOKEN);
});

test("`serve` counts the restores of its savers and of its workers", async () => {
  const { context } = await deployment("postgres", ["a", "b"]);
  await archive(context, EVERYTHING);
  const { admin } = await startServer(context);
  await admin.send("POST", "/api/v1/threads/a/recall");
  await admin.send("POST", "/api/v1/threads/b/restore?wait=true");
  const ready = { ready: true, parts: { database: true, store: true, queue: true } };
  await expect.poll(() => admin.get("/readyz"), { timeout: 30_000 }).toMatchObject({ status: 200, body: ready });
  expect(samples((await admin.get("/metrics")).bytes.toString())).toMatchObject({ restore_duration_seconds_count: 2 });
});

test("with no token it answers under loopback names only; before `init` it is alive and not ready", async () => {
  const { context } = await deployment("postgres", []);
  await withEndpoint(context, { host, port: 0 }, async (_context, port) => {
    expect(await status(port, "/metrics")).toBe(200);
    expect(await status(port, "/metrics", { host: "elsewhere.example" })).toBe(403);
    expect(await status(port, "/healthz", { host: "elsewhere.example" })).toBe(200);
    expect(await status(port, "/readyz")).toBe(503);
    expect(await status(port, "/")).toBe(404);
    expect(await status(port, "/metrics", {}, "POST")).toBe(405);
    await expect(withEndpoint(context, { host, port }, async () => {})).rejects.toThrow(/Cannot listen.*EADDRINUSE/);
    await expect(withEndpoint(context, { host, port: 0, token: "short" }, async () => {})).rejects.toThrow(
      /16 or more/,
    );
  });
});

test("an address beyond loopback needs a token", () => {
  for (const other of ["0.0.0.0", "::", "127.0.0.1.example"]) {
    expect(() => requireProtected({ host: other, port: 0 })).toThrow(/open to the network/);
    expect(() => requireProtected({ host: other, port: 0, token: TOKEN })).not.toThrow();
  }
});

test("a port that is none is a usage error", async () => {
  const result = await runCli(["worker", "--metrics-port", "70000"]);
  expect(result).toMatchObject({ code: 2, stderr: expect.stringContaining("is not a port") });
});
