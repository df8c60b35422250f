import { lstatSync } from "node:fs";
import { dirname, resolve } from "node:path";
import type { z } from "zod";
import { UsageError } from "../base/errors.js";
import { KEY } from "./fields.js";
import { isPattern } from "./patterns.js";
import { listKeys, type SettingsInput, settingsSchema } from "./schema.js";
import type { Settings } from "./settings.js";
import { decodeText, readStart, tooLarge, unreadable } from "./text-file.js";
import { closest, spelledOut } from "./wording.js";
import { formatPath, isSection, type KeyPath, parseYaml, type YamlFile } from "./yaml.js";

export type { SettingsInput };

export interface LoadInput {
  configFile?: string;
  /** Defaults to `process.env`. */
  env?: NodeJS.ProcessEnv;
  cwd?: string;
  flags?: { databaseUrl?: string; store?: string; queueUrl?: string; schema?: string };
  /** Merged over the file and the environment, key by key; a list replaces a list. */
  overrides?: SettingsInput;
}

/** One source of settings. */
interface Layer {
  data: Record<string, unknown>;
  /** Where a key was set, for messages. */
  locate(path: KeyPath): string;
}

const VARIABLES = {
  databaseUrl: "COLDTHREAD_DATABASE_URL",
  databasePasswordCommand: "COLDTHREAD_DATABASE_PASSWORD_COMMAND",
  store: "COLDTHREAD_STORE",
  queueUrl: "COLDTHREAD_QUEUE_URL",
  schema: "COLDTHREAD_SCHEMA",
  ageIdentityFile: "COLDTHREAD_AGE_IDENTITY_FILE",
  ageOldIdentityFile: "COLDTHREAD_AGE_OLD_IDENTITY_FILE",
};
const REMOVE = "COLDTHREAD_REMOVE";
const FLAGS = { databaseUrl: "--database-url", store: "--store", queueUrl: "--queue-url", schema: "--schema" };

/** These may stand with nothing under them, as when their keys are commented out. */
const MAY_BE_EMPTY = [
  "policy",
  "retention",
  "limits",
  "s3",
  "afterSweep",
  "scrub",
  "prices",
  "index",
  "labels",
  "erasure",
  "allowTriggers",
];

/** Flags beat overrides, then the environment, then the file, then `DATABASE_URL`. Throws a `UsageError`. */
export function loadSettings(input: LoadInput = {}): Settings {
  const { env = process.env, cwd = process.cwd(), flags = {}, overrides = {} } = input;
  refuseMisspelt(env);
  const variable = (name: string): string | undefined => env[name] || undefined;
  const file = readSettingsFile(input.configFile ?? variable("COLDTHREAD_CONFIG"), cwd);

  const fromFile = fileLayer(file);
  const fromOverrides: Layer = { data: overrides, locate: (path) => `overrides.${formatPath(path)}` };
  const remove = variable(REMOVE);
  const layers = [
    namedLayer({ databaseUrl: "DATABASE_URL" }, (_key, name) => variable(name)),
    fromFile,
    namedLayer(VARIABLES, (_key, name) => variable(name)),
    { data: { policy: remove && { remove } }, locate: () => REMOVE },
    fromOverrides,
    namedLayer(FLAGS, (key) => flags[key]),
  ];
  const sourceOf = (path: KeyPath): Layer =>
    layers.findLast(({ data }) => valueAt(data, path) !== undefined) ??
    (path.length > 0 ? sourceOf(path.slice(0, -1)) : fromFile);

  const merged = layers.map(({ data }): unknown => data).reduce(merge);
  const result = settingsSchema.safeParse(merged, { error: describeIssue, reportInput: true });
  if (!result.success) throw explainIssues(result.error.issues, (path) => sourceOf(path).locate(path));

  const { schema: named, schemas: listed, ...rest } = result.data;
  const schema = named ?? (listed?.length === 1 ? listed.find((name) => !isPattern(name)) : undefined) ?? "public";
  const narrowed = named !== undefined && layers.indexOf(sourceOf(["schema"])) > layers.indexOf(sourceOf(["schemas"]));
  const pathOf = (key: "ageIdentityFile" | "ageOldIdentityFile"): string | undefined =>
    rest[key] && resolve(file && sourceOf([key]) === fromFile ? dirname(file.path) : cwd, rest[key]);
  return {
    ...rest,
    schema,
    schemaIsNamed: named !== undefined,
    concurrencyIsNamed: valueAt(merged, ["limits", "concurrency"]) !== undefined,
    schemas: listed && !narrowed ? listed : [schema],
    ageIdentityFile: pathOf("ageIdentityFile"),
    ageOldIdentityFile: pathOf("ageOldIdentityFile"),
    langgraphAesKey: variable("COLDTHREAD_LANGGRAPH_AES_KEY"),
  };
}

/** Ignored, a misspelt name would quietly mean another database, another schema, or no encryption. */
function refuseMisspelt(env: NodeJS.ProcessEnv): void {
  const known = [...Object.values(VARIABLES), REMOVE, "COLDTHREAD_CONFIG", "COLDTHREAD_LANGGRAPH_AES_KEY"];
  for (const name of Object.keys(env).filter((each) => /^cold/i.test(each) && env[each])) {
    const meant = closest(name, known, 1);
    if (meant && !env[meant]) {
      throw new UsageError(`The variable ${spelledOut(name)} is not a setting`, { hint: `Did you mean ${meant}?` });
    }
  }
}

