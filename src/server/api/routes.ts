import { z } from "zod";
import * as compliance from "./compliance.js";
import {
  dateOrder,
  flag,
  page,
  paging,
  reasonAndCase,
  repeatable,
  schemaChoice,
  shortText,
  text,
  threadAddress,
  unlabelled,
} from "./fields.js";
import { overview } from "./overview.js";
import * as pauses from "./pauses.js";
import { plan, planRequest } from "./plan.js";
import { type Rule, session, signIn, signInMethods } from "./session.js";
import * as sweeps from "./sweeps.js";
import * as threads from "./threads.js";

export interface Route {
  method: "get" | "post";
  path: string;
  rule: Rule;
  summary: string;
  query?: z.ZodObject;
  /** The JSON body. A request with no body counts as `{}`. */
  body?: z.ZodObject;
  /** For a webhook: a body that is no JSON object counts as `{}` too. */
  anyBody?: true;
  /** The JSON answer, or the media types of a download, or a redirect. */
  response: z.ZodType | readonly string[] | "redirect";
  /** The route answers 202 while its job is unfinished. */
  queues?: true;
}

const threadRequest = z.strictObject(threadAddress);
const wait = { wait: flag.optional().describe("Answer once the job has ended.") };

/**
 * The whole API. The checks on requests, the OpenAPI document and the console's types all come from here. Each route has
 * a handler of the same name in ../handlers/.
 */
