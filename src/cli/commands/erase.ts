// The commands `erase` and `receipt`.
import type { Command } from "commander";
import { forEachItem } from "../../base/collections.js";
import {
  ColdthreadError,
  jsonFor,
  NotFoundError,
  type Problem,
  RefusedError,
  toProblem,
  UsageError,
} from "../../base/errors.js";
import { counted, printable, quoted } from "../../base/text.js";
import type { ErasureOutcome, ErasureReceipt, Receipt } from "../../compliance/receipts.js";
import type { Context } from "../../core/context.js";
import type { Selection } from "../../core/select.js";
import {
  examples,
  parseSelection,
  readNamedThreads,
  repeatable,
  type SelectionFlags,
  type ThreadFlags,
  withSelectionOptions,
  withThreadOptions,
} from "../shared/flags.js";
import { formatTime, print, printNotice, reportProblems, unlabelledLines } from "../shared/output.js";
import { printResult, wantsJson, withContext, withProgress } from "../shared/run-command.js";

type EraseFlags = SelectionFlags & { reason?: string; preview?: string; unrelatedTo?: string[] } & Partial<
    Record<"yes" | "overrideRetention" | "dryRun" | "pending" | "cancel", boolean>
  >;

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
      const selection = await parseSelection(flags, ids);
      checkEraseFlags(flags, selection);
      const { erase } = await import("../../compliance/erase.js");
      const { erasePending, cancelErasure, cancelErasures } = await import("../../compliance/erase-pending.js");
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
        await withProgress("Erasing", async ({ signal }) => {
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
      const selection = await readNamedThreads(flags);
      const { erasureReceipt, erasureReceipts } = await import("../../compliance/receipts.js");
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

function checkEraseFlags({ pending, cancel, yes, dryRun }: EraseFlags, { threadIds, where }: Selection): void {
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
  const requestReceipt = await forEachItem(receipts, async (receipt) => {
    last = receipt;
    destroys ||= !receipt.problem || receipt.destroyed.rows + receipt.destroyed.archives > 0;
    if (receipt.problem)
      problems.push({ ...receipt.problem, threadId: receipt.threadId ?? (receipt.digest.slice(0, 12) || undefined) });
    await print(json ? jsonFor("cli", receipt) : describeReceipt(receipt).join("\n"));
  });
  const lines = [...(last || json ? [] : [ifNone]), ...(requestReceipt ? describeRequest(requestReceipt) : [])];
  // In JSON each line of stdout is a thread's receipt, which has all that a request by id has to say.
  if (json && requestReceipt?.selection.where) for (const line of lines.filter(Boolean)) printNotice(line);
  if (!json) await print([...lines, ...(destroys ? describeUntouched(last) : [])].join("\n"));
  const store = requestReceipt?.longTermStore;
  if (store && problems.length === 0 && ["pending", "refused", "failed"].includes(store.outcome)) {
    problems.push(toProblem(new (store.outcome === "failed" ? ColdthreadError : RefusedError)(store.notes[0] ?? "")));
  }
  reportProblems(problems);
}

const HEADINGS: Record<ErasureOutcome, string> = {
  erased: "Erased",
  pending: "Pending",
  refused: "Refused",
  failed: "Failed",
  "would-erase": "Would erase",
};

/** A dry run records nothing, so nothing is pending after it. */
const DRY_HEADINGS: Record<ErasureOutcome, string> = { ...HEADINGS, pending: "Would wait", refused: "Would refuse" };

function describeReceipt(receipt: Receipt): string[] {
  const { threadId, schema, digest, outcome, dryRun, destroyed, remains } = receipt;
  const rest = digest ? "the rest of an erased thread" : `the long-term store, for receipt ${receipt.receiptId}`;
  const name = threadId === null ? rest : quoted(threadId);
  const heading = `${(dryRun ? DRY_HEADINGS : HEADINGS)[outcome]}: ${name}${receipt.copy ? `, a restored copy in schema ${quoted(schema ?? "")}` : ""}`;
  const destroyedParts = [
    destroyed.rows > 0 && counted(destroyed.rows, "live row"),
    destroyed.tableRows > 0 && `${counted(destroyed.tableRows, "row")} of the application's tables`,
    destroyed.archives > 0 && `${counted(destroyed.archives, "archive")} in the catalog`,
    destroyed.objectVersions > 0 && `${counted(destroyed.objectVersions, "object version")} in the store`,
    destroyed.uploads > 0 && `${counted(destroyed.uploads, "upload")} under way`,
  ].filter(Boolean);
  if (!digest || (receipt.problem && destroyedParts.length + remains.objectVersions.length === 0)) return [heading];
  const ifNothing = dryRun ? "whatever is left of it" : "nothing more: its content was already gone";
  const remainingParts = [
    ...remains.objectVersions.map(({ key, lockedUntil, legalHold }) => {
      const why = [lockedUntil && `locked until ${formatTime(lockedUntil)} UTC`, legalHold && "held by the store"];
      return [key, ...why.filter(Boolean)].join(", ");
    }),
    ...remains.copies.map(({ server, schema, as }) => {
      const place = `in schema ${quoted(schema)}${as === null ? "" : ` as ${quoted(as)}`}`;
      return server ? `a copy restored to ${server}, ${place}` : `perhaps a copy ${place}, which holds other rows now`;
    }),
    ...(remains.exportedBundles > 0 ? [counted(remains.exportedBundles, "exported bundle")] : []),
    ...remains.extracts.map(({ id, folder, at, actor }) =>
      folder === null
        ? `extract ${id}, which ${quoted(actor)} downloaded at ${formatTime(at)} UTC`
        : `extract ${id} in ${folder}, until \`coldthread extract\` runs on it again`,
    ),
    ...(remains.tables.length > 0
      ? [`perhaps rows in ${remains.tables.join(", ")}, which erasure.tables does not name`]
      : []),
  ];
  return [
    heading,
    `  digest     ${digest}`,
    `  ${dryRun ? "would go " : "destroyed"}  ${destroyedParts.join(", ") || ifNothing}`,
    ...remainingParts.map((what) => `  remains    ${printable(what)}`),
  ];
}

const SHOWN = 20;

/** What a request's receipt has besides its threads. */
function describeRequest({
  id,
  dryRun,
  preview,
  selection,
  participated,
  unlabelled,
  longTermStore,
  threads,
}: ErasureReceipt): string[] {
  const { items, vectors, outcome, notes } = longTermStore;
  const taken = `${counted(items, "item")} and ${counted(vectors, "vector")} in the long-term store`;
  const lines = [
    ...(items > 0 || outcome === "erased" || outcome === "would-erase"
      ? [`${dryRun ? "Would erase" : "Erased"}: ${taken}.`]
      : []),
    ...notes.map(printable),
    ...(participated.length > 0
      ? [
          `Not erased: ${counted(participated.length, "thread")} that the person took part in, and does not own alone. Each can be erased by its id.`,
        ]
      : []),
    ...participated.slice(0, SHOWN).map(({ schema, threadId }) => `  ${quoted(threadId)} in schema ${quoted(schema)}`),
    ...(participated.length > SHOWN
      ? [`  and ${participated.length - SHOWN} more, which \`coldthread threads\` lists`]
      : []),
    ...unlabelledLines(unlabelled, selection.where),
    ...(id ? [`Receipt: ${id}`] : []),
    ...(dryRun && selection.where && threads.length > 0
      ? [`To erase these and no others, add --preview ${preview} with --yes.`]
      : []),
  ];
  return lines.length > 0 ? ["", ...lines] : [];
}

function describeUntouched(last: Receipt | undefined): string[] {
  if (!last) return [];
  const { remains, at, actor, dryRun, ...receipt } = last;
  const by = `${formatTime(at)} UTC, by ${quoted(actor)}${receipt.case ? `, case ${quoted(receipt.case)}` : ""}.`;
  return [
    "",
    dryRun ? "Nothing was changed." : by,
    "Out of coldthread's reach:",
    ...remains.untouched.map((place) => `  ${place}`),
  ];
}
