import type { ArchiveId } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { type ArchiveFilter, archivePages, countArchives } from "../catalog/listing.js";
import { catalogVersion } from "../catalog/migrate.js";
import { NotFoundError, UsageError } from "../errors.js";
import type { Context } from "./context.js";
import { drillThread } from "./drill/drill-thread.js";
import type { Finding, Verdict } from "./drill/verdict.js";
import { stopsEveryThread } from "./results/outage.js";
import { addShortfall, failed, noShortfall, type Shortfall, type Watch } from "./results/outcomes.js";
import { namedArchives } from "./selection/choose.js";
import { sampled } from "./verify.js";

export interface DrillRequest {
  threadIds?: string[];
  where?: Record<string, string>;
  /** Chosen at random. A share is from 0 to 1 and rounded up. By default every named thread, or else 100. */
  sample?: { share: number } | { count: number };
}

export interface DrillReport extends Record<Verdict, number>, Pick<Shortfall, "failed" | "failures"> {
  /** How many threads the sample was drawn from, how many were drawn, and how many reached a verdict. */
  population: number;
  sampled: number;
  drilled: number;
  matchedRows: number;
  /** Every thread drawn reached a verdict, and none is different or damaged. */
  passed: boolean;
  threads: (ArchiveId & Finding)[];
}

const DEFAULT_SAMPLE = 100;

/** Restores a sample of the archives beside the live rows and compares the two. It keeps only journal entries. */
export async function drill(context: Context, request: DrillRequest = {}, watch: Watch = {}): Promise<DrillReport> {
  const { db, author } = context;
  const { filter, population } = await choosePopulation(context, request);
  await Promise.all([requireCreate(context), context.store()]);
  const { sample = { count: request.threadIds ? population : DEFAULT_SAMPLE } } = request;
  const total = Math.min(population, "count" in sample ? sample.count : Math.ceil(population * sample.share - 1e-9));
  const counts = { identical: 0, movedOn: 0, countsOnly: 0, different: 0, damaged: 0, matchedRows: 0 };
  const shortfall = noShortfall();
  const threads: DrillReport["threads"] = [];

  for await (const { schema, threadId, generation } of flatten(sampled(archivePages(db, filter), population, total))) {
    if (watch.signal?.aborted) break;
    try {
      const finding = await drillThread(context, { schema, threadId, generation });
      const details = { generation, verdict: finding.verdict, matchedRows: finding.matchedRows };
      await appendJournal(db, author, [{ action: "drill", thread: { schema, threadId }, details }]);
      counts[finding.verdict]++;
      counts.matchedRows += finding.matchedRows;
      threads.push({ schema, threadId, generation, ...finding });
    } catch (error) {
      addShortfall(shortfall, schema, failed(threadId, error));
      if (await stopsEveryThread(context, error)) break;
    }
    watch.onProgress?.({ done: threads.length + shortfall.failed, total, bytes: 0 });
  }
  const drilled = threads.length;
  const passed = drilled === total && counts.different + counts.damaged === 0;
  const { failures } = shortfall;
  return { passed, population, sampled: total, drilled, ...counts, failed: shortfall.failed, failures, threads };
}

/** The named threads; else those whose rows are still live; else, with nothing to compare, the archived ones. */
async function choosePopulation(
  context: Context,
  { threadIds, where }: DrillRequest,
): Promise<{ filter: ArchiveFilter; population: number }> {
  const { db } = context;
  const nothing = new NotFoundError(`There is no archive to drill${where ? " that matches --where" : ""}`, {
    hint: "Run `coldthread archive --keep-rows` first, which deletes nothing. If no thread is due yet, add --older-than 0s.",
  });
  if ((await catalogVersion(db)) === 0) throw nothing;
  const scope = { ...(await namedArchives(context, { threadIds, where })), current: true };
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

async function requireCreate({ db }: Context): Promise<void> {
  const [denied] = await db.query<{ role: string; grant: string }>(
    `select current_user as role, format('GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user) as grant
      where not has_database_privilege(current_database(), 'create')`,
  );
  if (!denied) return;
  throw new UsageError(`The role ${denied.role} may not create the drill's scratch schema`, {
    hint: `Have the database's owner run: ${denied.grant}`,
  });
}

async function* flatten<T>(pages: AsyncIterable<T[]>): AsyncGenerator<T> {
  for await (const page of pages) yield* page;
}
