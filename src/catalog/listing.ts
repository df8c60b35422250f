// Lists and counts the archives that pass a filter.

import { chunksOf } from "../base/collections.js";
import type { ExternalLabelSources } from "../checkpoints/labels.js";
import { externalLabelSql } from "../checkpoints/labels.js";
import { type Database, likePrefix, type Sql, storableIds } from "../db/database.js";
import type { ThreadState } from "../settings/settings.js";
import type { Where } from "../settings/where.js";
import { ARCHIVE_FIELDS, type ArchiveRecord } from "./archives.js";
import { BIN_LENGTHS, BINS_PER_LEVEL, LACKS_AN_OWNER } from "./migrations/014-packed-archives.js";
import type { ThreadStatus } from "./threads.js";

export interface ArchiveFilter {
  /** Every schema if absent. */
  schemas?: string[];
  threadIds?: string[];
  prefix?: string;
  states?: ThreadState[];
  /** Threads that have these labels in any generation, or in one of `externalSources`. */
  where?: Where;
  externalSources?: ExternalLabelSources[];
  /** Threads whose activity reaches into this period. */
  since?: Date;
  until?: Date;
  /** Only archives that have not been read for one of these label keys. */
  lacking?: string[];
  /** Only each thread's current generation. */
  current?: boolean;
  /** The thread's status is one of these. */
  statuses?: ThreadStatus[];
  /** Each narrows only when it is true. */
  held?: boolean;
  damaged?: boolean;
  /** With `held`, threads that these filters may match count too. */
  heldBy?: Where[];
}

export interface ListedArchive extends ArchiveRecord {
  /** Of the thread. */
  status: ThreadStatus;
  checkedAt: Date;
  damage: string | null;
}

const PAGE = 500;
const IDS_PER_FILTER = 1000;
/** Smaller, because under a filter that few archives pass, the work before the first answer grows with the page. */
const FIRST_PAGE = 100;
// A subquery is run for the rows of one page. Given a join, the planner often reads every thread instead.
const STATUS = "select status from coldthread.threads where (schema_name, thread_id) = (a.schema_name, a.thread_id)";
const HELD = "select schema_name, thread_id from coldthread.holds where released_at is null";
const SELECT = `select ${ARCHIVE_FIELDS}, (${STATUS}) as status, a.checked_at as "checkedAt", a.damage`;

function joinsThreads({ current, statuses }: ArchiveFilter): boolean {
  return current === true || statuses !== undefined;
}

function fromClause(filter: ArchiveFilter): string {
  const join = joinsThreads(filter) ? "join coldthread.threads t using (schema_name, thread_id)" : "";
  return `from coldthread.archives a ${join}`;
}

/** Filters that together pass what this one does, in order. Each page's query would otherwise carry the whole list. */
export function splitByIds(filter: ArchiveFilter): ArchiveFilter[] {
  if (!filter.threadIds || filter.threadIds.length <= IDS_PER_FILTER) return [filter];
  const lists = [...chunksOf([...new Set(filter.threadIds)].sort(), IDS_PER_FILTER)];
  const scopes = filter.schemas?.toSorted().map((schema) => [schema]) ?? [undefined];
  return scopes.flatMap((schemas) => lists.map((threadIds) => ({ ...filter, schemas, threadIds })));
}

/** In order of schema, thread and generation. No transaction spans the pages. */
export async function* archivePages(sql: Sql, filter: ArchiveFilter): AsyncGenerator<ListedArchive[]> {
  for (const part of splitByIds(filter)) yield* pagesOfFilter(sql, part);
}

async function* pagesOfFilter(sql: Sql, filter: ArchiveFilter): AsyncGenerator<ListedArchive[]> {
  for (let last: ListedArchive | undefined; ; ) {
    const { terms, values, bind } = filterConditions(filter);
    if (last) {
      // The planner judges a row comparison by its first column alone. Were that `schema_name > …`, it would expect
      // no row, and walk the primary key whatever the filter.
      const oneSchema = filter.schemas?.length === 1;
      const threadColumns = (table: string): string => `${oneSchema ? "" : `${table}.schema_name, `}${table}.thread_id`;
      const thread = `${oneSchema ? "" : `${bind(last.schema)}, `}${bind(last.threadId)}`;
      terms.push(`(${threadColumns("a")}, a.generation) >= (${thread}, ${bind(last.generation + 1)})`);
      // Without its own bound, a merge join would read the threads from the start for every page.
      if (joinsThreads(filter)) terms.push(`(${threadColumns("t")}) >= (${thread})`);
    }
    const limit = last ? PAGE : FIRST_PAGE;
    const page = await sql.query<ListedArchive>(
      `${SELECT} ${fromClause(filter)} where ${terms.join(" and ")} order by a.schema_name, a.thread_id, a.generation limit ${limit}`,
      values,
    );
    if (page.length > 0) yield page;
    if (page.length < limit) return;
    last = page.at(-1);
  }
}

