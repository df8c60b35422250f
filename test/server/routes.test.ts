import { beforeAll, expect, test } from "vitest";
import { addToken } from "../../src/index.js";
import { testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { bearer, clientOf, signIn, startServer } from "../support/serving.js";

const ROLES = ["viewer", "operator", "compliance", "admin", "restore", "application", "monitor"] as const;
type Role = (typeof ROLES)[number];

const PEOPLE: Role[] = ["viewer", "operator", "compliance", "admin"];
const OPERATORS: Role[] = ["operator", "admin"];
const OFFICERS: Role[] = ["compliance", "admin"];
const BOTH: Role[] = ["operator", "compliance", "admin"];
const RESTORERS: Role[] = [...BOTH, "restore", "application"];

/** Written out by hand, so that a new route fails this test until someone has decided who may call it. */
const ALLOWED: Record<string, readonly Role[] | "anyone"> = {
  "GET /healthz": "anyone",
  "GET /readyz": [...PEOPLE, "monitor"],
  "GET /metrics": [...PEOPLE, "monitor"],
  "GET /auth/methods": "anyone",
  "POST /auth/sign-in": "anyone",
  "GET /auth/oidc/start": "anyone",
  "GET /auth/oidc/callback": "anyone",
  "GET /api/v1/session": ROLES,
  "POST /api/v1/session/sign-out": ROLES,
  "GET /api/v1/openapi.json": ROLES,
  "GET /api/v1/overview": PEOPLE,
  "GET /api/v1/threads": PEOPLE,
  "GET /api/v1/person": PEOPLE,
  "POST /api/v1/search": PEOPLE,
  "GET /api/v1/threads/:id": PEOPLE,
  "GET /api/v1/threads/:id/replay": PEOPLE,
  "GET /api/v1/threads/:id/replay/step": PEOPLE,
  "POST /api/v1/threads/:id/restore": RESTORERS,
  "POST /api/v1/threads/:id/recall": RESTORERS,
  "POST /api/v1/threads/:id/forget": [...OPERATORS, "application"],
  "POST /api/v1/threads/:id/preserve": [...OPERATORS, "application"],
  "POST /api/v1/threads/:id/verify": BOTH,
  "GET /api/v1/holds": PEOPLE,
  "POST /api/v1/holds": OFFICERS,
  "POST /api/v1/holds/release": OFFICERS,
  "POST /api/v1/erasures": OFFICERS,
  "GET /api/v1/erasures/pending": PEOPLE,
  "POST /api/v1/erasures/pending": OFFICERS,
  "POST /api/v1/erasures/cancel": OFFICERS,
  "POST /api/v1/erasures/receipts": OFFICERS,
  "POST /api/v1/exports": OFFICERS,
  "POST /api/v1/extracts": OFFICERS,
  "POST /api/v1/pause": BOTH,
  "POST /api/v1/resume": OPERATORS,
  "POST /api/v1/sweeps": OPERATORS,
  "GET /api/v1/plan": PEOPLE,
  "GET /api/v1/runs": PEOPLE,
  "GET /api/v1/jobs": PEOPLE,
  "GET /api/v1/jobs/:jobId": PEOPLE,
  "POST /api/v1/jobs/:jobId/retry": OPERATORS,
  "GET /api/v1/journal": OFFICERS,
  "POST /api/v1/journal/verify": OFFICERS,
  "GET /api/v1/report": OFFICERS,
};

let server: Awaited<ReturnType<typeof startServer>>;
const tokens = new Map<Role, string>();

beforeAll(async () => {
  const context = testContext((await databaseWith()).db);
  server = await startServer(context, { workers: false });
  for (const role of ROLES) tokens.set(role, (await addToken(context, { name: role, roles: [role] })).token);
});

/** Each route, with what became of a call to it. Signing out comes last. */
async function walk(client: ReturnType<typeof clientOf>) {
  const outcomes: Record<string, number | "let in"> = {};
  const signsOut = ({ path }: { path: string }) => Number(path.endsWith("sign-out"));
  for (const { method, path } of server.routes.toSorted((a, b) => signsOut(a) - signsOut(b))) {
    const { status } = await client.send(method, path.replace(/:\w+/, "nothing"));
    outcomes[`${method} ${path}`] = [401, 403].includes(status) || status >= 500 ? status : "let in";
  }
  return outcomes;
}

function expected(role: Role | null) {
  const outcomeOf = (allowed: readonly Role[] | "anyone") =>
    allowed === "anyone" || (role && allowed.includes(role)) ? "let in" : role ? 403 : 401;
  return Object.fromEntries(Object.entries(ALLOWED).map(([route, allowed]) => [route, outcomeOf(allowed)]));
}

test("with no credential, only the health check and signing in are open", async () => {
  expect(await walk(clientOf(server))).toEqual(expected(null));
  expect((await clientOf(server).get("/metrics")).status).toBe(401);
  expect((await clientOf(server).get("/api/v1/no-such-route")).status).toBe(401);
  expect((await server.admin.get("/api/v1/no-such-route")).status).toBe(404);
});

test.each(ROLES)("the role %s reaches its routes and no others", async (role) => {
  expect(await walk(bearer(server, tokens.get(role) ?? ""))).toEqual(expected(role));
});

test("a session has the rights of its token", async () => {
  expect(await walk(await signIn(server, tokens.get("viewer") ?? ""))).toEqual(expected("viewer"));
});

test("the OpenAPI document has every route, with its rule", async () => {
  const { body } = await server.admin.get("/api/v1/openapi.json");
  const documented = Object.entries<object>(body.paths).flatMap(([path, methods]) =>
    Object.keys(methods).map((method) => `${method.toUpperCase()} ${path.replace(/\{(\w+)\}/, ":$1")}`),
  );
  expect(documented.sort()).toEqual(Object.keys(ALLOWED).sort());
  expect(body.paths["/api/v1/erasures"].post["x-permission"]).toBe("erase");
  expect(body.components.schemas.Session.properties.roles.items.enum.toSorted()).toEqual(ROLES.toSorted());
  expect(body.components.schemas.Thread.properties).toHaveProperty("threadId");
});
