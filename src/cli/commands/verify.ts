// The commands `verify` and `drill`.
import { type Command, Option } from "commander";
import { UsageError } from "../../base/errors.js";
import { counted, quoted } from "../../base/text.js";
import type { BundleVerdict } from "../../compliance/verify-bundle.js";
import type { DrillReport, DrillRequest, DrillVerdict } from "../../maintenance/drill.js";
import type { VerifyReport } from "../../maintenance/verify.js";
import { formatSize } from "../../settings/units.js";
import { examples, parseShare, readNamedThreads, type ThreadFlags, withThreadOptions } from "../shared/flags.js";
import { formatRow, reportDamage, reportProblems } from "../shared/output.js";
import { printResult, withContext, withProgress } from "../shared/run-command.js";

interface VerifyFlags extends ThreadFlags {
  sample?: number;
  bundle?: string;
  publicKey?: string;
}

export function addVerify(program: Command): void {
  withThreadOptions(program.command("verify").argument("[id...]", "thread ids; by default, every archive"))
    .description("read archives back from the store and check every byte")
    .option("--sample <share>", "a random share of them, such as 5%", parseShare)
    .addOption(
      new Option("--bundle <folder>", "check an exported bundle instead, with no database or store").conflicts([
        "sample",
        "thread",
        "threadsFrom",
        "where",
      ]),
    )
    .option("--public-key <file>", "with --bundle: it must be signed with this Ed25519 key")
    .addHelpText("after", examples("verify", "verify --sample 5%", "verify 1f0c2a", "verify --bundle bundle"))
    .action(async (ids: string[], flags: VerifyFlags, command: Command) => {
      if (flags.bundle !== undefined || flags.publicKey !== undefined) return checkBundle(ids, flags, command);
      const request = { ...(await readNamedThreads(flags, ids)), sample: flags.sample };
      const { verify } = await import("../../maintenance/verify.js");
      const report = await withContext(command, (context) =>
        withProgress("Verifying", (watch) => verify(context, request, watch)),
      );
      await printResult(command, report, describeVerify);
      const damages = report.damages.map((damage) => ({ ...damage, code: "damaged", exitCode: 5, retryable: false }));
      reportProblems([...damages, ...report.failures]);
    });
}

function describeVerify({ checked, damaged, cold, failed, storedBytes }: VerifyReport): string[] {
  return [
    `Checked ${counted(checked, "archive")} (${formatSize(storedBytes)}): ${damaged > 0 ? damaged : "none"} damaged.`,
    ...(cold > 0 ? [`Not read, because they are in cold storage: ${cold}.`] : []),
    ...(failed > 0 ? [`Could not be read: ${failed}.`] : []),
  ];
}

async function checkBundle(ids: string[], { bundle, publicKey }: VerifyFlags, command: Command): Promise<void> {
  if (bundle === undefined) throw new UsageError("--public-key is for a bundle", { hint: "Add --bundle FOLDER." });
  if (ids.length > 0) throw new UsageError("A bundle is checked whole", { hint: "Leave the thread ids out." });
  const [{ verifyBundle }, { readPublicKey }] = await Promise.all([
    import("../../compliance/verify-bundle.js"),
    import("../../compliance/signing-keys.js"),
  ]);
  const verdict = await verifyBundle(bundle, publicKey === undefined ? undefined : await readPublicKey(publicKey));
  await printResult(command, verdict, describeBundle);
  reportDamage(verdict.damages);
}

function describeBundle({ checked, damaged, sha256, signer, trusted }: BundleVerdict): string[] {
  if (damaged > 0) return [`The bundle is not as it was exported: ${counted(damaged, "problem")}.`];
  const lines = [
    `Checked ${counted(checked, "file")}: none changed, missing or added.`,
    `SHA-256 of SHA256SUMS: ${sha256}`,
  ];
  if (!signer) return [...lines, "Not signed: compare that SHA-256 with the one that the export printed."];
  const trust = trusted
    ? "That is the key that you gave."
    : "That key came with the bundle. Give yours with --public-key.";
  return [...lines, `Signed with the key:   ${signer}`, trust];
}