/** One page of the threads of which any archive matches, in order of id. */
export async function archivedThreadIds(
  sql: Sql,
  schema: string,
  filter: ArchiveFilter,
  { after, limit }: { after?: string | undefined; limit: number },
): Promise<string[]> {
  const { terms, values, bind } = filterConditions({ ...filter, schemas: [schema] });
  if (after !== undefined) {
    for (const table of joinsThreads(filter) ? ["a", "t"] : ["a"]) terms.push(`${table}.thread_id > ${bind(after)}`);
  }
  const rows = await sql.query<{ id: string }>(
    `select distinct a.thread_id as id ${fromClause(filter)} where ${terms.join(" and ")} order by 1 limit ${bind(limit)}`,
    values,
  );
  return rows.map(({ id }) => id);
}

interface ThreadActivity {
  schema: string;
  threadId: string;
  lastActivity: Date | null;
}

/** One page of the threads of which any archive matches, by the last activity in all their archives, then by name. */
export function archivedThreadsByActivity(
  sql: Sql,
  schema: string,
  filter: ArchiveFilter,
  { order, after, limit }: { order: "newest" | "oldest"; after?: ThreadActivity | undefined; limit: number },
): Promise<ThreadActivity[]> {
  const { terms, values, bind } = filterConditions({ ...filter, schemas: [schema] });
  // To the millisecond, as a cursor has it.
  const rank = (time: string): string =>
    `coalesce(${order === "newest" ? "-" : ""}floor(1000 * extract(epoch from ${time}))::float8, 'infinity')`;
  const place = `${rank("max(last_activity)")}, schema_name, thread_id`;
  const from =
    after && `${rank(`${bind(after.lastActivity)}::timestamptz`)}, ${bind(after.schema)}, ${bind(after.threadId)}`;
  return sql.query<ThreadActivity>(
    `select schema_name as schema, thread_id as "threadId", max(last_activity) as "lastActivity" from coldthread.archives
      where schema_name = ${bind(schema)}
        and thread_id in (select a.thread_id ${fromClause(filter)} where ${terms.join(" and ")})
      group by 1, 2 ${from ? `having (${place}) > (${from})` : ""} order by ${place} limit ${bind(limit)}`,
    values,
  );
}

export async function countArchives(sql: Sql, filter: ArchiveFilter): Promise<number> {
  const { terms, values } = filterConditions(filter);
  const [row] = await sql.query<{ count: number }>(
    `select count(*)::int ${fromClause(filter)} where ${terms.join(" and ")}`,
    values,
  );
  return row?.count ?? 0;
}

export async function newestArchive(sql: Sql, filter: ArchiveFilter): Promise<ListedArchive | undefined> {
  const { terms, values } = filterConditions(filter);
  const order = "order by a.archived_at desc limit 1";
  return (
    await sql.query<ListedArchive>(`${SELECT} ${fromClause(filter)} where ${terms.join(" and ")} ${order}`, values)
  )[0];
}

/** The keys that some archive in the filter's scope has not been read for. */
export async function unreadLabelKeys(sql: Sql, filter: ArchiveFilter, keys: string[]): Promise<string[]> {
  const keySets = keys.length > 0 ? await readKeySets(sql) : [];
  const unread: string[] = [];
  for (const key of keys) {
    const lacking = keySets.filter(({ sample }) => !Object.hasOwn(sample, key));
    if (lacking.length === 0) continue;
    const { terms, values, bind } = filterConditions(filter);
    terms.push(`label_keys = any(${bind(lacking.map(({ id }) => id))})`);
    if ((await sql.query(`select ${fromClause(filter)} where ${terms.join(" and ")} limit 1`, values)).length > 0)
      unread.push(key);
  }
  return unread;
}

/** The threads in the filter's scope whose archives neither match `where` nor rule a match out. */
export async function countUnlabelled(db: Database, { where = {}, ...filter }: ArchiveFilter): Promise<number> {
  const { terms, values, bind } = filterConditions(filter);
  const pairs = Object.entries(where).map(([key, value]) => {
    const name = `${bind(key)}::text`;
    const unread = anyGenerationSql(`not b.owners ? ${name}`);
    return {
      // Cheap, and false for most archives.
      suspect: `a.owners->>${name} is null`,
      has: hasLabelSql(filter, [key, value], bind),
      open: `(not ${hasLabelSql(filter, [key, null], bind)} or ${unread})`,
    };
  });
  if (pairs.length === 0) return 0;
  // This adds no condition. It gives the planner two indexes, in place of a scan of every archive.
  const unread = (await readKeySets(db)).filter(({ sample }) =>
    Object.keys(where).some((key) => !Object.hasOwn(sample, key)),
  );
  terms.push(`(a.${LACKS_AN_OWNER} or a.label_keys = any(${bind(unread.map(({ id }) => id))}))`);
  terms.push(`(${pairs.map(({ suspect }) => suspect).join(" or ")})`);
  terms.push(
    ...pairs.map(({ has, open }) => `(${open} or ${has})`),
    `not (${pairs.map(({ has }) => has).join(" and ")})`,
  );
  const query = `select count(distinct (a.schema_name, a.thread_id))::int ${fromClause(filter)} where ${terms.join(" and ")}`;
  // A transaction turns JIT off. Compiling the subqueries, which seldom run, takes far longer than the count.
  const [row] = await db.transaction((tx) => tx.query<{ count: number }>(query, values), {
    lockTimeout: 0,
    statementTimeout: 0,
  });
  return row?.count ?? 0;
}

