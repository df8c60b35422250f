// What one of the doctor's checks returns, and how it is run.
import { ColdthreadError, toProblem } from "../base/errors.js";

export interface CheckResult {
  status: "ok" | "warning" | "failure";
  message: string;
  /** How to fix it. Null when all is well. */
  hint: string | null;
}

export interface Check extends CheckResult {
  name: string;
  /** Null for what does not depend on a schema. */
  schema: string | null;
}

/** Milliseconds that a server has to answer. */
export const ANSWER_TIMEOUT = 5000;

export const ASK_FOR_GRANTS = "Have an administrator run the output of `coldthread init --print-sql`.";

export function ok(message: string): CheckResult {
  return { status: "ok", message, hint: null };
}

export function warning(message: string, hint: string): CheckResult {
  return { status: "warning", message, hint };
}

export function failure(message: string, hint: string): CheckResult {
  return { status: "failure", message, hint };
}

export function failureFrom(error: unknown): CheckResult {
  const fallback = "If the cause is not clear from that, report it as a bug.";
  if (!(error instanceof ColdthreadError)) return failure(toProblem(error).message, fallback);
  const hint = error.cliHint ?? error.hint ?? fallback;
  return failure(error.cliMessage ?? error.message, hint.includes("coldthread doctor") ? fallback : hint);
}

/** The warnings and failures, or one `ok` if there are none. */
export function problemsOrOk(results: CheckResult[], okMessage: string): CheckResult[] {
  return results.length > 0 ? results : [ok(okMessage)];
}

/** Runs one check. Whatever it throws is its failure, so the others go on. */
export async function runCheck(
  name: string,
  check: () => Promise<CheckResult | CheckResult[]> | CheckResult | CheckResult[],
  schema: string | null = null,
): Promise<Check[]> {
  const results = await Promise.resolve().then(check).catch(failureFrom);
  return [results].flat().map((result) => ({ name, schema, ...result }));
}

export function passed(checks: Check[]): boolean {
  return checks.every(({ status }) => status !== "failure");
}
