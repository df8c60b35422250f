import type { BodyOf, Hold, Session } from "../../src/server/api/index.js";
import { counted, printable } from "../../src/text.js";
import { call } from "../api/client.js";
import { Name } from "../ui/text.js";
import { plainly } from "../words.js";
import type { Action, Attempt, Outcome } from "./dialog.js";
import type { Address } from "./thread.js";

const HOLD = {
  label: "Place hold",
  icon: "lock",
  needs: "hold",
  title: "Place a legal hold",
  case: "required",
  confirm: "Place hold",
} as const;
const EFFECT = "cannot be erased or expired, and does not leave the live database, until the hold is released.";

export function holdThread({ schema, threadId }: Address): Action {
  return {
    ...HOLD,
    about: (
      <>
        <Name text={threadId} /> {EFFECT}
      </>
    ),
    run: (attempt) => place({ schema, threadIds: [threadId] }, attempt),
  };
}

export function holdAny({ indexedKeys }: Session, schema: string): Action {
  return {
    ...HOLD,
    about: `A thread on hold ${EFFECT}`,
    fields: (
      <div class="stack">
        <label class="field">
          What to hold
          <select name="key">
            <option value="">The thread with this id</option>
            {indexedKeys.map((key) => (
              <option key={key} value={key}>
                Every thread with this {printable(key)}
              </option>
            ))}
          </select>
        </label>
        <label class="field">
          Id or value
          <input name="value" required autocomplete="off" dir="auto" />
        </label>
      </div>
    ),
    run(attempt) {
      const [key = "", value = ""] = ["key", "value"].map((name) => String(attempt.form.get(name)));
      return place(key === "" ? { schema, threadIds: [value] } : { schema, where: { [key]: value } }, attempt);
    },
  };
}

async function place(threads: Omit<BodyOf<"placeHold">, "case" | "reason">, { grounds }: Attempt): Promise<Outcome> {
  const { held, failures } = await call("placeHold", { body: { ...threads, ...grounds, case: grounds.case ?? "" } });
  const [failure] = failures;
  if (failure) {
    const title = held > 0 ? `${counted(held, "thread")} on hold, with a problem` : "No hold was placed";
    return { tone: "bad", title, text: plainly(failure.message), tentative: held === 0 };
  }
  const text = threads.where && "Threads that match later are held too.";
  return { tone: held > 0 ? "good" : "warn", title: `${counted(held, "thread")} on hold`, text };
}

export function release(hold: Hold): Action {
  const { schema, threadId, filter } = hold;
  return {
    label: "Release",
    needs: "hold",
    title: "Release this hold",
    about: (
      <>
        Case <Name text={hold.case} /> will no longer protect <Name text={threadId ?? describeFilter(filter)} />. Unless
        another hold applies, erasure and expiry can then go ahead.
      </>
    ),
    case: { fixed: hold.case },
    confirm: "Release hold",
    danger: true,
    async run({ grounds: { reason } }) {
      const threads = threadId === null ? { where: filter ?? {} } : { threadIds: [threadId] };
      const report = await call("releaseHold", { body: { schema, ...threads, case: hold.case, reason } });
      const [failure] = report.failures;
      if (failure) return { tone: "bad", title: "The hold was not released in full", text: plainly(failure.message) };
      const remarks = [
        report.stillHeld > 0 && `Another hold still covers ${counted(report.stillHeld, "thread")}.`,
        report.erasuresFreed > 0 && `${counted(report.erasuresFreed, "waiting erasure")} can now go ahead.`,
      ];
      return { tone: "good", title: "The hold is released", text: remarks.filter(Boolean).join(" ") };
    },
  };
}

export function describeFilter(filter: Hold["filter"]): string {
  const conditions = Object.entries(filter ?? {}).map(([key, value]) => `${key} is ${value}`);
  return `every thread whose ${conditions.join(" and ")}`;
}
