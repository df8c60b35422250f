import { quoted } from "../../src/base/text.js";
import type { Erasure, Receipt } from "../../src/server/api/index.js";
import { ApiError, call } from "../base/client.js";
import { sentence } from "../base/format.js";
import { go } from "../base/route.js";
import { describeWhere, type PersonSelection, type Selection, type Where } from "../base/selection.js";
import { UserText } from "../ui/text.js";
import { InSchema, SelectionText, type ThreadName } from "../ui/threads.js";
import type { Action, Outcome, Submission } from "./dialog.js";
import { DownloadReceipt, ErasureView, ThreadReceipts, WhatRemains } from "./receipt.js";

const CHECK = "Check what would be erased";
const PREVIEW_FIRST = "You will first see what would go, and nothing is changed until you confirm that.";
const NOT_ERASED_YET = { tone: "warn", title: "Nothing has been erased yet", tentative: true } as const;
const CONFIRM_ERASURE = {
  confirm: "Erase for good",
  danger: true,
  acknowledge: "I understand that this cannot be undone",
};
const ERASE = { label: "Erase", icon: "erase", needs: "erase", confirm: CHECK } as const;

export function eraseThread({ schema, threadId }: ThreadName): Action {
  return {
    ...ERASE,
    title: "Erase this thread",
    about: (
      <>
        Destroys <UserText text={threadId} />
        <InSchema schema={schema} /> in the live database and in every archive. {PREVIEW_FIRST}
      </>
    ),
    fields: overrideRetentionField("Erase it even if its retention period has not ended"),
    run: (submission) => preview({ schema, threadIds: [threadId] }, submission),
  };
}

export function erasePersonAction(selection: PersonSelection): Action {
  return {
    ...ERASE,
    title: "Erase this person's threads",
    about: (
      <>
        Destroys <SelectionText selection={selection} />, whole: in the live database and in every archive. Those in
        which the person only took part stay. {PREVIEW_FIRST}
      </>
    ),
    fields: overrideRetentionField("Erase each even if its retention period has not ended"),
    run: (submission) => preview(selection, submission),
  };
}

function overrideRetentionField(label: string): Action["fields"] {
  return (
    <label class="check">
      <input type="checkbox" name="early" />
      {label}
    </label>
  );
}

/** The dry run, and what can follow it. The confirmation repeats the same request, with the code of what was shown. */
async function preview(selection: Selection, submission: Submission, unrelatedTo: string[] = []): Promise<Outcome> {
  const request = {
    ...selection,
    ...submission.reasonAndCase,
    overrideRetention: submission.form.has("early"),
    unrelatedTo,
  };
  const erasure = await call("erase", { body: { ...request, dryRun: true } });
  const { receipts, longTermStore } = erasure;
  const body = <ErasureView erasure={erasure} />;
  const run = async (): Promise<Outcome> =>
    erasureOutcome(await call("erase", { body: { ...request, preview: erasure.preview, dryRun: false } }));

  const maybeHeld = receipts.filter(({ mayBelongTo }) => mayBelongTo.length > 0);
  const cases = [...new Set(maybeHeld.flatMap(({ mayBelongTo }) => mayBelongTo))];
  if (cases.length > 0) {
    const which = maybeHeld.length === 1 ? "this thread is" : `these ${maybeHeld.length} threads are`;
    return {
      ...NOT_ERASED_YET,
      title: "A legal hold may apply",
      text: "A hold covers threads by a label that is missing here, so coldthread cannot tell. Nothing was changed.",
      body: <ThreadReceipts receipts={maybeHeld} />,
      next: {
        confirm: CHECK,
        acknowledge: `I know that ${which} no part of case ${cases.map(quoted).join(" or ")}`,
        run: (again) => preview(selection, again, [...unrelatedTo, ...cases]),
      },
    };
  }

  const outcomes = receipts.map(({ outcome }) => outcome);
  const goesNow =
    outcomes.includes("would-erase") || (longTermStore.outcome === "would-erase" && longTermStore.items > 0);
  const waits = outcomes.includes("pending") || longTermStore.outcome === "pending";
  const onceFree = "will be erased for good once no hold applies";
  if (goesNow) {
    const text = erasure.outcome === "would-erase" ? undefined : "Only a part can be erased now.";
    const acknowledge = `${CONFIRM_ERASURE.acknowledge}${waits ? `, and that what waits ${onceFree}` : ""}`;
    return { ...NOT_ERASED_YET, text, body, next: { ...CONFIRM_ERASURE, acknowledge, run } };
  }
  if (erasure.outcome === "would-erase") {
    // A request that is still open is closed by asking again, and "nothing was found" is worth a receipt too.
    const next = { ...CONFIRM_ERASURE, confirm: "Erase, and get a receipt", run };
    return { tone: "info", title: "Nothing was found to erase", body, tentative: true, next };
  }
  const alone = selection.where ? undefined : receipts[0]?.problem;
  const acknowledge = `I understand that ${alone ? "it" : "what waits"} ${onceFree}`;
  return {
    tone: "bad",
    title: erasure.outcome === "failed" ? "The check did not succeed" : "Erasure refused",
    text: `${alone ? sentence(alone.message) : "Nothing can be erased now."} Nothing was changed.`,
    body: !alone && body,
    tentative: true,
    ...(waits && { next: { confirm: "Erase after the hold", danger: true, acknowledge, run } }),
  };
}

