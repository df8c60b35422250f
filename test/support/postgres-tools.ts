import { execFileSync } from "node:child_process";
import { realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { ensureProgram, POSTGRES } from "../../scripts/installers/programs.js";

/** The path of a program that came with the server, which may itself be on PATH only as a link. */
export async function postgresTool(
  name: "psql" | "pg_dump" | "pg_basebackup" | "pg_upgrade" | "initdb",
): Promise<string> {
  return join(dirname(realpathSync(await ensureProgram(POSTGRES))), name);
}

/** Runs a script as an administrator would, and throws at its first error. */
export async function psql(url: string, input: string) {
  execFileSync(await postgresTool("psql"), ["-X", "-q", "-v", "ON_ERROR_STOP=1", url], { input, stdio: "pipe" });
}
