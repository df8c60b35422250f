// `coldthread drill`: proves that archives restore, by restoring them in a transaction that is rolled back.
import { randomBytes } from "node:crypto";
import { DamagedError, NotFoundError, NotReadyError, SupersededError, toProblem, UsageError } from "../base/errors.js";
import { counted } from "../base/text.js";
import type { ArchiveId, ArchiveRecord } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { type ArchiveFilter, archivePages, countArchives } from "../catalog/listing.js";
import { catalogVersion } from "../catalog/migrate.js";
import { readThread } from "../catalog/threads.js";
import {
  findLayout,
  hasColumn,
  isShallow,
  keyColumns,
  type Layout,
  type PerTable,
  perTable,
  readLayout,
  rowsOf,
  TABLE_NAMES,
  type TableName,
  totalOf,
} from "../checkpoints/layout.js";
import { countRows } from "../checkpoints/scan.js";
import { type Context, storeWaitTimeouts } from "../core/context.js";
import {
  addUnfinishedThread,
  failed,
  noUnfinishedThreads,
  stopsEveryThread,
  type UnfinishedThreads,
  type Watch,
} from "../core/outcomes.js";
import { explainReadFailure } from "../core/read-archive.js";
import { checkedArchiveFilter } from "../core/select.js";
import type { Transaction } from "../db/database.js";
import { identifier, literal, type Sql } from "../db/database.js";
import { loadWithParents } from "../restore/load.js";
import { findArchivesToLoad } from "../restore/restore-thread.js";
import { samplePages } from "./verify.js";

export interface DrillRequest {
  threadIds?: string[];
  where?: Record<string, string>;
  /** Chosen at random. A share is from 0 to 1 and rounded up. By default every named thread, or else 100. */
  sample?: { share: number } | { count: number };
}

export interface DrillReport extends Record<DrillVerdict, number>, Pick<UnfinishedThreads, "failed" | "failures"> {
  /** How many threads the sample was drawn from, how many were drawn, and how many reached a verdict. */
  population: number;
  sampled: number;
  drilled: number;
  matchedRows: number;
  /** Every thread drawn reached a verdict, and none is different or damaged. */
  passed: boolean;
  threads: (ArchiveId & DrillResult)[];
}

/** `movedOn` and `countsOnly` are not failures. `different` and `damaged` are. */
export type DrillVerdict = "identical" | "movedOn" | "countsOnly" | "different" | "damaged";

export interface DrillResult {
  verdict: DrillVerdict;
  detail: string;
  /** How many restored rows equalled a live row in every column. */
  matchedRows: number;
}

const DEFAULT_SAMPLE = 100;

/** Restores a sample of the archives beside the live rows and compares the two. It keeps only journal entries. */
export async function drill(context: Context, request: DrillRequest = {}, watch: Watch = {}): Promise<DrillReport> {
  const { db, author } = context;
  const { filter, population } = await choosePopulation(context, request);
  await Promise.all([requireCreatePrivilege(context), context.store()]);
  const { sample = { count: request.threadIds ? population : DEFAULT_SAMPLE } } = request;
  const total = Math.min(population, "count" in sample ? sample.count : Math.ceil(population * sample.share - 1e-9));
  const counts = { identical: 0, movedOn: 0, countsOnly: 0, different: 0, damaged: 0, matchedRows: 0 };
  const unfinished = noUnfinishedThreads();
  const threads: DrillReport["threads"] = [];

  for await (const sampled of flatten(samplePages(archivePages(db, filter), population, total))) {
    if (watch.signal?.aborted) break;
    const { schema, threadId } = sampled;
    try {
      const { generation, ...result } = await drillOrSuccessor(context, sampled);
      const details = { generation, verdict: result.verdict, matchedRows: result.matchedRows };
      await appendJournal(db, author, [{ action: "drill", thread: { schema, threadId }, details }]);
      counts[result.verdict]++;
      counts.matchedRows += result.matchedRows;
      threads.push({ schema, threadId, generation, ...result });
    } catch (error) {
      addUnfinishedThread(unfinished, schema, failed(threadId, error));
      if (await stopsEveryThread(context, error)) break;
    }
    watch.onProgress?.({ done: threads.length + unfinished.failed, total, bytes: 0 });
  }
  const drilled = threads.length;
  const passed = drilled === total && counts.different + counts.damaged === 0;
  const { failures } = unfinished;
  return { passed, population, sampled: total, drilled, ...counts, failed: unfinished.failed, failures, threads };
}

