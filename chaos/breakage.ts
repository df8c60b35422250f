import { cpSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";

const ROOT = fileURLToPath(new URL("..", import.meta.url));

export type Library = typeof import("../src/index.js");
export type Product = Library & typeof import("../src/langgraph/index.js");

type Edit = readonly [builtFile: string, text: string | RegExp, replacement: string];

/** Ways to break the product on purpose, to see the check fail. Each problem begins with the name of its check. */
export const BREAKAGES = {
  "read-back": [["archive/archive-batch.js", "if (!reused)\n", "if (false)\n"]],
  fingerprint: [
    ["checkpoints/delete.js", "sameFingerprint(found.get(id), expected.get(id))", "true"],
    ["checkpoints/delete.js", "locked === totalOf(fingerprint.rows)", "true"],
  ],
  "old-keys": [["format/age-keys.js", "await readIdentityFile(ageOldIdentityFile)", "[]"]],
  "hold-stops-erasure": [["compliance/erase-checks.js", "const held = cases.length > 0", "const held = false"]],
  "hold-stops-expiry": [["compliance/expire.js", "held: holds.length > 0 || unlabelled", "held: false"]],
  "erase-objects": [["compliance/erase-objects.js", /await destroyGenerations\(.*\),/g, ""]],
  "erase-again": [["rebuild/rebuild.js", "    eraseAgain,\n", ""]],
  forgotten: [["archive/commit.js", 'forget: "forgotten"', 'forget: "archived"']],
  wrapper: [["langgraph/checked-calls.js", /if \((answer\.)?next === "archived" \|\| /g, "if ($1next === null || "]],
  "remove-auto": [["policy/decide.js", 'remove === "whole" || forgotten', "true"]],
  owner: [["policy/labels.js", "return owner === value && others.length === 0 &&", "return"]],
  journal: [["compliance/hold.js", "await appendJournal(tx, { ...author, case: request.case }, some);", "{}"]],
  clone: [["core/ownership.js", "if (server.recognised)\n", "if (true)\n"]],
  behind: [["core/ownership.js", /if \((unknownClaims|catalogBehind|storeBehind)\)/g, "if (false)"]],
  "missing-archives": [["rebuild/adopt-archives.js", "yield* archivesMissingFromRange(", "void ("]],
} as const;

export type Breakage = keyof typeof BREAKAGES;

/** Copies the build into the folder, so that neither a breakage nor a later build reaches the other. */
export function copyBuild(folder: string, breakages: Breakage[] = []): void {
  for (const name of ["dist", "package.json"]) cpSync(join(ROOT, name), join(folder, name), { recursive: true });
  symlinkSync(join(ROOT, "node_modules"), join(folder, "node_modules"));
  for (const [file, text, replacement] of breakages.flatMap((name): readonly Edit[] => BREAKAGES[name])) {
    const path = join(folder, "dist/src", file);
    const code = readFileSync(path, "utf8");
    const broken = code.replaceAll(text, replacement);
    if (broken === code) throw new Error(`${file} no longer has ${text}: update chaos/breakage.ts`);
    writeFileSync(path, broken);
  }
}

/** The library and the wrapper, from such a copy. */
export async function loadProduct(folder: string): Promise<Product> {
  const load = (file: string): Promise<object> => import(pathToFileURL(join(folder, "dist/src", file)).href);
  return { ...(await load("index.js")), ...(await load("langgraph/index.js")) } as Product;
}
