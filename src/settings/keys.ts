import { z } from "zod";
import { settingsSchema } from "./schema.js";

export type JsonSchema = z.core.JSONSchema.JSONSchema;

export interface SettingsKey {
  /** The enclosing keys, with `[]` after a list: `policy.rules[].match`. Empty at the top. */
  section: string;
  name: string;
  required: boolean;
  schema: JsonSchema;
}

export function jsonSchema(): JsonSchema {
  return z.toJSONSchema(settingsSchema, { io: "input", target: "draft-7" });
}

/** Every key that the file may have, in the schema's order. */
export function listKeys(parent: JsonSchema = jsonSchema(), section = ""): SettingsKey[] {
  return Object.entries((parent.properties ?? {}) as Record<string, JsonSchema>).flatMap(([name, schema]) => {
    const path = section ? `${section}.${name}` : name;
    const inner = schema.items ? listKeys(schema.items as JsonSchema, `${path}[]`) : listKeys(schema, path);
    return [{ section, name, required: parent.required?.includes(name) ?? false, schema }, ...inner];
  });
}
