import { counted, printable } from "../../src/base/text.js";
import type { BodyOf, Hold, PersonHold, ResponseOf, Session } from "../../src/server/api/index.js";
import { call } from "../base/client.js";
import { sentence } from "../base/format.js";
import { describeFilter, describePeriod, type PersonSelection, type Selection } from "../base/selection.js";
import { UserText } from "../ui/text.js";
import { describeUnlabelled, InSchema, SelectionText, type ThreadName } from "../ui/threads.js";
import type { Action, Outcome, Submission } from "./dialog.js";

const HOLD = {
  label: "Place hold",
  icon: "lock",
  needs: "hold",
  title: "Place a legal hold",
  case: "required",
  confirm: "Place hold",
} as const;
const RELEASE = {
  label: "Release",
  needs: "hold",
  title: "Release this hold",
  confirm: "Release hold",
  danger: true,
} as const;
const EFFECT = "cannot be erased or expired, and does not leave the live database, until the hold is released.";
const AFTER_RELEASE = "Unless another hold applies, erasure and expiry can then go ahead.";
/** The most ids that the API takes in one request. */
const IDS_A_CALL = 1000;

export function holdThread({ schema, threadId }: ThreadName): Action {
  return {
    ...HOLD,
    about: (
      <>
        <UserText text={threadId} />
        <InSchema schema={schema} /> {EFFECT}
      </>
    ),
    run: (submission) => placeHold({ schema, threadIds: [threadId] }, submission),
  };
}

/** With a period the server holds only the threads that match now, so the period counts only if that is asked for. */
export function holdPerson(selection: PersonSelection): Action {
  const { schema, where } = selection;
  const period = describePeriod(selection);
  return {
    ...HOLD,
    about: (
      <>
        Holds <SelectionText selection={{ schema, where }} />: those of any date, and future ones too. A thread on hold{" "}
        {EFFECT}
      </>
    ),
    fields: period && (
      <label class="check">
        <input type="checkbox" name="narrow" />
        Instead, hold only the threads that were active {period}, and no future ones
      </label>
    ),
    run: (submission) => placeHold(submission.form.has("narrow") ? selection : { schema, where }, submission),
  };
}

export function holdByForm({ indexedKeys, schemas }: Session, schema: string | undefined): Action {
  const scope = schemas.length < 2 ? "" : ` This one is for ${schema ? `${printable(schema)} only` : "every schema"}.`;
  return {
    ...HOLD,
    about: `A thread on hold ${EFFECT}${scope}`,
    fields: (
      <div class="stack">
        <label class="field">
          What to hold
          <select name="key">
            <option value="">The thread with this id</option>
            {indexedKeys.map((key) => (
              <option key={key} value={key}>
                Every thread with this {printable(key)}, future ones too
              </option>
            ))}
          </select>
        </label>
        <label class="field">
          Id or value
          <input name="value" required pattern=".*\S.*" autocomplete="off" dir="auto" />
        </label>
      </div>
    ),
    run(submission) {
      const [key = "", value = ""] = ["key", "value"].map((name) => String(submission.form.get(name)));
      return placeHold(key === "" ? { schema, threadIds: [value] } : { schema, where: { [key]: value } }, submission);
    },
  };
}

async function placeHold(selection: Selection, { reasonAndCase }: Submission): Promise<Outcome> {
  const { where, since, until } = selection;
  const body = { ...selection, ...reasonAndCase, case: reasonAndCase.case ?? "" };
  const { held, unlabelled, failures } = await call("placeHold", { body });
  const isFilter = where && !since && !until;
  const remarks = [
    failures[0] && sentence(failures[0].message),
    where && (isFilter ? "Threads that match later are held too." : "Threads that match later are not held."),
    where && unlabelled > 0 && `${describeUnlabelled(unlabelled, where)}.`,
    isFilter &&
      unlabelled > 0 &&
      "While this hold lasts, no such thread expires, and erasing one needs a confirmation.",
  ];
  const [title, text] = [`${counted(held, "thread")} on hold`, remarks.filter(Boolean).join(" ")];
  if (failures.length === 0) return { tone: held > 0 && unlabelled === 0 ? "good" : "warn", title, text };
  if (held > 0 || isFilter) return { tone: "bad", title: `${title}, with a problem`, text };
  return { tone: "bad", title: "No hold was placed", text, tentative: true };
}

/** A hold on a filter has a row for each schema, but was placed as one. */
export function release(hold: Hold, { schemas }: Session): Action {
  const { schema, threadId, filter } = hold;
  const hasChoice = threadId === null && schemas.length > 1;
  return {
    ...RELEASE,
    about: (
      <>
        Case <UserText text={hold.case} /> will no longer protect <UserText text={threadId ?? describeFilter(filter)} />
        {hasChoice ? ", in any schema" : <InSchema schema={schema} />}. {AFTER_RELEASE}
      </>
    ),
    case: { fixed: hold.case },
    fields: hasChoice && (
      <label class="check">
        <input type="checkbox" name="narrow" />
        Instead, release it only in {printable(schema)}
      </label>
    ),
    run(submission) {
      if (threadId !== null) return releaseAll(hold.case, [{ schema, threadIds: [threadId] }], submission);
      const only = submission.form.has("narrow") ? schema : undefined;
      return releaseAll(hold.case, [{ schema: only, where: filter ?? {} }], submission);
    },
  };
}

export function releasePerson(hold: PersonHold): Action {
  const { filter, named, schemas } = hold;
  const byName = schemas.flatMap((schema) => {
    const ids = named.filter((thread) => thread.schema === schema).map(({ threadId }) => threadId);
    const starts = Array.from({ length: Math.ceil(ids.length / IDS_A_CALL) }, (_, part) => part * IDS_A_CALL);
    return starts.map((start) => ({ schema, threadIds: ids.slice(start, start + IDS_A_CALL) }));
  });
  return {
    ...RELEASE,
    about: (
      <>
        Case <UserText text={hold.case} /> will no longer protect{" "}
        {filter ? (
          <SelectionText selection={{ where: filter }} />
        ) : (
          `${counted(named.length, "thread")} of those on this page`
        )}
        . {AFTER_RELEASE}
      </>
    ),
    case: { fixed: hold.case },
    run: (submission) => releaseAll(hold.case, filter ? [{ where: filter }] : byName, submission),
  };
}

async function releaseAll(
  name: string,
  selections: Selection[],
  { reasonAndCase: { reason } }: Submission,
): Promise<Outcome> {
  const reports: ResponseOf<"releaseHold">[] = [];
  for (const selection of selections) {
    const body: BodyOf<"releaseHold"> = { ...selection, case: name, reason };
    reports.push(await call("releaseHold", { body }));
  }
  const [failure] = reports.flatMap(({ failures }) => failures);
  if (failure) return { tone: "bad", title: "The hold was not released in full", text: sentence(failure.message) };
  const total = (key: "stillHeld" | "erasuresFreed"): number => reports.reduce((sum, report) => sum + report[key], 0);
  const remarks = [
    total("stillHeld") > 0 && `Another hold still covers ${counted(total("stillHeld"), "thread")}.`,
    total("erasuresFreed") > 0 && `${counted(total("erasuresFreed"), "waiting erasure")} can now go ahead.`,
  ];
  return { tone: "good", title: "The hold is released", text: remarks.filter(Boolean).join(" ") };
}
