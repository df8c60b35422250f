import { realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { ensureProgram, POSTGRES } from "../../scripts/installers/programs.js";

/** The path of a program that came with the server, which may itself be on PATH only as a link. */
export async function postgresTool(
  name: "psql" | "pg_dump" | "pg_basebackup" | "pg_upgrade" | "initdb",
): Promise<string> {
  return join(dirname(realpathSync(await ensureProgram(POSTGRES))), name);
}
