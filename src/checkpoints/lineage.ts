// How a thread's checkpoints hang together: their times, their root namespaces, and whether they continue an archived
// or erased conversation.

import { objectOrNull, type Sql } from "../db/database.js";
import {
  ASKED_THREADS,
  askedRows,
  askedValues,
  hasColumn,
  idArray,
  idType,
  isShallow,
  type Layout,
  tableOf,
} from "./layout.js";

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
  // One clock wrote both `ts` and the id, so a time that no id can hold, such as the year 9999, is not a real time.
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
export function showsRootSql(r: string): string {
  const metadata = `${r}.metadata::jsonb`;
  return `(${r}.checkpoint_ns = '' or coalesce(${metadata}->'parents' = '{}'
    and ${metadata}->>'source' in ('input', 'loop') and ${metadata}->'step' <> '-2', false))`;
}

/** SQL: a thread's roots other than `''`, as `text[]`. `id` has the type of `thread_id`. */
export function namedRootsSql(layout: Layout, id: string): string {
  return `array(select distinct n.checkpoint_ns::text collate "default" from ${tableOf(layout, "checkpoints")} n
    where n.thread_id = ${id} and n.checkpoint_ns > '' and ${showsRootSql("n")})`;
}

/** SQL: the root checkpoint from which the subgraph of checkpoint row `r` was called. It is the oldest of its callers. */
export function rootCallerSql(r: string): string {
  return `(select min(value collate "C") from jsonb_each_text(${objectOrNull(`${r}.metadata::jsonb->'parents'`)}))`;
}

/** Where a thread's archive ends, by the catalog. */
interface ArchiveEnd {
  threadId: string;
  headCheckpointId: string | null;
  lastActivity: Date | null;
}

/** What a thread's live rows say of the checkpoints before them. */
interface CheckpointReferences {
  threadId: string;
  /** Whether the archive's newest checkpoint is among the live ones, and whether a live row names it. */
  holdsHead: boolean;
  followsHead: boolean;
  /** Whether there is a checkpoint in a root namespace. */
  rooted: boolean;
  /** Whether there is any checkpoint or write. */
  linked: boolean;
  /** The oldest checkpoint that any live row names. */
  oldest: string | null;
  /** The newest checkpoint that starts a conversation. */
  start: string | null;
}

/**
 * Those threads whose live rows carry on the archived conversation. It does not read the archive. The shallow layout
 * keeps no links, so there the answer is none.
 */
export async function threadsContinuingArchive(sql: Sql, layout: Layout, archives: ArchiveEnd[]): Promise<Set<string>> {
  const { checkpoints, checkpoint_writes } = layout.tables;
  if (archives.length === 0 || !hasColumn(checkpoints, "parent_checkpoint_id")) return new Set();
  const found = await sql.query<CheckpointReferences>(
    `select e.id as "threadId", r.* from unnest($1::text[], $2::text[]) e(id, head), lateral (
        select coalesce(bool_or(own = e.head), false) as "holdsHead",
          coalesce(bool_or(named = e.head), false) as "followsHead",
          coalesce(bool_or(root), false) as rooted, count(*) > 0 as linked,
          min(coalesce(named, own) collate "C") as oldest,
          max(own collate "C") filter (where named is null and root) as start
        from (
          select checkpoint_ns = any(roots.names) as root, checkpoint_id::text as own,
              coalesce(parent_checkpoint_id::text collate "C", ${rootCallerSql("c")}) as named
            from ${tableOf(layout, "checkpoints")} c, (${rootNamespacesSql(layout, `e.id::${idType(checkpoints)}`)}) roots
            where thread_id = e.id::${idType(checkpoints)}
          union all select false, null, checkpoint_id::text
            from ${tableOf(layout, "checkpoint_writes")} where thread_id = e.id::${idType(checkpoint_writes)}) links) r`,
    [archives.map((thread) => thread.threadId), archives.map((thread) => thread.headCheckpointId)],
  );
  const ends = new Map(archives.map((thread) => [thread.threadId, thread.lastActivity]));
  return new Set(
    found.filter((row) => continuesArchive(row, ends.get(row.threadId) ?? null)).map((row) => row.threadId),
  );
}

