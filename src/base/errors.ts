export interface ErrorDetails {
  /** What to do next, as a sentence. Like the message, it names no flag if the error can reach an HTTP answer. */
  hint?: string;
  /** Replaces the hint at the command line, to name the flag. */
  cliHint?: string;
  /** Replaces the message at the command line. */
  cliMessage?: string;
  cause?: unknown;
}

/** A failure that coldthread can explain. Its text never holds a secret or conversation text. */
export class ColdthreadError extends Error {
  readonly code: string = "failed";
  readonly exitCode: number = 1;
  /** Whether the same call may succeed later with nothing changed. */
  readonly retryable: boolean = false;
  readonly hint: string | undefined;
  readonly cliHint: string | undefined;
  readonly cliMessage: string | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super(message, { cause: details.cause });
    this.name = new.target.name;
    this.hint = details.hint;
    this.cliHint = details.cliHint;
    this.cliMessage = details.cliMessage;
  }
}

/** The database, store or queue did not answer. */
export class UnavailableError extends ColdthreadError {
  override readonly code: string = "unavailable";
  override readonly retryable: boolean = true;
}

/** An archive left the catalog after its record was read, and a later one stands for the thread. Nothing is lost. */
export class SupersededError extends UnavailableError {}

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

/** A hold, a pause or a conflict forbids the operation. */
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
  /** The same for the command line, only where it differs by naming a flag. No answer or output has this field. */
  cliMessage?: string;
}

export function toProblem(error: unknown): Problem {
  if (!(error instanceof ColdthreadError)) {
    const message = error instanceof Error ? error.message : String(error);
    return { code: "unexpected", exitCode: 1, retryable: false, message };
  }
  const { code, exitCode, retryable, hint } = error;
  const message = withHint(error.message, hint);
  const cliMessage = withHint(error.cliMessage ?? error.message, error.cliHint ?? hint);
  return { code, exitCode, retryable, message, ...(cliMessage !== message && { cliMessage }) };
}

function withHint(message: string, hint: string | undefined): string {
  return hint ? `${message.replace(/\.$/, "")}. ${hint}` : message;
}

/**
 * A result as JSON, in which each problem has one `message`, worded for the reader. Not for a replay: a conversation
 * may hold anything, also what looks like a problem.
 */
export function jsonFor(reader: "api" | "cli", result: unknown): string {
  const json = JSON.stringify(result);
  // A replacer is slow, and few results need it.
  if (!json.includes('"cliMessage":')) return json;
  return JSON.stringify(result, (_key, value: Partial<Problem> | null) => {
    if (typeof value?.cliMessage !== "string" || typeof value.message !== "string") return value;
    const { cliMessage, ...problem } = value;
    return reader === "cli" ? { ...problem, message: cliMessage } : problem;
  });
}

const ERROR_CLASSES = [
  UnavailableError,
  UsageError,
  KeyError,
  NotFoundError,
  RefusedError,
  DamagedError,
  NotReadyError,
];

/** Turns a problem from a report or a job result back into an error of its class. */
export function fromProblem({ code, message, cliMessage }: Problem): ColdthreadError {
  const errors = ERROR_CLASSES.map((Kind) => new Kind(message, { cliMessage }));
  return errors.find((error) => error.code === code) ?? new ColdthreadError(message, { cliMessage });
}

/** An error's message with all quoted text left out. A thread id may be personal data, and messages always quote it. */
export function forLog(error: unknown): string {
  return toProblem(error).message.replace(/"(?:[^"\\]|\\.)*"/g, '"…"');
}
