import type { JSX } from "preact";
import type { Job, Run } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { jobStatus, retry, SWEEP } from "../actions/jobs.js";
import { call } from "../base/client.js";
import { capitalise, took } from "../base/format.js";
import { usePages } from "../base/use-load.js";
import { Paged } from "../ui/loaded.js";
import { Badge, Card, type Column, Empty, PageHead, Table } from "../ui/parts.js";
import { askerOf, describeProgress, keptNewestStates, RunBadge, resultOf, runHref, shortfallOf } from "../ui/runs.js";
import { ErrorMessage, WhenAndWho } from "../ui/text.js";
import { describeFreed, InSchema, ReplayLink, TrimNotice } from "../ui/threads.js";

const BUSY_MS = 2000;
const IDLE_MS = 15_000;

const JOB_COLUMNS: Column<Job>[] = [
  {
    title: "Job",
    cell: ({ kind, threadId, schema, run }) => (
      <>
        {run ? <RunLink run={run} /> : capitalise(kind)} {threadId !== null && <ReplayLink {...{ threadId, schema }} />}
        <InSchema schema={schema} />
      </>
    ),
  },
  {
    title: "Status",
    cell: (job) =>
      job.run ? (
        <RunBadge run={job.run} />
      ) : (
        <Badge tone={job.status === "failed" ? "bad" : "info"}>{jobStatus(job)}</Badge>
      ),
  },
  {
    title: "Details",
    kind: "main",
    cell(job) {
      const fault = job.run ? shortfallOf(job.run) : job.problem?.message;
      return fault ? <ErrorMessage message={fault} /> : describeProgress(job);
    },
  },
  {
    title: "Asked for",
    cell: ({ createdAt, actor, run }) => <WhenAndWho time={createdAt} actor={run ? askerOf(run) : actor} />,
  },
  {
    title: "Action",
    kind: "action",
    cell: (job) => (job.run?.canRetry ?? job.status === "failed") && <ActionButton action={retry(job)} look="small" />,
  },
];

const RUN_COLUMNS: Column<Run>[] = [
  { title: "Run", cell: (run) => <RunLink run={run} /> },
  {
    title: "Started",
    cell: (run) => <WhenAndWho time={run.startedAt} actor={askerOf(run)} />,
  },
  { title: "Status", cell: (run) => <RunBadge run={run} /> },
  {
    title: "Result",
    kind: "main",
    cell: (run) => (
      <>
        {resultOf(run)}
        {shortfallOf(run) && (
          <div class="muted fine">
            <ErrorMessage message={shortfallOf(run)} />
          </div>
        )}
      </>
    ),
  },
  {
    title: "Size",
    kind: "number",
    cell: ({ totals }) =>
      totals?.sourceBytes ? `${formatSize(totals.sourceBytes)} → ${formatSize(totals.storedBytes ?? 0)}` : "",
  },
  {
    title: "Freed",
    kind: "number",
    cell: ({ totals }) => (totals?.freedBytes ? describeFreed(totals.freedBytes, totals.sourceBytes ?? 0) : ""),
  },
  {
    title: "Took",
    kind: "number",
    cell: ({ startedAt, finishedAt, totals }) => totals && finishedAt && took(startedAt, finishedAt),
  },
];

function RunLink({ run }: { run: Run }): JSX.Element {
  return <a href={runHref(run)}>Sweep {run.id}</a>;
}

export function Runs(): JSX.Element {
  const jobs = usePages("jobs", (cursor, signal) => call("jobs", { query: { cursor, limit: 10 }, signal }), {
    again: ({ items }) => (items.some(({ status }) => status !== "failed") ? BUSY_MS : IDLE_MS),
  });
  const runs = usePages("runs", (cursor, signal) => call("runs", { query: { cursor, limit: 25 }, signal }), {
    again: ({ items }) => (items.some(({ status }) => status === "running") ? BUSY_MS : IDLE_MS),
  });
  const noRuns = (
    <Empty icon="runs" title="No sweep has run yet">
      The Plan page shows what the first one would do.
    </Empty>
  );
  return (
    <>
      <PageHead title="Runs" lead="Work that is under way or has failed, and every sweep so far.">
        <ActionButton action={SWEEP} look="primary" />
      </PageHead>
      <Card title="Unfinished and failed jobs">
        <Paged
          load={jobs}
          what="jobs"
          empty={<Empty icon="check" title="Nothing is under way, and no failure is outstanding" />}
        >
          {({ items }) => <Table label="Jobs" columns={JOB_COLUMNS} rows={items} />}
        </Paged>
      </Card>
      <Card title="Sweeps">
        {runs.data?.items.some(keptNewestStates) && <TrimNotice />}
        <Paged load={runs} what="sweeps" empty={noRuns}>
          {({ items }) => <Table label="Sweeps" columns={RUN_COLUMNS} rows={items} />}
        </Paged>
      </Card>
    </>
  );
}
