// The types that a client needs. Importing them brings none of the server's code into the console.
import type { z } from "zod";
import type { RouteName, Routes } from "./routes.js";

export type { Erasure, Hold, JournalEntry, Receipt } from "./compliance.js";
export type { ApiProblem } from "./fields.js";
export type { Attention, Measurement, Overview } from "./overview.js";
export type { Pause } from "./pauses.js";
export type { Plan, PlannedThread } from "./plan.js";
export type { RouteName, Routes } from "./routes.js";
export type { Permission, Session } from "./session.js";
export type { Job, Run } from "./sweeps.js";
export type { Generation, Person, PersonHold, PersonThread, Thread, ThreadDetail } from "./threads.js";

/** A route's query as a client gives it. Each value is sent as text, and each item of an array under the same name. */
export type QueryOf<N extends RouteName> = Routes[N] extends { query: infer S } ? z.input<S> : never;
export type BodyOf<N extends RouteName> = Routes[N] extends { body: infer S } ? z.input<S> : never;
export type ResponseOf<N extends RouteName> = Routes[N]["response"] extends z.ZodType<infer T> ? T : never;
