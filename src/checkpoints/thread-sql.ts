import { objectOrNull, storable } from "../db/sql.js";
import { canHoldId, idType, type Layout, TABLE_NAMES, type TableName, tableOf } from "./layout.js";

/**
 * One row for each thread, from `$1` and `$2`. Lateral subqueries over it probe an index for each id, where
 * `thread_id = any(…)` reads the whole of a table that was never analysed.
 */
export const ASKED_THREADS = "unnest($1::text[], $2::uuid[]) as asked(as_text, as_uuid)";

/** The values of `$1` and `$2`. */
export function askedValues(layout: Layout, threadIds: string[]): [string[], (string | null)[]] {
  const ids = storable([...new Set(threadIds)]);
  const uuidTable = TABLE_NAMES.map((table) => layout.tables[table]).find((shape) => idType(shape) === "uuid");
  return [ids, uuidTable ? ids.map((id) => (canHoldId(uuidTable, id) ? id : null)) : []];
}

/** `FROM` and `WHERE` for one asked thread's rows, named `r`. */
export function askedRows(layout: Layout, table: TableName): string {
  return `from ${tableOf(layout, table)} r where r.thread_id = asked.as_${idType(layout.tables[table])}`;
}

const UUID_V6 = /^([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[0-9a-f]{4}-[0-9a-f]{12}$/i;
const ISO_TIME = /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d(?:\.\d+)?)(Z|[+-]\d\d:?\d\d)?$/;

/** A UUID's clock counts 100 ns ticks from 1582-10-15. */
const TICKS_PER_MILLISECOND = 10_000n;
const UUID_EPOCH = Date.UTC(1582, 9, 15);
const UUID_END = UUID_EPOCH + Number(2n ** 60n / TICKS_PER_MILLISECOND);

/** The time inside a UUIDv6. Null for an id of any other form. */
export function timeOfCheckpointId(id: string): Date | null {
  const parts = UUID_V6.exec(id);
  if (!parts) return null;
  const ticks = BigInt(`0x${parts[1]}${parts[2]}${parts[3]}`);
  return new Date(UUID_EPOCH + Number(ticks / TICKS_PER_MILLISECOND));
}

/** A checkpoint's `ts`, which the runtimes write in UTC. Null where it is malformed. */
export function timeOfTs(ts: string): Date | null {
  const parts = ISO_TIME.exec(ts);
  if (!parts) return null;
  const time = new Date(`${parts[1]}T${parts[2]}${parts[3] ?? "Z"}`);
  // The clock that wrote it also wrote the id, so a time that no id can hold, such as the year 9999, is no reading of it.
  return time.getTime() >= UUID_EPOCH && time.getTime() <= UUID_END ? time : null;
}

/** The times that these checkpoint ids and `ts` values hold. */
export function timesOf(ids: (string | null)[], stamps: (string | null)[]): Date[] {
  const times = [...ids.map((id) => timeOfCheckpointId(id ?? "")), ...stamps.map((ts) => timeOfTs(ts ?? ""))];
  return times.filter((time) => time !== null);
}

export function earliest(times: Date[]): Date | null {
  return times.reduce<Date | null>((first, time) => (first && first <= time ? first : time), null);
}

export function latest(times: Date[]): Date | null {
  return times.reduce<Date | null>((last, time) => (last && last >= time ? last : time), null);
}

/*
 * A root is the namespace of a graph that no other graph called: `''`, or one that the application chose. Its name
 * does not tell it from a subgraph's, since a subgraph with a memory of its own has no task id in its name.
 */

/**
 * SQL: whether the checkpoint row `r` shows its namespace to be a root. A run names its callers in `parents`. Two
 * kinds of checkpoint name none even in a subgraph: an edit of one that has not run yet, and the placeholder (step -2)
 * on which durability `exit` hangs a DeltaChannel's first writes.
 */
export function showsRoot(r: string): string {
  const metadata = `${r}.metadata::jsonb`;
  return `(${r}.checkpoint_ns = '' or coalesce(${metadata}->'parents' = '{}'
    and ${metadata}->>'source' in ('input', 'loop') and ${metadata}->'step' <> '-2', false))`;
}

/** SQL: a thread's roots other than `''`, as `text[]`. `id` has the type of `thread_id`. */
export function namedRoots(layout: Layout, id: string): string {
  return `array(select distinct n.checkpoint_ns::text collate "default" from ${tableOf(layout, "checkpoints")} n
    where n.thread_id = ${id} and n.checkpoint_ns > '' and ${showsRoot("n")})`;
}

/** SQL: the root checkpoint from which the subgraph of checkpoint row `r` was called. It is the oldest of its callers. */
export function rootCaller(r: string): string {
  return `(select min(value collate "C") from jsonb_each_text(${objectOrNull(`${r}.metadata::jsonb->'parents'`)}))`;
}
