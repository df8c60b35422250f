import { request } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, describe, expect, test } from "vitest";
import { addToken, listJournal, listTokens, revokeToken } from "../../src/index.js";
import { runCli, startCli } from "../support/cli.js";
import { collect, envOf, testContext } from "../support/coldthread.js";
import { wholeDump } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { API_TOKEN, bearer, clientOf, signIn, startServer } from "../support/serving.js";

const SESSION = "/api/v1/session";
let db: Awaited<ReturnType<typeof databaseWith>>["db"];
let context: ReturnType<typeof testContext>;
let server: Awaited<ReturnType<typeof startServer>>;

beforeAll(async () => {
  ({ db } = await databaseWith());
  context = testContext(db);
  server = await startServer(context, { workers: false });
});

/** `fetch` sets the Host itself, and always gives a length. */
function statusOf(path: string, headers: Record<string, string>, chunks?: string[]) {
  return new Promise((resolve, reject) => {
    const sent = request(server.url + path, { headers, method: chunks ? "POST" : "GET", agent: false }, (response) =>
      resolve(response.resume().statusCode),
    ).on("error", reject);
    for (const chunk of chunks ?? []) sent.write(chunk);
    sent.end();
  });
}

// First, while the catalog has no token.
test("with no credential set up, there is a link that signs in once", async () => {
  expect(server.signInLink).toBeNull();
  const bare = await startServer(context, { workers: false, apiToken: undefined });
  const code = bare.signInLink?.split("/#/sign-in?code=")[1] ?? "";
  expect((await bearer(bare, code).get(SESSION)).status).toBe(401);
  const first = await signIn(bare, code);
  expect((await first.get(SESSION)).body).toMatchObject({ name: "link:one-time", roles: ["admin"] });
  expect((await signIn(bare, code)).answer.status).toBe(401);
  expect(JSON.stringify(bare.logged)).not.toContain(code);
});

describe("named tokens", () => {
  test("are stored only as hashes, as sessions are", async () => {
    const { token } = await addToken(context, { name: "Priya N", roles: ["Compliance"] });
    const { cookie } = await signIn(server, ` ${token}\n`);
    const dump = await wholeDump(db);
    expect(dump).toContain("Priya N");
    for (const secret of [token, cookie.split("=")[1] ?? ""]) {
      expect(dump).not.toContain(secret);
      expect(dump).not.toContain(Buffer.from(secret).toString("hex"));
      expect(JSON.stringify(server.logged)).not.toContain(secret);
    }
    expect((await listTokens(context)).find(({ name }) => name === "Priya N")?.lastUsedAt).toBeInstanceOf(Date);
  });

  test("are accepted when their use cannot be recorded, as on a full disk", async () => {
    const { token } = await addToken(context, { name: "on call", roles: ["viewer"] });
    await db.admin(
      `create function disk_full() returns trigger language plpgsql as
        $$ begin raise 'No space left on device' using errcode = 'disk_full'; end $$`,
    );
    await db.admin(
      `create trigger disk_full before update on coldthread.tokens
        for each row when (new.name = 'on call') execute function disk_full()`,
    );
    expect((await bearer(server, token).get(SESSION)).status).toBe(200);
    expect(server.logged).toContainEqual({
      error: expect.stringContaining("No space left on device"),
      message: "A token's use could not be recorded",
    });
  });

  test("revoking one ends its sessions, and frees its name", async () => {
    const { token } = await addToken(context, { name: "leaver", roles: ["viewer"] });
    const session = await signIn(server, token);
    expect((await session.get(SESSION)).status).toBe(200);
    await revokeToken(context, "leaver");
    await addToken(context, { name: "leaver", roles: ["viewer"] });
    expect((await session.get(SESSION)).status).toBe(401);
    expect((await bearer(server, token).get(SESSION)).status).toBe(401);
    const entries = await collect(listJournal(context, { actions: ["token revoke", "sign-in"] }));
    expect(entries.slice(-2)).toMatchObject([{ actor: "leaver" }, { actor: "tester", details: { name: "leaver" } }]);
  });

  test("one that has expired is refused", async () => {
    const { token } = await addToken(context, { name: "temp", roles: ["viewer"], lifetime: 3_600_000 });
    expect((await bearer(server, token).get(SESSION)).status).toBe(200);
    const expired = await addToken(context, { name: "expired", roles: ["viewer"], lifetime: 1 });
    await sleep(5);
    expect((await bearer(server, expired.token).get(SESSION)).status).toBe(401);
  });

  test("bad names and roles are refused", async () => {
    await addToken(context, { name: "taken", roles: ["viewer"] });
    await expect(addToken(context, { name: "TAKEN", roles: ["viewer"] })).rejects.toThrow("already a token");
    await expect(addToken(context, { name: "oidc:boss", roles: ["viewer"] })).rejects.toThrow("cannot be a token's");
    await expect(addToken(context, { name: "x", roles: ["root"] })).rejects.toThrow('no role "root"');
    await expect(revokeToken(context, "nobody")).rejects.toMatchObject({ exitCode: 3 });
  });
});