const VERDICTS: Record<DrillVerdict, string> = {
  identical: "identical",
  movedOn: "moved on",
  countsOnly: "counts only",
  different: "DIFFERENT",
  damaged: "DAMAGED",
};

export function addDrill(program: Command): void {
  withThreadOptions(program.command("drill").argument("[id...]", "thread ids; by default, threads that are still live"))
    .description("restore a sample into a scratch schema, compare it with the live rows, and remove it")
    .option("--sample <size>", "a share or a number of threads, such as 5% or 20 (default: 100)", parseSample)
    .addHelpText("after", examples("drill --sample 5%", "drill 1f0c2a", "archive --keep-rows && coldthread drill"))
    .action(async (ids: string[], flags: ThreadFlags & Pick<DrillRequest, "sample">, command: Command) => {
      const request = { ...(await readNamedThreads(flags, ids)), sample: flags.sample };
      const { drill } = await import("../../maintenance/drill.js");
      const report = await withContext(command, (context) =>
        withProgress("Drilling", (watch) => drill(context, request, watch)),
      );
      await printResult(command, report, describeDrill);
      const faults = report.threads
        .filter(({ verdict }) => verdict === "different" || verdict === "damaged")
        .map(({ threadId, verdict, detail }) => {
          const differs = `Thread ${quoted(threadId)} differs from its archive (${detail}). If the application edited it, run \`coldthread archive --keep-rows\` and drill again.`;
          return { message: verdict === "damaged" ? detail : differs, code: "damaged", exitCode: 5, retryable: false };
        });
      if (!report.passed) process.exitCode = 1;
      reportProblems([...faults, ...report.failures]);
    });
}

function parseSample(text: string): DrillRequest["sample"] {
  if (text.endsWith("%")) return { share: parseShare(text) };
  if (/^[1-9]\d{0,8}$/.test(text)) return { count: Number(text) };
  throw new UsageError(`--sample cannot be ${quoted(text)}`, {
    hint: "Give a share, such as 5%, or a number of threads, such as 20.",
  });
}

function describeDrill(report: DrillReport): string[] {
  const { threads, drilled, sampled, population, matchedRows, passed, different, damaged } = report;
  const withSchema = new Set(threads.map(({ schema }) => schema)).size > 1;
  const rows = threads.map(({ schema, threadId, verdict, detail }) => [
    VERDICTS[verdict],
    withSchema ? `${schema}: ${threadId}` : threadId,
    verdict === "damaged" ? "the archive cannot be restored" : detail,
  ]);
  const table = [["VERDICT", "THREAD", "DETAIL"], ...rows].map((cells) => formatRow(cells, [11, 36]));
  const tally = Object.entries(VERDICTS)
    .filter(([verdict]) => report[verdict as DrillVerdict] > 0)
    .map(([verdict, words]) => `${report[verdict as DrillVerdict]} ${words.toLowerCase()}`);
  const outcome = passed ? "passed" : different + damaged > 0 ? "FAILED" : "is incomplete";
  return [
    ...(drilled > 0 ? [...table, ""] : []),
    `The drill ${outcome}: ${drilled} of ${counted(population, "thread")} drilled${drilled > 0 ? ` (${tally.join(", ")})` : ""}.`,
    ...(drilled < sampled ? [`${counted(sampled - drilled, "thread")} of the sample did not reach a verdict.`] : []),
    drilled > 0 && report.countsOnly === drilled
      ? "None had live rows to compare with. For that, run `coldthread archive --keep-rows` and drill again."
      : `${counted(matchedRows, "restored row")} equalled the live ones in every column.`,
    "The scratch schema is gone, and no live row was changed.",
  ];
}
