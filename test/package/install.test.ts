import { execFile } from "node:child_process";
import { cpSync, existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, relative } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { freePort } from "../../src/cli/demo/throwaway-server.js";
import { cleanUp, onCleanup } from "../support/cleanup.js";
import { type CliEnvironment, runCli, startCli } from "../support/cli.js";
import { databaseWith } from "../support/conversations.js";
import { isolateEnvironment } from "../support/environment.js";
import { startPostgres } from "../support/launch/postgres.js";
import { ensurePython } from "../support/launch/python.js";
import { dumpRows } from "../support/postgres.js";
import { useServers } from "../support/servers.js";
import { folderTarget } from "../support/stores.js";

const CHECKOUT = fileURLToPath(new URL("../..", import.meta.url));
const ALL = ["--older-than", "0s", "--include", "all"];
const QUICKLY = ["--prefer-offline", "--no-audit", "--no-fund"];

let packed: string;
let fromGit: string;
let gitUrl: string;

beforeAll(async () => {
  const postgres = await startPostgres();
  onCleanup(() => postgres.destroy());
  const servers = { postgres, missing: {} };
  useServers(servers);
  isolateEnvironment(process.env, servers);
  // A user's shell has neither the settings nor the PATH that `npm run` gives this test.
  for (const name of ["npm_config_local_prefix", "npm_command", "NODE_PATH"]) delete process.env[name];
  process.env.PATH = process.env.PATH?.replace(/[^:]*node_modules\/\.bin:/g, "");

  gitUrl = await repository();
  [packed, fromGit] = await Promise.all([pack().then(installed), installed(gitUrl)]);
});
afterAll(() => cleanUp());

test("it ships what runs, and no tests, fixtures or benchmarks", () => {
  const files = filesOf(packed);
  const expected =
    /^(dist\/(src|workers|web)\/|config\/|docs\/|python\/(pyproject\.toml|coldthread\/(\w+\.py|py\.typed))$|(package\.json|LICENSE|(README|CHANGELOG)\.md)$)/;
  expect(files.filter((file) => !expected.test(file))).toEqual([]);
  expect(files.filter((file) => /(^|\/)(tests?|fixtures|bench|chaos)\/|\.test\./.test(file))).toEqual([]);
  expect(files).toEqual(
    expect.arrayContaining(["dist/web/index.html", "config/coldthread.service", "python/coldthread/py.typed"]),
  );
});

test.each(["the npm package", "a git URL"])("pip installs the Python package from %s", async (source) => {
  const [python, target] = [await ensurePython(), emptyFolder()];
  const from = source === "a git URL" ? `${gitUrl}#subdirectory=python` : "./node_modules/coldthread/python";
  await sh(packed, python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, from);
  const program = `import importlib.metadata, os
from coldthread import RehydratingSaver
print(importlib.metadata.version("coldthread"), os.path.exists("coldthread/py.typed"), os.path.exists("tests"))`;
  const { version } = JSON.parse(readFileSync(join(CHECKOUT, "package.json"), "utf8"));
  expect(await sh(target, python, "-c", program)).toBe(`${version} True False\n`);
});

test("an install from git is the same, byte for byte, and runs", async () => {
  expect(filesOf(fromGit)).toEqual(filesOf(packed));
  const read = (project: string, file: string) => readFileSync(join(project, "node_modules/coldthread", file));
  expect(filesOf(packed).filter((file) => !read(packed, file).equals(read(fromGit, file)))).toEqual([]);
  expect(await sh(fromGit, "node_modules/.bin/coldthread", "--version")).toMatch(/^\d+\.\d+\.\d+/);
});

test("nothing is compiled at install", () => {
  const { packages } = JSON.parse(readFileSync(join(packed, "package-lock.json"), "utf8"));
  // BullMQ's optional speed-up. Its script looks for the binary that came from the registry.
  const optional = "node_modules/msgpackr-extract";
  expect(Object.keys(packages).filter((path) => packages[path].hasInstallScript && path !== optional)).toEqual([]);
  expect(existsSync(join(packed, optional, "build"))).toBe(false);
});

