import type { Command } from "commander";
import { DamagedError, toProblem, UnavailableError, UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { Head } from "../../catalog/journal-chain.js";
import type { ListedEntry } from "../../compliance/list-journal.js";
import { describeDetails } from "../../compliance/list-journal.js";
import type { JournalVerdict } from "../../compliance/verify-journal.js";
import { describeUncopied } from "../../compliance/verify-journal.js";
import {
  examples,
  namedThreads,
  type PeriodFlags,
  periodOf,
  positiveInteger,
  repeatable,
  type ThreadFlags,
  withPeriodOptions,
  withThreadOptions,
} from "../options.js";
import { print, reportProblems, row } from "../output.js";
import { type GlobalFlags, printResult, wantsJson, withContext } from "../session.js";

interface ListFlags extends ThreadFlags, PeriodFlags {
  digest?: string[];
  action?: string[];
  after?: number;
  limit?: number;
  newestFirst?: boolean;
}

const HEADINGS = ["ENTRY", "TIME (UTC)", "ACTION", "ACTOR", "CASE", "SCHEMA", "THREAD", "DETAILS"];
const WIDTHS = [-7, 19, 13, 12, 10, 8, 12];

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
    .action(list);
  journal
    .command("verify")
    .description("copy new entries to the store, check the hash chain, and compare it with its copies")
    .option("--expect <entry:hash>", "a head that an earlier check printed; the chain must still hold it", parseHead)
    .addHelpText("after", examples("journal verify"))
    .action(async ({ expect }: { expect?: Head }, command: Command) => {
      const { verifyJournal } = await import("../../compliance/verify-journal.js");
      const verdict = await withContext(command, (context) => verifyJournal(context, { expect }));
      await printResult(command, verdict, describeVerdict);
      reportVerdict(verdict);
    });
}

export function reportDamage(faults: { message: string }[]): void {
  reportProblems(faults.map(({ message }) => toProblem(new DamagedError(`${message}.`))));
}

/** Exit 5 for damage, and 1 for entries that could not be checked. */
export function reportVerdict(verdict: JournalVerdict): void {
  const { sound, faults, copyProblem } = verdict;
  reportDamage(faults);
  if (sound || faults.length > 0) return;
  const hint = copyProblem ? `Copying failed: ${copyProblem}` : "Run it again.";
  reportProblems([toProblem(new UnavailableError(describeUncopied(verdict), { hint }))]);
}

async function list(ids: string[], flags: ListFlags, command: Command): Promise<void> {
  const { actor, case: caseName } = command.optsWithGlobals<GlobalFlags>();
  const actions = flags.action?.flatMap((names) => names.split(",")).map((name) => name.trim().toLowerCase());
  const named = await namedThreads(flags, ids);
  const filter = { ...named, ...periodOf(flags), digests: flags.digest, actions, actor, case: caseName };
  const { listJournal } = await import("../../compliance/list-journal.js");
  const line = (entry: ListedEntry): string => {
    const time = entry.at.slice(0, 19).replace("T", " ");
    const thread = entry.threadId ?? entry.thread?.slice(0, 12) ?? "-";
    const cells = [String(entry.seq), time, entry.action, entry.actor, entry.case ?? "-", entry.schema ?? "-", thread];
    return row([...cells, describeDetails(entry)], WIDTHS);
  };
  const json = wantsJson(command);
  await withContext(command, async (context) => {
    let count = 0;
    for await (const entry of listJournal(context, filter, flags)) {
      if (count++ === 0 && !json) await print(row(HEADINGS, WIDTHS));
      await print(json ? JSON.stringify(entry) : line(entry));
    }
    if (count === 0 && !json) await print("No entries.");
  });
}

function describeVerdict({ faults, firstBadEntry, entries, head, copiedThrough, uncopied }: JournalVerdict): string[] {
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

function parseHead(text: string): Head {
  const [, seq, hash] = /^([1-9]\d{0,14}):([0-9a-f]{64})$/.exec(text.trim().toLowerCase()) ?? [];
  if (hash) return { seq: Number(seq), hash };
  throw new UsageError(`--expect cannot be ${quoted(text)}`, {
    hint: "Give the head as `coldthread journal verify` printed it: a number, a colon and 64 digits.",
  });
}
