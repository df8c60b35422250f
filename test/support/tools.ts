import { existsSync } from "node:fs";
import { join } from "node:path";
import { cachePrefix, findProgram } from "../../src/sandbox/find-program.js";
import type { Program } from "../../src/sandbox/programs.js";

export type Tool = "promtool" | "python";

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

/** A tool is never installed unasked: each is large, and only a few tests need it. */
export function findTool(tool: Tool): string | undefined {
  if (tool === "promtool" || process.env[PYTHON.variable]) return findProgram(tool === "promtool" ? PROMTOOL : PYTHON);
  // The Python on PATH is unlikely to have LangGraph.
  const cached = join(cachePrefix(PYTHON), "bin", "python3");
  return existsSync(cached) ? cached : undefined;
}

/** Why each absent tool is absent. */
export function missingTools(): Partial<Record<Tool, string>> {
  const create = `micromamba create -y -p ${cachePrefix(PYTHON)} --override-channels -c conda-forge langgraph psycopg`;
  return {
    ...(!findTool("promtool") && { promtool: "promtool is not installed. It is in Debian's package `prometheus`." }),
    ...(!findTool("python") && { python: `${PYTHON.name} is not installed. Run: ${create}` }),
  };
}