/**
 * What to sample from: the named threads; else those whose rows are still live; else, with nothing to compare, the
 * archived ones.
 */
async function choosePopulation(
  context: Context,
  { threadIds, where }: DrillRequest,
): Promise<{ filter: ArchiveFilter; population: number }> {
  const { db } = context;
  const nothing = new NotFoundError(`There is no archive to drill${where ? " that matches --where" : ""}`, {
    hint: "Run `coldthread archive --keep-rows` first, which deletes nothing. If no thread is due yet, add --older-than 0s.",
  });
  if ((await catalogVersion(db)) === 0) throw nothing;
  const scope = { ...(await checkedArchiveFilter(context, { threadIds, where })), current: true };
  const filters: ArchiveFilter[] = threadIds
    ? [scope]
    : [
        { ...scope, statuses: ["live"] },
        { ...scope, statuses: ["archived", "trimmed"] },
      ];
  for (const filter of filters) {
    const population = await countArchives(db, filter);
    if (population > 0) return { filter, population };
  }
  throw nothing;
}

async function requireCreatePrivilege({ db }: Context): Promise<void> {
  const [denied] = await db.query<{ role: string; grant: string }>(
    `select current_user as role, format('GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user) as grant
      where not has_database_privilege(current_database(), 'create')`,
  );
  if (!denied) return;
  throw new UsageError(`The role ${denied.role} may not create the drill's scratch schema`, {
    hint: `Have the database's owner run: ${denied.grant}`,
  });
}

/** A sweep may have superseded the archive since the sample was drawn. The thread's current one then stands for it. */
async function drillOrSuccessor(context: Context, archive: ArchiveId): Promise<DrillResult & { generation: number }> {
  const { schema, threadId } = archive;
  try {
    return { ...(await drillThread(context, archive)), generation: archive.generation };
  } catch (error) {
    if (!(error instanceof SupersededError || error instanceof NotFoundError)) throw error;
    const generation = (await readThread(context.db, schema, threadId)).generation ?? archive.generation;
    return { ...(await drillThread(context, { schema, threadId, generation })), generation };
  }
}

async function* flatten<T>(pages: AsyncIterable<T[]>): AsyncGenerator<T> {
  for await (const page of pages) yield* page;
}

/** Carries a result out of a transaction that must not commit. */
class RolledBack extends Error {
  constructor(readonly result: DrillResult) {
    super("A drill is always rolled back");
  }
}

/**
 * Restores one archive into a schema of its own and compares it with the live rows. The transaction never commits, so
 * no other session sees the schema and no kill can leave it behind. It takes no lock that the application waits for.
 */
export async function drillThread(context: Context, archive: ArchiveId): Promise<DrillResult> {
  // `restoreAndCompare` fills this with the archive and its parents, so that a failure can be explained.
  const archives: ArchiveRecord[] = [];
  const thrown = await context.db
    .transaction(async (tx) => {
      throw new RolledBack(await restoreAndCompare(context, tx, archive, archives));
    }, storeWaitTimeouts(context.settings))
    .catch((error: unknown) => error);
  if (thrown instanceof RolledBack) return thrown.result;
  // A thaw costs money, and a sample is no reason to start one.
  const error = thrown instanceof NotReadyError ? thrown : await explainReadFailure(context, archives, thrown);
  if (error instanceof DamagedError) return { verdict: "damaged", detail: toProblem(error).message, matchedRows: 0 };
  throw error;
}

