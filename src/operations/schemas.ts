import { catalogVersion } from "../catalog/migrate.js";
import { knownSchemas } from "../catalog/threads.js";
import type { Sql } from "../db/sql.js";
import { UsageError } from "../errors.js";
import { isPattern, matchesPattern } from "../settings/patterns.js";
import type { Settings } from "../settings/settings.js";
import { quoted } from "../text.js";

type Scope = { db: Sql; settings: Pick<Settings, "schemas"> };

/** The schemas that a sweep covers: those that are named, and those with LangGraph's tables that a pattern matches. */
export function sweptSchemas({ db, settings }: Scope, entries = settings.schemas): Promise<string[]> {
  return resolve(entries, () => schemasWithCheckpoints(db));
}

/** Likewise, but a pattern also matches a schema of which only archives are left. */
export function schemasOf({ db, settings }: Scope, entries = settings.schemas): Promise<string[]> {
  return resolve(entries, async () => [
    ...(await schemasWithCheckpoints(db)),
    ...((await catalogVersion(db)) > 0 ? await knownSchemas(db) : []),
  ]);
}

async function resolve(entries: string[], candidates: () => Promise<string[]>): Promise<string[]> {
  const existing = entries.some(isPattern) ? (await candidates()).sort() : [];
  const schemas = entries.flatMap((entry) =>
    isPattern(entry) ? existing.filter((name) => matchesPattern(entry, name)) : entry,
  );
  if (schemas.length > 0 || entries.length === 0) return [...new Set(schemas)];
  throw new UsageError(`No schema with LangGraph's tables matches ${entries.map(quoted).join(" or ")}`, {
    hint: "Check `schemas` in the settings; names are case-sensitive.",
  });
}

export async function schemasWithCheckpoints(sql: Sql, { readable = false } = {}): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    `select nspname as name from pg_class c join pg_namespace n on n.oid = relnamespace
     where relname = 'checkpoints' and relkind in ('r', 'p', 'v', 'm', 'f') and relpersistence <> 't'
       and (not $1 or has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))`,
    [readable],
  );
  return rows.map(({ name }) => name);
}
