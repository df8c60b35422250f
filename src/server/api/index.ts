// The types that a client needs. This file and permissions.ts bring no code of the server's with them.
import type { z } from "zod";
import type { RouteName, Routes } from "./routes.js";

export type { ApiProblem } from "./common.js";
export type { Erasure, Hold, Receipt } from "./compliance.js";
export type { JournalEntry } from "./journal.js";
export type { Permission, Role, Rule } from "./permissions.js";
export type { Person, PersonHold, PersonThread } from "./person.js";
export type { RouteName, Routes } from "./routes.js";
export type { Session } from "./session.js";
export type { Generation, Recall, ReplayStep, Thread, ThreadDetail } from "./threads.js";
export type { Attention, Job, Measurement, Overview, Plan, PlannedThread, Restoration, Run } from "./work.js";

/** As a client gives it: each value is sent as text, and each item of an array under the same name. */
export type QueryOf<N extends RouteName> = Routes[N] extends { query: infer S } ? z.input<S> : never;
export type BodyOf<N extends RouteName> = Routes[N] extends { body: infer S } ? z.input<S> : never;
export type ResponseOf<N extends RouteName> = Routes[N]["response"] extends z.ZodType<infer T> ? T : never;