async function restoreAndCompare(
  context: Context,
  tx: Transaction,
  id: ArchiveId,
  archives: ArchiveRecord[],
): Promise<DrillResult> {
  const { schema, threadId } = id;
  const before = await readThread(tx, schema, threadId);
  const { rows, headCheckpointId } = await findArchivesToLoad(tx, id, before, archives);
  const scratch = { schema: `coldthread_drill_${randomBytes(8).toString("hex")}`, threadId };
  await loadWithParents({ ...context, db: tx }, tx, archives, scratch, { staged: false, onlyUnderContinuation: false });

  const restored = await readLayout(tx, scratch.schema);
  const count = await countRows(tx, restored, [threadId]);
  // An archive and its parents share some rows.
  const [least, most] = [totalOf(rows), archives.reduce((sum, archive) => sum + totalOf(archive.rows), 0)];
  if (count < least || count > most) {
    return { verdict: "different", detail: `${count} rows restored, where the catalog has ${least}`, matchedRows: 0 };
  }
  const live = await findLayout(tx, schema);
  if (!live) return countsOnlyResult(count);
  const comparison = await compareThread(tx, { restored, live, threadId, headCheckpointId });
  // A trim or a restore may have committed meanwhile.
  const after = await readThread(tx, schema, threadId);
  const deleted = before.status !== "live" || after.status !== "live";
  return classifyComparison(comparison, { shallow: isShallow(live.tables), deleted });
}

/** One table's rows of a thread, matched by key between a restored copy and the live table. */
export interface TableComparison {
  restored: number;
  live: number;
  /** Equal in every column that both have. */
  same: number;
  changed: number;
  /** Of those changed, the writes that the savers overwrite: errors, interrupts and their answers. */
  overwritten: number;
  changedColumns: string[];
  onlyRestored: number;
  onlyLive: number;
  /** Of those only live, the ones that belong to a checkpoint older than the archive's newest. */
  onlyLiveEarlier: number;
}

export interface Comparison {
  tables: PerTable<TableComparison>;
  /** The live thread has a checkpoint newer than any that was restored. */
  advanced: boolean;
  /** Columns that only one side has, as `table.column`. */
  unmatchedColumns: string[];
}

interface ComparedThread {
  restored: Layout;
  live: Layout;
  threadId: string;
  headCheckpointId: string | null;
}

/**
 * Compares the values themselves, and relies on none of the archive's hashes. It is one statement, so it sees the live
 * rows at one moment.
 */
export async function compareThread(sql: Sql, thread: ComparedThread): Promise<Comparison> {
  const tables = TABLE_NAMES.map(
    (table) => `'${table}', (select to_json(t) from (${compareTableSql(thread, table)}) t)`,
  );
  const newest = (layout: Layout): string => {
    const id = isShallow(layout.tables) ? "(checkpoint::jsonb->>'id')" : "checkpoint_id::text";
    return `(select coalesce(max(${id} collate "C"), '') ${rowsOf(layout, "checkpoints", [thread.threadId])})`;
  };
  const [found] = await sql.query<Omit<Comparison, "unmatchedColumns">>(
    `select json_build_object(${tables.join(", ")}) as tables, ${newest(thread.live)} > ${newest(thread.restored)} as advanced`,
  );
  if (!found) throw new Error("A comparison returned no row");
  const unmatchedColumns = [
    ...columnsOnlyIn(thread.live, thread.restored),
    ...columnsOnlyIn(thread.restored, thread.live),
  ];
  return { ...found, unmatchedColumns };
}

function compareTableSql({ restored, live, threadId, headCheckpointId }: ComparedThread, table: TableName): string {
  const shared = restored.tables[table].columns.filter(({ name }) => hasColumn(live.tables[table], name));
  const value = (side: string, name: string): string => `${side}.${identifier(name)}::text collate "C"`;
  const key = keyColumns(table, live.tables[table]).filter((name) => hasColumn(restored.tables[table], name));
  const differences = shared.map(({ name, type }) => {
    const differs =
      type === "bytea"
        ? `r.${identifier(name)} is distinct from l.${identifier(name)}::bytea`
        : `${value("r", name)} is distinct from ${value("l", name)}`;
    return `case when ${differs} then ${literal(name)} end`;
  });
  const dated = key.includes("checkpoint_id") && headCheckpointId !== null;
  return `
    with pairs as materialized (
      select r.thread_id is not null as restored, l.thread_id is not null as live,
        case when r.thread_id is not null and l.thread_id is not null
          then array_remove(array[${differences.join(", ")}], null) end as columns,
        ${table === "checkpoint_writes" ? "l.idx < 0" : "false"} as overwritable,
        ${dated ? `${value("l", "checkpoint_id")} < ${literal(headCheckpointId)}` : "false"} as earlier
      from (select * ${rowsOf(restored, table, [threadId])}) r full join (select * ${rowsOf(live, table, [threadId])}) l
        on ${key.map((name) => `${value("r", name)} = ${value("l", name)}`).join(" and ")})
    select count(*) filter (where restored) as restored, count(*) filter (where live) as live,
      count(*) filter (where columns = '{}') as same, count(*) filter (where columns <> '{}') as changed,
      count(*) filter (where columns <> '{}' and overwritable) as overwritten,
      array(select distinct unnest(columns) from pairs order by 1) as "changedColumns",
      count(*) filter (where not live) as "onlyRestored", count(*) filter (where not restored) as "onlyLive",
      count(*) filter (where not restored and earlier) as "onlyLiveEarlier"
    from pairs`;
}

