import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import type { Erasure, Receipt } from "../../src/server/api/index.js";
import { save } from "../base/client.js";
import { capitalise, count, dateAndTime, sentence } from "../base/format.js";
import { describePeriod, describeWhere } from "../base/selection.js";
import { Icon } from "../ui/icon.js";
import { Badge, Facts, FoldedList, Notice, type Tone } from "../ui/parts.js";
import { UserText } from "../ui/text.js";
import { describeUnlabelled, InSchema } from "../ui/threads.js";

type OutcomeNames = Record<Receipt["outcome"], [name: string, tone: Tone]>;

/** Worst first, which is how threads are listed. */
const OUTCOME_NAMES: OutcomeNames = {
  failed: ["Failed", "bad"],
  refused: ["Not erased", "bad"],
  pending: ["Pending", "warn"],
  "would-erase": ["Would be erased", "info"],
  erased: ["Erased", "good"],
};
const DRY_RUN_NAMES: OutcomeNames = {
  ...OUTCOME_NAMES,
  failed: ["Could not be checked", "bad"],
  refused: ["Would stay", "bad"],
  pending: ["Would wait", "warn"],
  erased: ["Already erased", "good"],
};
const OUTCOMES_WORST_FIRST = Object.keys(OUTCOME_NAMES) as Receipt["outcome"][];

export function ErasureBadge({ erasure: { outcome, receipts } }: { erasure: Erasure }): JSX.Element {
  const [name, tone] = OUTCOME_NAMES[outcome];
  const partly = outcome === "refused" && receipts.some((receipt) => receipt.outcome === "erased");
  return <Badge tone={tone}>{partly ? "Partly erased" : name}</Badge>;
}

/** What one request did or, for a dry run, would do. */
export function ErasureView({ erasure }: { erasure: Erasure }): JSX.Element {
  const { id, dryRun, receipts, selection, participated, unlabelled, longTermStore } = erasure;
  const { where, schema } = selection;
  const asked = where && [describeWhere(where), describePeriod(selection), schema && `in ${schema} only`];
  return (
    <>
      <div class="receipt">
        <Facts
          facts={[
            ["Asked for", asked && <UserText key="asked" text={asked.filter(Boolean).join(", ")} />],
            ["Threads", where && countByOutcome(receipts, dryRun)],
            [dryRun ? "Would destroy" : "Destroyed", destroyedBy(receipts) || "Nothing"],
            [dryRun ? "Would remain" : "Remains", leftBy(receipts)],
            ["Long-term store", describeStore(erasure)],
            ["When", !dryRun && dateAndTime(erasure.at)],
            ["By", !dryRun && <UserText key="by" text={erasure.actor} />],
            ["Case", erasure.case && <UserText key="case" text={erasure.case} />],
            ["Receipt id", id && <code key="id">{id}</code>],
          ]}
        />
      </div>
      {!dryRun && <DownloadReceipt name={id?.slice(0, 8)} content={erasure} />}
      {where && unlabelled > 0 && (
        <Notice tone="warn" title={describeUnlabelled(unlabelled, where)}>
          <p>An erasure by label leaves such a thread, though it may be this person's.</p>
        </Notice>
      )}
      <ThreadReceipts receipts={receipts} />
      <FoldedList
        title="Left, because they are someone else's too"
        note="The person only took part, or others have used the same id. Each can be erased from its own page."
        items={participated}
      >
        {({ threadId, schema }) => (
          <>
            <UserText text={threadId} />
            <InSchema schema={schema} />
          </>
        )}
      </FoldedList>
      <FoldedList title="Left in the long-term store" items={longTermStore.notes}>
        {(note) => <UserText text={sentence(note)} />}
      </FoldedList>
      <WhatRemains receipts={receipts} />
    </>
  );
}

export function ThreadReceipts({ receipts }: { receipts: Receipt[] }): JSX.Element {
  const worstFirst = receipts.toSorted(
    (a, b) => OUTCOMES_WORST_FIRST.indexOf(a.outcome) - OUTCOMES_WORST_FIRST.indexOf(b.outcome),
  );
  return (
    <FoldedList title="Thread by thread" items={worstFirst}>
      {(receipt) => <ThreadReceipt receipt={receipt} />}
    </FoldedList>
  );
}

