import type { HttpBindings } from "@hono/node-server";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { Hono } from "hono";
import { UnavailableError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type Context, inSchema } from "../core/context.js";
import { resolveThread } from "../core/select.js";
import { matchesPattern } from "../settings/patterns.js";
import { type Caller, requirePermission } from "./access/gate.js";
import { ROUTES, type Route, type RouteName } from "./api/routes.js";
import type { ConsoleFile } from "./console-files.js";
import type { Call, Handlers, Services } from "./handlers/call.js";
import { complianceHandlers } from "./handlers/compliance.js";
import { journalHandlers } from "./handlers/journal.js";
import { monitoringHandlers } from "./handlers/monitoring.js";
import { sessionHandlers } from "./handlers/session.js";
import { threadHandlers } from "./handlers/threads.js";
import { workHandlers } from "./handlers/work.js";
import { readBody, readId, readQuery } from "./input.js";
import { forLog, HttpError, problemResponse } from "./problems.js";
import { jsonReply, reply } from "./replies.js";

export type App = Hono<{ Bindings: HttpBindings }>;

const HANDLERS: Handlers = {
  ...sessionHandlers,
  ...threadHandlers,
  ...complianceHandlers,
  ...journalHandlers,
  ...workHandlers,
  ...monitoringHandlers,
};

/** Asked so often that only their failures are logged. */
const QUIET: string[] = ["health", "readiness", "metrics", "recall", "job", "console"];
/** After these, a plan that was kept is out of date. */
const CHANGE_THE_PLAN: string[] = ["hold", "erase", "pause", "operate", "forget"];

/** What the log says of a request. Never its URL, which may hold a thread id or a code. */
interface Trace {
  route: string;
  caller?: string;
}

/** Every route comes from `ROUTES`, and so has a rule. Beside them there are only the console's files. */
export function createApp(services: Services, files: Map<string, ConsoleFile>, closing: AbortSignal): App {
  // Hono would decode the path before routing it, and an id may hold anything.
  const app: App = new Hono({ getPath: ({ url }) => new URL(url).pathname });
  const logged = (route: string, env: HttpBindings, work: (trace: Trace) => Promise<Response>): Promise<Response> =>
    answerAndLog(services.context, env, { route }, closing, work);

  for (const [name, { method, path }] of Object.entries(ROUTES)) {
    app.on(method, path.replace(/\{(\w+)\}/, ":$1"), ({ env, req }) =>
      logged(name, env, (trace) => dispatch(services, name as RouteName, env, new URL(req.url), trace)),
    );
  }
  app.notFound(({ env, req }) =>
    logged("console", env, async () => {
      services.site.requireKnownHost(env.incoming);
      const file = ["GET", "HEAD"].includes(req.method) && files.get(req.path);
      if (file && !file.public) await services.gate.identify(env.incoming);
      if (file) return reply(env.incoming, file.body, file.headers);
      await services.gate.identify(env.incoming);
      throw new HttpError("no-route", `There is no ${req.method} route at that path`, "See /api/v1/openapi.json.");
    }),
  );
  return app;
}

async function dispatch(
  services: Services,
  name: RouteName,
  { incoming: request, outgoing: response }: HttpBindings,
  url: URL,
  trace: Trace,
): Promise<Response> {
  const route: Route = ROUTES[name];
  const { rule, method } = route;
  if (name !== "health") services.site.requireKnownHost(request);
  if (method === "post") services.site.requireOwnOrigin(request);
  const caller = rule === "public" ? null : await services.gate.identify(request);
  trace.caller = caller?.name;
  if (caller && rule !== "public" && rule !== "signed-in") requirePermission(caller, rule);

  const query = readQuery(route, url);
  const body = await readBody(route, request);
  const given = readId(route, url, query, body);
  const scope = contextFor(services.context, caller, { ...query, ...body });
  const thread = route.path.includes("{id}") ? await resolveThread(scope, given) : undefined;
  const [context, id] = thread ? [inSchema(scope, thread.schema), thread.threadId] : [scope, given];
  const call = { ...services, context, caller, id, query, body, url, request, response };
  const answer = await (HANDLERS[name] as (call: unknown) => unknown)(
    call satisfies Record<keyof Call<RouteName>, unknown>,
  );
  if (CHANGE_THE_PLAN.includes(rule)) services.plans.drop();
  return answer instanceof Response ? answer : jsonReply(request, answer);
}

/** With no schema named, a selection covers all of the server's. */
function contextFor(context: Context, caller: Caller | null, given: { schema?: string; case?: string }): Context {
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

async function answerAndLog(
  { log }: Context,
  { outgoing }: HttpBindings,
  trace: Trace,
  closing: AbortSignal,
  work: (trace: Trace) => Promise<Response>,
): Promise<Response> {
  const started = performance.now();
  const fields = (status: number): object => ({ ...trace, status, ms: Math.round(performance.now() - started) });
  try {
    const answer = await work(trace);
    if (!QUIET.includes(trace.route)) log.info(fields(answer.status), "Request");
    return answer;
  } catch (cause) {
    const error =
      cause === closing.reason ? new UnavailableError("The server is stopping", { hint: "Try again." }) : cause;
    const answer = problemResponse(error);
    if (outgoing.destroyed) log.info(trace, "The caller went away");
    else if (answer.status >= 500) log.error({ ...fields(answer.status), error: forLog(error) }, "Request failed");
    else log.info(fields(answer.status), "Request");
    if (!outgoing.headersSent) return answer;
    outgoing.destroy();
    return RESPONSE_ALREADY_SENT;
  }
}
