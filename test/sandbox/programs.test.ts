import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import type { Program } from "../../scripts/installers/programs.js";
import { ensureProgram, findProgram } from "../../scripts/installers/programs.js";
import { POSTGRES_FILES, startDemoPostgres } from "../../src/cli/demo/postgres.js";
import { isolateEnvironment } from "../support/environment.js";
import { temporaryFolder } from "../support/stores.js";

const program: Program = {
  name: "Example",
  executables: ["example-server", "example-init"],
  variable: "SANDBOX_EXAMPLE_BIN",
  conda: "example",
  brew: "example",
};

function folderWith(folder: string, executables: string[]) {
  mkdirSync(folder, { recursive: true });
  for (const name of executables) writeFileSync(join(folder, name), "#!/bin/sh\n", { mode: 0o755 });
  return folder;
}

afterEach(() => vi.unstubAllEnvs());

test("the newest complete version is chosen", () => {
  const root = temporaryFolder();
  folderWith(`${root}/v9.6/bin`, program.executables);
  folderWith(`${root}/v15/bin`, program.executables);
  folderWith(`${root}/v17/bin`, ["example-server"]);
  expect(findProgram({ ...program, folders: [`${root}/v*/bin`] })).toBe(`${root}/v15/bin/example-server`);
});

test("the variable beats PATH, and a wrong one is an error", () => {
  vi.stubEnv("PATH", folderWith(temporaryFolder(), program.executables));
  const chosen = folderWith(temporaryFolder(), program.executables);
  vi.stubEnv(program.variable, chosen);
  expect(findProgram(program)).toBe(`${chosen}/example-server`);
  vi.stubEnv(program.variable, temporaryFolder());
  expect(() => findProgram(program)).toThrow(program.variable);
});

test("with no way to install, the error gives the line to run", async () => {
  vi.stubEnv("PATH", temporaryFolder());
  await expect(ensureProgram(program)).rejects.toMatchObject({
    message: "Example is not installed.",
    hint: expect.stringMatching(/^Run: (micromamba create|brew install) .*example$/),
  });
});

/** Puts on PATH a micromamba that installs `program`, and an apt-get. Both leave a mark when they are run. */
function fakePackageManagers() {
  const folder = temporaryFolder();
  const install = program.executables.map((name) => `/bin/cp "$0" "$4/bin/${name}"`).join("\n");
  writeFileSync(join(folder, "micromamba"), `#!/bin/sh\n: >${folder}/ran\n/bin/mkdir -p "$4/bin"\n${install}`, {
    mode: 0o755,
  });
  writeFileSync(join(folder, "apt-get"), `#!/bin/sh\n: >${folder}/ran\nexit 1`, { mode: 0o755 });
  vi.stubEnv("PATH", folder);
  vi.stubEnv("XDG_CACHE_HOME", folder);
  return { folder, ran: () => existsSync(join(folder, "ran")) };
}

test("a clone installs a missing program into the cache", async () => {
  const { folder, ran } = fakePackageManagers();
  expect(await ensureProgram(program)).toBe(`${folder}/coldthread/example/bin/example-server`);
  expect(ran()).toBe(true);
});

test("the shipped demo installs nothing, and says how to get Postgres", async () => {
  const { ran } = fakePackageManagers();
  vi.stubEnv(POSTGRES_FILES.variable, undefined);
  vi.spyOn(POSTGRES_FILES, "executables", "get").mockReturnValue(program.executables);
  await expect(startDemoPostgres()).rejects.toMatchObject({
    exitCode: 2,
    hint: expect.stringMatching(/install postgresql.*SANDBOX_POSTGRES_BIN/),
  });
  expect(ran()).toBe(false);
});

test("the user's own services are kept from the tests", () => {
  const theirs = ["AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "COLDTHREAD_STORE", "DATABASE_URL", "PGHOST"];
  const env = Object.fromEntries([...theirs, "HOME"].map((name) => [name, "theirs"]));
  isolateEnvironment(env, { postgres: { url: "", port: 0 }, missing: {} });
  expect(Object.keys(env).filter((name) => env[name] === "theirs")).toEqual(["HOME"]);
});
