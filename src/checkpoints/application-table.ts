import { identifier, type Sql } from "../db/sql.js";
import type { ApplicationTable } from "../settings/settings.js";
import { latest } from "./activity.js";
import type { Listing } from "./facts.js";
import type { ColumnType } from "./thread-table.js";
import { keysIn, openTable, wrongType } from "./thread-table.js";

const NUMBER = /^(smallint|integer|bigint|numeric|real|double precision)$/;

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
  const open = await openTable(sql, "policy.table", table, sweptSchema);
  const { typeOf } = open;
  const status = table.status === undefined ? "null" : identifier(typeOf("status", table.status).column);
  const seconds = table.updatedAt === undefined ? "null" : epochSeconds(typeOf("updatedAt", table.updatedAt));
  const rows = await sql.query<{ key: string; status: string | null; seconds: number | null }>(
    `select ${open.idText} as key, ${status}::text as status, (${seconds})::float8 as seconds
     from ${open.name} where ${open.ofThreads}`,
    [keysIn(open, threadIds)],
  );
  const byKey = new Map<string | null, Listing>();
  for (const row of rows) {
    const listing = { status: row.status, updatedAt: toDate(row.seconds) };
    const other = byKey.get(row.key);
    byKey.set(row.key, other ? moreCautious(table, listing, other) : listing);
  }
  const listings = new Map<string, Listing>();
  for (const threadId of threadIds) {
    const listing = byKey.get(open.keyOf(threadId));
    if (listing) listings.set(threadId, listing);
  }
  return listings;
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