function columnsOnlyIn(one: Layout, other: Layout): string[] {
  return TABLE_NAMES.flatMap((table) =>
    one.tables[table].columns
      .filter(({ name }) => !hasColumn(other.tables[table], name))
      .map((c) => `${table}.${c.name}`),
  );
}

export interface DrillContext {
  /** The tables are the shallow saver's, which keeps only a thread's newest checkpoint. */
  shallow: boolean;
  /** The catalog says that coldthread has deleted rows of the thread. */
  deleted: boolean;
}

type Count = Exclude<keyof TableComparison, "changedColumns">;

/** A difference passes only where the runtime or coldthread itself would have made it. */
export function classifyComparison(comparison: Comparison, drillContext: DrillContext): DrillResult {
  const { tables, advanced, unmatchedColumns } = comparison;
  const sum = (count: Count): number => totalOf(perTable((table) => tables[table][count]));
  const result = (verdict: DrillVerdict, detail: string): DrillResult => ({
    verdict,
    detail,
    matchedRows: sum("same"),
  });
  if (sum("live") === 0) return countsOnlyResult(sum("restored"));
  const sharesCheckpoint = tables.checkpoints.same + tables.checkpoints.changed > 0;
  if (advanced && (drillContext.shallow || !sharesCheckpoint)) {
    return result("movedOn", `newer checkpoints have replaced the archived ones; ${sum("same")} rows still match`);
  }
  const differences = TABLE_NAMES.flatMap((table) => unexplainedDifferences(table, comparison, drillContext.deleted));
  if (differences.length > 0) return result("different", differences.join("; "));

  const since = Object.entries({ added: sum("onlyLive"), overwritten: sum("changed"), removed: sum("onlyRestored") })
    .filter(([, count]) => count > 0)
    .map(([what, count]) => `${count} ${what}`);
  if (unmatchedColumns.length > 0) since.push(`columns added or dropped (${unmatchedColumns.join(", ")})`);
  return since.length === 0
    ? result("identical", counted(sum("same"), "row"))
    : result("movedOn", `${sum("same")} rows match; since the copy: ${since.join(", ")}`);
}

export function countsOnlyResult(restored: number): DrillResult {
  return { verdict: "countsOnly", detail: `${counted(restored, "row")} restored, as the archive says`, matchedRows: 0 };
}

function unexplainedDifferences(table: TableName, { tables, advanced }: Comparison, deleted: boolean): string[] {
  const { changed, overwritten, changedColumns, onlyLive, onlyLiveEarlier, onlyRestored } = tables[table];
  // A run adds writes to the head, or to the checkpoint that it forks from, and all else with a newer checkpoint.
  const lacking =
    table === "checkpoint_writes" ? (advanced ? 0 : onlyLiveEarlier) : advanced ? onlyLiveEarlier : onlyLive;
  const differences: [number, string][] = [
    [changed - overwritten, `with another ${changedColumns.join(", ")}`],
    [lacking, "that the archive lacks"],
    [advanced || deleted ? 0 : onlyRestored, "that only the archive has"],
  ];
  return differences
    .filter(([count]) => count > 0)
    .map(([count, what]) => `${table}: ${counted(count, "row")} ${what}`);
}
