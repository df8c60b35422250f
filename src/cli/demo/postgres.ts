import { spawnSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { accessSync, constants, existsSync, readdirSync } from "node:fs";
import { basename, delimiter, dirname, join, resolve } from "node:path";
import pg from "pg";
import { UsageError } from "../../base/errors.js";
import { bareEnvironment, privateFolder, run, unprivilegedAccount, writePrivateFile } from "./processes.js";
import { freePort, LOOPBACK, type ServerSpec, ThrowawayServer } from "./throwaway-server.js";

export const POSTGRES_FILES: ServerFiles = {
  name: "Postgres",
  executables: ["postgres", "initdb"],
  variable: "SANDBOX_POSTGRES_BIN",
  folders: [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql@*/bin",
    "/usr/local/opt/postgresql@*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",
  ],
  refusesRoot: true,
};

/** Faster, for data that need not survive a power cut. */
export const NOT_DURABLE = { fsync: "off", full_page_writes: "off" };

/** A Postgres that has its port and its folder, and has not yet started. */
interface PlannedPostgres {
  spec: ServerSpec;
  /** The superuser's URL for the database `postgres`. */
  url: string;
  port: number;
  /** Creates the empty cluster. */
  initdb(): Promise<unknown>;
}

/** Starts an empty cluster with the Postgres that is installed. It installs nothing. Call `destroy` when done. */
export async function startDemoPostgres(): Promise<{ server: ThrowawayServer; url: string }> {
  const program = findServer(POSTGRES_FILES);
  if (!program) {
    const install = process.platform === "darwin" ? "brew install postgresql@17" : "sudo apt-get install postgresql";
    throw new UsageError("The demo starts a throwaway Postgres, and found no Postgres server on this machine", {
      hint: `Install one, as with \`${install}\`, or set ${POSTGRES_FILES.variable} to the folder that holds postgres and initdb.`,
    });
  }
  const { spec, url, initdb } = await planPostgres(program, NOT_DURABLE);
  return { server: await new ThrowawayServer(spec).launch(initdb), url };
}

/** Whatever `settings` say, the server listens only on a free loopback port. */
export async function planPostgres(
  program: string,
  settings: Record<string, string | number>,
): Promise<PlannedPostgres> {
  const port = await freePort();
  const account = unprivilegedAccount();
  const folder = privateFolder("postgres", account);
  const data = join(folder, "data");
  const password = randomBytes(12).toString("hex");
  const url = `postgres://postgres:${password}@${LOOPBACK}:${port}/postgres`;
  const all = {
    ssl: "off",
    timezone: "UTC",
    ...settings,
    listen_addresses: LOOPBACK,
    port,
    unix_socket_directories: "",
  };
  const spec: ServerSpec = {
    name: POSTGRES_FILES.name,
    program,
    args: ["-D", data, ...Object.entries(all).flatMap(([name, value]) => ["-c", `${name}=${value}`])],
    folder,
    account,
    probe: () => probePostgres(url),
    // Every backend dies at once and the next start recovers from the log. SIGKILL would leave the backends running.
    killSignal: "SIGQUIT",
  };
  const initdb = (): Promise<string> => {
    const passwordFile = writePrivateFile(join(folder, "password"), password, account);
    const access = ["-U", "postgres", "-A", "scram-sha-256", "--pwfile", passwordFile];
    const args = ["-D", data, "-E", "UTF8", "--locale=C", "--no-sync", ...access];
    return run(join(dirname(program), "initdb"), args, { ...account, cwd: folder, env: bareEnvironment(folder) });
  };
  return { spec, url, port, initdb };
}

export async function probePostgres(url: string): Promise<void> {
  const client = new pg.Client({ connectionString: url, ssl: false, connectionTimeoutMillis: 5000 });
  // `connect` rejects with the same error. With no listener, pg would end the process.
  client.on("error", () => undefined);
  await client.connect();
  await client.end();
}

/** How to recognise an installed server. */
export interface ServerFiles {
  name: string;
  /** Executables that must lie in one folder. The first is the server. */
  executables: [string, ...string[]];
  /** The variable that names that folder, for an install that would not be found. */
  variable: string;
  /** Where packages put it outside PATH. A `*` stands for a version; the newest wins. */
  folders?: string[];
  /** It refuses to run as root, so another account must be able to execute it. */
  refusesRoot?: boolean;
}

const USUAL_FOLDERS = ["/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin"];

/** The path of the server's executable, if it is installed. `otherFolders` are searched last. */
export function findServer(files: ServerFiles, otherFolders: string[] = []): string | undefined {
  const chosen = process.env[files.variable];
  const folders = chosen
    ? [resolve(chosen)]
    : [...pathFolders(), ...(files.folders ?? []).flatMap(expandVersions), ...USUAL_FOLDERS, ...otherFolders];
  const folder = folders.find((each) => canRunFrom(each, files));
  if (folder) return join(folder, files.executables[0]);
  if (!chosen) return undefined;
  throw new UsageError(`${files.variable} is ${chosen}, where ${files.name} cannot be run.`, {
    hint: `Set it to the folder that holds ${files.executables.join(" and ")}, or unset it.`,
  });
}

export function pathFolders(): string[] {
  return (process.env.PATH ?? "")
    .split(delimiter)
    .filter(Boolean)
    .map((folder) => resolve(folder));
}

function expandVersions(pattern: string): string[] {
  const [before = "", after] = pattern.split("*");
  if (after === undefined) return [pattern];
  const parent = dirname(`${before}*`);
  const prefix = basename(`${before}*`).slice(0, -1);
  if (!existsSync(parent)) return [];
  return readdirSync(parent)
    .filter((entry) => entry.startsWith(prefix))
    .sort((a, b) => b.localeCompare(a, "en", { numeric: true }))
    .map((entry) => join(parent, entry, after));
}

function canRunFrom(folder: string, files: ServerFiles): boolean {
  if (!files.executables.every((name) => isExecutable(join(folder, name)))) return false;
  if (!files.refusesRoot) return true;
  const server = join(folder, files.executables[0]);
  return spawnSync(server, ["--version"], { ...unprivilegedAccount(), cwd: "/", stdio: "ignore" }).status === 0;
}

export function isExecutable(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return true;
  } catch (error) {
    // Most folders on PATH lack the file, and some are gone, closed to this user, or no folders at all.
    if (["ENOENT", "EACCES", "ENOTDIR", "ELOOP"].includes(Object(error).code)) return false;
    throw error;
  }
}
