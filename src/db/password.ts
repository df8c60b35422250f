import { exec } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { toProblem, UnavailableError, UsageError } from "../base/errors.js";
import { printable } from "../base/text.js";
import type { DatabaseLogin, Settings } from "../settings/settings.js";
import { type Parameters, readNamedFile } from "./connection-settings.js";

export type PasswordSettings = Pick<Settings, "databasePassword" | "databasePasswordCommand">;

const TIMEOUT = 30_000;
/** A cloud's command takes a second, and a process opens dozens of connections. Tokens last 15 minutes or more. */
const REUSE_FOR = 60_000;

/** What each command printed, for all the pools of this process. */
const printed = new Map<string, { at: number; password: Promise<string> }>();

/** The password for a new connection. `refused` is one that the server has just turned down, and is not reused. */
export async function passwordFor(
  settings: PasswordSettings,
  parameters: Parameters,
  login: DatabaseLogin,
  refused?: string,
): Promise<string | undefined> {
  const { databasePassword, databasePasswordCommand } = settings;
  if (parameters.password) return parameters.password;
  if (databasePassword) return fromFunction(databasePassword, login);
  if (databasePasswordCommand) return fromCommand(databasePasswordCommand, login, refused);
  return process.env.PGPASSWORD || fromPassfile(parameters.passfile, login);
}

async function fromFunction(get: NonNullable<Settings["databasePassword"]>, login: DatabaseLogin): Promise<string> {
  let timer: NodeJS.Timeout | undefined;
  const silence = new Promise<never>((_, reject) => {
    timer = setTimeout(() => reject(new Error(`no answer in ${TIMEOUT / 1000} s`)), TIMEOUT);
  });
  try {
    return await Promise.race([get(login), silence]);
  } catch (cause) {
    throw new UnavailableError(`databasePassword failed: ${lastLine(toProblem(cause).message)}`, {
      hint: "Try again, or check that function.",
      cause,
    });
  } finally {
    clearTimeout(timer);
  }
}

async function fromCommand(command: string, login: DatabaseLogin, refused: string | undefined): Promise<string> {
  const key = JSON.stringify([command, login]);
  const last = printed.get(key);
  if (last && Date.now() - last.at < REUSE_FOR && (await last.password) !== refused) return last.password;
  // Of several connections that were refused together, the first runs the command for all.
  const newest = printed.get(key);
  if (newest && newest !== last) return newest.password;
  const password = run(command, login);
  printed.set(key, { at: Date.now(), password });
  password.catch(() => printed.delete(key));
  return password;
}

/** Neither the command nor its output reaches a message. */
function run(command: string, { host, port, user, database }: DatabaseLogin): Promise<string> {
  const env = { ...process.env, PGHOST: host, PGPORT: String(port), PGUSER: user, PGDATABASE: database };
  return new Promise((resolve, reject) => {
    const child = exec(command, { env, timeout: TIMEOUT, killSignal: "SIGKILL" }, (error, stdout, stderr) => {
      const password = stdout.replace(/[\r\n]+$/, "");
      if (!error && password) return resolve(password);
      const how = !error
        ? "printed nothing"
        : error.killed
          ? "did not finish"
          : `failed (${error.code ?? error.signal})`;
      // The shell answers 126 or 127 for a program that it cannot run.
      const Kind = error?.code === 126 || error?.code === 127 ? UsageError : UnavailableError;
      const said = lastLine(stderr);
      const hint = "Run databasePasswordCommand by hand, as the same user.";
      reject(new Kind(`The database's password command ${how}${said && `: ${said}`}`, { hint }));
    });
    child.stdin?.end();
  });
}

/** libpq's format. Unlike libpq, this reads a file that a group may read: a mounted secret is often one. */
function fromPassfile(named: string | undefined, { host, port, database, user }: DatabaseLogin): string | undefined {
  const path = named ?? join(homedir(), ".pgpass");
  if (!existsSync(path)) return undefined;
  const wanted = [host.startsWith("/") ? [host, "localhost"] : [host], [String(port)], [database], [user]];
  const unescaped = (field: string): string => field.replace(/\\(.)/g, "$1");
  for (const line of readNamedFile(path).split(/\r?\n/)) {
    const fields = [...`${line}:`.matchAll(/((?:\\.|[^:\\])*):/gy)].map(([, field = ""]) => field);
    const matches = wanted.every((names, at) => fields[at] === "*" || names.includes(unescaped(fields[at] ?? "")));
    if (matches && fields[4]) return unescaped(fields[4]);
  }
  return undefined;
}

function lastLine(text: string): string {
  return printable(text.trim().split("\n").at(-1) ?? "").slice(0, 200);
}