function anyGenerationSql(condition: string): string {
  return `exists (select from coldthread.archives b where (b.schema_name, b.thread_id) = (a.schema_name, a.thread_id) and ${condition})`;
}

/** SQL: whether the thread has this label or, for a value of null, any owner under this key. */
function hasLabelSql(
  { externalSources = [] }: ArchiveFilter,
  [key, value]: [string, string | null],
  bind: Conditions["bind"],
): string {
  const archived =
    value === null
      ? `b.owners->>${bind(key)}::text is not null`
      : `(${[[value], value].map((held) => `b.label_values @> ${bind(JSON.stringify({ [key]: held }))}`).join(" or ")})`;
  const external = externalSources.flatMap((list) =>
    externalLabelSql(list, "a.thread_id", [key, value], bind).map(
      (term) => `(a.schema_name = ${bind(list.schema)} and ${term})`,
    ),
  );
  return `(${[anyGenerationSql(archived), ...external].join(" or ")})`;
}

interface KeySet {
  id: string;
  /** The owners of one archive that has these keys. */
  sample: object;
}

/**
 * The sets of label keys that archives have been read for. There is one for each value that the `index` setting has
 * had, so skipping through the index finds them at once.
 */
function readKeySets(sql: Sql): Promise<KeySet[]> {
  const first = (condition: string): string =>
    `(select label_keys as id, owners as sample from coldthread.archives where ${condition} order by 1 limit 1)`;
  return sql.query<KeySet>(
    `with recursive sets as (${first("true")}
        union all select next.* from sets, lateral ${first("label_keys > sets.id")} next)
      select * from sets`,
  );
}

export async function countDamaged(sql: Sql): Promise<number> {
  const [row] = await sql.query<{ count: number }>(
    "select count(*)::int from coldthread.archives where damage is not null",
  );
  return row?.count ?? 0;
}

interface Conditions {
  terms: string[];
  values: unknown[];
  bind(value: unknown): string;
}

function filterConditions(filter: ArchiveFilter): Conditions {
  const values: unknown[] = [];
  const bind = (value: unknown): string => `$${values.push(value)}`;
  const terms = ["true"];
  if (filter.schemas?.length === 1) terms.push(`a.schema_name = ${bind(filter.schemas[0])}`);
  else if (filter.schemas) terms.push(`a.schema_name = any(${bind(filter.schemas)})`);
  if (filter.threadIds) terms.push(`a.thread_id = any(${bind(storableIds(filter.threadIds))})`);
  if (filter.prefix) terms.push(`a.thread_id like ${bind(likePrefix(filter.prefix))}`);
  if (filter.states) terms.push(`a.state = any(${bind(filter.states)})`);
  const labelled = (where: Where): string[] => Object.entries(where).map((pair) => hasLabelSql(filter, pair, bind));
  terms.push(...labelled(filter.where ?? {}));
  if (filter.lacking) terms.push(`not a.owners ?& ${bind(filter.lacking)}`);
  if (filter.since) terms.push(`a.last_activity >= ${bind(filter.since)}`);
  if (filter.until) terms.push(`a.first_activity < ${bind(filter.until)}`);
  if (filter.since || filter.until) terms.push(inActivityBins(filter));
  if (filter.statuses) terms.push(`t.status = any(${bind(filter.statuses)})`);
  if (filter.held) {
    const byFilter = (filter.heldBy ?? []).map(
      (where) => `(${labelled(where).join(" and ")}) or not a.owners ?& ${bind(Object.keys(where))}`,
    );
    terms.push(`(${[`(a.schema_name, a.thread_id) in (${HELD})`, ...byFilter].join(" or ")})`);
  }
  if (filter.damaged) terms.push("a.damage is not null");
  if (filter.current) terms.push("a.generation = t.generation");
  return { terms, values, bind };
}

/**
 * SQL that holds for every archive whose activity reaches into the period, and for few others. It gives the planner an
 * index, and an estimate that knows how an archive's two times are related.
 */
function inActivityBins({ since, until }: ArchiveFilter): string {
  const ranges = BIN_LENGTHS.map((length, level) => {
    const binOf = (time: Date): number => Math.floor(time.getTime() / 1000 / length);
    const first = since ? binOf(since) : -BINS_PER_LEVEL / 2;
    // What began before `until` ended at most one length later, except on the last level.
    const last = until && level < BIN_LENGTHS.length - 1 ? binOf(until) + 1 : BINS_PER_LEVEL / 2 - 1;
    return `a.activity_bin between ${level * BINS_PER_LEVEL + first} and ${level * BINS_PER_LEVEL + last}`;
  });
  return `(${ranges.join(" or ")})`;
}