function erasureOutcome(erasure: Erasure): Outcome {
  const { outcome, receipts, selection, unlabelled, participated } = erasure;
  const gone = receipts.some(
    ({ outcome, copy, destroyed }) => !copy && (outcome === "erased" || destroyed.archives > 0),
  );
  const shown = {
    body: <ErasureView erasure={erasure} />,
    ...(gone && !selection.where && { afterwards: () => go("threads") }),
  };
  if (outcome === "erased" && unlabelled + participated.length > 0)
    return { tone: "warn", title: "Erased, but other threads may still speak of the person", ...shown };
  return { ...overallOutcome([outcome]), ...shown };
}

function overallOutcome(outcomes: Receipt["outcome"][]): Outcome {
  if (outcomes.every((outcome) => outcome === "erased")) return { tone: "good", title: "Erased" };
  if (outcomes.every((outcome) => outcome === "erased" || outcome === "pending")) {
    const text = "What is left is erased once nothing stands in its way.";
    return { tone: "warn", title: "The erasure is pending", text };
  }
  return { tone: "bad", title: "The erasure was not completed" };
}

export const ERASE_PENDING: Action = {
  label: "Try again",
  needs: "erase",
  title: "Try every pending erasure again",
  about:
    "This covers every erasure that anyone has asked for, in every schema. Each one that no hold or lock stands in the way of any longer is completed. You will first see which.",
  noReason: true,
  confirm: CHECK,
  async run() {
    const dryRunReceipts = async (): Promise<Receipt[]> =>
      (await call("erasePending", { body: { dryRun: true } })).receipts;
    const ready = (all: Receipt[]): string[] =>
      all.flatMap((one) => (one.outcome === "would-erase" ? one.digest || `${one.receiptId}` : []));
    const previewed = await dryRunReceipts();
    const shown = new Set(ready(previewed));
    const body = <ThreadReceipts receipts={previewed} />;
    if (shown.size === 0) return { tone: "info", title: "None can go ahead yet", body };
    const run = async (): Promise<Outcome> => {
      // The route takes no preview code, so the list is compared here.
      if (ready(await dryRunReceipts()).some((digest) => !shown.has(digest))) {
        throw new ApiError(
          "refused",
          "More could be erased now than was shown. Nothing was erased. Go back and check again.",
        );
      }
      const { receipts } = await call("erasePending", { body: { dryRun: false } });
      if (receipts.length === 0) return { tone: "info", title: "None was pending any longer" };
      const body = (
        <>
          <ThreadReceipts receipts={receipts} />
          <WhatRemains receipts={receipts} />
          <DownloadReceipt content={{ receipts }} />
        </>
      );
      return { ...overallOutcome(receipts.map(({ outcome }) => outcome)), body };
    };
    const text =
      "Where a pending request was for a person, their items in the long-term store go too, though they are not listed here. The whole receipt is on that person's page.";
    return { ...NOT_ERASED_YET, text, body, next: { ...CONFIRM_ERASURE, run } };
  },
};

const WITHDRAW = { label: "Withdraw", needs: "erase", title: "Withdraw this erasure", confirm: "Withdraw" } as const;

export function withdrawThread({ schema, threadId }: ThreadName): Action {
  return {
    ...WITHDRAW,
    about: (
      <>
        <UserText text={threadId} />
        <InSchema schema={schema} /> will be kept as if its erasure had not been asked for.
      </>
    ),
    async run({ reasonAndCase }) {
      await call("cancelErasure", { body: { schema, threadId, ...reasonAndCase } });
      return { tone: "good", title: "Withdrawn" };
    },
  };
}

export function withdrawPerson(where: Where): Action {
  return {
    ...WITHDRAW,
    about: (
      <>
        All that still waits of the requests where <UserText text={describeWhere(where)} /> will be kept, whatever their
        period or schema. What has been erased already cannot be brought back.
      </>
    ),
    async run({ reasonAndCase }) {
      await call("cancelErasure", { body: { where, ...reasonAndCase } });
      return { tone: "good", title: "Withdrawn" };
    },
  };
}

export const FIND_RECEIPT: Action = {
  label: "Find a receipt",
  icon: "search",
  needs: "erase",
  title: "Find an erasure's receipt",
  about: "Shows a receipt as things stand now. Those of a person are also listed when you look the person up.",
  noReason: true,
  fields: (
    <label class="field">
      Receipt id
      <input name="id" required autocomplete="off" />
    </label>
  ),
  confirm: "Find",
  async run({ form }) {
    const [erasure] = (await call("erasureReceipts", { body: { id: String(form.get("id")) } })).items;
    if (!erasure) throw new ApiError("not-found", "There is no receipt with that id.");
    return { ...erasureOutcome(erasure), afterwards: undefined, tentative: true };
  },
};