function continuesArchive(
  { holdsHead, followsHead, rooted, linked, oldest, start }: CheckpointReferences,
  end: Date | null,
): boolean {
  const isEarlier = (id: string | null): boolean => {
    const time = id === null ? null : timeOfCheckpointId(id);
    return time !== null && end !== null && time <= end;
  };
  if (holdsHead) return true;
  // Writes and a subgraph's checkpoints can land before the root checkpoint that they belong to. Alone they start no
  // new conversation.
  if (linked && !rooted) return true;
  return start === null ? followsHead || isEarlier(oldest) : isEarlier(start);
}

/** The checkpoints of a thread's root namespaces. */
export interface CheckpointRange {
  first: string;
  last: string;
  /** All of them, if a namespace has lost the beginning of its history, as in a trim. Otherwise none. */
  keptByTrim: string[];
}

/** Threads with no root checkpoint are left out, as is every thread of the shallow layout. */
export async function readRootRanges(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
): Promise<Map<string, CheckpointRange>> {
  const { checkpoints } = layout.tables;
  if (!hasColumn(checkpoints, "parent_checkpoint_id")) return new Map();
  const own = `${tableOf(layout, "checkpoints")} where thread_id = wanted.id`;
  const rows = await sql.query<CheckpointRange & { id: string }>(
    `select wanted.id::text, span.* from unnest(${idArray(checkpoints, threadIds)}) wanted(id),
      lateral (${rootNamespacesSql(layout, "wanted.id")}) roots,
      lateral (select min(checkpoint_id::text collate "C") as first, max(checkpoint_id::text collate "C") as last,
          case when exists (select from (select distinct on (checkpoint_ns) parent_checkpoint_id from ${own}
              order by checkpoint_ns, checkpoint_id) oldest where parent_checkpoint_id is not null)
            then array_agg(checkpoint_id::text) else '{}' end as "keptByTrim"
        from ${own} and checkpoint_ns = any(roots.names) having count(*) > 0) span`,
  );
  return new Map(rows.map(({ id, ...range }) => [id, range]));
}

/** SQL: all of a thread's roots. `offset 0` keeps the planner from looking for them again at each row. */
function rootNamespacesSql(layout: Layout, id: string): string {
  return `select ${namedRootsSql(layout, id)} || ''::text as names offset 0`;
}

/** `late`: all of the rows carry on the erased conversation. `mixed`: some do, beside a new conversation or turn. */
export type LateWriteKind = "late" | "mixed";

/**
 * Finds rows that a run in flight wrote after its thread was erased: they name a checkpoint that is gone, and that is
 * no newer than the thread's last activity before the erasure. The shallow layout keeps no such links.
 */
export async function findLateWrites(
  sql: Sql,
  layout: Layout,
  lastActivity: Map<string, Date>,
): Promise<Map<string, LateWriteKind>> {
  if (lastActivity.size === 0 || isShallow(layout.tables)) return new Map();
  const rows = await sql.query<{ id: string; missing: string | null; started: boolean }>(
    `select asked.as_text as id,
       (select min(named collate "C") from (
          (select coalesce(r.parent_checkpoint_id::text collate "C", ${rootCallerSql("r")}) as named ${askedRows(layout, "checkpoints")}
           union select r.checkpoint_id::text collate "C" ${askedRows(layout, "checkpoint_writes")})
          except select r.checkpoint_id::text collate "C" ${askedRows(layout, "checkpoints")}) gone) as missing,
       exists (select ${askedRows(layout, "checkpoints")} and ${showsRootSql("r")} and (r.parent_checkpoint_id is null
         or r.metadata::jsonb->>'source' = 'input'
           and r.parent_checkpoint_id in (select r.checkpoint_id ${askedRows(layout, "checkpoints")}))) as started
     from ${ASKED_THREADS}`,
    askedValues(layout, [...lastActivity.keys()]),
  );
  const isLate = ({ id, missing }: (typeof rows)[number]): boolean => {
    const [named, end] = [timeOfCheckpointId(missing ?? ""), lastActivity.get(id)];
    return named !== null && end !== undefined && named <= end;
  };
  return new Map(rows.filter(isLate).map(({ id, started }) => [id, started ? "mixed" : "late"]));
}
