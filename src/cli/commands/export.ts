import type { Command } from "commander";
import { counted, quoted } from "../../base/text.js";
import type { ExportReport } from "../../compliance/export.js";
import { formatSize } from "../../settings/size.js";
import type { SelectionFlags } from "../options.js";
import { examples, selectionOf, withSelectionOptions } from "../options.js";
import { reportProblems, unlabelledLines } from "../output.js";
import { printResult, watched, withContext } from "../session.js";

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
      const request = { ...(await selectionOf(flags, ids)), signingKey };
      const report = await withContext(command, (context) =>
        watched("Exporting", async (watch) => exportBundle(context, request, await openFolderSink(flags.out), watch)),
      );
      await printResult(command, { ...report, out: flags.out }, (result) => [
        ...describe(result),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      reportProblems(report.failures);
    });
}

function describe(report: ExportReport & { out: string }): string[] {
  const { exported, out, files, bytes, incomplete, failed, sha256, signer } = report;
  return [
    `Exported ${counted(exported, "thread")} to ${quoted(out)} (${counted(files, "file")}, ${formatSize(bytes)}).`,
    ...(incomplete > 0 ? [`Transcripts that are not complete, and say why: ${incomplete}.`] : []),
    ...(failed > 0 ? [`Left out, and named in README.txt: ${failed}.`] : []),
    `SHA-256 of SHA256SUMS: ${sha256}`,
    signer ? `Signed with the key:   ${signer}` : "Not signed: give the recipient that SHA-256 by another route.",
  ];
}
