// What must hold before pg_repack may start: the program, the extension, privileges, keys, and room on the disk.

import { execFile } from "node:child_process";
import { stat, statfs } from "node:fs/promises";
import { delimiter, join } from "node:path";
import { promisify } from "node:util";
import { RefusedError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Context } from "../core/context.js";
import { detectConnectionKind } from "../db/connector.js";
import type { Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { formatSize } from "../settings/units.js";
import type { TableEstimate } from "./estimate.js";

const CONNECT_TIMEOUT = 15_000;
const VERSION_TIMEOUT = 30_000;
/** The roles to which managed services, which have no superuser, open pg_repack. */
const ADMINISTRATORS = ["rds_superuser", "cloudsqlsuperuser", "alloydbsuperuser", "azure_pg_admin", "neon_superuser"];
/** No one program fits every server, so the Docker image has none. */
const ELSEWHERE = "Or run this on a machine that has it, such as the server's own: only the database URL is needed.";

interface ServerFacts {
  major: number;
  role: string;
  standby: boolean;
  administrator: boolean;
  /** The extension's version in this database, and in the server's files. */
  installed: string | null;
  available: string | null;
  publication: string | null;
}

/** Returns the pg_repack program that fits the server. Throws one error with all that is amiss, and how to mend each. */
export async function checkServer({ db, settings }: Context): Promise<string> {
  const [server] = await db.query<ServerFacts>(
    `select current_setting('server_version_num')::int / 10000 as major, current_user as role,
        pg_is_in_recovery() as standby,
        exists (select from pg_roles where rolname = current_user and rolsuper
          or rolname = any($1::name[]) and pg_has_role(oid, 'usage')) as administrator,
        (select extversion from pg_extension where extname = 'pg_repack') as installed,
        (select default_version from pg_available_extensions where name = 'pg_repack') as available,
        (select min(pubname::text) from pg_publication where puballtables) as publication`,
    [ADMINISTRATORS],
  );
  if (!server) throw new Error("Postgres returned no row");
  const programs = await findPrograms(server.major);
  const wanted = server.available;
  const program = programs.find(({ version }) => version === wanted);
  const problems = serverProblems(server);
  if (programs.length === 0) {
    problems.push(
      `The program pg_repack is not on this machine's PATH. Install ${wanted ? `version ${wanted}` : "it"}; ${packagesFor(server)}. ${ELSEWHERE}`,
    );
  } else if (wanted && !program) {
    problems.push(
      `The program pg_repack here is version ${programs[0]?.version}, and the server's extension is ${wanted}. Put the program of version ${wanted} on PATH. ${ELSEWHERE}`,
    );
  }
  if ((await detectConnectionKind(settings, CONNECT_TIMEOUT)).pooler === "transaction") {
    problems.push("pg_repack cannot work through a pooler in transaction mode. Give a direct database URL.");
  }
  if (problems.length > 0 || !program) throw cannotStart(problems);
  return program.path;
}

function serverProblems(server: ServerFacts): string[] {
  const { role, standby, administrator, installed, available, publication } = server;
  const problems: string[] = [];
  if (standby) problems.push("This server is a standby. Connect to the primary.");
  if (!available) {
    problems.push(
      `The server lacks the extension pg_repack. Install it there (${packagesFor(server)}), then run: CREATE EXTENSION pg_repack;`,
    );
  } else if (!installed) {
    problems.push("This database lacks the extension pg_repack. As a superuser, run: CREATE EXTENSION pg_repack;");
  } else if (installed !== available) {
    problems.push(
      `This database has version ${installed} of the extension pg_repack, and the server has ${available}. As a superuser, run: DROP EXTENSION pg_repack; CREATE EXTENSION pg_repack;`,
    );
  }
  if (!administrator) {
    problems.push(
      `pg_repack needs a superuser, which the role ${quoted(role)} is not. For this one command, give the database URL of a superuser, or of a managed service's administrator.`,
    );
  }
  if (publication) {
    problems.push(
      `The publication ${quoted(publication)} is FOR ALL TABLES, so it would send pg_repack's copies to its subscribers, and break them. Replace it with one that names its tables.`,
    );
  }
  return problems;
}

function packagesFor({ major }: ServerFacts): string {
  return `the package is postgresql-${major}-repack on Debian and Ubuntu, and pg_repack_${major} on Red Hat`;
}

/** Those on PATH, then where Debian and Red Hat keep the programs of one version of Postgres. */
async function findPrograms(major: number): Promise<{ path: string; version: string }[]> {
  const onPath = (process.env.PATH ?? "").split(delimiter).filter(Boolean);
  const folders = new Set([...onPath, `/usr/lib/postgresql/${major}/bin`, `/usr/pgsql-${major}/bin`]);
  const programs: { path: string; version: string }[] = [];
  for (const path of [...folders].map((folder) => join(folder, "pg_repack"))) {
    const { stdout } = await promisify(execFile)(path, ["--version"], { timeout: VERSION_TIMEOUT }).catch(
      // Most folders have no such file. pg_repack itself may print its version and still exit with 1.
      (error: { stdout?: string }) => ({ stdout: error.stdout ?? "" }),
    );
    const version = /^pg_repack (\S+)/.exec(stdout)?.[1];
    if (version) programs.push({ path, version });
  }
  return programs;
}

/** Throws if pg_repack would pass over one of the tables, or damage it. */
export async function checkTables(sql: Sql, tables: TableEstimate[]): Promise<void> {
  const facts = await sql.query<{
    name: string;
    keyed: boolean;
    owned: boolean;
    logged: boolean;
    invalid: string | null;
  }>(
    `select name, exists (select from repack.primary_keys where indrelid = c.oid) as keyed,
        pg_has_role(relowner, 'usage') as owned, relpersistence = 'p' as logged,
        (select min(indexrelid::regclass::text) from pg_index where indrelid = c.oid and not indisvalid) as invalid
      from unnest($1::oid[], $2::text[]) t(oid, name) join pg_class c using (oid) order by name`,
    [tables.map(({ oid }) => oid), tables.map(({ name }) => name)],
  );
  const problems = facts.flatMap(({ name, keyed, owned, logged, invalid }) => [
    ...(keyed ? [] : [`${name} has no key. Give it a primary key, or a unique index on columns that are NOT NULL.`]),
    ...(owned ? [] : [`This role does not own ${name}. Grant it the role that does.`]),
    ...(logged ? [] : [`${name} is unlogged, which pg_repack cannot rewrite. Use VACUUM FULL at a quiet time.`]),
    // pg_repack would leave it pointing into the old file, while Postgres may still check new rows against it.
    ...(invalid ? [`The index ${invalid} on ${name} is invalid. Drop it, or REINDEX it CONCURRENTLY.`] : []),
  ]);
  if (problems.length > 0) throw cannotStart(problems);
}

function cannotStart(problems: string[]): UsageError {
  const listed = problems.map((problem, at) => (problems.length > 1 ? `(${at + 1}) ${problem}` : problem));
  return new UsageError(`No space can be reclaimed yet. ${listed.join(" ")}`);
}

/** The copy, and as much again for its WAL, for sorting its indexes, and for what the application writes meanwhile. */
export function diskNeededFor({ compactBytes }: TableEstimate): number {
  return 2 * compactBytes;
}

/** `free` is undefined if it is not known. A disk that fills up stops Postgres, so that is a refusal too. */
export function checkDisk(table: TableEstimate, free: number | undefined): void {
  const needed = diskNeededFor(table);
  if (free !== undefined && free >= needed) return;
  const needs = `Rewriting ${table.name} needs ${formatSize(needed)} free on the server's disk`;
  if (free === undefined) {
    throw new UsageError(`${needs}, which cannot be seen from here`, {
      hint: "Look up what is free there, and give it as freeDisk.",
      cliHint: "Look up what is free there, and give it with --free-disk.",
    });
  }
  throw new RefusedError(`${needs}, which has ${formatSize(free)}`, {
    hint: "Archive more threads first, since only the rows that stay are copied, or enlarge the disk.",
  });
}

/** The folder that holds the table's files, if it is on this machine and the role may be told. */
export async function findLocalFolder(sql: Sql, { oid }: TableEstimate): Promise<string | undefined> {
  try {
    const [server] = await sql.query<{ folder: string; changed: Date; modified: Date }>(
      `select folder, change as changed, modification as modified
        from pg_class c join pg_database d on datname = current_database(),
          coalesce(nullif(pg_tablespace_location(coalesce(nullif(reltablespace, 0), dattablespace)), ''),
            current_setting('data_directory')) folder, pg_stat_file(folder)
        where c.oid = $1`,
      [oid],
    );
    if (!server) return undefined;
    // Another machine, or a container, may have a folder of the same name. It will not have the same times.
    const { ctimeMs, mtimeMs } = await stat(server.folder);
    const isSame = (here: number, there: Date): boolean => Math.floor(here / 1000) === there.getTime() / 1000;
    return isSame(ctimeMs, server.changed) && isSame(mtimeMs, server.modified) ? server.folder : undefined;
  } catch (error) {
    const notHere = /^(ENOENT|ENOTDIR|EACCES|EPERM)$/.test((error as NodeJS.ErrnoException).code ?? "");
    if (notHere || sqlState(error) === "42501") return undefined;
    throw error;
  }
}

export async function freeBytesIn(folder: string): Promise<number> {
  const { bavail, bsize } = await statfs(folder);
  return bavail * bsize;
}
