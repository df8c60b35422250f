import { identifier, qualified, type Sql } from "../db/sql.js";
import { UsageError } from "../errors.js";
import type { ApplicationTable } from "../settings/settings.js";
import { latest } from "./activity.js";
import type { Listing } from "./facts.js";

interface ColumnType {
  setting: string;
  column: string;
  /** A domain's is its base type's. */
  type: string;
}

const COLUMN_TYPES = `
  select coalesce((select json_object_agg(a.attname, coalesce(nullif(t.typbasetype, 0), t.oid)::regtype::text)
      from pg_attribute a join pg_type t on t.oid = a.atttypid
      where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped), '{}') as types
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where n.nspname = $1::text and c.relname = $2::text and c.relkind in ('r', 'p', 'v', 'm', 'f')`;

const TEXT = /^(text|character|character varying|(.*\.)?citext)$/;
const INTEGER = /^(smallint|integer|bigint)$/;
const NUMBER = /^(smallint|integer|bigint|numeric|real|double precision)$/;
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

/** Seconds by which the last time zone, UTC-12, trails UTC. */
const LAST_ZONE = 12 * 3600;
const DAY = 24 * 3600;
/** The last millisecond of the year 9999. */
const END_OF_TIME = 253_402_300_799_999;

/** Most cautious first. A status that maps to no state comes before them all, since it keeps the thread. */
const CAUTION: (string | undefined)[] = ["waiting", "unknown", "stopped", "failed", "finished"];

/** What the application's own table says of those threads that it lists. */
export async function readListings(
  sql: Sql,
  table: ApplicationTable,
  sweptSchema: string,
  threadIds: string[],
): Promise<Map<string, Listing>> {
  const schema = table.schema ?? sweptSchema;
  const typeOf = await readColumnTypes(sql, schema, table.name);
  const id = idMatcher(typeOf("id", table.id));
  const status = table.status === undefined ? "null" : identifier(typeOf("status", table.status).column);
  const seconds = table.updatedAt === undefined ? "null" : epochSeconds(typeOf("updatedAt", table.updatedAt));
  const rows = await sql.query<{ key: string; status: string | null; seconds: number | null }>(
    `select ${identifier(table.id)}::text as key, ${status}::text as status, (${seconds})::float8 as seconds
      from ${qualified(schema, table.name)} where ${identifier(table.id)} = any(${id.parameter})`,
    [threadIds.flatMap((threadId) => id.keyOf(threadId) ?? [])],
  );
  const byKey = new Map<string | null, Listing>();
  for (const row of rows) {
    const listing = { status: row.status, updatedAt: toDate(row.seconds) };
    const other = byKey.get(row.key);
    byKey.set(row.key, other ? moreCautious(table, listing, other) : listing);
  }
  const listings = new Map<string, Listing>();
  for (const threadId of threadIds) {
    const listing = byKey.get(id.keyOf(threadId));
    if (listing) listings.set(threadId, listing);
  }
  return listings;
}

async function readColumnTypes(
  sql: Sql,
  schema: string,
  name: string,
): Promise<(setting: string, column: string) => ColumnType> {
  const [found] = await sql.query<{ types: Record<string, string> }>(COLUMN_TYPES, [schema, name]);
  if (!found) {
    throw new UsageError(`policy.table.name: the table ${qualified(schema, name)} does not exist`, {
      hint: "Names are case-sensitive. For a table in another schema, set policy.table.schema.",
    });
  }
  const types = new Map(Object.entries(found.types));
  return (setting, column) => {
    const type = types.get(column);
    if (type !== undefined) return { setting, column, type };
    throw new UsageError(`policy.table.${setting}: ${qualified(schema, name)} has no column ${identifier(column)}`, {
      hint: `Name one of ${[...types.keys()].join(", ")}.`,
    });
  };
}

/** Ids are compared in the column's own type, so that its index is used. `keyOf` is null where it cannot hold one. */
function idMatcher(id: ColumnType): { parameter: string; keyOf: (threadId: string) => string | null } {
  if (TEXT.test(id.type)) return { parameter: "$1", keyOf: (threadId) => threadId };
  if (id.type === "uuid") {
    return { parameter: "$1::uuid[]", keyOf: (threadId) => (UUID.test(threadId) ? threadId.toLowerCase() : null) };
  }
  if (!INTEGER.test(id.type)) throw wrongType(id, "text, uuid or integer");
  const isBigint = (text: string): boolean =>
    /^-?\d{1,19}$/.test(text) && `${BigInt.asIntN(64, BigInt(text))}` === text;
  return { parameter: "$1::bigint[]", keyOf: (threadId) => (isBigint(threadId) ? threadId : null) };
}

/** A time with no zone is read as the latest instant that it could mean, and a number's unit from its size. */
function epochSeconds(updatedAt: ColumnType): string {
  const value = identifier(updatedAt.column);
  if (updatedAt.type === "timestamp with time zone") return `extract(epoch from ${value})`;
  if (updatedAt.type === "timestamp without time zone") return `extract(epoch from ${value}) + ${LAST_ZONE}`;
  if (updatedAt.type === "date") return `extract(epoch from ${value}) + ${DAY + LAST_ZONE}`;
  if (!NUMBER.test(updatedAt.type)) throw wrongType(updatedAt, "timestamptz, timestamp, date or epoch number");
  return `${value} / case when ${value} < 1e11 then 1 when ${value} < 1e14 then 1e3 when ${value} < 1e17 then 1e6 else 1e9 end`;
}

function wrongType({ setting, column, type }: ColumnType, wanted: string): UsageError {
  return new UsageError(`policy.table.${setting}: the column ${identifier(column)} has the type ${type}`, {
    hint: `Name a ${wanted} column, or a view that casts this one.`,
  });
}

/** `infinity` and NaN count as never old. */
function toDate(seconds: number | null): Date | null {
  if (seconds === null) return null;
  if (Number.isNaN(seconds)) return new Date(END_OF_TIME);
  return new Date(Math.min(Math.max(0, Math.round(seconds * 1000)), END_OF_TIME));
}

function moreCautious({ states }: ApplicationTable, one: Listing, other: Listing): Listing {
  const rank = ({ status }: Listing): number =>
    status === null ? -1 : CAUTION.indexOf(Object.hasOwn(states, status) ? states[status] : status);
  return {
    status: rank(one) <= rank(other) ? one.status : other.status,
    updatedAt: latest([one.updatedAt, other.updatedAt].filter((time) => time !== null)),
  };
}
