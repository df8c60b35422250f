import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, writeFileSync } from "node:fs";
import { type IncomingHttpHeaders, request } from "node:http";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { gunzipSync } from "node:zlib";
import { beforeAll, describe, expect, test } from "vitest";
import { testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { API_TOKEN, startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";

const ADMIN = { authorization: `Bearer ${API_TOKEN}` };
const LARGE_SCRIPT = "// built\n".repeat(5000);

let context: ReturnType<typeof testContext>;
let server: Awaited<ReturnType<typeof startServer>>;

beforeAll(async () => {
  context = testContext((await databaseWith("t")).db);
  const consoleFolder = temporaryFolder();
  mkdirSync(join(consoleFolder, "assets"));
  writeFileSync(join(consoleFolder, "index.html"), "<title>coldthread</title>");
  writeFileSync(join(consoleFolder, "assets", "main-ABCD1234.js"), LARGE_SCRIPT);
  writeFileSync(join(consoleFolder, "assets", "console-ABCD1234.js"), "// pages");
  server = await startServer(context, { workers: false, consoleFolder });
});

/** Unlike `fetch`, adds no header and unpacks nothing. With `chunks` it is a POST that does not say its length. */
function send(path: string, headers: Record<string, string> = {}, chunks?: (string | Buffer)[], method?: string) {
  return new Promise<{ status?: number; headers: IncomingHttpHeaders; bytes: Buffer }>((resolve, reject) => {
    const options = { path, headers, method: method ?? (chunks ? "POST" : "GET"), agent: false };
    const sent = request(server.url, options, async (response) => {
      const bytes = Buffer.concat(await response.toArray());
      resolve({ status: response.statusCode, headers: response.headers, bytes });
    }).on("error", reject);
    for (const chunk of chunks ?? []) sent.write(chunk);
    sent.end();
  });
}

describe("a body", () => {
  const signIn = JSON.stringify({ token: API_TOKEN });

  test.each([undefined, "application/json", "application/x-www-form-urlencoded", "text/plain"])(
    "is read as JSON when it comes in pieces, as %s",
    async (type) => {
      const pieces = [signIn.slice(0, 5), signIn.slice(5)];
      expect((await send("/auth/sign-in", type ? { "content-type": type } : {}, pieces)).status).toBe(200);
    },
  );

  test("may be left out, or begin with a byte order mark", async () => {
    expect((await send("/api/v1/resume", { ...ADMIN, "content-type": "application/json" }, [])).status).toBe(200);
    expect((await send("/auth/sign-in", {}, [`\uFEFF${signIn}`])).status).toBe(200);
  });

  test.each([
    ["cut short", "{"],
    ["an array", "[]"],
    ["null", "null"],
    ["Latin-1", Buffer.from('{"reason":"é"}', "latin1")],
  ])("that is %s is refused", async (_what, body) => {
    const { status, bytes } = await send("/api/v1/resume", ADMIN, [body]);
    expect([status, JSON.parse(bytes.toString()).detail]).toEqual([
      400,
      "The body is not a JSON object in UTF-8. See /api/v1/openapi.json.",
    ]);
  });

  test("with a wrong field is refused by that field's name", async () => {
    expect((await server.admin.post("/api/v1/pause", { reason: " " })).body.detail).toMatch(/^"reason" in the body/);
  });

  test("over 1 MiB is refused, whether or not it says its length", async () => {
    const padding = " ".repeat(1024 * 1024);
    expect((await send("/auth/sign-in", { "content-length": "2000000" }, [])).status).toBe(413);
    expect((await send("/auth/sign-in", {}, [padding, "{}"])).status).toBe(413);
    expect((await send("/api/v1/journal/verify", ADMIN, [padding, "{}"])).status).toBe(413);
  });
});

test("a parameter that takes one value is refused when it has two", async () => {
  for (const query of ["prefix=a&prefix=b", "limit=1&limit=1", "held=true&held=true"]) {
    expect((await server.admin.get(`/api/v1/threads?${query}`)).body).toMatchObject({ status: 400, code: "usage" });
  }
});

test("every kind of answer has the strict content policy and the same other headers", async () => {
  const answers = [
    await send("/"),
    await send("/healthz"),
    await send("/auth/oidc/start"),
    await send("/api/v1/session"),
    await send("/api/v1/report?format=html", ADMIN),
    await send("/api/v1/exports", ADMIN, ['{"threadIds":["t"]}']),
    await send("/healthz", { host: "a b" }),
  ];
  expect(answers.map(({ status }) => status)).toEqual([200, 200, 303, 401, 200, 200, 400]);
  expect(answers.map(({ headers }) => headers["cache-control"])).toEqual(["no-cache", ...Array(6).fill("no-store")]);
  for (const { headers } of answers) {
    expect(headers).toMatchObject({
      "content-security-policy":
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
      "x-content-type-options": "nosniff",
      "referrer-policy": "same-origin",
      "cross-origin-opener-policy": "same-origin",
      "cross-origin-resource-policy": "same-origin",
    });
    expect(headers).not.toHaveProperty("strict-transport-security");
  }
});

test("only large answers are compressed, since a small one may hold a secret", async () => {
  const gzip = { ...ADMIN, "accept-encoding": "gzip" };
  for (const path of ["/api/v1/session", "/api/v1/no-such-route", "/api/v1/report"]) {
    expect((await send(path, gzip)).headers["content-encoding"]).toBeUndefined();
  }
  for (const path of ["/api/v1/openapi.json", "/assets/main-ABCD1234.js"]) {
    const plain = await send(path, { ...gzip, "accept-encoding": "gzip;q=0" });
    expect(gunzipSync((await send(path, gzip)).bytes).toString()).toBe(plain.bytes.toString());
  }
});

test("HEAD gives a download's headers, and is no failure", async () => {
  const { status, headers } = await send("/api/v1/report?format=csv", ADMIN, undefined, "HEAD");
  expect([status, headers["content-type"]]).toEqual([200, "text/csv; charset=utf-8"]);
  await expect.poll(() => JSON.stringify(server.logged.at(-1))).toContain('"route":"report"');
  expect(JSON.stringify(server.logged)).not.toContain("Request failed");
});

test("a download ends when its caller, who has stopped reading, goes away", async () => {
  const { db, agent } = await databaseWith();
  await agent.say("large", randomBytes(3_000_000).toString("base64"));
  const own = await startServer(testContext(db), { workers: false });
  const sent = request(`${own.url}/api/v1/exports`, { method: "POST", headers: ADMIN, agent: false });
  const [response] = await once(sent.end('{"threadIds":["large"]}'), "response");
  expect(response.statusCode).toBe(200);
  // Time for the connection's buffers to fill.
  await sleep(1000);
  response.destroy();
  const ended = () => own.logged.filter((line) => "route" in line);
  await expect.poll(ended, { timeout: 30_000 }).toMatchObject([{ route: "export", message: "The caller went away" }]);
});

describe("the console's files", () => {
  test("are served, and no others", async () => {
    expect((await send("/")).bytes.toString()).toBe("<title>coldthread</title>");
    expect((await send("/assets/main-ABCD1234.js")).headers).toMatchObject({
      "content-type": "text/javascript; charset=utf-8",
      "cache-control": "private, max-age=31536000, immutable",
    });
    expect((await send("/assets/..%2f..%2fpackage.json", ADMIN)).status).toBe(404);
    expect((await send("/assets/", ADMIN)).status).toBe(404);
    expect((await send("/", ADMIN, [])).status).toBe(404);
  });

  test("come whole, whatever range is asked for", async () => {
    const { status, bytes } = await send("/assets/main-ABCD1234.js", { range: "bytes=999999-" });
    expect([status, bytes.toString()]).toEqual([200, LARGE_SCRIPT]);
  });

  test("need a credential, apart from the sign-in page's", async () => {
    expect((await send("/assets/console-ABCD1234.js", ADMIN)).status).toBe(200);
    for (const name of ["console-ABCD1234.js", "%63onsole-ABCD1234.js"]) {
      expect((await send(`/assets/${name}`)).status).toBe(401);
    }
  });

  test("give way to a note while the console is not built", async () => {
    const { admin } = await startServer(context, { workers: false, consoleFolder: join(temporaryFolder(), "none") });
    expect((await admin.get("/")).bytes.toString()).toContain("has not been built");
  });
});