export const ROUTES = {
  health: {
    method: "get",
    path: "/healthz",
    rule: "public",
    summary: "Whether the process answers",
    response: z.object({ status: z.literal("ok") }),
  },
  readiness: {
    method: "get",
    path: "/readyz",
    rule: "metrics",
    summary: "Whether it can use the database, the store and the queue. The same answer comes with 503 if not",
    response: z.object({ ready: z.boolean(), parts: z.record(z.enum(["database", "store", "queue"]), z.boolean()) }),
  },
  metrics: {
    method: "get",
    path: "/metrics",
    rule: "metrics",
    summary: "Metrics for Prometheus",
    response: ["text/plain"],
  },
  signInMethods: {
    method: "get",
    path: "/auth/methods",
    rule: "public",
    summary: "What the sign-in page offers besides a token",
    response: signInMethods,
  },
  signIn: {
    method: "post",
    path: "/auth/sign-in",
    rule: "public",
    summary: "Exchange a token, or the code of a one-time link, for a session cookie",
    body: signIn,
    response: session,
  },
  startOidc: {
    method: "get",
    path: "/auth/oidc/start",
    rule: "public",
    summary: "Go to the identity provider",
    query: z.object({ next: z.string().max(2000).optional().describe("The console's `#/…` to come back to.") }),
    response: "redirect",
  },
  finishOidc: {
    method: "get",
    path: "/auth/oidc/callback",
    rule: "public",
    summary: "Come back from it. A failure leads to `/#/sign-in?error=` and `no-role`, `expired` or `failed`",
    query: z.object({}),
    response: "redirect",
  },
  session: { method: "get", path: "/api/v1/session", rule: "signed-in", summary: "Who is calling", response: session },
  signOut: {
    method: "post",
    path: "/api/v1/session/sign-out",
    rule: "signed-in",
    summary: "End the session",
    response: z.object({}),
  },
  openApi: {
    method: "get",
    path: "/api/v1/openapi.json",
    rule: "signed-in",
    summary: "This document",
    response: z.looseObject({}),
  },
  overview: {
    method: "get",
    path: "/api/v1/overview",
    rule: "view",
    summary: "Sizes, savings, sweeps, and what needs attention",
    response: overview,
  },
  threads: {
    method: "get",
    path: "/api/v1/threads",
    rule: "view",
    summary: "Schema by schema: threads that have an archive, in order of id, then the others",
    query: z.strictObject({
      ...threads.threadFilter,
      order: dateOrder.describe("By last activity instead. Each page then takes a pass over the live threads."),
      ...paging,
    }),
    response: page(threads.thread).extend({
      unlabelled: unlabelled.nullable().describe("Given with the first page only."),
    }),
  },
  person: {
    method: "get",
    path: "/api/v1/person",
    rule: "view",
    summary: "All the threads that have these labels, whose they are, and the holds on them",
    query: threads.personFilter,
    response: threads.person,
  },
  search: {
    method: "post",
    path: "/api/v1/search",
    rule: "read",
    summary: "Look for a text, or for calls of a tool, in the conversations that the filters choose",
    query: z.strictObject({ ...threads.threadFilter, cursor: paging.cursor }),
    body: z.strictObject({ ...threads.searchQuery, case: reasonAndCase.case }),
    response: threads.searchResults,
  },
  thread: {
    method: "get",
    path: "/api/v1/threads/{id}",
    rule: "view",
    summary: "A thread, with its archives and holds",
    query: threadRequest,
    response: threads.threadDetail,
  },
  replay: {
    method: "get",
    path: "/api/v1/threads/{id}/replay",
    rule: "read",
    summary: "Every step with its tasks and changes, and the state and messages at the head",
    query: threadRequest.extend({ ...threads.generationChoice, case: reasonAndCase.case }),
    response: threads.replay,
  },
  replayStep: {
    method: "get",
    path: "/api/v1/threads/{id}/replay/step",
    rule: "read",
    summary: "The state, messages and difference at one step",
    query: threadRequest.extend({
      ...threads.generationChoice,
      case: reasonAndCase.case,
      number: z.coerce.number<number>().int().min(1),
      from: z.coerce.number<number>().int().min(1).optional(),
    }),
    response: threads.replayStep,
  },
  restore: {
    method: "post",
    path: "/api/v1/threads/{id}/restore",
    rule: "restore",
    summary: "Restore a thread by a rehydrate job. Repeating it is harmless",
    query: threadRequest.extend(wait),
    body: threadRequest.extend({
      ...reasonAndCase,
      evenIfForgotten: z.boolean().default(false).describe("Needs the `read` permission too."),
    }),
    response: sweeps.restoration,
    queues: true,
  },
  recall: {
    method: "post",
    path: "/api/v1/threads/{id}/recall",
    rule: "restore",
    summary: "For a saver: restore the thread if its last read or write needs that. Never 404",
    query: threadRequest,
    body: threadRequest.extend(threads.recallRequest),
    response: threads.recall,
  },
  forget: {
    method: "post",
    path: "/api/v1/threads/{id}/forget",
    rule: "forget",
    summary: "The user deleted this chat: archive it now, and never restore it unasked",
    query: threadRequest,
    body: threadRequest.extend({
      ...threads.wrapperDatabase,
      case: reasonAndCase.case,
      hide: z
        .boolean()
        .optional()
        .describe("Succeed under a hold or a pause too. The default for a caller who may not see holds."),
    }),
    response: threads.forgotten,
  },
  preserve: {
    method: "post",
    path: "/api/v1/threads/{id}/preserve",
    rule: "forget",
    summary: "For a saver that is about to prune a thread: archive a copy of its rows, and remove none",
    query: threadRequest,
    body: threadRequest.extend(threads.wrapperDatabase),
    response: threads.preserved,
  },
  verify: {
    method: "post",
    path: "/api/v1/threads/{id}/verify",
    rule: "verify",
    summary: "Read a thread's archives back and check them",
    query: threadRequest,
    body: threadRequest.extend({ case: reasonAndCase.case }),
    response: threads.verification,
  },
  holds: {
    method: "get",
    path: "/api/v1/holds",
    rule: "view",
    summary: "The holds in force",
    query: z.strictObject({
      ...schemaChoice,
      case: text.optional(),
      threadId: text.optional(),
      search: shortText
        .optional()
        .describe("Part of the case, thread id, label, reason or placer, in any letter case."),
      order: dateOrder.describe("By when it was placed. By default, by schema and thread."),
      ...paging,
    }),
    response: page(compliance.hold),
  },
  placeHold: {
    method: "post",
    path: "/api/v1/holds",
    rule: "hold",
    summary: "Place a legal hold",
    body: compliance.holdRequest,
    response: compliance.holdReport,
  },
  releaseHold: {
    method: "post",
    path: "/api/v1/holds/release",
    rule: "hold",
    summary: "Release one case's hold",
    body: compliance.holdRequest,
    response: compliance.releaseReport,
  },
  erase: {
    method: "post",
    path: "/api/v1/erasures",
    rule: "erase",
    summary: "Destroy threads everywhere, or see what that would do",
    body: compliance.eraseRequest,
    response: compliance.erasure,
  },
  erasureReceipts: {
    method: "post",
    path: "/api/v1/erasures/receipts",
    rule: "erase",
    summary: "Fetch receipts again: one by its id, or all for the labels or the thread ids that were erased",
    body: z.strictObject({
      id: text.optional(),
      where: compliance.selection.where,
      threadIds: compliance.selection.threadIds,
    }),
    response: z.object({ items: z.array(compliance.erasure) }),
  },
  pendingErasures: {
    method: "get",
    path: "/api/v1/erasures/pending",
    rule: "view",
    summary: "Erasures that a hold, a lock or a failure has left pending",
    response: compliance.pendingErasures,
  },
  erasePending: {
    method: "post",
    path: "/api/v1/erasures/pending",
    rule: "erase",
    summary: "Try them again",
    body: compliance.eraseRequest.pick({ dryRun: true }),
    response: compliance.receipts,
  },
  cancelErasure: {
    method: "post",
    path: "/api/v1/erasures/cancel",
    rule: "erase",
    summary: "Withdraw an erasure that is waiting: one thread's, or all that was asked for by these labels",
    body: z.strictObject({
      ...schemaChoice,
      threadId: text.optional(),
      where: compliance.selection.where,
      reason: shortText,
      case: reasonAndCase.case,
    }),
    response: z.object({ cancelled: z.boolean() }),
  },
  export: {
    method: "post",
    path: "/api/v1/exports",
    rule: "export",
    summary: "Download an evidence bundle as one tar file",
    body: z.strictObject({ ...compliance.selection, ...reasonAndCase }),
    response: ["application/x-tar"],
  },
  extract: {
    method: "post",
    path: "/api/v1/extracts",
    rule: "export",
    summary: "Download threads, messages and tool calls as tables, in one tar file that ends with report.json",
    body: compliance.extractRequest,
    response: ["application/x-tar"],
  },
  pause: {
    method: "post",
    path: "/api/v1/pause",
    rule: "pause",
    summary: "Stop every deletion, on all workers, until this pause is lifted",
    body: z.strictObject({ ...reasonAndCase, reason: shortText }),
    response: pauses.paused,
  },
  resume: {
    method: "post",
    path: "/api/v1/resume",
    rule: "operate",
    summary: "Lift one pause. Deletion is allowed again once none stands",
    body: pauses.resumeRequest,
    response: pauses.resumed,
  },
  sweep: {
    method: "post",
    path: "/api/v1/sweeps",
    rule: "operate",
    summary: "Sweep by the policy now, unless one asked for here is unfinished. As a webhook it takes any body",
    query: z.strictObject(wait),
    body: z.object({ ...reasonAndCase, ...sweeps.refusedSweepFields }),
    anyBody: true,
    response: sweeps.job,
    queues: true,
  },
  plan: {
    method: "get",
    path: "/api/v1/plan",
    rule: "view",
    summary: "What a sweep would do now, and what the next scheduled one would",
    query: planRequest,
    response: plan,
  },
  runs: {
    method: "get",
    path: "/api/v1/runs",
    rule: "view",
    summary: "Sweeps, newest first",
    query: z.strictObject(paging),
    response: page(sweeps.run),
  },
  jobs: {
    method: "get",
    path: "/api/v1/jobs",
    rule: "view",
    summary: "Unfinished jobs, and failed ones that nothing has made good since, newest first",
    query: z.strictObject({ status: repeatable(sweeps.job.shape.status.exclude(["done"])), ...paging }),
    response: page(sweeps.job),
  },
  job: {
    method: "get",
    path: "/api/v1/jobs/{jobId}",
    rule: "signed-in",
    summary: "One job, to follow its progress. Needs `view`, or `restore` for the restore of one thread",
    response: sweeps.job,
  },
  retryJob: {
    method: "post",
    path: "/api/v1/jobs/{jobId}/retry",
    rule: "operate",
    summary: "Run a failed job again. Answers with the new job",
    response: sweeps.job,
    queues: true,
  },
  journal: {
    method: "get",
    path: "/api/v1/journal",
    rule: "audit",
    summary: "The audit trail, newest first",
    query: z.strictObject({ ...compliance.journalFilter, ...paging }),
    response: page(compliance.journalEntry),
  },
  verifyJournal: {
    method: "post",
    path: "/api/v1/journal/verify",
    rule: "audit",
    summary: "Check the chain and the store's copies of it",
    response: compliance.journalVerdict,
  },
  report: {
    method: "get",
    path: "/api/v1/report",
    rule: "audit",
    summary: "Download the summary of a period, for an auditor",
    query: z.strictObject({ ...compliance.period, format: z.enum(["json", "html", "csv"]).default("json") }),
    response: ["application/json", "text/html", "text/csv"],
  },
} as const satisfies Record<string, Route>;

export type Routes = typeof ROUTES;
export type RouteName = keyof Routes;
