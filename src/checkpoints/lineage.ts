import type { Sql } from "../db/sql.js";
import { hasColumn, idArray, idType, isShallow, type Layout, tableOf } from "./layout.js";
import {
  ASKED_THREADS,
  askedRows,
  askedValues,
  namedRoots,
  rootCaller,
  showsRoot,
  timeOfCheckpointId,
} from "./thread-sql.js";

/** What the catalog remembers of an archive. */
interface EarlierRows {
  threadId: string;
  headCheckpointId: string | null;
  lastActivity: Date | null;
}

interface References {
  threadId: string;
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
 * Those threads whose live rows carry on the earlier conversation, judged without reading its archive.
 * The shallow layout keeps no links, so there the answer is none.
 */
export async function continuingThreads(sql: Sql, layout: Layout, earlier: EarlierRows[]): Promise<Set<string>> {
  const { checkpoints, checkpoint_writes } = layout.tables;
  if (earlier.length === 0 || !hasColumn(checkpoints, "parent_checkpoint_id")) return new Set();
  const found = await sql.query<References>(
    `select e.id as "threadId", r.* from unnest($1::text[], $2::text[]) e(id, head), lateral (
        select coalesce(bool_or(own = e.head), false) as "holdsHead",
          coalesce(bool_or(named = e.head), false) as "followsHead",
          coalesce(bool_or(root), false) as rooted, count(*) > 0 as linked,
          min(coalesce(named, own) collate "C") as oldest,
          max(own collate "C") filter (where named is null and root) as start
        from (
          select checkpoint_ns = any(roots.names) as root, checkpoint_id::text as own,
              coalesce(parent_checkpoint_id::text collate "C", ${rootCaller("c")}) as named
            from ${tableOf(layout, "checkpoints")} c, (${rootsOf(layout, `e.id::${idType(checkpoints)}`)}) roots
            where thread_id = e.id::${idType(checkpoints)}
          union all select false, null, checkpoint_id::text
            from ${tableOf(layout, "checkpoint_writes")} where thread_id = e.id::${idType(checkpoint_writes)}) links) r`,
    [earlier.map((thread) => thread.threadId), earlier.map((thread) => thread.headCheckpointId)],
  );
  const ends = new Map(earlier.map((thread) => [thread.threadId, thread.lastActivity]));
  return new Set(found.filter((row) => continues(row, ends.get(row.threadId) ?? null)).map((row) => row.threadId));
}

function continues({ holdsHead, followsHead, rooted, linked, oldest, start }: References, end: Date | null): boolean {
  const isEarlier = (id: string | null): boolean => {
    const time = id === null ? null : timeOfCheckpointId(id);
    return time !== null && end !== null && time <= end;
  };
  if (holdsHead) return true;
  // Writes and a subgraph's checkpoints can land before the checkpoint that ties them on. Alone they start nothing.
  if (linked && !rooted) return true;
  return start === null ? followsHead || isEarlier(oldest) : isEarlier(start);
}

/** The checkpoints of a thread's root namespaces. */
export interface Span {
  first: string;
  last: string;
  /** All of them, if a namespace has lost the beginning of its history, as in a trim. Otherwise none. */
  keptByTrim: string[];
}

/** Threads with no such checkpoint are left out, as is every thread of the shallow layout. */
export async function rootSpans(sql: Sql, layout: Layout, threadIds: string[]): Promise<Map<string, Span>> {
  const { checkpoints } = layout.tables;
  if (!hasColumn(checkpoints, "parent_checkpoint_id")) return new Map();
  const own = `${tableOf(layout, "checkpoints")} where thread_id = wanted.id`;
  const rows = await sql.query<Span & { id: string }>(
    `select wanted.id::text, span.* from unnest(${idArray(checkpoints, threadIds)}) wanted(id),
      lateral (${rootsOf(layout, "wanted.id")}) roots,
      lateral (select min(checkpoint_id::text collate "C") as first, max(checkpoint_id::text collate "C") as last,
          case when exists (select from (select distinct on (checkpoint_ns) parent_checkpoint_id from ${own}
              order by checkpoint_ns, checkpoint_id) oldest where parent_checkpoint_id is not null)
            then array_agg(checkpoint_id::text) else '{}' end as "keptByTrim"
        from ${own} and checkpoint_ns = any(roots.names) having count(*) > 0) span`,
  );
  return new Map(rows.map(({ id, ...span }) => [id, span]));
}

/** `offset 0` keeps the planner from looking for them again at each row. */
function rootsOf(layout: Layout, id: string): string {
  return `select ${namedRoots(layout, id)} || ''::text as names offset 0`;
}

/** `late`: all of the rows carry on the erased conversation. `mixed`: some do, beside a new conversation or turn. */
export type Lateness = "late" | "mixed";

/**
 * Finds rows that a run in flight wrote after its thread was erased: they name a checkpoint that is gone, and that is
 * no newer than the thread's last activity before the erasure. The shallow layout keeps no such links.
 */
export async function findLateWrites(
  sql: Sql,
  layout: Layout,
  lastActivity: Map<string, Date>,
): Promise<Map<string, Lateness>> {
  if (lastActivity.size === 0 || isShallow(layout.tables)) return new Map();
  const rows = await sql.query<{ id: string; missing: string | null; started: boolean }>(
    `select asked.as_text as id,
       (select min(named collate "C") from (
          (select coalesce(r.parent_checkpoint_id::text collate "C", ${rootCaller("r")}) as named ${askedRows(layout, "checkpoints")}
           union select r.checkpoint_id::text collate "C" ${askedRows(layout, "checkpoint_writes")})
          except select r.checkpoint_id::text collate "C" ${askedRows(layout, "checkpoints")}) gone) as missing,
       exists (select ${askedRows(layout, "checkpoints")} and ${showsRoot("r")} and (r.parent_checkpoint_id is null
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
