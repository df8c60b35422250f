// Bundles the console into dist/web: index.html, and assets whose names carry a hash of their content.
import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const OUT = "dist/web";
const ENTRIES = ["web/main.tsx", "web/styles/main.css", "web/icon.svg"];

// The console shares replay's wording with the command line. Those files also use Node, in parts that it leaves out.
const withoutNode = {
  name: "without-node",
  setup: (bundler) => bundler.onResolve({ filter: /^node:/ }, () => ({ external: true, sideEffects: false })),
};

export async function buildWeb() {
  const { metafile, outputFiles } = await build({
    entryPoints: ENTRIES,
    outdir: `${OUT}/assets`,
    entryNames: "[name]-[hash]",
    bundle: true,
    splitting: true,
    minify: true,
    format: "esm",
    target: "es2023",
    loader: { ".svg": "copy" },
    plugins: [withoutNode],
    metafile: true,
    write: false,
  });

  let page = readFileSync("web/index.html", "utf8");
  for (const [path, { entryPoint, inputs, imports }] of Object.entries(metafile.outputs)) {
    const outside = imports.find(({ external }) => external);
    if (outside) throw new Error(`The console cannot use ${outside.path}, which ${path} imports.`);
    const entry = path.endsWith(".svg") ? Object.keys(inputs)[0] : entryPoint;
    page = page.replace(`"${entry}"`, `"/assets/${basename(path)}"`);
  }

  // A server that is running from this folder never finds a page without its assets.
  mkdirSync(`${OUT}/assets`, { recursive: true });
  for (const { path, contents } of outputFiles) replace(path, contents);
  replace(`${OUT}/index.html`, page);
  const current = outputFiles.map(({ path }) => basename(path));
  for (const name of readdirSync(`${OUT}/assets`)) {
    if (!current.includes(name)) rmSync(`${OUT}/assets/${name}`, { force: true });
  }
}

function replace(path, contents) {
  const draft = `${OUT}/.${process.pid}`;
  writeFileSync(draft, contents);
  renameSync(draft, path);
}
