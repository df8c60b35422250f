// The commands `journal`, `export` and `report`.
import { lstat, open, rename, rm } from "node:fs/promises";
import { resolve } from "node:path";
import type { Command } from "commander";
import { toProblem, UnavailableError, UsageError } from "../../base/errors.js";
import { counted, quoted } from "../../base/text.js";
import type { ChainHead } from "../../catalog/journal-chain.js";
import type { ExportReport } from "../../compliance/export.js";
import type { ListedEntry } from "../../compliance/list-journal.js";
import type { Report } from "../../compliance/report.js";
import type { JournalVerdict } from "../../compliance/verify-journal.js";
import { formatSize } from "../../settings/units.js";
import {
  examples,
  type PeriodFlags,
  parsePeriod,
  parseSelection,
  positiveInteger,
  readNamedThreads,
  repeatable,
  type SelectionFlags,
  type ThreadFlags,
  withPeriodOptions,
  withSelectionOptions,
  withThreadOptions,
} from "../shared/flags.js";
import { formatRow, print, reportDamage, reportProblems, unlabelledLines } from "../shared/output.js";
import { type GlobalFlags, printResult, wantsJson, withContext, withProgress } from "../shared/run-command.js";

interface JournalListFlags extends ThreadFlags, PeriodFlags {
  digest?: string[];
  action?: string[];
  after?: number;
  limit?: number;
  newestFirst?: boolean;
}

const JOURNAL_HEADINGS = ["ENTRY", "TIME (UTC)", "ACTION", "ACTOR", "CASE", "SCHEMA", "THREAD", "DETAILS"];
const JOURNAL_WIDTHS = [-7, 19, 13, 12, 10, 8, 12];

export function addJournal(program: Command): void {
  const journal = program
    .command("journal")
    .description("list and verify the audit trail")
    .addHelpText("after", examples("journal list 1f0c2a", "journal verify"));
  withPeriodOptions(withThreadOptions(journal.command("list").argument("[id...]", "thread ids")))
    .description("list who did what; here --actor and --case are filters")
    .option(
      "--digest <hex>",
      "only the thread whose digest begins so; repeatable",
      (text: string, earlier?: string[]) => repeatable(parseDigest(text), earlier),
    )
    .option("--action <names>", "only these actions, such as replay,export", repeatable)
    .option("--after <entry>", "carry on after this entry", positiveInteger("--after"))
    .option("--limit <count>", "at most this many", positiveInteger("--limit"))
    .option("--newest-first", "begin at the end")
    .addHelpText(
      "after",
      examples("journal list 1f0c2a", "journal list --action replay,export --actor dana --since 2026-03-01"),
    )
    .action(listEntries);
  journal
    .command("verify")
    .description("copy new entries to the store, check the hash chain, and compare it with its copies")
    .option("--expect <entry:hash>", "a head that an earlier check printed; the chain must still hold it", parseHead)
    .addHelpText("after", examples("journal verify"))
    .action(async ({ expect }: { expect?: ChainHead }, command: Command) => {
      const { verifyJournal } = await import("../../compliance/verify-journal.js");
      const result = await withContext(command, (context) => verifyJournal(context, { expect }));
      await printResult(command, result, describeJournalCheck);
      await reportJournalProblems(result);
    });
}

/** Exit 5 for damage, and 1 for entries that could not be checked. */
async function reportJournalProblems(result: JournalVerdict): Promise<void> {
  const { sound, faults, copyProblem } = result;
  reportDamage(faults);
  if (sound || faults.length > 0) return;
  const { describeUncopied } = await import("../../compliance/verify-journal.js");
  const hint = copyProblem ? `Copying failed: ${copyProblem}` : "Run it again.";
  reportProblems([toProblem(new UnavailableError(describeUncopied(result), { hint }))]);
}

