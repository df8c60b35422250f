import pg from "pg";
import { ColdthreadError, RefusedError, UnavailableError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";

const CHECK_URL = "Check COLDTHREAD_DATABASE_URL.";

/** SQLSTATEs, or their classes, after which trying again can help. */
const RECOVERABLE = ["08", "40001", "40P01", "53", "55P03", "57", "25P03", "25006"];

const BROKEN_CONNECTION = /connection terminated|connection error|not queryable|timeout exceeded|read timeout/i;
const NO_ANSWER_ABOUT_TLS = /error establishing an SSL connection/;

/** Turns the driver's error into one that names a next step. Postgres's `detail` can quote rows, so it is left out. */
export function explainPostgresError(error: unknown, server: string): unknown {
  if (error instanceof pg.DatabaseError) return explainServerError(error, server);
  if (error instanceof ColdthreadError || !(error instanceof Error)) return error;
  const code = "code" in error ? String(error.code) : "";
  const details = { cause: error };
  if (isTlsFailure(error)) {
    const hint = /certificate/i.test(error.message)
      ? "In the database URL, use the host name in the certificate, and set sslrootcert to the file of its authority."
      : "Check sslmode in the database URL.";
    // Node may add advice about its own flags, and OpenSSL a line break.
    const why = error.message.replace(/(; if the root CA|\n).*/s, "");
    return new UsageError(`No TLS connection to Postgres at ${server}: ${why}`, { hint, ...details });
  }
  if (/^SASL/.test(error.message)) {
    return new UsageError(`Cannot log in to Postgres at ${server}: ${error.message}`, { hint: CHECK_URL, ...details });
  }
  if ((/^E[A-Z_]+$/.test(code) && !code.startsWith("ERR_")) || error.message === "timeout expired") {
    const hint = "Check that it is running, and check COLDTHREAD_DATABASE_URL.";
    return new UnavailableError(`Cannot reach Postgres at ${server} (${code || "no answer"})`, { hint, ...details });
  }
  if (!BROKEN_CONNECTION.test(error.message) && !NO_ANSWER_ABOUT_TLS.test(error.message)) return error;
  return new UnavailableError(`Lost Postgres at ${server}: ${error.message}`, { hint: "Run it again.", ...details });
}

function explainServerError(cause: pg.DatabaseError, server: string): ColdthreadError {
  const state = cause.code ?? "";
  // Class 22 messages quote the value that Postgres could not read.
  const message = state.startsWith("22") ? cause.message.replace(/: ".*/s, "") : cause.message;
  // pgbouncer gives every refusal the code of a protocol violation.
  const refusedByPooler =
    state === "08P01" && /authentication failed|no such (database|user)|SSL required/.test(message);
  if (state.startsWith("28") || state === "3D000" || refusedByPooler) {
    return new UsageError(`Postgres at ${server} refused the connection: ${message}`, { hint: CHECK_URL, cause });
  }
  if (state === "42501") {
    const hints = /row-level security/.test(message)
      ? { hint: "Connect as a role with BYPASSRLS, so that no row is hidden." }
      : {
          hint: "Run `coldthread doctor`, which says how to get the grants that this role needs.",
          cliHint: "Run `coldthread init --print-sql` for the grants that this role needs.",
        };
    return new UsageError(`Postgres refused: ${message}`, { ...hints, cause });
  }
  if (state === "23514" && cause.routine === "ExecFindPartition") {
    return new RefusedError(`The table ${quoted(cause.table ?? "")} has no partition for some of the rows`, {
      hint: "Create or attach the partition that they were in, or a default one; or restore into another schema.",
      cliHint: "Create or attach the partition that they were in, or a default one; or restore with --to-schema.",
      cause,
    });
  }
  if (state === "22P05") {
    return new ColdthreadError(`The database's encoding cannot hold this text: ${message}`, {
      hint: "Leave that character out, or use a UTF8 database.",
      cause,
    });
  }
  if (state === "55P03" || (state === "57014" && /timeout/.test(message))) {
    const hint = `Run it again, or raise limits.${state === "55P03" ? "lockTimeout" : "statementTimeout"}.`;
    return new UnavailableError(`Postgres at ${server} gave up: ${message}`, { hint, cause });
  }
  if (RECOVERABLE.some((prefix) => state.startsWith(prefix))) {
    return new UnavailableError(`Postgres at ${server} gave up: ${message}`, { hint: "Run it again.", cause });
  }
  return new ColdthreadError(`Postgres said: ${message} (${state})`, { hint: "Run `coldthread doctor`.", cause });
}

/** The SQLSTATE of an error from Postgres, before or after `explainPostgresError`. */
export function sqlState(error: unknown): string | undefined {
  if (error instanceof pg.DatabaseError) return error.code;
  return error instanceof ColdthreadError ? sqlState(error.cause) : undefined;
}

/** TLS could not be agreed on, or the server is a pooler that insists on it. */
export function isTlsFailure(error: unknown): boolean {
  if (error instanceof pg.DatabaseError) return /SSL required/.test(error.message);
  if (error instanceof ColdthreadError || !(error instanceof Error)) return false;
  const code = "code" in error ? String(error.code) : "";
  // The driver reports any odd first answer as an SSL error, such as that of a server which cannot start another
  // process.
  if (code === "ECONNRESET" || NO_ANSWER_ABOUT_TLS.test(error.message)) return false;
  return /ssl|tls|cert|^EPROTO$/i.test(code) || (!("syscall" in error) && /ssl|tls|certificate/i.test(error.message));
}

/** RDS checks a token through PAM, and pgbouncer has no code of its own for a wrong password. */
export function isWrongPassword(error: unknown): boolean {
  return error instanceof pg.DatabaseError && (error.code === "28P01" || /authentication failed/.test(error.message));
}
