import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import Provider from "oidc-provider";
import { beforeAll, expect, test, vi } from "vitest";
import { onCleanup } from "../support/cleanup.js";
import { testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { startForwardProxy } from "../support/proxies.js";
import { clientOf, startServer } from "../support/serving.js";

const ACCOUNTS: Record<string, object> = {
  officer: { email: "officer@example.com", email_verified: true, realm: { groups: ["staff", "legal", "sre"] } },
  unverified: { email: "officer@example.com", email_verified: false, realm: { groups: "legal" } },
  outsider: { email: "outsider@example.com", realm: { groups: ["staff", "constructor"] } },
  crowded: {
    email: "crowded@example.com",
    _claim_names: { groups: "src1" },
    _claim_sources: { src1: { endpoint: "http://127.0.0.1:1/" } },
  },
};

const SECRET = "GOCSPX-client_secret";

let server: Awaited<ReturnType<typeof startServer>>;
let account = "";
/** The `Authorization` header of each request for a token. */
const authorizations: (string | undefined)[] = [];

async function startWithProvider(settings: object = {}) {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  onCleanup(() => listener.close().closeAllConnections());
  const issuer = `http://127.0.0.1:${(listener.address() as AddressInfo).port}`;
  const roles = { legal: "compliance", sre: "operator" } as const;
  const oidc = {
    issuer,
    clientId: "cold-thread.1",
    label: "Example ID",
    rolesClaim: "realm.groups",
    roles,
    ...settings,
  };
  const context = testContext((await databaseWith()).db, { server: { oidc } });
  const started = await startServer(context, { workers: false, apiToken: undefined, oidcClientSecret: SECRET });

  const provider = new Provider(issuer, {
    clients: [
      { client_id: oidc.clientId, client_secret: SECRET, redirect_uris: [`${started.url}/auth/oidc/callback`] },
    ],
    claims: { email: ["email", "email_verified"], profile: ["realm", "groups"] },
    cookies: { keys: ["for tests"] },
    features: { devInteractions: { enabled: false } },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...ACCOUNTS[sub] }) }),
    ttl: { AccessToken: 600, Grant: 600, IdToken: 600, Interaction: 600, Session: 600 },
  });
  const answer = provider.callback();
  listener.on("request", async (request, response) => {
    if (request.url === "/token") authorizations.push(request.headers.authorization);
    if (!request.url?.startsWith("/interaction/")) return answer(request, response);
    // Stands for the provider's login and consent pages.
    const grant = new provider.Grant({ accountId: account, clientId: oidc.clientId });
    grant.addOIDCScope("openid email profile");
    const result = { login: { accountId: account }, consent: { grantId: await grant.save() } };
    await provider.interactionFinished(request, response, result);
  });
  return started;
}

beforeAll(async () => {
  server = await startWithProvider();
});

/** Has the rest of this test use a server with other settings. */
async function using(settings: object) {
  const usual = server;
  onCleanup(() => {
    server = usual;
  });
  server = await startWithProvider(settings);
}

/** Follows redirects with cookies, as a browser does, until it is back in the console. */
async function signInAs(name: string, next = "", alter = (_callback: URL, _jar: Map<string, string>) => {}) {
  account = name;
  const jar = new Map<string, string>();
  const cookie = () => [...jar.values()].join("; ");
  let url = new URL(`/auth/oidc/start?next=${encodeURIComponent(next)}`, server.url);
  while (url.pathname !== "/") {
    if (url.pathname === "/auth/oidc/callback") alter(url, jar);
    const response = await fetch(url, { redirect: "manual", headers: { cookie: cookie() } });
    for (const [pair = ""] of response.headers.getSetCookie().map((line) => line.split(";"))) {
      jar.set(pair.split("=")[0] ?? "", pair);
    }
    expect(response.status, await response.text()).toBe(303);
    url = new URL(response.headers.get("location") ?? "", url);
    expect(url.hostname).toBe("127.0.0.1");
  }
  const session = (await clientOf(server, { cookie: cookie() }).get("/api/v1/session")).body;
  return { landed: url.href.replace(server.url, ""), session };
}

test("the sign-in page is told of the provider, and no link is made", async () => {
  expect(server.signInLink).toBeNull();
  const { body } = await clientOf(server).get("/auth/methods");
  expect(body).toEqual({ oidc: { label: "Example ID", url: "/auth/oidc/start" } });
});

test("a person's groups give their roles, and they land where they set out for", async () => {
  expect(await signInAs("officer", "#/threads/t1")).toMatchObject({
    landed: "/#/threads/t1",
    session: { name: "oidc:officer@example.com", roles: ["operator", "compliance"] },
  });
});

test("the way back never leaves the console", async () => {
  expect((await signInAs("officer", "/127.0.0.1:1/")).landed).toBe("/");
});

test("an unverified address is not taken for a name", async () => {
  expect((await signInAs("unverified")).session).toMatchObject({ name: "oidc:unverified", roles: ["compliance"] });
});

test("someone whose groups give no role stays out", async () => {
  expect(await signInAs("outsider")).toMatchObject({ landed: "/#/sign-in?error=no-role", session: { status: 401 } });
});

test("an answer that this browser did not ask for is refused", async () => {
  const otherState = await signInAs("officer", "", (callback) => callback.searchParams.set("state", "other"));
  expect(otherState).toMatchObject({ landed: "/#/sign-in?error=failed", session: { status: 401 } });
  const otherBrowser = await signInAs("officer", "", (_, jar) => jar.clear());
  expect(otherBrowser).toMatchObject({ landed: "/#/sign-in?error=expired", session: { status: 401 } });
});

test("the client's id and secret are sent so that a provider need not decode them", async () => {
  await signInAs("officer");
  expect(authorizations.at(-1)).toBe(`Basic ${btoa(`cold-thread.1:${SECRET}`)}`);
});

test("Google gets the secret in the form, and roles can go by verified address", async () => {
  const roles = { "officer@example.com": "viewer" };
  await using({ clientId: "1-a.apps.googleusercontent.com", rolesClaim: "email", roles });
  expect((await signInAs("officer")).session).toMatchObject({ roles: ["viewer"] });
  expect(authorizations.at(-1)).toBeUndefined();
  expect((await signInAs("unverified")).landed).toBe("/#/sign-in?error=no-role");
  expect(JSON.stringify(server.logged)).toMatch(/sent no verified email for oidc:unverified/);
});

test("someone in too many groups for Entra is told so, and the log says what to do", async () => {
  await using({ rolesClaim: "groups" });
  expect(await signInAs("crowded")).toMatchObject({
    landed: "/#/sign-in?error=too-many-groups",
    session: { status: 401 },
  });
  expect(JSON.stringify(server.logged)).toMatch(/crowded@example.com is in too many groups.*app roles/);
});

test("the provider is reached through the proxy", async () => {
  const proxy = await startForwardProxy();
  vi.stubEnv("HTTP_PROXY", proxy.url);
  await using({});
  expect((await signInAs("officer")).session).toMatchObject({ roles: ["operator", "compliance"] });
  const paths = proxy.asked.map((line) => line.replace(/http:[^ ]*?:\d+/, ""));
  expect(paths).toEqual(["GET /.well-known/openid-configuration", "POST /token", "GET /me"]);
});
