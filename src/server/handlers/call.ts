import type { KeyObject } from "node:crypto";
import type { z } from "zod";
import type { JobTracker } from "../../../workers/job-tracker.js";
import type { Context } from "../../core/context.js";
import type { Monitor } from "../../monitoring/monitor.js";
import type { ResponseOf } from "../api/index.js";
import type { RouteName, Routes } from "../api/routes.js";
import type { Authenticator } from "../http/authenticator.js";
import type { Oidc } from "../http/oidc.js";
import type { Caller, Http } from "../http/requests.js";
import type { Site } from "../http/site.js";

/** What `serve` makes once, and every request shares. */
export interface Services {
  context: Context;
  site: Site;
  authenticator: Authenticator;
  oidc: Oidc | undefined;
  jobs: JobTracker;
  monitor: Monitor;
  /** Signs bundles. */
  signingKey: KeyObject | undefined;
  /** Aborted when the server begins to stop. */
  closing: AbortSignal;
}

/** A request that has passed its route's rule and schemas. */
export interface Call<N extends RouteName> {
  /** Under the caller's name and case, and on the schema that the request names. */
  context: Context;
  caller: Routes[N]["rule"] extends "public" ? undefined : Caller;
  /** The thread or job in the path. */
  id: string;
  query: Routes[N] extends { query: infer S } ? z.output<S> : object;
  body: Routes[N] extends { body: infer S } ? z.output<S> : object;
  http: Http;
}

/** The same type, except that a `Date` may stand for a string, as JSON will turn it into one. */
type BeforeJson<T> = T extends string
  ? T | (string extends T ? Date : never)
  : T extends object
    ? { [K in keyof T]: BeforeJson<T[K]> }
    : T;

/** What a handler returns. The compiler thus holds the library's results to the route's schema. */
export type Answer<N extends RouteName> = ResponseOf<N> | BeforeJson<ResponseOf<N>>;

export type Handlers<N extends RouteName = RouteName> = {
  [Name in N]: (call: Call<Name>) => Promise<Answer<Name> | Response> | Answer<Name> | Response;
};