export function WhatRemains({ receipts }: { receipts: Receipt[] }): JSX.Element {
  const all = (part: "tables" | "untouched"): string[] => [
    ...new Set(receipts.flatMap(({ remains }) => remains[part])),
  ];
  return (
    <>
      <FoldedList
        title="Extracts that have these threads"
        note="An erasure cannot reach them. A folder drops the threads when extract runs on it again; a download must be deleted by whoever has it."
        items={extractsOf(receipts)}
      >
        {({ id, folder, at, actor }) => (
          <>
            <UserText text={folder ?? "A download"} />
            <div class="muted fine">
              By <UserText text={actor} />, {dateAndTime(at)}. In the journal as <code>{id}</code>
            </div>
          </>
        )}
      </FoldedList>
      <FoldedList
        title="Other tables that may hold more"
        note="They are left as they are, since the settings do not name them under erasure.tables."
        items={all("tables")}
      >
        {(table) => <UserText text={table} />}
      </FoldedList>
      {receipts.length > 0 && <p class="muted fine">Out of coldthread's reach: {all("untouched").join("; ")}.</p>}
    </>
  );
}

export function DownloadReceipt({ name, content }: { name?: string | undefined; content: object }): JSX.Element {
  const file = `erasure-receipt${name ? `-${name}` : ""}.json`;
  return (
    <div>
      <button type="button" onClick={() => save(file, new Blob([`${JSON.stringify(content, null, 2)}\n`]))}>
        <Icon name="download" />
        Download the receipt
      </button>
    </div>
  );
}

function ThreadReceipt({ receipt }: { receipt: Receipt }): JSX.Element {
  const { threadId, schema, outcome, problem, dryRun, copy, digest } = receipt;
  const [name, tone] = (dryRun ? DRY_RUN_NAMES : OUTCOME_NAMES)[outcome];
  const left = leftBy([receipt]);
  const amounts = [destroyedBy([receipt]), left && `${dryRun ? "would remain" : "remains"}: ${left}`].filter(Boolean);
  return (
    <>
      <div class="spread">
        <span>
          {copy && "Restored copy "}
          <UserText
            text={threadId ?? (digest ? "The rest of an erased thread" : "A person's items in the long-term store")}
          />
          <InSchema schema={schema} />
        </span>
        <Badge tone={tone}>{name}</Badge>
      </div>
      <div class="muted fine">
        {amounts.length > 0 && <div>{capitalise(amounts.join("; "))}</div>}
        {problem && <UserText text={sentence(problem.message)} />}
        {!dryRun && outcome === "erased" && digest && (
          <div>
            In the journal as <code title={digest}>{digest.slice(0, 10)}…</code>
          </div>
        )}
      </div>
    </>
  );
}

function countByOutcome(receipts: Receipt[], dryRun: boolean): string {
  const parts = OUTCOMES_WORST_FIRST.toReversed().flatMap((outcome) => {
    const threads = receipts.filter((receipt) => receipt.outcome === outcome).length;
    return threads > 0 ? `${count(threads)} ${(dryRun ? DRY_RUN_NAMES : OUTCOME_NAMES)[outcome][0].toLowerCase()}` : [];
  });
  return parts.join(", ") || "None that the person owns";
}

function describeStore({ dryRun, longTermStore: { outcome, items, vectors, notes } }: Erasure): string | false {
  if (outcome === "left") return notes.length > 0 && "Left as it is";
  const taken = amounts([items, "item"], [vectors, "vector"]);
  const [name] = (dryRun ? DRY_RUN_NAMES : OUTCOME_NAMES)[outcome];
  if (outcome === "erased" || outcome === "would-erase")
    return taken ? `${taken} ${name.toLowerCase()}` : "Nothing of the person's was found";
  return taken ? `${name}, after ${taken} had gone` : name;
}

function destroyedBy(receipts: Receipt[]): string {
  const total = (part: keyof Receipt["destroyed"]): number => sum(receipts, ({ destroyed }) => destroyed[part]);
  return amounts(
    [total("rows"), "live record"],
    [total("archives"), "archive"],
    [total("objectVersions"), "stored file"],
    [total("uploads"), "unfinished upload"],
    [total("tableRows"), "application record"],
  );
}

function leftBy(receipts: Receipt[]): string {
  const exported = receipts.filter(({ remains }) => remains.exportedBundles > 0);
  // One bundle may hold many of the threads, so their counts cannot be added up.
  const exports =
    receipts.length > 1
      ? exported.length > 0 && `evidence exports of ${counted(exported.length, "thread")}`
      : amounts([exported[0]?.remains.exportedBundles ?? 0, "evidence export"]);
  const stored = amounts(
    [sum(receipts, ({ remains }) => remains.objectVersions.length), "stored file"],
    [sum(receipts, ({ remains }) => remains.copies.length), "restored duplicate"],
    [extractsOf(receipts).length, "extract"],
  );
  return capitalise([stored, exports].filter(Boolean).join(", "));
}

/** Each once, however many of the threads it has. */
function extractsOf(receipts: Receipt[]): Receipt["remains"]["extracts"] {
  return [...new Map(receipts.flatMap(({ remains }) => remains.extracts).map((found) => [found.id, found])).values()];
}

function sum(receipts: Receipt[], amountOf: (receipt: Receipt) => number): number {
  return receipts.reduce((total, receipt) => total + amountOf(receipt), 0);
}

function amounts(...parts: [number, string][]): string {
  return parts.flatMap(([amount, noun]) => (amount > 0 ? counted(amount, noun) : [])).join(", ");
}