async function listEntries(ids: string[], flags: JournalListFlags, command: Command): Promise<void> {
  const { actor, case: caseName } = command.optsWithGlobals<GlobalFlags>();
  const actions = flags.action?.flatMap((names) => names.split(",")).map((name) => name.trim().toLowerCase());
  const named = await readNamedThreads(flags, ids);
  const filter = { ...named, ...parsePeriod(flags), digests: flags.digest, actions, actor, case: caseName };
  const { describeDetails, listJournal } = await import("../../compliance/list-journal.js");
  const line = (entry: ListedEntry): string => {
    const time = entry.at.slice(0, 19).replace("T", " ");
    const thread = entry.threadId ?? entry.thread?.slice(0, 12) ?? "-";
    const cells = [String(entry.seq), time, entry.action, entry.actor, entry.case ?? "-", entry.schema ?? "-", thread];
    return formatRow([...cells, describeDetails(entry)], JOURNAL_WIDTHS);
  };
  const json = wantsJson(command);
  await withContext(command, async (context) => {
    let count = 0;
    for await (const entry of listJournal(context, filter, flags)) {
      if (count++ === 0 && !json) await print(formatRow(JOURNAL_HEADINGS, JOURNAL_WIDTHS));
      await print(json ? JSON.stringify(entry) : line(entry));
    }
    if (count === 0 && !json) await print("No entries.");
  });
}

function describeJournalCheck({
  faults,
  firstBadEntry,
  entries,
  head,
  copiedThrough,
  uncopied,
}: JournalVerdict): string[] {
  if (faults.length > 0) {
    return [
      `The journal is damaged. The first bad entry is ${firstBadEntry}.`,
      "Keep a dump of coldthread.journal as evidence. `coldthread rebuild` then brings back what either side still has.",
    ];
  }
  return [
    uncopied > 0
      ? `The journal is not fully checked. No fault was found, but the store's copies end at entry ${copiedThrough}.`
      : `The journal is sound. Entries checked: ${entries.toLocaleString("en-US")}.`,
    ...(entries > 0 ? [`Head, to keep elsewhere for --expect: ${head.seq}:${head.hash}`] : []),
  ];
}

function parseDigest(text: string): string {
  if (/^[0-9a-f]{8,64}$/i.test(text)) return text.toLowerCase();
  throw new UsageError(`--digest cannot be ${quoted(text)}`, {
    hint: "Give its first 8 or more hex digits, as the list shows them.",
  });
}

function parseHead(text: string): ChainHead {
  const [, seq, hash] = /^([1-9]\d{0,14}):([0-9a-f]{64})$/.exec(text.trim().toLowerCase()) ?? [];
  if (hash) return { seq: Number(seq), hash };
  throw new UsageError(`--expect cannot be ${quoted(text)}`, {
    hint: "Give the head as `coldthread journal verify` printed it: a number, a colon and 64 digits.",
  });
}

