import { fileURLToPath } from "node:url";
import { build } from "esbuild";
import { expect, test } from "vitest";

const MAIN = "src/cli/main.ts";
/** The command line itself, and the parsers and wording that it needs before a command runs. */
const LIGHT = /^(node:|commander$|src\/(cli|base|settings)\/)/;

test("no command loads its work before it runs", async () => {
  const { metafile } = await build({
    absWorkingDir: fileURLToPath(new URL("../..", import.meta.url)),
    entryPoints: [MAIN],
    ...{ bundle: true, write: false, metafile: true, packages: "external", platform: "node", format: "esm" },
  });
  const loaded = new Set([MAIN]);
  const heavy: string[] = [];
  for (const file of loaded) {
    for (const { path, kind } of metafile.inputs[file]?.imports ?? []) {
      if (kind !== "import-statement") continue;
      if (LIGHT.test(path)) loaded.add(path);
      else heavy.push(`${file} imports ${path}`);
    }
  }
  expect(loaded).toContain("src/cli/commands/archive.ts");
  expect(heavy).toEqual([]);
});
