import { cpSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const ROOT = fileURLToPath(new URL("..", import.meta.url));

/** Ways to break the product on purpose, to see the check fail: a built file, its text, and what replaces that. */
export const BREAKAGES = {
  "read-back": [["operations/batch/upload.js", "await readPinned(context, archive);", ""]],
  fingerprint: [
    ["checkpoints/delete.js", "sameFingerprint(found.get(id), expected.get(id))", "true"],
    ["checkpoints/delete.js", "locked === totalOf(fingerprint.rows)", "true"],
  ],
} as const;

export type Breakage = keyof typeof BREAKAGES;

/** Copies the build, so that neither a breakage nor a later build reaches the other. Returns the command's script. */
export function productMain(scratch: string, breakage: Breakage | undefined): string {
  for (const name of ["dist", "package.json"]) cpSync(join(ROOT, name), join(scratch, name), { recursive: true });
  symlinkSync(join(ROOT, "node_modules"), join(scratch, "node_modules"));
  for (const [file, text, replacement] of breakage ? BREAKAGES[breakage] : []) {
    const path = join(scratch, "dist/src", file);
    const code = readFileSync(path, "utf8");
    if (!code.includes(text)) throw new Error(`${file} no longer has ${text}: update chaos/breakage.ts`);
    writeFileSync(path, code.replace(text, replacement));
  }
  return join(scratch, "dist/src/cli/main.js");
}
