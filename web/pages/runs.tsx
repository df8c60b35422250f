import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import type { Job, Run } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { jobStatus, retry, SWEEP } from "../actions/jobs.js";
import { call } from "../base/client.js";
import { capitalise, count, took } from "../base/format.js";
import { usePages } from "../base/use-load.js";
import { Paged } from "../ui/loaded.js";
import { Badge, Card, type Column, Empty, PageHead, Table, type Tone } from "../ui/parts.js";
import { ErrorMessage, WhenAndWho } from "../ui/text.js";
import { describeFreed, describeRemoval, InSchema, ReplayLink, TrimNotice } from "../ui/threads.js";

const BUSY_MS = 2000;
const IDLE_MS = 15_000;

const OUTCOMES: Record<Run["outcome"], [string, Tone]> = {
  running: ["Running", "info"],
  done: ["Done", "good"],
  failed: ["Failed", "bad"],
  killed: ["Interrupted", "warn"],
};
const MODE_VERBS: Record<string, string> = { archive: "archived", copy: "copied", trim: "trimmed" };

const JOB_COLUMNS: Column<Job>[] = [
  {
    title: "Job",
    cell: ({ kind, threadId, schema }) => (
      <>
        {capitalise(kind)} {threadId !== null && <ReplayLink {...{ threadId, schema }} />}
        <InSchema schema={schema} />
      </>
    ),
  },
  { title: "Status", cell: (job) => <Badge tone={job.status === "failed" ? "bad" : "info"}>{jobStatus(job)}</Badge> },
  {
    title: "Details",
    kind: "main",
    cell({ problem, result, progress }) {
      const fault = problem ?? result?.failures[0];
      return fault ? (
        <ErrorMessage message={fault.message} />
      ) : (
        progress && `${counted(progress.done, "thread")} so far`
      );
    },
  },
  { title: "Asked for", cell: ({ createdAt, actor }) => <WhenAndWho time={createdAt} actor={actor} /> },
  {
    title: "Action",
    kind: "action",
    cell: (job) => job.status === "failed" && <ActionButton action={retry(job)} look="small" />,
  },
];

const RUN_COLUMNS: Column<Run>[] = [
  {
    title: "Started",
    cell: ({ startedAt, actor, slot }) => <WhenAndWho time={startedAt} actor={slot ? "the schedule" : actor} />,
  },
  { title: "Outcome", cell: (run) => <RunBadge run={run} /> },
  {
    title: "Result",
    kind: "main",
    cell: (run) => (
      <>
        {resultOf(run)}
        {run.error && (
          <div class="muted fine">
            <ErrorMessage message={run.error} />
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
  { title: "Took", kind: "number", cell: ({ startedAt, finishedAt }) => finishedAt && took(startedAt, finishedAt) },
];

export function RunBadge({ run }: { run: Run }): JSX.Element {
  const [name, tone] = OUTCOMES[run.outcome];
  return <Badge tone={tone}>{name}</Badge>;
}

function keptNewestStates({ mode, totals }: Pick<Run, "mode" | "totals">): boolean {
  return mode === "archive" && Boolean(totals?.trimmed);
}

export function resultOf({ mode, totals }: Run): string {
  if (!totals) return "";
  const { archived = 0, skipped = 0, failed = 0, trimmed = 0 } = totals;
  const rest = [skipped > 0 && `${count(skipped)} skipped`, failed > 0 && `${count(failed)} failed`];
  const how = keptNewestStates({ mode, totals }) ? ` (${describeRemoval(archived, trimmed)})` : "";
  return [`${counted(archived, "thread")} ${MODE_VERBS[mode] ?? mode}${how}`, ...rest].filter(Boolean).join(", ");
}

export function Runs(): JSX.Element {
  const jobs = usePages("jobs", (cursor, signal) => call("jobs", { query: { cursor, limit: 10 }, signal }), {
    again: ({ items }) => (items.some(({ status }) => status !== "failed") ? BUSY_MS : IDLE_MS),
  });
  const runs = usePages("runs", (cursor, signal) => call("runs", { query: { cursor, limit: 25 }, signal }), {
    again: ({ items }) => (items.some(({ outcome }) => outcome === "running") ? BUSY_MS : IDLE_MS),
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
          empty={<Empty icon="check" title="Nothing is under way, and nothing has failed" />}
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