describe("without LangGraph", () => {
  test("the command archives and restores", async () => {
    const { db, env } = await deployment();
    const before = await dumpRows(db);
    expect((await coldthread(["archive", ...ALL, "--json"], env)).json()).toMatchObject({ archived: 2, failed: 0 });
    expect(await db.admin("select from checkpoints")).toEqual([]);
    expect((await coldthread(["restore", "--all", "--json"], env)).json()).toMatchObject({ restored: 2 });
    expect(await dumpRows(db)).toEqual(before);
  });

  test("`serve` gives the console, its assets and the API", async () => {
    const { env } = await deployment();
    const port = await freePort();
    const token = "a-token-that-is-long-enough-to-be-accepted";
    const serve = startCli(["serve", "--port", `${port}`], { ...env, COLDTHREAD_API_TOKEN: token }, commandIn(packed));
    await serve.waitForOutput(`127.0.0.1:${port}`, 120_000);
    const get = (path: string) =>
      fetch(`http://127.0.0.1:${port}${path}`, { headers: { authorization: `Bearer ${token}` } });

    const assets = (await (await get("/")).text()).match(/\/assets\/[^"]+/g) ?? [];
    expect(assets.filter((path) => path.endsWith(".js"))).not.toEqual([]);
    for (const path of assets) {
      expect(await (await get(path)).text()).toBe(readFileSync(join(CHECKOUT, "dist/web", path), "utf8"));
    }
    expect(await (await get("/api/v1/threads/a/replay")).text()).toContain("hello from a");
    await serve.stop();
  });

  test("`coldthread` imports, and its types pass a strict check of every declaration", async () => {
    expect(existsSync(join(packed, "node_modules/@langchain"))).toBe(false);
    const result = await compileAndRun("operations", (await deployment()).env, "false");
    expect(result).toEqual({ archived: 1, said: "hello from b", restored: 1, missing: true });
  });
});

describe("with what the demo says to install", () => {
  beforeAll(async () => {
    const { code, stderr } = await coldthread(["demo"]);
    expect(code).toBe(2);
    const packages = /npm install (.+)/.exec(stderr)?.[1]?.split(" ") ?? [];
    expect(packages).toContain("@langchain/langgraph");
    await sh(packed, "npm", "install", ...QUICKLY, ...packages);
  });

  test("the demo runs", async () => {
    const demo = await coldthread(["demo", "--json"]);
    expect(demo).toMatchObject({ code: 0, stderr: "" });
    expect(demo.lines().at(-1)).toMatchObject({ scene: "replayed" });
  });

  test("`coldthread/langgraph` imports with its types, and brings a thread back", async () => {
    const { env } = await deployment();
    expect((await coldthread(["archive", ...ALL, "--json"], env)).json()).toMatchObject({ archived: 2 });
    // LangGraph's own declarations are not ours to check.
    const said = await compileAndRun("saver", env, "true");
    expect(said).toEqual(["hello from a", expect.any(String), "back again"]);
  });
});

async function sh(cwd: string, program: string, ...args: string[]) {
  const { stdout } = await promisify(execFile)(program, args, { cwd }).catch((error) => {
    throw new Error(`${error.message}\n${error.stdout}`);
  });
  return stdout;
}

function emptyFolder() {
  const folder = mkdtempSync(join(tmpdir(), "coldthread-package-"));
  onCleanup(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

async function pack() {
  const folder = emptyFolder();
  const [{ filename }] = JSON.parse(await sh(CHECKOUT, "npm", "pack", "--json", "--pack-destination", folder));
  return join(folder, filename);
}

/** The working tree as a commit, so that changes not yet committed are tested too. */
async function repository() {
  const folder = emptyFolder();
  const git = (...args: string[]) => sh(folder, "git", "-c", "user.name=test", "-c", "user.email=", ...args);
  await git("init", "--quiet");
  await git("--work-tree", CHECKOUT, "add", "--all");
  await git("commit", "--quiet", "--no-verify", "--no-gpg-sign", "--message", "Snapshot");
  return `git+${pathToFileURL(folder)}`;
}

/** A new project with nothing but the package in it. */
async function installed(source: string) {
  const project = emptyFolder();
  writeFileSync(join(project, "package.json"), "{}");
  await sh(project, "npm", "install", ...QUICKLY, source);
  return project;
}

function filesOf(project: string) {
  const root = join(project, "node_modules/coldthread");
  return readdirSync(root, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => relative(root, join(entry.parentPath, entry.name)))
    .filter((file) => !file.startsWith("node_modules/"))
    .sort();
}

function commandIn(project: string) {
  return { cwd: project, main: join(project, "node_modules/.bin/coldthread") };
}

function coldthread(args: string[], env: CliEnvironment = {}) {
  return runCli(args, env, commandIn(packed));
}

async function deployment() {
  const { db } = await databaseWith("a", "b");
  const env = { COLDTHREAD_DATABASE_URL: db.url, COLDTHREAD_STORE: folderTarget().url, APPLICATION_URL: db.ownerUrl };
  return { db, env };
}

async function compileAndRun(name: string, env: CliEnvironment, skipLibCheck: "true" | "false") {
  cpSync(new URL(`consumer/${name}.mts`, import.meta.url), join(packed, `${name}.mts`));
  const tsc = join(CHECKOUT, "node_modules/typescript/bin/tsc");
  const options = ["--strict", "--module", "nodenext", "--target", "es2022", "--skipLibCheck", skipLibCheck];
  await sh(packed, process.execPath, tsc, ...options, `${name}.mts`);
  const result = await runCli([], env, { cwd: packed, main: `${name}.mjs` });
  expect(result).toMatchObject({ code: 0, stderr: "" });
  return result.json();
}
