import { existsSync, realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import type { Program } from "../../scripts/installers/programs.js";
import { cachePrefix, findProgram, POSTGRES } from "../../scripts/installers/programs.js";
import { findPython } from "./launch/python.js";

export type Tool = "promtool" | "python" | "azurite" | "moto" | "pgvector" | "pg_repack";

const PROMTOOL: Program = {
  name: "promtool",
  executables: ["promtool"],
  variable: "SANDBOX_PROMTOOL_BIN",
  brew: "prometheus",
};

/** conda-forge's build is for conda-forge's Postgres, which comes with it. */
const PGVECTOR: Program = {
  name: "Postgres with pgvector",
  executables: ["postgres", "initdb"],
  variable: "SANDBOX_PGVECTOR_BIN",
  refusesRoot: true,
  conda: "pgvector",
  brew: "pgvector",
};

const AZURITE: Program = {
  name: "Azurite",
  executables: ["azurite", "azurite-blob"],
  variable: "SANDBOX_AZURITE_BIN",
  brew: "azurite",
};

const MOTO: Program = {
  name: "moto",
  executables: ["moto_server"],
  variable: "SANDBOX_MOTO_BIN",
  conda: "moto",
  brew: "moto",
};

/** Each is large, and only a few tests need it, so none but Python's packages is installed unasked. */
export function findTool(tool: Tool): string | undefined {
  if (tool === "python") return findPython();
  if (tool === "pg_repack") return findRepack();
  if (tool !== "pgvector") return findProgram({ promtool: PROMTOOL, azurite: AZURITE, moto: MOTO }[tool]);
  if (process.env[PGVECTOR.variable]) return findProgram(PGVECTOR);
  // The Postgres on PATH is unlikely to have it.
  const cached = join(cachePrefix(PGVECTOR), "bin", "postgres");
  return existsSync(cached) ? cached : undefined;
}

/** The extension is for one build of Postgres, so only a program beside the tests' server will do. */
function findRepack(): string | undefined {
  const postgres = findProgram(POSTGRES);
  const path = postgres && join(dirname(realpathSync(postgres)), "pg_repack");
  return path && existsSync(path) ? path : undefined;
}

export function requireTool(tool: Tool): string {
  const path = findTool(tool);
  if (!path) throw new Error(`This test needs skipIf(!findTool("${tool}")). ${missingTools()[tool]}`);
  return path;
}

/** Why each absent tool is absent. */
export function missingTools(): Partial<Record<Tool, string>> {
  const create = `micromamba create -y -p ${cachePrefix(PGVECTOR)} --override-channels -c conda-forge pgvector postgresql`;
  return {
    ...(!findTool("promtool") && { promtool: "promtool is not installed. It is in Debian's package `prometheus`." }),
    ...(!findTool("python") && { python: "The tests' Python is not installed. Run: npm run python -- --version" }),
    ...(!findTool("pgvector") && { pgvector: `${PGVECTOR.name} is not installed. Run: ${create}` }),
    ...(!findTool("pg_repack") && {
      pg_repack: "The tests' Postgres has no pg_repack. For Debian's, install postgresql-VERSION-repack.",
    }),
    ...(!findTool("azurite") && { azurite: "Azurite is not installed. Run: .ci/install-stores" }),
    ...(!findTool("moto") && { moto: "moto is not installed. Run: .ci/install-stores" }),
  };
}
