import { type Command, Option } from "commander";
import { UsageError } from "../../base/errors.js";
import { counted } from "../../base/text.js";
import type { BundleVerdict } from "../../compliance/verify-bundle.js";
import type { VerifyReport } from "../../maintenance/verify.js";
import { formatSize } from "../../settings/size.js";
import { examples, namedThreads, parseShare, type ThreadFlags, withThreadOptions } from "../options.js";
import { reportProblems } from "../output.js";
import { printResult, watched, withContext } from "../session.js";
import { reportDamage } from "./journal.js";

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
      const request = { ...(await namedThreads(flags, ids)), sample: flags.sample };
      const { verify } = await import("../../maintenance/verify.js");
      const report = await withContext(command, (context) =>
        watched("Verifying", (watch) => verify(context, request, watch)),
      );
      await printResult(command, report, describe);
      const damages = report.damages.map((damage) => ({ ...damage, code: "damaged", exitCode: 5, retryable: false }));
      reportProblems([...damages, ...report.failures]);
    });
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

function describe({ checked, damaged, cold, failed, storedBytes }: VerifyReport): string[] {
  return [
    `Checked ${counted(checked, "archive")} (${formatSize(storedBytes)}): ${damaged > 0 ? damaged : "none"} damaged.`,
    ...(cold > 0 ? [`Not read, because they are in cold storage: ${cold}.`] : []),
    ...(failed > 0 ? [`Could not be read: ${failed}.`] : []),
  ];
}
