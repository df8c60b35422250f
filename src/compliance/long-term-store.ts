// SQL on LangGraph's long-term store, for erasing a person's items.

import { escapeRegExp } from "../base/text.js";
import { qualified, type Sql } from "../db/database.js";

/**
 * LangGraph's long-term store in one schema. The two runtimes name the namespace's column, and join its parts,
 * differently.
 */
export interface LongTermStore {
  schema: string;
  column: "prefix" | "namespace_path";
  hasVectors: boolean;
  /** Whether the schema has threads of its own. A store without them serves those of other schemas. */
  besideThreads: boolean;
}

export interface StoreItems {
  items: number;
  vectors: number;
}

/** Null stands for any one part. */
export type Namespace = (string | null)[];

const SEPARATORS = { prefix: ".", namespace_path: ":" };
const NAMESPACES_PER_PAGE = 5000;

/** Both runtimes refuse a part with a period, and each one with its own separator. */
export function isInvalidNamespacePart({ column }: LongTermStore, part: string): boolean {
  return part.includes(".") || part.includes(SEPARATORS[column]);
}

export function findLongTermStores(sql: Sql): Promise<LongTermStore[]> {
  const has = (name: string): string =>
    `exists (select from pg_class where relnamespace = n.oid and relname = '${name}')`;
  return sql.query<LongTermStore>(
    `select nspname as schema, attname as column, ${has("store_vectors")} as "hasVectors", ${has("checkpoints")} as "besideThreads"
     from pg_class c join pg_namespace n on n.oid = relnamespace join pg_attribute a on attrelid = c.oid
     where relname = 'store' and relkind in ('r', 'p') and attname in ('prefix', 'namespace_path')
       and exists (select from pg_attribute where attrelid = c.oid and attname = 'key') order by 1`,
  );
}

/** Every namespace that has an item, as its parts. */
export async function* listNamespaces(sql: Sql, { schema, column }: LongTermStore): AsyncGenerator<string[]> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const page: { path: string }[] = await sql.query(
      `select distinct ${column} as path from ${qualified(schema, "store")} where ${column} > $1 order by 1 limit $2`,
      [after, NAMESPACES_PER_PAGE],
    );
    for (const { path } of page) yield path.split(SEPARATORS[column]);
    after = page.at(-1)?.path;
  }
}

/** Counts, or deletes, the items in these namespaces and in all below them. Those whose `time` is after `until` stay out. */
export async function countOrDeleteNamespaces(
  sql: Sql,
  store: LongTermStore,
  namespaces: Namespace[],
  verb: "select" | "delete",
  until?: Date,
  time: "created_at" | "updated_at" = "updated_at",
): Promise<StoreItems> {
  const separator = SEPARATORS[store.column];
  // The runtime refuses a part with its separator, so such a namespace is empty. Joined, it would name another person's.
  const paths = namespaces
    .filter((parts) => !parts.some((part) => part?.includes(separator)))
    .map((parts) =>
      parts.map((part) => (part === null ? `[^${separator}]+` : escapeRegExp(part))).join(`[${separator}]`),
    )
    .map((path) => `^${path}([${separator}]|$)`);
  const inTime = until
    ? `and (${store.column}, key) in (select ${store.column}, key from ${qualified(store.schema, "store")} where ${time} <= $3)`
    : "";
  const countOrDeleteIn = async (table: string): Promise<number> => {
    let count = 0;
    for (const path of paths.filter((path, at) => paths.indexOf(path) === at)) {
      const rows = `from ${qualified(store.schema, table)} where ${store.column} ~ $1 and ${store.column} !~ all($2) ${inTime}`;
      const [taken] = await sql.query<{ count: number }>(
        `with taken as (${verb === "delete" ? `delete ${rows} returning 1` : `select ${rows}`}) select count(*)::int from taken`,
        [path, paths.slice(0, paths.indexOf(path)), ...(until ? [until] : [])],
      );
      count += taken?.count ?? 0;
    }
    return count;
  };
  const vectors = store.hasVectors ? await countOrDeleteIn("store_vectors") : 0;
  return { items: await countOrDeleteIn("store"), vectors };
}
