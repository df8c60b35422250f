import { ColdthreadError, toProblem } from "../base/errors.js";

export interface Finding {
  status: "ok" | "warning" | "failure";
  message: string;
  /** How to mend it. Null when all is well. */
  hint: string | null;
}

export interface Check extends Finding {
  name: string;
  /** Null for what does not depend on a schema. */
  schema: string | null;
}

/** Milliseconds that a server has to answer. */
export const PATIENCE = 5000;

export const ASK_FOR_GRANTS = "Have an administrator run the output of `coldthread init --print-sql`.";

export function ok(message: string): Finding {
  return { status: "ok", message, hint: null };
}

export function warning(message: string, hint: string): Finding {
  return { status: "warning", message, hint };
}

export function failure(message: string, hint: string): Finding {
  return { status: "failure", message, hint };
}

export function failureFrom(error: unknown): Finding {
  const fallback = "If the cause is not clear from that, report it as a bug.";
  if (!(error instanceof ColdthreadError)) return failure(toProblem(error).message, fallback);
  const hint = error.cliHint ?? error.hint ?? fallback;
  return failure(error.cliMessage ?? error.message, hint.includes("coldthread doctor") ? fallback : hint);
}

/** The findings, or the one that says that there are none. */
export function orElse(findings: Finding[], allIsWell: string): Finding[] {
  return findings.length > 0 ? findings : [ok(allIsWell)];
}

/** Runs one check. Whatever it throws is its failure, so the others go on. */
export async function check(
  name: string,
  look: () => Promise<Finding | Finding[]> | Finding | Finding[],
  schema: string | null = null,
): Promise<Check[]> {
  const findings = await Promise.resolve().then(look).catch(failureFrom);
  return [findings].flat().map((finding) => ({ name, schema, ...finding }));
}

export function passed(checks: Check[]): boolean {
  return checks.every(({ status }) => status !== "failure");
}
