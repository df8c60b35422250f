import { readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { type LoadInput, loadSettings } from "../../src/settings/load.js";
import { DAY } from "../../src/settings/units.js";
import { folderWith, refusal, savedAs, savedUnreadably } from "./support.js";

const load = (yaml: string | Buffer, input: LoadInput = {}) =>
  loadSettings({ env: {}, cwd: folderWith({ "coldthread.yaml": yaml }), ...input });

describe("sources", () => {
  it("has defaults, the same with no file, an empty one, or bare sections", () => {
    const defaults = loadSettings({ env: {}, cwd: folderWith({}) });
    expect(defaults).toEqual({
      schema: "public",
      schemaIsNamed: false,
      concurrencyIsNamed: false,
      labels: {},
      erasure: { store: [], tables: [] },
      schemas: ["public"],
      policy: {
        finished: 14 * DAY,
        failed: 90 * DAY,
        stopped: 90 * DAY,
        unknown: 90 * DAY,
        waiting: "never",
        remove: "auto",
        trim: "never",
        restAfterRestore: 7 * DAY,
        rules: [],
      },
      retention: {
        keep: 365 * DAY,
        thenDelete: false,
        grace: 30 * DAY,
        archiveHeld: false,
        onForget: "archive",
        objectLock: "off",
      },
      index: ["user_id"],
      allowTriggers: [],
      server: { sessionLifetime: DAY / 2 },
      limits: {
        concurrency: 4,
        batchThreads: 200,
        batchBytes: 32e6,
        lockTimeout: 2000,
        statementTimeout: 300_000,
        maxReplicaLag: 30_000,
        maxLiveRead: 250,
      },
      s3: { requestTimeout: 30_000, attempts: 6, thawDays: 7 },
      afterSweep: { vacuum: false },
      scrub: { every: 30 * DAY },
      prices: { postgres: 0.115, store: 0.023, currency: "USD" },
    });
    for (const yaml of ["", "---\n# nothing\n", "policy:\n  # finished: 1d\n"]) expect(load(yaml)).toEqual(defaults);
    expect(load("schedule: {}").schedule).toEqual({ cron: "30 2 * * *", timezone: "UTC", pace: "gentle" });
  });

  it("ranks flags, overrides, variables, the file and DATABASE_URL", () => {
    const file = "databaseUrl: postgres://file";
    const fallback = { DATABASE_URL: "postgres://fallback", COLDTHREAD_DATABASE_URL: "" };
    const env = { ...fallback, COLDTHREAD_DATABASE_URL: "postgres://variable\r" };
    const overrides = { databaseUrl: "postgres://override" };
    const found = [
      load("", { env: fallback }),
      load(file, { env: fallback }),
      load(file, { env }),
      load(file, { env, overrides, flags: { databaseUrl: undefined } }),
      load(file, { env, overrides, flags: { databaseUrl: "postgres://flag" } }),
    ].map(({ databaseUrl }) => databaseUrl?.replace("postgres://", ""));
    expect(found).toEqual(["fallback", "file", "variable", "override", "flag"]);
  });

  it("merges overrides key by key", () => {
    const overrides = { policy: { failed: "2d" }, index: ["b"], limits: { concurrency: 1 } };
    expect(load("policy: { finished: 1d }\nindex: [a]", { overrides })).toMatchObject({
      policy: { finished: DAY, failed: 2 * DAY },
      index: ["b"],
      limits: { concurrency: 1 },
    });
  });

  it("narrows the file's schemas to one that is named from outside", () => {
    expect(load("schema: b\nschemas: [a, b, a]")).toMatchObject({ schema: "b", schemas: ["a", "b"] });
    expect(load("schemas: [a]")).toMatchObject({ schema: "a", schemas: ["a"] });
    expect(load("schemas: [a, b]", { env: { COLDTHREAD_SCHEMA: ' My "x" ' } }).schemas).toEqual([' My "x" ']);
    expect(load("schemas: [a, b]", { flags: { schema: "c" } }).schemas).toEqual(["c"]);
  });

  it("finds the file, and never falls back to defaults when it cannot", async () => {
    const cwd = folderWith({ "coldthread.yml": "schema: yml", a: "schema: a", b: "schema: b" });
    const env = { COLDTHREAD_CONFIG: "a" };
    expect(loadSettings({ cwd, env: {} }).schema).toBe("yml");
    expect(loadSettings({ cwd, env }).schema).toBe("a");
    expect(loadSettings({ cwd, env, configFile: "b" }).schema).toBe("b");
    expect(await refusal(() => loadSettings({ cwd, env, configFile: "c" }))).toContain("c: there is no such file");
    expect(await refusal(() => loadSettings({ cwd, env, configFile: "." }))).toContain("it is a folder");
    symlinkSync("gone", join(cwd, "coldthread.yaml"));
    expect(await refusal(() => loadSettings({ cwd, env: {} }))).toContain("Both coldthread.yaml and coldthread.yml");
  });

  it("reads the key from the environment, and an identity file from beside the settings", () => {
    const folder = folderWith({ s: "ageIdentityFile: id.txt" });
    const settings = load("", { configFile: join(folder, "s"), env: { COLDTHREAD_LANGGRAPH_AES_KEY: "k" } });
    expect(settings).toMatchObject({ ageIdentityFile: join(folder, "id.txt"), langgraphAesKey: "k" });
  });
});

describe("as people write it", () => {
  const yaml = `# “pasted”\u00a0comment
policy:
  finished: 21 Days
  waiting: Never
  rules:
    - &base
      name: Zoë’s 👩‍💻
      match: { prefix: 007, metadata: { tenant: 12345678901234567890, v: 1.10, paid: true, note: "a\u00a0b" } }
      failed: 30D
      keep: 7y
    - { <<: *base, name: other, match: { schema: eu } }
retention: { objectLock: off, thenDelete: no }
limits: { lockTimeout: 1m, bytesPerSecond: 20MB/s, batchThreads: "50" }
`;
  it.each(savedAs)("with %s", (_name, save) => {
    const { policy, retention, limits } = load(save(yaml));
    const terms = { ages: { failed: 30 * DAY }, keep: 2555 * DAY };
    const metadata = { tenant: "12345678901234567890", v: "1.10", paid: "true", note: "a\u00a0b" };
    expect(policy).toMatchObject({ finished: 21 * DAY, waiting: "never" });
    expect(policy.rules).toEqual([
      { name: "Zoë’s 👩‍💻", match: { prefix: "007", metadata }, ...terms },
      { name: "other", match: { schema: "eu" }, ...terms },
    ]);
    expect(retention).toMatchObject({ objectLock: "off", thenDelete: false });
    expect(limits).toMatchObject({ lockTimeout: 60_000, bytesPerSecond: 20e6, batchThreads: 50 });
  });

  it.each(savedUnreadably)("or says how to save a file that is in %s", async (_name, save) => {
    expect(await refusal(() => load(save("schema: zoë\n")))).toMatch(/:1: the file is not text in UTF-8.*Save it as/);
  });

  it("with thousands of rules that share an anchor, which may be set anew", () => {
    const rules = Array.from({ length: 3000 }, (_, n) => `    - { <<: *terms, match: { prefix: p${n} } }`);
    const first = "    - &first { <<: &terms { keep: 1d }, match: { prefix: a } }";
    const second = "    - { <<: &terms { keep: 2d }, match: { prefix: b } }";
    const { policy } = load(["policy:", "  rules:", first, second, "    - *first", ...rules].join("\n"));
    expect(policy.rules.map(({ keep = 0 }) => keep / DAY)).toEqual([1, 2, 1, ...rules.map(() => 2)]);
  });
});

describe("mistakes", () => {
  it.each([
    ["policy:\n  finsihed: 1d", ":2: policy.finsihed: is not a setting. Did you mean finished?"],
    ["database_url: x", "Did you mean databaseUrl?"],
    ["policy:\nfinished: 1d", ":2: finished: is not a setting. It belongs under policy:"],
    ["policy:\n  rules:\n    - mach: { prefix: a }", ":3: policy.rules[0].mach: is not a setting. Did you mean match?"],
    ["langgraphAesKey: k", "set COLDTHREAD_LANGGRAPH_AES_KEY"],
    ["policy:\n  finished: 14", ':2: policy.finished: "14" has no unit'],
    ["policy:\n  finished: 6M", "183d for 6 months"],
    ["policy:\n  finished: 6m", "minutes or months"],
    [
      "retention:\n  keep: 12m",
      ':2: retention.keep: "12m" could mean minutes or months. Write 12min for minutes, or 365d',
    ],
    ["policy:\n  waiting:", ":2: policy.waiting: has no value"],
    ["policy:\n  waiting: false", "or never"],
    ["policy:\n  waiting: never\n  waiting: 1d", ":3: policy.waiting is set twice"],
    ["policy:\n  rules:\n    - match: {}", ":3: policy.rules[0].match: is empty"],
    ["policy:\n  rules:\n    - match: { metadata: {} }", "would match every thread"],
    ['policy:\n  rules:\n    - match: { prefix: "" }', "match.prefix: is empty"],
    ["policy:\n  rules:\n    - match: { schema: a, metadata: { __proto__: a } }", "cannot be a key"],
    ["policy:\n  rules:\n    - finished: 1d", ":3: policy.rules[0].match: is missing"],
    ["policy:\n  table: { name: t, states: { a: finished } }", "without a status column"],
    ["policy:\n  table: { name: t, status: s, states: { a: finishd } }", "Did you mean finished?"],
    ["schedule:\n  cron: 30 2", ":2: schedule.cron"],
    ["schedule:\n  cron: 61 2 * * *", "not a cron expression"],
    ["schedule:\n  cron: 0 0 31 2 *", "not a cron expression"],
    ["schedule:\n  cron: */5 * * * *", "quotes"],
    ["schedule:\n  timezone: Asia/Kolkatta", ":2: schedule.timezone"],
    ["schedule:\n  timezone: BST", "not an abbreviation"],
    ["limits: { batchThreads: 1001 }", "from 1 to 1000"],
    ["limits: { lockTimeout: 0s }", "out of range"],
    ["limits: { batchBytes: 16 }", "has no unit"],
    ["s3: { storageClass: GLACIER }", "cannot be read back"],
    ["s3: { kmsKeyId: k }", "without KMS"],
    ["schemas: []", "schemas: is empty"],
    [`schema: ${"é".repeat(32)}`, "63 bytes"],
    ["store: /var/archive", "file:///folder"],
    ["policy:\n\tfinished: 1d", ":2: a tab"],
    ["policy:\n\u00a0\u00a0finished: 1d", ":2: the line has a non-breaking space"],
    ["policy:\n  rules:\n    - match: { prefix: “a” }", ":3: the line has a curly quote"],
    ["```yaml\nschema: a\n```", ":1: the line is a Markdown code fence"],
    ["schema: a\n---\nschema: b", ":2: a second YAML document"],
    ["schema=a", "does not hold keys and values"],
    ["index: !!omap [a: b]", "starts with !"],
    ["retention: { objectLock: { toString: a } }", "must be one of"],
    ["index: &a [*a]", "is no alias"],
    ["policy:\n  <<: a", ":2: << must name a section"],
    ["? [a]\n: b", "a key is not plain text"],
  ])("%j", async (yaml, expected) => {
    const message = await refusal(() => load(yaml));
    expect(message).toMatch(/^coldthread\.yaml:\d+: /);
    expect(message).toContain(expected);
  });

  it("refuses what is too large, too deep, or explodes", async () => {
    const levels = Array.from({ length: 30 }, (_, n) => `k${n + 1}: &k${n + 1} [*k${n}, *k${n}, *k${n}]`);
    expect(await refusal(() => load(`k0: &k0 x\n${levels.join("\n")}`))).toContain("over 200000 values");
    expect(await refusal(() => load("#".repeat(1_000_001)))).toContain("limit of 1 MB");
    const indented = Array.from({ length: 30 }, (_, n) => `${" ".repeat(n)}a:`).join("\n");
    for (const deep of ["[".repeat(30), "[".repeat(900_000), "- ".repeat(400_000), indented]) {
      expect(await refusal(() => load(deep))).toContain("nesting");
    }
  });

  it("refuses a misspelt variable, but not those of other programs", async () => {
    for (const [name, meant] of [
      ["COLDTHREAD_AGE_IDENTIY_FILE", "COLDTHREAD_AGE_IDENTITY_FILE"],
      ["COLDTHREAD_SCHEMAS", "COLDTHREAD_SCHEMA"],
      ["cold_thread_store", "COLDTHREAD_STORE"],
    ]) {
      const message = await refusal(() => load("", { env: { [name]: "x" } }));
      expect(message).toMatch(new RegExp(`${name} is not a setting.*mean ${meant}`));
    }
    // Kubernetes sets the first two for a service named coldthread.
    const env = { COLDTHREAD_PORT: "1", COLDTHREAD_SERVICE_HOST: "h", COLDTHREAD_URL: "u", COLDTHREAD_STAGE: "s" };
    expect(load("", { env }).schema).toBe("public");
  });

  it("names the variable, flag or override at fault", async () => {
    expect(await refusal(() => load("", { env: { DATABASE_URL: "mysql://h" } }))).toMatch(/^DATABASE_URL: /);
    expect(await refusal(() => load("", { env: { COLDTHREAD_STORE: "file://a" } }))).toMatch(/^COLDTHREAD_STORE: /);
    expect(await refusal(() => load("", { flags: { schema: "" } }))).toMatch(/^--schema: is empty/);
    const overrides = { policy: { failed: "3" } };
    expect(await refusal(() => load("policy: {}", { overrides }))).toMatch(/^overrides\.policy\.failed: /);
  });

  it.each([
    "databaseUrl: mysql://u:hunter2@h/d",
    "store: s3://key:hunter2@bucket",
    'databaseUrl: "postgres://u:hunter2@h',
    "databaseUrl: postgres://u:hunter2@h: x",
    "{ databaseUrl:postgres://u:hunter2@h }",
    "policy:\n  finished: 1d\n    databaseUrl:postgres://u:hunter2@h",
    "afterSweep: { webhookUrl: hooks.example/hunter2 }",
    "langgraphAesKey: hunter2",
  ])("keeps the secret in %j", async (yaml) => expect(await refusal(() => load(yaml))).not.toContain("hunter2"));
});

describe("what ships", () => {
  const example = (name: string) =>
    loadSettings({ env: {}, cwd: join(import.meta.dirname, "../../config"), configFile: `${name}.yaml` });

  it("has examples that mean what they say", () => {
    expect(example("support-bot")).toMatchObject({
      policy: { finished: 14 * DAY, waiting: 90 * DAY },
      schedule: { cron: "30 2 * * *", timezone: "Asia/Kolkata" },
    });
    expect(example("regulated")).toMatchObject({
      policy: { table: { name: "thread_meta", states: { awaiting_human: "waiting" } } },
      retention: { keep: 2557 * DAY, objectLock: "off", thenDelete: false },
    });
    expect(example("many-tenants").schemas).toEqual(["public", "tenants_*"]);
    expect(example("many-tenants").policy.rules[1]).toMatchObject({ match: { metadata: { tenant: "acme" } } });
  });

  it("has a manual whose YAML loads", () => {
    const page = readFileSync(new URL("../../docs/choosing-threads.md", import.meta.url), "utf8");
    const policies = [...page.matchAll(/```yaml\n(.*?)```/gs)].map(([, yaml = ""]) => load(yaml).policy);
    expect(policies).toHaveLength(4);
    expect(policies[0]).toEqual(load("").policy);
  });
});
