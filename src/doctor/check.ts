import { ColdthreadError, toProblem } from "../base/errors.js";

export interface CheckResult {
  status: "ok" | "warning" | "failure";
  message: string;
  /** How to mend it. Null when all is well. */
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

/** The findings, or the one that says that there are none. */
export function problemsOrOk(findings: CheckResult[], allIsWell: string): CheckResult[] {
  return findings.length > 0 ? findings : [ok(allIsWell)];
}

/** Runs one check. Whatever it throws is its failure, so the others go on. */
export async function runCheck(
  name: string,
  look: () => Promise<CheckResult | CheckResult[]> | CheckResult | CheckResult[],
  schema: string | null = null,
): Promise<Check[]> {
  const findings = await Promise.resolve().then(look).catch(failureFrom);
  return [findings].flat().map((finding) => ({ name, schema, ...finding }));
}

export function passed(checks: Check[]): boolean {
  return checks.every(({ status }) => status !== "failure");
}
