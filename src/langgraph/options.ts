import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ContextOptions } from "../core/create-context.js";
import { loadSettings, readSettingsFile, type SettingsInput } from "../settings/load.js";
import { matchesPattern } from "../settings/patterns.js";
import type { Settings } from "../settings/settings.js";

export interface RehydratingOptions extends ContextOptions {
  /** In place of `./coldthread.yaml`. */
  configFile?: string;
  /** Laid over the file and the environment. */
  settings?: SettingsInput;
}

/** The settings, for the schema that the saver uses. */
export function settingsFor(schema: string, options: RehydratingOptions): Settings {
  const { configFile, env = process.env, settings: overrides } = options;
  const settings = loadSettings({ configFile, env, overrides });
  if (!settings.schemas.some((entry) => matchesPattern(entry, schema)) && namesSchema(options, env)) {
    const named = settings.schemas.map(quoted).join(", ");
    throw new UsageError(`The saver uses the schema ${quoted(schema)}, but coldthread is set to ${named}`, {
      hint: "Make them agree, or list the saver's schema under `schemas` in the settings.",
    });
  }
  // Better now than when the first user comes back.
  if (!settings.store) {
    throw new UsageError("No store is set", {
      hint: "Set COLDTHREAD_STORE to s3://bucket/prefix, az://container/prefix or file:///folder.",
    });
  }
  return { ...settings, schema, schemas: [schema] };
}

/** `public` is also the default, which contradicts nothing. */
function namesSchema({ configFile, settings }: RehydratingOptions, env: NodeJS.ProcessEnv): boolean {
  const file = readSettingsFile(configFile ?? (env.COLDTHREAD_CONFIG || undefined), process.cwd());
  return Boolean(env.COLDTHREAD_SCHEMA) || [settings, file?.data].some((source) => source?.schema || source?.schemas);
}
