import { createRequire } from "node:module";

/** Loaded at its first use: it is seventy files, and many runs have no settings file. */
export function yamlLibrary(): typeof import("yaml") {
  return createRequire(import.meta.url)("yaml");
}
