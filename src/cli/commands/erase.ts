import type { Command } from "commander";
import { type Problem, UsageError } from "../../errors.js";
import type { Context } from "../../operations/context.js";
import type { Receipt } from "../../operations/erasing/receipt.js";
import { quoted } from "../../text.js";
import { examples, type NamedThreads, namedThreads, type ThreadFlags, withThreadOptions } from "../options.js";
import { print, reportProblems } from "../output.js";
import { printResult, wantsJson, watched, withContext } from "../session.js";
import { describeReceipt, describeUntouched } from "../views/receipt.js";

type EraseFlags = ThreadFlags & { reason?: string } & Partial<
    Record<"yes" | "overrideRetention" | "dryRun" | "pending" | "cancel", boolean>
  >;

export function addErase(program: Command): void {
  withThreadOptions(program.command("erase").argument("[id...]", "thread ids"))
    .description("destroy threads for good, live and archived, with a receipt for each")
    .option("--reason <text>", "why, for the journal")
    .option("--yes", "really do it")
    .option("--dry-run", "say what would happen, and change nothing")
    .option("--override-retention", "also inside the retention period; nothing overrides a hold or a lock")
    .option("--pending", "take up the erasures that a hold, a lock or a failure left pending")
    .option("--cancel", "withdraw one thread's erasure that is waiting for a hold")
    .addHelpText(
      "after",
      examples(
        'erase --where user_id=u42 --reason "request 881" --override-retention --dry-run',
        'erase 1f0c2a --reason "request 881" --override-retention --yes',
        "erase --pending --yes",
      ),
    )
    .action(async (ids: string[], flags: EraseFlags, command: Command) => {
      const named = await namedThreads(flags, ids);
      checkFlags(flags, named);
      const { erase, erasePending, cancelErasure } = await import("../../operations/erase.js");
      const { reason = "", overrideRetention, dryRun } = flags;
      await withContext(command, async (context: Context) => {
        if (flags.cancel) {
          const cancelled = await cancelErasure(context, { threadId: named.threadIds?.[0] ?? "", reason });
          return printResult(command, cancelled, ({ threadId }) => `Thread ${quoted(threadId)} will not be erased.`);
        }
        await watched("Erasing", ({ signal }) =>
          flags.pending
            ? printReceipts(command, erasePending(context, dryRun, signal), "No erasure is pending.")
            : printReceipts(
                command,
                erase(context, { ...named, reason, overrideRetention, dryRun }, signal),
                "No thread matches.",
              ),
        );
      });
    });
}

function checkFlags({ pending, cancel, yes, dryRun }: EraseFlags, { threadIds, where }: NamedThreads): void {
  if (pending && (threadIds || where || cancel)) {
    throw new UsageError("--pending takes up every pending erasure", { hint: "Leave out the threads, or --pending." });
  }
  if (cancel && (threadIds?.length !== 1 || where || dryRun)) {
    throw new UsageError("--cancel applies to a single thread, and has no dry run", { hint: "Name exactly one." });
  }
  if (!yes && !dryRun && !cancel) {
    throw new UsageError("An erasure cannot be undone", {
      hint: "Add --dry-run to see what would go, or --yes to erase.",
    });
  }
}

async function printReceipts(command: Command, receipts: AsyncIterable<Receipt>, ifNone: string): Promise<void> {
  const json = wantsJson(command);
  const problems: (Problem & { threadId?: string })[] = [];
  let last: Receipt | undefined;
  let destroys = false;
  for await (const receipt of receipts) {
    last = receipt;
    destroys ||= !receipt.problem || receipt.destroyed.rows + receipt.destroyed.archives > 0;
    if (receipt.problem)
      problems.push({ ...receipt.problem, threadId: receipt.threadId ?? receipt.digest.slice(0, 12) });
    await print(json ? JSON.stringify(receipt) : describeReceipt(receipt).join("\n"));
  }
  if (!json && !last) await print(ifNone);
  if (!json && last && destroys) await print(describeUntouched(last).join("\n"));
  reportProblems(problems);
}
