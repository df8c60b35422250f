import type { Command } from "commander";
import { forEachItem } from "../../chunks.js";
import {
  ColdthreadError,
  jsonFor,
  NotFoundError,
  type Problem,
  RefusedError,
  toProblem,
  UsageError,
} from "../../errors.js";
import type { Context } from "../../operations/context.js";
import type { ErasureReceipt, Receipt } from "../../operations/erasing/receipt.js";
import { counted, quoted } from "../../text.js";
import type { SelectionFlags } from "../options.js";
import {
  examples,
  namedThreads,
  repeatable,
  selectionOf,
  type ThreadFlags,
  withSelectionOptions,
  withThreadOptions,
} from "../options.js";
import { complain, print, reportProblems } from "../output.js";
import { printResult, wantsJson, watched, withContext } from "../session.js";
import { describeReceipt, describeRequest, describeUntouched } from "../views/receipt.js";

type EraseFlags = SelectionFlags & { reason?: string; preview?: string; unrelatedTo?: string[] } & Partial<
    Record<"yes" | "overrideRetention" | "dryRun" | "pending" | "cancel", boolean>
  >;

import type { Selection } from "../../operations/selection/select.js";

export function addErase(program: Command): void {
  withSelectionOptions(program.command("erase").argument("[id...]", "thread ids"))
    .description("destroy threads for good, live and archived; with --where, those that the person owns")
    .option("--reason <text>", "why, for the journal")
    .option("--yes", "really do it")
    .option("--dry-run", "say what would happen, and change nothing")
    .option("--override-retention", "also inside the retention period; nothing overrides a hold or a lock")
    .option("--preview <code>", "from a dry run: refuse if anything else would go now")
    .option(
      "--unrelated-to <case>",
      "confirm that unlabelled threads are no part of this case's filter hold; repeatable",
      repeatable,
    )
    .option("--pending", "take up the erasures that a hold, a lock, a run or a failure left pending")
    .option("--cancel", "withdraw an erasure that is waiting for a hold: one thread's, or that of a --where")
    .addHelpText(
      "after",
      examples(
        'erase --where user_id=u42 --reason "request 881" --override-retention --dry-run',
        'erase 1f0c2a --reason "request 881" --override-retention --yes',
        "erase --pending --yes",
      ),
    )
    .action(async (ids: string[], flags: EraseFlags, command: Command) => {
      const selection = await selectionOf(flags, ids);
      checkFlags(flags, selection);
      const { erase, erasePending, cancelErasure, cancelErasures } = await import("../../operations/erase.js");
      const { reason = "", overrideRetention, dryRun, preview, unrelatedTo } = flags;
      await withContext(command, async (context: Context) => {
        if (flags.cancel && selection.where) {
          const result = await cancelErasures(context, { where: selection.where, reason });
          return printResult(
            command,
            result,
            ({ cancelled }) => `The request is withdrawn. ${counted(cancelled, "thread")} will not be erased.`,
          );
        }
        if (flags.cancel) {
          const cancelled = await cancelErasure(context, { threadId: selection.threadIds?.[0] ?? "", reason });
          return printResult(command, cancelled, ({ threadId }) => `Thread ${quoted(threadId)} will not be erased.`);
        }
        const request = { ...selection, reason, overrideRetention, dryRun, preview, unrelatedTo };
        await watched("Erasing", async ({ signal }) => {
          const receipts: AsyncGenerator<Receipt, ErasureReceipt | undefined> = flags.pending
            ? erasePending(context, dryRun, signal)
            : erase(context, request, signal);
          await printReceipts(
            command,
            receipts,
            flags.pending ? "No thread's erasure is pending." : "No thread matches.",
          );
        });
      });
    });
}

export function addReceipt(program: Command): void {
  withThreadOptions(program.command("receipt").argument("[receipt-id]", "as an erasure printed it"))
    .description("show an erasure's receipt again: by its id, or by the labels or thread ids that were erased")
    .addHelpText("after", examples("receipt --where user_id=u42", "receipt 5f1c9a0b7d3e4c2a8b6f0e1d2c3b4a59 --json"))
    .action(async (id: string | undefined, flags: ThreadFlags, command: Command) => {
      const selection = await namedThreads(flags);
      const { erasureReceipt, erasureReceipts } = await import("../../operations/receipts.js");
      const receipts = await withContext(command, async (context) =>
        id === undefined ? erasureReceipts(context, selection) : [await erasureReceipt(context, id)],
      );
      if (receipts.length === 0)
        throw new NotFoundError("No erasure was asked for in that way", {
          hint: "Give the same --where or ids, or the receipt's id.",
        });
      for (const receipt of receipts) {
        await printResult(command, receipt, ({ threads }) => [
          ...threads.flatMap(describeReceipt),
          ...describeRequest(receipt),
          ...describeUntouched(threads.at(-1)),
        ]);
      }
    });
}

function checkFlags({ pending, cancel, yes, dryRun }: EraseFlags, { threadIds, where }: Selection): void {
  if (pending && (threadIds || where || cancel)) {
    throw new UsageError("--pending takes up every pending erasure", { hint: "Leave out the threads, or --pending." });
  }
  if (cancel && ((threadIds?.length ?? 0) + Number(where !== undefined) !== 1 || dryRun)) {
    throw new UsageError("--cancel applies to a single thread or one --where, and has no dry run", {
      hint: "Name exactly one.",
    });
  }
  if (!yes && !dryRun && !cancel) {
    throw new UsageError("An erasure cannot be undone", {
      hint: "Add --dry-run to see what would go, or --yes to erase.",
    });
  }
}

async function printReceipts(
  command: Command,
  receipts: AsyncGenerator<Receipt, ErasureReceipt | undefined>,
  ifNone: string,
): Promise<void> {
  const json = wantsJson(command);
  const problems: (Problem & { threadId?: string })[] = [];
  let last: Receipt | undefined;
  let destroys = false;
  const whole = await forEachItem(receipts, async (receipt) => {
    last = receipt;
    destroys ||= !receipt.problem || receipt.destroyed.rows + receipt.destroyed.archives > 0;
    if (receipt.problem)
      problems.push({ ...receipt.problem, threadId: receipt.threadId ?? (receipt.digest.slice(0, 12) || undefined) });
    await print(json ? jsonFor("cli", receipt) : describeReceipt(receipt).join("\n"));
  });
  const lines = [...(last || json ? [] : [ifNone]), ...(whole ? describeRequest(whole) : [])];
  // In JSON each line of stdout is a thread's receipt, which has all that a request by id has to say.
  if (json && whole?.selection.where) for (const line of lines.filter(Boolean)) complain(line);
  if (!json) await print([...lines, ...(destroys ? describeUntouched(last) : [])].join("\n"));
  const store = whole?.longTermStore;
  if (store && problems.length === 0 && ["pending", "refused", "failed"].includes(store.outcome)) {
    problems.push(toProblem(new (store.outcome === "failed" ? ColdthreadError : RefusedError)(store.notes[0] ?? "")));
  }
  reportProblems(problems);
}
