import type { Command } from "commander";
import { counted } from "../../base/text.js";
import type { ListedThread, Stats, Tally } from "../../maintenance/stats.js";
import { formatSize } from "../../settings/units.js";
import { examples } from "../shared/flags.js";
import { formatRow, formatTime, printNotice, progressBar } from "../shared/output.js";
import { printResult, withContext } from "../shared/run-command.js";
import { CATALOG_DENIED } from "./plan.js";

const BAR_WIDTH = 30;

export function addStats(program: Command): void {
  program
    .command("stats")
    .description("show table sizes, threads by state and age, the largest threads, savings and cost; writes nothing")
    .addHelpText("after", examples("stats", "stats --schema tenant_a --json"))
    .action(async (_flags: object, command: Command) => {
      const { stats } = await import("../../maintenance/stats.js");
      const bar = process.stderr.isTTY ? progressBar("Counting") : undefined;
      const result = await withContext(command, (context) =>
        stats(context, (done) => bar?.update({ done, total: null, bytes: 0 })),
      ).finally(bar?.clear);
      await printResult(command, result, () => describeStats(result));
      if (result.catalog === "denied") printNotice(CATALOG_DENIED);
    });
}

function describeStats(stats: Stats): string[] {
  const withSchema = new Set(stats.tables.map(({ schema }) => schema)).size > 1;
  const sections = [
    describeTables(stats, withSchema),
    describeTallies("STATE", stats.byState),
    describeTallies("IDLE FOR", stats.byAge),
    describeThreads("LARGEST", stats.largest, withSchema),
    describeThreads("OLDEST OPEN", stats.staleOpen.oldest, withSchema),
    describeSummary(stats),
  ];
  return sections.filter((lines) => lines.length > 0).flatMap((lines, at) => (at > 0 ? ["", ...lines] : lines));
}

function describeTables({ tables }: Stats, withSchema: boolean): string[] {
  const rows = tables.map((size) => [
    withSchema ? `${size.schema}.${size.table}` : size.table,
    ...[size.tableBytes, size.indexBytes].map(formatSize),
    ...[size.liveRows, size.deadRows].map(formatCount),
    formatSize(size.deadBytes),
  ]);
  const widths = [Math.max(...rows.map(([name = ""]) => name.length)), -8, -8, -11, -11, -10];
  return [["TABLE", "DATA", "INDEXES", "~LIVE ROWS", "~DEAD ROWS", "~DEAD SIZE"], ...rows].map((r) =>
    formatRow(r, widths),
  );
}

function describeTallies(heading: string, tallies: Record<string, Tally>): string[] {
  const widths = [11, -9, -8];
  const most = Math.max(1, ...Object.values(tallies).map(({ threads }) => threads));
  const lines = Object.entries(tallies).map(([name, { threads, bytes }]) => {
    const bar = "█".repeat(Math.ceil((BAR_WIDTH * threads) / most));
    return formatRow([name, formatCount(threads), formatSize(bytes), bar], widths);
  });
  return [formatRow([heading, "THREADS", "SIZE"], widths), ...lines];
}

function describeThreads(heading: string, threads: ListedThread[], withSchema: boolean): string[] {
  if (threads.length === 0) return [];
  const widths = [11, -9, -8, 16];
  const lines = threads.map(({ schema, threadId, state, lastActivity, rows, bytes }) => {
    const name = withSchema ? `${schema}: ${threadId}` : threadId;
    return formatRow([state, formatCount(rows), formatSize(bytes), formatTime(lastActivity), name], widths);
  });
  return [formatRow([heading, "ROWS", "SIZE", "LAST ACTIVITY", "THREAD"], widths), ...lines];
}

function describeSummary(stats: Stats): string[] {
  const { total, due, staleOpen, orphans } = stats;
  const withoutCheckpoint = orphans.withoutCheckpoint.threads;
  const summary = {
    Live: [
      `${threadsAndSize(total)} in ${counted(total.rows, "row")}; the files take ${formatSize(stats.bytesOnDisk)}`,
    ],
    "Due now": [`${threadsAndSize(due)}${due.threads > 0 ? ": see `coldthread plan`" : ""}`],
    Open: [`${threadsAndSize(staleOpen)} unfinished and idle for over 30d`],
    Orphans: [
      `${counted(orphans.blobs, "blob")} and ${counted(orphans.writes, "write")} that no checkpoint leads to`,
      ...(withoutCheckpoint > 0 ? [`${threadsAndSize(orphans.withoutCheckpoint)} with no checkpoint at all`] : []),
    ],
    Growth: describeGrowth(stats),
    Archived: describeArchived(stats),
    "Per month": describeCost(stats),
  };
  return Object.entries(summary).flatMap(([label, lines]) =>
    lines.map((line, at) => formatRow([at ? "" : label, line], [9])),
  );
}

function describeGrowth({ growth: { begunLast30Days, recorded, bytesPerDay } }: Stats): string[] {
  const [first] = recorded;
  return [
    `${threadsAndSize(begunLast30Days)} begun in the last 30d and still live; what older ones gained is not known`,
    first && bytesPerDay !== null
      ? `the files: ${formatSize(bytesPerDay)} a day, from ${formatSize(first.bytes)} at ${formatTime(first.at)} UTC`
      : "the files: not known until a day after a sweep has recorded their size",
  ];
}

function describeArchived({ archived, catalog }: Stats): string[] {
  if (catalog === "outdated") return ["not known until `coldthread init` has upgraded the catalog"];
  if (catalog === "denied") return ["not known to this role"];
  if (!archived?.ratio) return ["nothing yet"];
  const { archives, threads, sourceBytes, storedBytes, ratio, coldThreads, damaged } = archived;
  const sizes = `${formatSize(sourceBytes)} stored as ${formatSize(storedBytes)} (${ratio.toFixed(1)}×)`;
  return [
    `${counted(threads, "thread")} in ${counted(archives, "archive")}: ${sizes}`,
    `rows of ${formatCount(coldThreads)} of them have left Postgres`,
    ...(damaged > 0 ? [`${counted(damaged, "archive")} DAMAGED: see \`coldthread list\``] : []),
  ];
}

function describeCost({ monthlyCost: { prices, postgres, store, coldInPostgres } }: Stats): string[] {
  const money = (cost: number): string =>
    `${cost > 0 && cost < 0.01 ? "under 0.01" : cost.toFixed(2)} ${prices.currency}`;
  return [
    `Postgres: ${money(postgres)}, at ${prices.postgres} a GB (prices.postgres)`,
    ...(store !== null ? [`the store: ${money(store)}, at ${prices.store} a GB (prices.store)`] : []),
    ...(coldInPostgres ? [`the rows that left would cost ${money(coldInPostgres)} in Postgres, uncompressed`] : []),
  ];
}

function threadsAndSize({ threads, bytes }: Tally): string {
  return `${counted(threads, "thread")} (${formatSize(bytes)})`;
}

function formatCount(count: number): string {
  return count.toLocaleString("en-US");
}
