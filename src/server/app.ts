import { createRequire } from "node:module";
import { OpenAPIHono, type RouteConfig } from "@hono/zod-openapi";
import type { MiddlewareHandler } from "hono";
import { z } from "zod";
import { forLog, UnavailableError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type Context, inSchema } from "../core/context.js";
import { resolveThread } from "../core/select.js";
import { matchesPattern } from "../settings/patterns.js";
import { problem } from "./api/fields.js";
import { ROUTES, type Route, type RouteName } from "./api/routes.js";
import type { Rule } from "./api/session.js";
import type { Call, Handlers, Services } from "./handlers/call.js";
import { complianceHandlers } from "./handlers/compliance.js";
import { type OverviewRefresher, overviewHandlers } from "./handlers/overview.js";
import { pauseHandlers } from "./handlers/pauses.js";
import { PlanCache, planHandlers } from "./handlers/plan.js";
import { sessionHandlers } from "./handlers/session.js";
import { sweepHandlers } from "./handlers/sweeps.js";
import { threadHandlers } from "./handlers/threads.js";
import { wrapperHandlers } from "./handlers/wrapper.js";
import { requirePermission } from "./http/authenticator.js";
import { HttpError, problemResponse } from "./http/problems.js";
import { commonHeaders, compressLargeAnswers, consoleFiles, jsonReply } from "./http/replies.js";
import { acceptBody, type Caller, type Http, type HttpEnv, invalidInput, readId } from "./http/requests.js";

export type App = OpenAPIHono<HttpEnv>;

/** These routes are called so often that only their failures are logged. */
const UNLOGGED_ROUTES: string[] = ["health", "readiness", "metrics", "recall", "job", "session", "console"];
/** A route with one of these rules may change what the next sweep would do. */
const RULES_THAT_CHANGE_THE_PLAN: Rule[] = ["hold", "erase", "pause", "operate", "forget"];
/** Of the console's files, the bundle of web/console.tsx is not part of the sign-in page. */
const SIGNED_IN_BUNDLE = /\/console-/i;

/** Every route comes from `ROUTES`, and so has a rule. Beside them there are only the console's files. */
export function createApp(services: Services, refresher: OverviewRefresher, consoleFolder: string | undefined): App {
  const { context, site, authenticator, closing } = services;
  const app: App = new OpenAPIHono({
    // Hono would decode the path before routing it, and an id may hold any character.
    getPath: ({ url }) => new URL(url).pathname,
    defaultHook(result) {
      if (!result.success) throw invalidInput(result.error, result.target === "json" ? "body" : "query");
    },
  });
  app.use(commonHeaders, compressLargeAnswers, logRequests(services));
  app.onError((error) => problemResponse(explainShutdown(error, closing)));

  const plans = new PlanCache(context, closing);
  const handlers: Handlers = {
    ...sessionHandlers(services),
    ...overviewHandlers(services, refresher),
    ...threadHandlers(services),
    ...wrapperHandlers(),
    ...complianceHandlers(services),
    ...sweepHandlers(services),
    ...planHandlers(plans),
    ...pauseHandlers(),
    openApi: () => describeApi(app),
  };
  app.openAPIRegistry.registerComponent("securitySchemes", "bearer", { type: "http", scheme: "bearer" });
  for (const [name, route] of Object.entries(ROUTES) as [RouteName, Route][]) {
    const middleware = [checkAccess(services, name, route), ...(route.method === "post" ? [acceptBody(route)] : [])];
    const handle = handlers[name] as (call: unknown) => unknown;
    app.openapi({ ...describeRoute(name, route), middleware }, async (http: Http) => {
      const answer = await handle(await readCall(context, route, http));
      if (RULES_THAT_CHANGE_THE_PLAN.includes(route.rule)) plans.clear();
      return answer instanceof Response ? answer : jsonReply(http, answer);
    });
  }

  app.use(async (http, next) => {
    site.requireKnownHost(http);
    if (SIGNED_IN_BUNDLE.test(http.req.path)) await authenticator.identify(http);
    await next();
  });
  app.get("*", consoleFiles(consoleFolder));
  app.all("*", async (http) => {
    await authenticator.identify(http);
    const message = `There is no ${http.req.method} route at that path`;
    throw new HttpError("no-route", message, "See /api/v1/openapi.json.");
  });
  return app;
}

/** Each of the API's routes once. Hono's own list has an entry for every middleware too. */
export function listRoutes(app: App): App["routes"] {
  const routes = app.routes.filter(({ path }) => !path.endsWith("*"));
  return [...new Map(routes.map((route) => [`${route.method} ${route.path}`, route])).values()];
}

