import type { JSX } from "preact";
import type { Receipt } from "../../src/server/api/index.js";
import { counted } from "../../src/text.js";
import { call, save } from "../api/client.js";
import { moment } from "../format.js";
import { go } from "../route.js";
import { Icon } from "../ui/icon.js";
import { Facts } from "../ui/parts.js";
import { Name } from "../ui/text.js";
import { plainly } from "../words.js";
import type { Action, Attempt, Outcome, Stage } from "./dialog.js";
import type { Address } from "./thread.js";

type Eraser = (attempt: Attempt, dryRun: boolean) => Promise<{ receipts: Receipt[] }>;

const CHECK = "Check what would be erased";
const FOR_GOOD = { confirm: "Erase for good", danger: true, acknowledge: "I understand that this cannot be undone" };

export function erase({ schema, threadId }: Address): Action {
  const eraser: Eraser = ({ grounds, form }, dryRun) =>
    call("erase", {
      body: { schema, threadIds: [threadId], ...grounds, overrideRetention: form.has("early"), dryRun },
    });
  const run: Stage["run"] = async (attempt) => {
    const { receipts } = await eraser(attempt, false);
    const gone = receipts.some(
      ({ outcome, copy, destroyed }) => !copy && (outcome === "erased" || destroyed.archives > 0),
    );
    return { ...concluded(receipts), ...(gone && { afterwards: () => go("threads") }) };
  };
  return {
    label: "Erase",
    icon: "erase",
    needs: "erase",
    title: "Erase this thread",
    about: (
      <>
        Destroys <Name text={threadId} /> in the live database and in every archive. You will first see what would go,
        and nothing is changed until you confirm that.
      </>
    ),
    fields: (
      <label class="check">
        <input type="checkbox" name="early" />
        Erase it even if its retention period has not ended
      </label>
    ),
    confirm: CHECK,
    async run(attempt) {
      const { receipts } = await eraser(attempt, true);
      const [{ outcome, problem } = { outcome: "failed", problem: null }] = receipts;
      if (outcome === "would-erase") return foreseen(receipts, run);
      const acknowledge = "I understand that it will be erased for good once no hold applies";
      return {
        tone: "bad",
        title: outcome === "failed" ? "The check did not succeed" : "Erasure refused",
        text: `${problem ? plainly(problem.message) : ""} Nothing was changed.`,
        tentative: true,
        ...(outcome === "pending" && { next: { confirm: "Erase after the hold", danger: true, acknowledge, run } }),
      };
    },
  };
}

export const ERASE_PENDING: Action = {
  label: "Carry out",
  needs: "erase",
  title: "Carry out the pending erasures",
  about: "Each one that no hold or lock stands in the way of any longer is completed. You will first see which.",
  asksNothing: true,
  confirm: CHECK,
  async run() {
    const { receipts } = await call("erasePending", { body: { dryRun: true } });
    if (!receipts.some(({ outcome }) => outcome === "would-erase")) {
      return { tone: "info", title: "None can go ahead yet", body: <Receipts receipts={receipts} /> };
    }
    return foreseen(receipts, async () =>
      concluded((await call("erasePending", { body: { dryRun: false } })).receipts),
    );
  },
};

export function withdraw({ schema, threadId }: Address): Action {
  return {
    label: "Withdraw",
    needs: "erase",
    title: "Withdraw this erasure",
    about: (
      <>
        <Name text={threadId} /> will be kept as if its erasure had not been asked for.
      </>
    ),
    confirm: "Withdraw",
    async run({ grounds }) {
      const { cancelled } = await call("cancelErasure", { body: { schema, threadId, ...grounds } });
      return cancelled ? { tone: "good", title: "Withdrawn" } : { tone: "warn", title: "It was no longer waiting" };
    },
  };
}

function foreseen(receipts: Receipt[], run: Stage["run"]): Outcome {
  const body = <Receipts receipts={receipts} />;
  return { tone: "warn", title: "Nothing has been erased yet", body, tentative: true, next: { ...FOR_GOOD, run } };
}

function concluded(receipts: Receipt[]): Outcome {
  const all = (...outcomes: Receipt["outcome"][]): boolean => receipts.every((each) => outcomes.includes(each.outcome));
  const keep = (): void => save("erasure-receipt.json", new Blob([`${JSON.stringify(receipts, null, 2)}\n`]));
  const body = (
    <>
      <Receipts receipts={receipts} />
      <div>
        <button type="button" onClick={keep}>
          <Icon name="download" />
          Download the receipt
        </button>
      </div>
    </>
  );
  if (all("erased")) return { tone: "good", title: "Erased", body };
  if (all("erased", "pending")) {
    return { tone: "warn", title: "The erasure is pending", text: "It is listed on the Holds page.", body };
  }
  return { tone: "bad", title: "The erasure was not completed", body };
}

function Receipts({ receipts }: { receipts: Receipt[] }): JSX.Element {
  const untouched = receipts[0]?.remains.untouched ?? [];
  return (
    <>
      {receipts.map((receipt) => (
        <ReceiptView key={receipt.digest} receipt={receipt} />
      ))}
      {untouched.length > 0 && <p class="muted fine">Out of coldthread's reach: {untouched.join("; ")}.</p>}
    </>
  );
}

function ReceiptView({ receipt }: { receipt: Receipt }): JSX.Element {
  const { threadId, destroyed, remains, problem, dryRun } = receipt;
  const gone = amounts(
    [destroyed.rows, "live record"],
    [destroyed.archives, "archive"],
    [destroyed.objectVersions, "stored file"],
  );
  const left = amounts(
    [remains.objectVersions.length, "stored file"],
    [remains.copies.length, "restored duplicate"],
    [remains.exportedBundles, "evidence export"],
  );
  return (
    <div class="receipt">
      <Facts
        facts={[
          [
            receipt.copy ? "Restored copy" : "Thread",
            <Name key="id" text={threadId ?? "The rest of an erased thread"} />,
          ],
          [dryRun ? "Would destroy" : "Destroyed", gone],
          [dryRun ? "Would remain" : "Remains", left],
          ["In the way", problem && plainly(problem.message)],
          ["When", !dryRun && moment(receipt.at)],
          ["By", !dryRun && <Name key="by" text={receipt.actor} />],
          ["Case", receipt.case && <Name key="case" text={receipt.case} />],
          ["Reference", !dryRun && <code key="digest">{receipt.digest}</code>],
        ]}
      />
    </div>
  );
}

function amounts(...parts: [number, string][]): string {
  return parts.flatMap(([amount, noun]) => (amount > 0 ? counted(amount, noun) : [])).join(", ");
}
