import { existsSync } from "node:fs";
import { join } from "node:path";
import { cachePrefix, findProgram } from "../../src/sandbox/find-program.js";
import type { Program } from "../../src/sandbox/programs.js";

export type Tool = "promtool" | "python" | "azurite" | "moto";

const PROMTOOL: Program = {
  name: "promtool",
  executables: ["promtool"],
  variable: "SANDBOX_PROMTOOL_BIN",
  brew: "prometheus",
};

const PYTHON: Program = {
  name: "Python with LangGraph",
  executables: ["python3"],
  variable: "SANDBOX_PYTHON_BIN",
  conda: "python-langgraph",
  brew: "python",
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

/** A tool is never installed unasked: each is large, and only a few tests need it. */
export function findTool(tool: Tool): string | undefined {
  if (tool !== "python") return findProgram({ promtool: PROMTOOL, azurite: AZURITE, moto: MOTO }[tool]);
  if (process.env[PYTHON.variable]) return findProgram(PYTHON);
  // The Python on PATH is unlikely to have LangGraph.
  const cached = join(cachePrefix(PYTHON), "bin", "python3");
  return existsSync(cached) ? cached : undefined;
}

export function requireTool(tool: Tool): string {
  const path = findTool(tool);
  if (!path) throw new Error(`This test needs skipIf(!findTool("${tool}")). ${missingTools()[tool]}`);
  return path;
}

/** Why each absent tool is absent. */
export function missingTools(): Partial<Record<Tool, string>> {
  const create = `micromamba create -y -p ${cachePrefix(PYTHON)} --override-channels -c conda-forge langgraph psycopg`;
  return {
    ...(!findTool("promtool") && { promtool: "promtool is not installed. It is in Debian's package `prometheus`." }),
    ...(!findTool("python") && { python: `${PYTHON.name} is not installed. Run: ${create}` }),
    ...(!findTool("azurite") && { azurite: "Azurite is not installed. Run: .ci/install-stores" }),
    ...(!findTool("moto") && { moto: "moto is not installed. Run: .ci/install-stores" }),
  };
}