describe("sessions", () => {
  test("the cookie is HttpOnly and SameSite, and signing out ends it on the server", async () => {
    const session = await signIn(server, API_TOKEN);
    expect(session.answer.headers.get("set-cookie")).toMatch(/HttpOnly.*SameSite=Strict/);
    expect((await session.post(`${SESSION}/sign-out`)).status).toBe(200);
    expect((await session.get(SESSION)).status).toBe(401);
  });

  test("one ends with its lifetime", async () => {
    const brief = testContext(db, { store: context.settings.store, server: { sessionLifetime: "1ms" } });
    const session = await signIn(await startServer(brief, { workers: false }), API_TOKEN);
    expect(session.answer.status).toBe(200);
    await sleep(5);
    expect((await session.get(SESSION)).status).toBe(401);
  });

  test("behind one URL they pass between servers, until COLDTHREAD_API_TOKEN changes", async () => {
    const proxied = testContext(db, { store: context.settings.store, server: { url: "https://coldthread.example" } });
    const start = (apiToken: string) => startServer(proxied, { workers: false, apiToken });
    const { answer, cookie } = await signIn(await start(API_TOKEN), API_TOKEN);
    expect(answer.headers.get("set-cookie")).toMatch(/^__Host-.*Secure/);
    expect((await clientOf(await start(API_TOKEN), { cookie }).get(SESSION)).status).toBe(200);
    expect((await clientOf(await start("another"), { cookie }).get(SESSION)).status).toBe(401);
  });

  test("a POST needs the session's own CSRF token", async () => {
    const [{ cookie }, other] = [await signIn(server, API_TOKEN), await signIn(server, API_TOKEN)];
    for (const headers of [{ cookie }, { cookie, "x-csrf-token": other.answer.body.csrfToken }]) {
      expect((await clientOf(server, headers).post("/api/v1/resume")).body).toMatchObject({
        status: 403,
        code: "csrf",
      });
    }
    expect((await other.post("/api/v1/resume")).status).toBe(200);
  });

  test("another site's page cannot sign a browser in", async () => {
    const from = (origin: string) => statusOf("/auth/sign-in", { origin }, [JSON.stringify({ token: API_TOKEN })]);
    expect([await from("https://other.example"), await from("null"), await from(server.url)]).toEqual([403, 403, 200]);
  });
});

test("on loopback it answers only to its own names", async () => {
  const asked = (host: string, path = "/auth/methods") => statusOf(path, { host });
  expect([await asked("other.example"), await asked("other.example", "/")]).toEqual([421, 421]);
  expect([await asked("localhost:1"), await asked("[::1]"), await asked("x.example", "/healthz")]).toEqual([
    200, 200, 200,
  ]);
});

test("after 20 wrong tokens, only those that cannot be guessed get in", async () => {
  const weak = await startServer(context, { workers: false, apiToken: "short" });
  const { token } = await addToken(context, { name: "app", roles: ["restore"] });
  const guesses = await Promise.all(Array.from({ length: 25 }, (_, n) => bearer(weak, `guess${n}`).get(SESSION)));
  expect(guesses.filter(({ status }) => status === 401)).toHaveLength(20);
  const { answer } = await signIn(weak, "short");
  expect([answer.status, answer.headers.get("retry-after")]).toEqual([429, "60"]);
  expect((await bearer(weak, token).get(SESSION)).status).toBe(200);
});

test("the commands: token add, then serve on a free port until SIGTERM", async () => {
  const env = envOf(context);
  const added = await runCli(["token", "add", "cli", "--role", "viewer,restore"], env);
  const running = startCli(["serve", "--port", "0"], env);
  await running.waitForOutput(/Listening on http:\/\/127\.0\.0\.1:\d+\n/, 60_000);
  const url = /http:\S+/.exec(running.stdout)?.[0] ?? "";
  expect((await bearer({ url }, added.stdout.trim()).get(SESSION)).body.roles).toEqual(["viewer", "restore"]);
  expect((await bearer({ url }, added.stdout.trim()).get("/api/v1/runs")).status).toBe(200);
  const { code, stdout, stderr } = await running.stop();
  expect([code, stdout]).toEqual([0, `Listening on ${url}\n`]);
  const lines = stderr.trim().split("\n");
  expect(lines.map((line) => JSON.parse(line))).toContainEqual(
    expect.objectContaining({ route: "runs", caller: "cli" }),
  );
});

test("a port that is taken is a usage error", async () => {
  const port = Number(new URL(server.url).port);
  await expect(startServer(context, { port })).rejects.toMatchObject({ exitCode: 2, message: /EADDRINUSE/ });
});
