import type { KeyObject } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import type { z } from "zod";
import type { JobTracker } from "../../../workers/job-tracker.js";
import type { Context } from "../../core/context.js";
import type { Monitor } from "../../monitoring/monitor.js";
import type { Caller, Gate } from "../access/gate.js";
import type { Oidc } from "../access/oidc.js";
import type { Site } from "../access/site.js";
import type { ResponseOf } from "../api/index.js";
import type { RouteName, Routes } from "../api/routes.js";
import type { Plans } from "../plans.js";
import type { Recaller } from "../recall.js";
import type { Recordings } from "../recordings.js";
import type { Upkeep } from "../upkeep.js";

/** What lasts as long as the server does. */
export interface Services {
  context: Context;
  site: Site;
  gate: Gate;
  oidc: Oidc | undefined;
  board: JobTracker;
  recaller: Recaller;
  recordings: Recordings;
  plans: Plans;
  upkeep: Upkeep;
  monitor: Monitor;
  signingKey: KeyObject | undefined;
}

/** A request that has passed its route's rule and schemas. */
export interface Call<N extends RouteName> extends Services {
  /** Under the caller's name and case, and on the schema that the request names. */
  context: Context;
  caller: Routes[N]["rule"] extends "public" ? null : Caller;
  /** The thread or job in the path. */
  id: string;
  query: Routes[N] extends { query: infer S } ? z.output<S> : object;
  body: Routes[N] extends { body: infer S } ? z.output<S> : object;
  url: URL;
  request: IncomingMessage;
  response: ServerResponse;
}

/** A response before it becomes JSON. */
type Unsent<T> = T extends string
  ? T | (string extends T ? Date : never)
  : T extends object
    ? { [K in keyof T]: Unsent<T[K]> }
    : T;

export type Answer<N extends RouteName> = ResponseOf<N> | Unsent<ResponseOf<N>>;

export type Handlers<N extends RouteName = RouteName> = {
  [Name in N]: (call: Call<Name>) => Promise<Answer<Name> | Response> | Answer<Name> | Response;
};
