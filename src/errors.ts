export interface ErrorDetails {
  /** What to do next, as a sentence. */
  hint?: string;
  cause?: unknown;
}

/** A failure that coldthread can explain. Its text never holds a secret or conversation text. */
export class ColdthreadError extends Error {
  readonly code: string = "failed";
  readonly exitCode: number = 1;
  /** Whether the same call may succeed later with nothing changed. */
  readonly retryable: boolean = false;
  readonly hint: string | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super(message, { cause: details.cause });
    this.name = new.target.name;
    this.hint = details.hint;
  }
}

/** The database, store or queue did not answer. */
export class UnavailableError extends ColdthreadError {
  override readonly code: string = "unavailable";
  override readonly retryable: boolean = true;
}

/** Bad arguments or settings, including wrong credentials and a missing bucket or table. */
export class UsageError extends ColdthreadError {
  override readonly code: string = "usage";
  override readonly exitCode: number = 2;
}

/** An age key is missing, unreadable or not the right one. What it would open may be intact. */
export class KeyError extends UsageError {
  override readonly code: string = "key";
}

export class NotFoundError extends ColdthreadError {
  override readonly code: string = "not-found";
  override readonly exitCode: number = 3;
}

/** Going on would break a promise: a hold, a pause, a conflict. */
export class RefusedError extends ColdthreadError {
  override readonly code: string = "refused";
  override readonly exitCode: number = 4;
}

export class DamagedError extends ColdthreadError {
  override readonly code: string = "damaged";
  override readonly exitCode: number = 5;
}

/** The archive is in a cold storage class and must thaw first. */
export class NotReadyError extends ColdthreadError {
  override readonly code: string = "not-ready";
  override readonly exitCode: number = 6;
  override readonly retryable: boolean = true;
}

/** An error as plain data, for reports and job results. */
export interface Problem {
  code: string;
  exitCode: number;
  retryable: boolean;
  /** The cause, then the next step. */
  message: string;
}

export function toProblem(error: unknown): Problem {
  if (!(error instanceof ColdthreadError)) {
    const message = error instanceof Error ? error.message : String(error);
    return { code: "unexpected", exitCode: 1, retryable: false, message };
  }
  const { code, exitCode, retryable, hint } = error;
  const message = hint ? `${error.message.replace(/\.$/, "")}. ${hint}` : error.message;
  return { code, exitCode, retryable, message };
}

const KINDS = [UnavailableError, UsageError, KeyError, NotFoundError, RefusedError, DamagedError, NotReadyError];

/** The error again, on the other side of a report or a queue. */
export function fromProblem({ code, message }: Problem): ColdthreadError {
  return KINDS.map((Kind) => new Kind(message)).find((error) => error.code === code) ?? new ColdthreadError(message);
}
