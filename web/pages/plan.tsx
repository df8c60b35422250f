import type { JSX } from "preact";
import { useRef } from "preact/hooks";
import { counted, roughTime } from "../../src/base/text.js";
import type { Plan as PlanData, PlannedThread } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { sweep } from "../actions/jobs.js";
import { call } from "../base/client.js";
import { capitalise, count, dateAndTime } from "../base/format.js";
import { go } from "../base/route.js";
import { usePages } from "../base/use-load.js";
import { Paged } from "../ui/loaded.js";
import { Card, type Column, Empty, Figure, Notice, PageHead, Switch } from "../ui/parts.js";
import { ErrorMessage, UserText, When } from "../ui/text.js";
import { describeFreed, describeRemoval, ReplayLink, SchemaTable, TrimNotice } from "../ui/threads.js";

const LISTS = [
  ["now", "Due now"],
  ["later", "Due by the next sweep"],
  ["keep", "Staying"],
] as const;
type List = (typeof LISTS)[number][0];

const EMPTY_TITLES: Record<List, string> = {
  now: "No thread is due",
  later: "No more threads fall due by the next sweep",
  keep: "No thread would stay",
};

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
    title: "Why",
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
  const [action] = LISTS.find(([list]) => list === query.get("list")) ?? LISTS[0];
  const pages = usePages(action, (cursor, signal) => call("plan", { query: { action, cursor, limit: 25 }, signal }));
  // The totals stay while another page of the list loads.
  const latest = useRef<PlanData | undefined>(undefined);
  latest.current = pages.error ? undefined : (pages.data ?? latest.current);
  const choices = LISTS.filter(([list]) => list !== "later" || latest.current?.scheduled);
  const lists = <Switch label="List" choices={choices} value={action} onChange={(list) => go("plan", { list })} />;
  return (
    <>
      <PageHead title="Plan" lead="What a sweep would do now, and what the next one will. Looking changes nothing.">
        <ActionButton action={sweep(latest.current)} look="primary" />
      </PageHead>
      {latest.current && <Totals plan={latest.current} />}
      <Card title="Threads" aside={lists}>
        <Paged load={pages} what="the plan" empty={<Empty icon="plan" title={EMPTY_TITLES[action]} />}>
          {(plan) => {
            const total = { now: plan.now.archive, later: plan.archive - plan.now.archive, keep: plan.keep }[action];
            return (
              <>
                <SchemaTable
                  label="Planned threads"
                  columns={action === "keep" ? COLUMNS : [...COLUMNS, ...REMOVAL_COLUMNS]}
                  rows={plan.items}
                />
                {action !== "now" && plan.scheduled && (
                  <p class="muted remark">
                    Idle times are as they will be at the next sweep, {dateAndTime(plan.asOf)}.
                  </p>
                )}
                {plan.listed < total && (
                  <p class="muted remark">
                    The first {count(plan.listed)} of {count(total)} are listed.
                  </p>
                )}
              </>
            );
          }}
        </Paged>
      </Card>
    </>
  );
}

function Totals({ plan }: { plan: PlanData }): JSX.Element {
  const { now, scheduled, duration, stopAfter } = plan;
  const kept = Object.entries(plan.causes).filter(([cause, threads]) => cause !== "due" && threads > 0);
  const partlyStaying = plan.trimmed + (plan.causes.trimmed ?? 0) + (plan.causes.untrimmable ?? 0);
  return (
    <>
      {plan.refusals.map((refusal) => (
        <Notice key={refusal} tone="warn" title="As things stand, a sweep would not start">
          <div>
            <ErrorMessage message={refusal} />
          </div>
        </Notice>
      ))}
      {duration && stopAfter !== null && duration.seconds > stopAfter && (
        <Notice tone="warn" title="The next sweep may not finish">
          <p>
            It should take about {roughTime(duration.seconds)}, and <code>schedule.stopAfter</code> ends it after{" "}
            {roughTime(stopAfter)}. The sweep after it would carry on.
          </p>
        </Notice>
      )}
      <dl class="figures">
        <Figure label="Due now" value={counted(now.archive, "thread")}>
          {now.archive > 0 && `${describeRemoval(now.archive, now.trimmed)}. ${describeDuration(now)}`}
        </Figure>
        <Figure label="Due by the next sweep" value={scheduled ? counted(plan.archive, "thread") : "No schedule"}>
          {scheduled
            ? `${count(plan.archive - now.archive)} more by ${dateAndTime(plan.asOf)}, unless they are used. ${describeDuration(plan)}`
            : "Sweeps run only when asked for"}
        </Figure>
        <Figure label="Would leave the live database" value={formatSize(now.freedDiskBytes)}>
          {now.trimmed > 0 && `Of the ${formatSize(now.diskBytes)} that they take up. `}
          {scheduled && `${formatSize(plan.freedDiskBytes)} by the next sweep`}
        </Figure>
        <Figure label={scheduled ? "Staying after the next sweep" : "Would stay"} value={counted(plan.keep, "thread")}>
          {kept.map(([cause, threads]) => `${count(threads)} ${CAUSES[cause] ?? cause}`).join(", ")}
        </Figure>
      </dl>
      {plan.reclaimableBytes > 0 && (
        <Notice tone="info" title={`About ${formatSize(plan.reclaimableBytes)} of the database is empty room`}>
          <p>
            A sweep frees room for new rows, but the files do not shrink. <code>coldthread reclaim</code> returns it to
            the disk.
          </p>
        </Notice>
      )}
      {plan.remove === "auto" && partlyStaying > 0 && <TrimNotice />}
    </>
  );
}

function describeDuration({ archive, duration }: PlanData["now"]): string {
  if (archive === 0) return "";
  if (!duration) return "No sweep has been timed yet";
  const { threads, seconds } = duration.measured;
  return `Should take about ${roughTime(duration.seconds)}, as recent sweeps took ${roughTime(seconds)} for ${counted(threads, "thread")}`;
}

/** The policy's shorthand, such as "finished, idle 21d, past 14d". */
function planReason(reason: string): string {
  const spelt = reason.replace(/\b(\d+)d\b/g, (_, days) => counted(Number(days), "day"));
  return capitalise(spelt.replace(/, past (?=\d)/, "; due after ").replace(/, under (?=\d)/, "; not due until "));
}
