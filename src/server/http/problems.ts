import { STATUS_CODES } from "node:http";
import { ColdthreadError, toProblem } from "../../base/errors.js";
import type { ApiProblem } from "../api/fields.js";

const STATUSES: Record<string, number> = {
  usage: 400,
  unauthenticated: 401,
  forbidden: 403,
  csrf: 403,
  "not-found": 404,
  "no-route": 404,
  refused: 409,
  "too-large": 413,
  "wrong-host": 421,
  "too-many": 429,
  "not-ready": 503,
  unavailable: 503,
};

const RETRY_AFTER: Record<string, string> = { "too-many": "60", "not-ready": "300", unavailable: "2" };

/** A refusal that only HTTP has. */
export class HttpError extends ColdthreadError {
  override readonly retryable: boolean;

  constructor(
    override readonly code:
      | "unauthenticated"
      | "forbidden"
      | "csrf"
      | "no-route"
      | "too-large"
      | "wrong-host"
      | "too-many",
    message: string,
    hint: string,
  ) {
    super(message, { hint });
    this.retryable = code === "too-many";
  }
}

/** The answer for an error, as `application/problem+json`. */
export function problemResponse(error: unknown): Response {
  const { code, retryable } = toProblem(error);
  const status = STATUSES[code] ?? 500;
  const detail = forCaller(error);
  const body: ApiProblem = { type: "about:blank", title: STATUS_CODES[status] ?? "", status, detail, code, retryable };
  const headers = new Headers({ "Content-Type": "application/problem+json" });
  if (status === 401) headers.set("WWW-Authenticate", 'Bearer realm="coldthread"');
  if (RETRY_AFTER[code]) headers.set("Retry-After", RETRY_AFTER[code]);
  return new Response(JSON.stringify(body), { status, headers });
}

/** An error's message for an answer. Only the log has that of an unexpected one. */
export function forCaller(error: unknown): string {
  const { code, message } = toProblem(error);
  return code === "unexpected" ? "The server failed unexpectedly. See its log." : message;
}
