import { z } from "zod";

/** The API as the server's OpenAPI document describes it, by each route's `operationId`. */
export function describedApi(document: string) {
  const { paths, components } = JSON.parse(document.replaceAll("#/components/schemas/", "#/$defs/"));
  const routes = Object.entries<object>(paths).flatMap(([path, methods]) =>
    Object.values(methods).map((route) => ({ path, ...route })),
  );
  const routeOf = (name: string) => routes.find(({ operationId }) => operationId === name);
  return {
    pathOf: (name: string): string => routeOf(name).path,
    /** Throws unless the body is what the document promises for that status. */
    check(name: string, status: number, body: unknown) {
      const { schema } = routeOf(name).responses[status].content["application/json"];
      z.fromJSONSchema({ ...schema, $defs: components.schemas }).parse(body);
    },
  };
}