export function addExport(program: Command): void {
  withSelectionOptions(program.command("export").argument("[id...]", "thread ids, live or archived"))
    .description("write an evidence bundle: archives, transcripts, journal entries and checksums")
    .requiredOption("--out <folder>", "a new or empty folder")
    .option("--sign <key-file>", "sign the checksums with this private Ed25519 key")
    .addHelpText(
      "after",
      examples("export 1f0c2a --out bundle --case AUD-12", "export --where user_id=42 --out bundle --sign signing.pem"),
    )
    .action(async (ids: string[], flags: SelectionFlags & { out: string; sign?: string }, command: Command) => {
      const [{ exportBundle }, { openFolderSink }, { readSigningKey }] = await Promise.all([
        import("../../compliance/export.js"),
        import("../../compliance/bundle.js"),
        import("../../compliance/signing-keys.js"),
      ]);
      const signingKey = flags.sign === undefined ? undefined : await readSigningKey(flags.sign);
      const request = { ...(await parseSelection(flags, ids)), signingKey };
      const report = await withContext(command, (context) =>
        withProgress("Exporting", async (watch) =>
          exportBundle(context, request, await openFolderSink(flags.out), watch),
        ),
      );
      await printResult(command, { ...report, out: flags.out }, (result) => [
        ...describeExport(result),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      reportProblems(report.failures);
    });
}

function describeExport(report: ExportReport & { out: string }): string[] {
  const { exported, out, files, bytes, incomplete, failed, sha256, signer } = report;
  return [
    `Exported ${counted(exported, "thread")} to ${quoted(out)} (${counted(files, "file")}, ${formatSize(bytes)}).`,
    ...(incomplete > 0 ? [`Transcripts that are not complete, and say why: ${incomplete}.`] : []),
    ...(failed > 0 ? [`Left out, and named in README.txt: ${failed}.`] : []),
    `SHA-256 of SHA256SUMS: ${sha256}`,
    signer ? `Signed with the key:   ${signer}` : "Not signed: give the recipient that SHA-256 by another route.",
  ];
}

interface ReportFlags extends PeriodFlags {
  html?: string;
  csv?: string;
}

export function addReport(program: Command): void {
  withPeriodOptions(program.command("report"))
    .description("sum up a period for an auditor: what was archived, verified, read, held, erased and is overdue")
    .option("--html <file>", "write one self-contained page, for reading or printing")
    .option("--csv <file>", "write every line, safe to open in a spreadsheet")
    .addHelpText("after", examples("report --since 2026-01-01 --until 2026-04-01 --html q1.html --csv q1.csv"))
    .action(async (flags: ReportFlags, command: Command) => {
      const period = parsePeriod(flags);
      if (flags.html && flags.csv && resolve(flags.html) === resolve(flags.csv)) {
        throw new UsageError("--html and --csv name the same file", { hint: "Give each its own." });
      }
      const [{ report }, { AttachedCsv, CSV_HEADER, csvRow, renderReport }] = await Promise.all([
        import("../../compliance/report.js"),
        import("../../compliance/report-files.js"),
      ]);
      const result = await withOutputFile(flags.html, (html) =>
        withOutputFile(flags.csv, async (csv) => {
          await csv?.(CSV_HEADER);
          const attached = new AttachedCsv();
          const result = await withContext(command, (context) =>
            report(context, period, (line) => {
              if (html) attached.add(line);
              return csv?.(csvRow(line));
            }),
          );
          await html?.(renderReport(result, attached.text));
          return result;
        }),
      );
      const lines = await describeReport(result, flags);
      await printResult(command, result, () => lines);
      await reportJournalProblems(result.journal);
    });
}

async function describeReport(report: Report, { html, csv }: ReportFlags): Promise<string[]> {
  const { describePeriod, describeSoundJournal, formatTotals } = await import("../../compliance/report.js");
  const files = [html, csv].flatMap((file) => (file ? quoted(file) : []));
  return [
    describePeriod(report),
    report.journal.sound ? describeSoundJournal(report) : describeUnsoundJournal(report),
    ...formatTotals(report).map(([label, count]) => formatRow([count, label], [-9])),
    files.length > 0
      ? `Wrote ${files.join(" and ")}.`
      : "Add --html FILE or --csv FILE for the lines behind the figures.",
  ];
}

function describeUnsoundJournal({ journal }: Report): string {
  if (journal.faults.length > 0) return "The journal is damaged, so these figures may be wrong.";
  return "The journal is not fully checked, so these figures may be incomplete.";
}

type Write = (text: string) => Promise<void>;

const FLUSH_CHARACTERS = 1 << 16;

/**
 * Lets `work` write a file that only its owner may read. An earlier file is replaced only once `work` has succeeded.
 * With no path, `work` gets nothing to write with.
 */
async function withOutputFile<T>(path: string | undefined, work: (write?: Write) => Promise<T>): Promise<T> {
  if (path === undefined) return work();
  const explain = (cause: NodeJS.ErrnoException): never => {
    const hint = "Name a file in a folder that exists, and that this user may write to.";
    throw new UsageError(`Cannot write ${quoted(path)} (${cause.code})`, { hint, cause });
  };
  // A pipe, a device or a link must not be replaced.
  const existing = await lstat(path).catch((cause: NodeJS.ErrnoException) =>
    cause.code === "ENOENT" ? null : explain(cause),
  );
  const direct = path === "" || existing?.isFile() === false;
  const draft = direct ? path : `${path}.${process.pid}.unfinished`;
  const file = await open(draft, direct ? "w" : "wx", 0o600).catch(explain);
  let pending = "";
  const flush = async (): Promise<void> => {
    await file.writeFile(pending).catch(explain);
    pending = "";
  };
  try {
    const result = await work(async (text) => {
      pending += text;
      if (pending.length >= FLUSH_CHARACTERS) await flush();
    });
    await flush();
    await file.close();
    if (!direct) await rename(draft, path).catch(explain);
    return result;
  } finally {
    await file.close();
    if (!direct) await rm(draft, { force: true });
  }
}
