import type { ErasureOutcome, ErasureReceipt, Receipt } from "../../operations/erasing/receipt.js";
import { counted, printable, quoted } from "../../text.js";
import { formatTime, unlabelledLines } from "../output.js";

const HEADINGS: Record<ErasureOutcome, string> = {
  erased: "Erased",
  pending: "Pending",
  refused: "Refused",
  failed: "Failed",
  "would-erase": "Would erase",
};

/** A dry run records nothing, so nothing is pending after it. */
const DRY_HEADINGS: Record<ErasureOutcome, string> = { ...HEADINGS, pending: "Would wait", refused: "Would refuse" };

export function describeReceipt(receipt: Receipt): string[] {
  const { threadId, schema, digest, outcome, dryRun, destroyed, remains } = receipt;
  const rest = digest ? "the rest of an erased thread" : `the long-term store, for receipt ${receipt.receiptId}`;
  const name = threadId === null ? rest : quoted(threadId);
  const heading = `${(dryRun ? DRY_HEADINGS : HEADINGS)[outcome]}: ${name}${receipt.copy ? `, a restored copy in schema ${quoted(schema ?? "")}` : ""}`;
  const gone = [
    destroyed.rows > 0 && counted(destroyed.rows, "live row"),
    destroyed.tableRows > 0 && `${counted(destroyed.tableRows, "row")} of the application's tables`,
    destroyed.archives > 0 && `${counted(destroyed.archives, "archive")} in the catalog`,
    destroyed.objectVersions > 0 && `${counted(destroyed.objectVersions, "object version")} in the store`,
    destroyed.uploads > 0 && `${counted(destroyed.uploads, "upload")} under way`,
  ].filter(Boolean);
  if (!digest || (receipt.problem && gone.length + remains.objectVersions.length === 0)) return [heading];
  const otherwise = dryRun ? "whatever is left of it" : "nothing more: its content was already gone";
  const left = [
    ...remains.objectVersions.map(({ key, lockedUntil, legalHold }) => {
      const why = [lockedUntil && `locked until ${formatTime(lockedUntil)} UTC`, legalHold && "held by the store"];
      return [key, ...why.filter(Boolean)].join(", ");
    }),
    ...remains.copies.map(({ server, schema, as }) => {
      const place = `in schema ${quoted(schema)}${as === null ? "" : ` as ${quoted(as)}`}`;
      return server ? `a copy restored to ${server}, ${place}` : `perhaps a copy ${place}, which holds other rows now`;
    }),
    ...(remains.exportedBundles > 0 ? [counted(remains.exportedBundles, "exported bundle")] : []),
    ...(remains.tables.length > 0
      ? [`perhaps rows in ${remains.tables.join(", ")}, which erasure.tables does not name`]
      : []),
  ];
  return [
    heading,
    `  digest     ${digest}`,
    `  ${dryRun ? "would go " : "destroyed"}  ${gone.join(", ") || otherwise}`,
    ...left.map((what) => `  remains    ${printable(what)}`),
  ];
}

const SHOWN = 20;

/** What a request's receipt has besides its threads. */
export function describeRequest({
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

export function describeUntouched(last: Receipt | undefined): string[] {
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
