import { readdir, readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { basename, dirname, extname, join, relative, sep } from "node:path";

export interface ConsoleFile {
  body: Buffer;
  /** Part of the sign-in page. */
  public: boolean;
  headers: Record<string, string>;
}

const TYPES: Record<string, string> = {
  ".html": "text/html; charset=utf-8",
  ".js": "text/javascript; charset=utf-8",
  ".css": "text/css; charset=utf-8",
  ".svg": "image/svg+xml",
  ".png": "image/png",
  ".ico": "image/x-icon",
  ".woff2": "font/woff2",
  ".txt": "text/plain; charset=utf-8",
};
const HASHED = /[-.][A-Z0-9]{8}\.\w+$/;
/** The bundle of web/console.tsx. */
const BEHIND_SIGN_IN = /^console-/;

const NOT_BUILT: ConsoleFile = {
  body: Buffer.from("The console has not been built. Run `npm run build`, then start `serve` again.\n"),
  public: true,
  headers: { "Content-Type": "text/plain; charset=utf-8" },
};

/** By URL path. They are read once, so that no request ever names a file on disk. They hold no data. */
export async function readConsoleFiles(folder = builtConsole()): Promise<Map<string, ConsoleFile>> {
  const files = new Map<string, ConsoleFile>();
  for (const name of await readdir(folder, { recursive: true }).catch(() => [])) {
    const type = TYPES[extname(name)];
    if (!type) continue;
    const path = join(folder, name);
    const caching = HASHED.test(name) ? "private, max-age=31536000, immutable" : "no-cache";
    files.set(`/${relative(folder, path).replaceAll(sep, "/")}`, {
      body: await readFile(path),
      public: !BEHIND_SIGN_IN.test(basename(name)),
      headers: { "Content-Type": type, "Cache-Control": caching },
    });
  }
  return files.set("/", files.get("/index.html") ?? NOT_BUILT);
}

function builtConsole(): string {
  return join(dirname(createRequire(import.meta.url).resolve("coldthread/package.json")), "dist", "web");
}
