import type { JSX } from "preact";
import { useRef } from "preact/hooks";
import { counted } from "../../src/base/text.js";
import type { Plan as PlanData, PlannedThread } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { SWEEP } from "../actions/jobs.js";
import { call } from "../base/client.js";
import { capitalise, count, dateAndTime } from "../base/format.js";
import { go } from "../base/route.js";
import { usePages } from "../base/use-load.js";
import { Paged } from "../ui/loaded.js";
import { Card, type Column, Empty, Figure, Notice, PageHead, Switch } from "../ui/parts.js";
import { ErrorMessage, UserText, When } from "../ui/text.js";
import { describeFreed, describeRemoval, ReplayLink, SchemaTable, TrimNotice } from "../ui/threads.js";

const LISTS = [
  ["archive", "To be archived"],
  ["keep", "Staying"],
] as const;

const CAUSES: Record<string, string> = {
  "too-recent": "used too recently",
  state: "in a state that is never archived",
  table: "kept by the application",
  "no-time": "of unknown age",
  resting: "recently restored",
  held: "on hold",
  trimmed: "already down to their newest state",
  untrimmable: "due, with no history that can go safely",
};

const COLUMNS: Column<PlannedThread>[] = [
  { title: "Thread", cell: (thread) => <ReplayLink {...thread} /> },
  {
    title: "Why, by then",
    kind: "main",
    cell: ({ reason }) => <UserText text={planReason(reason)} />,
  },
  { title: "Last active", cell: ({ lastActivity }) => <When time={lastActivity} /> },
];

const REMOVAL_COLUMNS: Column<PlannedThread>[] = [
  { title: "Leaves Postgres", cell: ({ remove }) => (remove === "whole" ? "The whole thread" : "Only its history") },
  {
    title: "Frees",
    kind: "number",
    cell: ({ freedDiskBytes, diskBytes }) => describeFreed(freedDiskBytes ?? 0, diskBytes ?? 0),
  },
];

export function Plan({ query }: { query: URLSearchParams }): JSX.Element {
  const action = query.get("list") === "keep" ? "keep" : "archive";
  const pages = usePages(action, (cursor, signal) => call("plan", { query: { action, cursor, limit: 25 }, signal }));
  // The totals stay while another page of the list loads.
  const latest = useRef<PlanData | undefined>(undefined);
  latest.current = pages.data ?? latest.current;
  const lists = <Switch label="List" choices={LISTS} value={action} onChange={(list) => go("plan", { list })} />;
  const empty = <Empty icon="plan" title={action === "archive" ? "No thread is due" : "No thread would stay"} />;
  return (
    <>
      <PageHead title="Tonight's plan" lead="What the next sweep would do. Looking at it changes nothing.">
        <ActionButton action={SWEEP} look="primary" />
      </PageHead>
      {latest.current && <Totals plan={latest.current} />}
      <Card title="Threads" aside={lists}>
        <Paged load={pages} what="the plan" empty={empty}>
          {(plan) => (
            <>
              <SchemaTable
                label="Planned threads"
                columns={action === "archive" ? [...COLUMNS, ...REMOVAL_COLUMNS] : COLUMNS}
                rows={plan.items}
              />
              {plan.listed < plan[action] && (
                <p class="muted remark">
                  The first {count(plan.listed)} of {count(plan[action])} are listed.
                </p>
              )}
            </>
          )}
        </Paged>
      </Card>
    </>
  );
}

function Totals({ plan }: { plan: PlanData }): JSX.Element {
  const kept = Object.entries(plan.causes).filter(([cause, threads]) => cause !== "due" && threads > 0);
  const partlyStaying = plan.trimmed + (plan.causes.trimmed ?? 0) + (plan.causes.untrimmable ?? 0);
  return (
    <>
      {plan.refusals.map((refusal) => (
        <Notice key={refusal} tone="warn" title="As things stand, the sweep would not start">
          <div>
            <ErrorMessage message={refusal} />
          </div>
        </Notice>
      ))}
      <dl class="figures">
        <Figure label="Would be archived" value={counted(plan.archive, "thread")}>
          {plan.archive > 0 && `${describeRemoval(plan.archive, plan.trimmed)}. `}As of {dateAndTime(plan.asOf)}
        </Figure>
        <Figure label="Would leave the live database" value={formatSize(plan.freedDiskBytes)}>
          {plan.trimmed > 0 && `Of the ${formatSize(plan.diskBytes)} that they take up. `}Each archive is read back and
          checked first
        </Figure>
        <Figure label="Would stay" value={counted(plan.keep, "thread")}>
          {kept.map(([cause, threads]) => `${count(threads)} ${CAUSES[cause] ?? cause}`).join(", ")}
        </Figure>
      </dl>
      {plan.remove === "auto" && partlyStaying > 0 && <TrimNotice />}
    </>
  );
}

/** The policy's shorthand, such as "finished, idle 21d, past 14d". */
function planReason(reason: string): string {
  const spelt = reason.replace(/\b(\d+)d\b/g, (_, days) => counted(Number(days), "day"));
  return capitalise(spelt.replace(/, past (?=\d)/, "; due after ").replace(/, under (?=\d)/, "; not due until "));
}