function fileLayer(file: SettingsFile | undefined): Layer {
  const entries = Object.entries(file?.data ?? {}).filter(
    ([key, value]) => value !== null || !MAY_BE_EMPTY.includes(key),
  );
  return {
    data: Object.fromEntries(entries),
    locate: (path) => `${file?.name}:${file?.lineOf(path)}: ${formatPath(path)}`,
  };
}

/** Top-level keys that go by other names, as variables and flags do. */
function namedLayer<Key extends string>(
  names: Record<Key, string>,
  read: (key: Key, name: string) => string | undefined,
): Layer {
  const keys = Object.keys(names) as Key[];
  return {
    data: Object.fromEntries(keys.map((key) => [key, read(key, names[key])])),
    locate: ([key]) => names[key as Key],
  };
}

function merge(under: unknown, over: unknown): unknown {
  if (over === undefined) return under;
  if (!isSection(under) || !isSection(over)) return over;
  const keys = [...new Set([...Object.keys(under), ...Object.keys(over)])];
  const entries = keys.map((key) => [key, merge(valueAt(under, [key]), valueAt(over, [key]))]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

function valueAt(data: unknown, path: KeyPath): unknown {
  return path.reduce(
    (value, key) =>
      typeof value === "object" && value && Object.hasOwn(value, key) ? Reflect.get(value, key) : undefined,
    data,
  );
}

const TYPE_NAMES: Record<string, string> = {
  object: 'a section of "key: value" lines',
  record: 'a section of "key: value" lines',
  array: "a list, such as [a, b]",
  string: "text; put it in quotes",
};

/** Words for the issues that the schema has none of its own for. */
function describeIssue(issue: z.core.$ZodRawIssue): string | undefined {
  if (issue.code === "invalid_key") return "has an empty or unusable key";
  return issue.code === "invalid_type" ? `must be ${TYPE_NAMES[issue.expected] ?? issue.expected}` : undefined;
}

/** One line for the first thing to fix. `locate` says where a key was set. */
function explainIssues(issues: z.core.$ZodIssue[], locate: (path: KeyPath) => string): UsageError {
  // A misspelt key comes first: it is often why another is missing.
  const issue = issues.find(({ code }) => code === "unrecognized_keys") ?? (issues[0] as z.core.$ZodIssue);
  if (issue.code === "unrecognized_keys") {
    const key = issue.keys[0] ?? "";
    return new UsageError(`${locate([...issue.path, key])}: is not a setting`, { hint: suggestKey(issue.path, key) });
  }
  const place = locate(issue.path);
  if (issue.code === "custom") {
    return new UsageError(`${place}: ${issue.message.replace(`${KEY}: `, "")}`, { hint: issue.params?.hint });
  }
  if (issue.input === undefined) return new UsageError(`${place}: is missing`, { hint: "Add it." });
  if (issue.input === null) {
    return new UsageError(`${place}: has no value`, { hint: "Give it one, or remove the key." });
  }
  return new UsageError(`${place}: ${issue.message}`, { hint: "The keys are described in docs/settings.md." });
}

function suggestKey(path: KeyPath, key: string): string {
  if (closest(key, ["langgraphAesKey"])) return "Secrets come from the environment: set COLDTHREAD_LANGGRAPH_AES_KEY.";
  if (/[:=]/.test(key)) return "Put a colon and a space between the key and its value.";

  const section = formatPath(path).replace(/\[\d+\]/g, "[]");
  const keys = listKeys();
  const here = keys.filter((known) => known.section === section).map(({ name }) => name);
  const near = closest(key, here);
  if (near) return `Did you mean ${near}?`;
  const homes = keys.filter(({ name }) => name === key).map((known) => known.section);
  const home = homes.find((other) => other.startsWith(section)) ?? homes[0];
  if (home !== undefined) return `It belongs ${home ? `under ${home}` : "at the top level"}: check the indentation.`;
  return `The keys here are ${here.join(", ")}.`;
}

const MAX_SETTINGS_BYTES = 1_000_000;
const USUAL_NAMES = ["coldthread.yaml", "coldthread.yml"];

export interface SettingsFile extends YamlFile {
  data: Record<string, unknown>;
  /** As the user gave it, for messages. */
  name: string;
  path: string;
}

/** The file named, which must exist, or else the usual one if there is one. */
export function readSettingsFile(named: string | undefined, cwd: string): SettingsFile | undefined {
  if (named === "") throw new UsageError("--config is empty", { hint: "Name a file, or leave the flag out." });
  const given = named ?? findUsualFile(cwd);
  if (given === undefined) return undefined;

  const name = spelledOut(given);
  const path = resolve(cwd, given);
  const bytes = readStart(path, name, MAX_SETTINGS_BYTES + 1);
  if (bytes.length > MAX_SETTINGS_BYTES)
    throw tooLarge(name, MAX_SETTINGS_BYTES, "Check that it is the settings file.");
  const { data, lineOf } = parseYaml(decodeText(bytes, name), name);
  if (data !== null && !isSection(data)) {
    throw new UsageError(`${name}:1: the file does not hold keys and values`, {
      hint: 'Write each setting as "key: value", with a space after the colon.',
    });
  }
  return { name, path, data: data ?? {}, lineOf };
}

function findUsualFile(cwd: string): string | undefined {
  const found = USUAL_NAMES.filter((name) => {
    try {
      // A broken link counts: falling back to the default policy in silence would be worse than failing.
      return lstatSync(resolve(cwd, name), { throwIfNoEntry: false }) !== undefined;
    } catch (error) {
      throw unreadable(name, error);
    }
  });
  if (found.length > 1) {
    throw new UsageError(`Both ${found.join(" and ")} exist`, { hint: "Remove one, or choose with --config." });
  }
  return found[0];
}