/** Runs before a request's query or body is looked at. */
function checkAccess({ site, authenticator }: Services, name: RouteName, route: Route): MiddlewareHandler<HttpEnv> {
  return async (http, next) => {
    http.set("route", name);
    if (name !== "health") site.requireKnownHost(http);
    if (route.method === "post") site.requireOwnOrigin(http);
    if (route.rule !== "public") {
      const caller = await authenticator.identify(http);
      http.set("caller", caller);
      if (route.rule !== "signed-in") requirePermission(caller, route.rule);
    }
    await next();
  };
}

/** What a handler is given, from a request that has passed its route's rule and schemas. */
async function readCall(server: Context, route: Route, http: Http): Promise<Record<keyof Call<RouteName>, unknown>> {
  const validated = (part: "query" | "json"): Record<string, unknown> => http.req.valid(part as never) ?? {};
  const [query, body] = [validated("query"), validated("json")];
  const caller = http.get("caller");
  const id = readId(route, http.req.path, [query.threadId, body.threadId]);
  const context = contextFor(server, caller, { ...query, ...body });
  if (!route.path.includes("{id}")) return { context, caller, id, query, body, http };
  const { schema, threadId } = await resolveThread(context, id);
  return { context: inSchema(context, schema), caller, id: threadId, query, body, http };
}

/** Under the caller's name and case, and on the schema that the request names. With none named, on all of them. */
function contextFor(context: Context, caller: Caller | undefined, given: { schema?: string; case?: string }): Context {
  const { schema: usual, schemas } = context.settings;
  const { schema } = given;
  if (schema !== undefined && schema !== usual && !schemas.some((entry) => matchesPattern(entry, schema))) {
    throw new UsageError(`This server does not serve the schema ${quoted(schema)}`, {
      hint: "Add it to `schemas` in the settings.",
    });
  }
  return {
    ...(schema === undefined ? context : inSchema(context, schema)),
    author: { actor: caller?.name ?? "nobody", case: given.case },
  };
}

/** Logs each request once it has ended. Never by its URL, which may hold a thread id or a sign-in code. */
function logRequests({ context: { log }, closing }: Services): MiddlewareHandler<HttpEnv> {
  return async (http, next) => {
    const started = performance.now();
    await next();
    const { outgoing } = http.env;
    const request = { route: http.get("route") ?? "console", caller: http.get("caller")?.name };
    const fields = (status: number): object => ({ ...request, status, ms: Math.round(performance.now() - started) });
    const logSuccess = (): void => {
      if (!UNLOGGED_ROUTES.includes(request.route)) log.info(fields(http.res.status), "Request");
    };
    const logFailure = (cause: unknown): void => {
      const error = explainShutdown(cause, closing);
      const { status } = problemResponse(error);
      if (outgoing.destroyed) log.info(request, "The caller went away");
      else if (status >= 500) log.error({ ...fields(status), error: forLog(error) }, "Request failed");
      else log.info(fields(status), "Request");
    };

    const download = http.get("download");
    if (http.error) logFailure(http.error);
    else if (!download) logSuccess();
    else {
      download.then(logSuccess, (error: unknown) => {
        logFailure(error);
        // The status has gone out, so only a broken connection keeps half a file from passing for a whole one.
        outgoing.destroy();
      });
    }
  };
}

function explainShutdown(error: unknown, closing: AbortSignal): unknown {
  if (!closing.aborted || error !== closing.reason) return error;
  return new UnavailableError("The server is stopping", { hint: "Try again." });
}

function describeApi(app: App): Record<string, unknown> {
  const { version } = createRequire(import.meta.url)("coldthread/package.json");
  return { ...app.getOpenAPI31Document({ openapi: "3.1.0", info: { title: "coldthread", version } }) };
}

/** A route in OpenAPI's terms. Hono checks requests against this, and describes the API from it. */
function describeRoute(operationId: string, route: Route): RouteConfig {
  const { method, path, rule, summary, query, body } = route;
  const parameter = /\{(\w+)\}/.exec(path)?.[1];
  return {
    ...{ method, path, operationId, summary, "x-permission": rule },
    security: rule === "public" ? [] : [{ bearer: [] }],
    request: {
      query,
      params: parameter ? z.object({ [parameter]: z.string() }) : undefined,
      body: body && { required: !body.safeParse({}).success, content: { "application/json": { schema: body } } },
    },
    responses: {
      ...describeSuccesses(route),
      default: { description: "What went wrong", content: { "application/problem+json": { schema: problem } } },
    },
  };
}

function describeSuccesses({ response, queues }: Route): RouteConfig["responses"] {
  if (response === "redirect") return { 303: { description: "A redirect" } };
  if (!(response instanceof z.ZodType)) {
    return {
      200: { description: "A file", content: Object.fromEntries(response.map((type) => [type, { schema: {} }])) },
    };
  }
  const content = { "application/json": { schema: response } };
  return { 200: { description: "Done", content }, ...(queues && { 202: { description: "Queued", content } }) };
}
