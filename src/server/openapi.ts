import { createRequire } from "node:module";
import { OpenApiGeneratorV31, type RouteConfig } from "@asteasolutions/zod-to-openapi";
import { z } from "zod";
import { problem } from "./api/common.js";
import { ROUTES, type Route } from "./api/routes.js";

export function openApiDocument(): Record<string, unknown> {
  const { version } = createRequire(import.meta.url)("coldthread/package.json");
  const routes = Object.entries(ROUTES).map(([name, route]) => ({
    type: "route" as const,
    route: describe(name, route),
  }));
  const bearer = {
    ...({ type: "component", componentType: "securitySchemes", name: "bearer" } as const),
    component: { type: "http", scheme: "bearer" } as const,
  };
  const info = { title: "coldthread", version };
  return { ...new OpenApiGeneratorV31([...routes, bearer]).generateDocument({ openapi: "3.1.0", info }) };
}

function describe(operationId: string, route: Route): RouteConfig {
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
      ...successes(route),
      default: { description: "What went wrong", content: { "application/problem+json": { schema: problem } } },
    },
  };
}

function successes({ response, queues }: Route): RouteConfig["responses"] {
  if (response === "redirect") return { 303: { description: "A redirect" } };
  if (!(response instanceof z.ZodType)) {
    return {
      200: { description: "A file", content: Object.fromEntries(response.map((type) => [type, { schema: {} }])) },
    };
  }
  const content = { "application/json": { schema: response } };
  return { 200: { description: "Done", content }, ...(queues && { 202: { description: "Queued", content } }) };
}
