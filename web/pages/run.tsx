import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import type { Job, Run } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { ActionButton } from "../actions/dialog.js";
import { retry } from "../actions/jobs.js";
import { call } from "../base/client.js";
import { capitalise, count, took } from "../base/format.js";
import { linkBack } from "../base/route.js";
import { useLoad } from "../base/use-load.js";
import { Loaded } from "../ui/loaded.js";
import { Card, Facts, FoldedList, Notice, PageHead } from "../ui/parts.js";
import {
  describeProgress,
  describeRequest,
  nextAttemptOf,
  ProgressBar,
  resultOf,
  SkippedThreads,
  shortfallOf,
  statusOf,
} from "../ui/runs.js";
import { ErrorMessage, UserText, When } from "../ui/text.js";
import { describeFreed, InSchema, ReplayLink } from "../ui/threads.js";

const BUSY_MS = 1000;

export function RunPage({ query }: { query: URLSearchParams }): JSX.Element {
  const jobId = query.get("job") || "none";
  const load = useLoad(jobId, (signal) => call("job", { jobId, signal }), {
    again: ({ status }) => (status === "done" || status === "failed" ? undefined : BUSY_MS),
  });
  const run = load.data?.run;
  const back = linkBack("runs");
  return (
    <>
      <PageHead title={run ? `Sweep ${run.id}` : "Sweep"} lead="What it was asked to do, and what came of it.">
        <a class="button" href={back.href} onClick={back.onClick}>
          All runs
        </a>
        {load.data && run?.canRetry && <ActionButton action={retry(load.data)} look="primary" />}
      </PageHead>
      <Loaded load={load} what="the sweep">
        {(job) => (job.run ? <Details job={job} run={job.run} /> : <Notice tone="info" title="That job is no sweep" />)}
      </Loaded>
    </>
  );
}

function Details({ job, run }: { job: Job; run: Run }): JSX.Element {
  const [status, tone] = statusOf(run);
  const { slot, actor, startedAt, finishedAt, totals } = run;
  const running = run.status === "running";
  const request = describeRequest(run);
  // An error that only sums up the causes below would say them twice.
  const onlyThreadsFailed = run.status === "failed" && job.causes.length > 0 && totals?.stopped !== "error";
  const shortfall = onlyThreadsFailed ? nextAttemptOf(run) : shortfallOf(run);
  const summary = running ? describeProgress(job) : resultOf(run);
  return (
    <>
      <Notice tone={tone} title={[status, summary].filter(Boolean).join(": ")}>
        {running && <ProgressBar job={job} />}
        {shortfall && (
          <div>
            <ErrorMessage message={shortfall} />
          </div>
        )}
      </Notice>
      {job.causes.map((cause) => (
        <Cause key={cause.message} cause={cause} />
      ))}
      {Boolean(job.result?.skips.length) && (
        <div class="card cause">
          <SkippedThreads job={job} />
        </div>
      )}
      <Card title="Details">
        <Facts
          facts={[
            ["Asked for by", slot ? "The schedule" : <UserText key="actor" text={actor} />],
            ["Request", request && capitalise(request)],
            ["Scheduled for", slot && <When time={slot} exact />],
            [totals ? "Started" : "Asked for", <When key="start" time={startedAt} exact />],
            ["Took", totals && finishedAt && took(startedAt, finishedAt)],
            ["Not due", totals?.kept ? counted(totals.kept, "thread") : null],
            [
              "Size",
              totals?.sourceBytes
                ? `${formatSize(totals.sourceBytes)}, stored as ${formatSize(totals.storedBytes ?? 0)}`
                : null,
            ],
            ["Freed", totals?.freedBytes ? describeFreed(totals.freedBytes, totals.sourceBytes ?? 0) : null],
          ]}
        />
      </Card>
    </>
  );
}

function Cause({
  cause: { count: failed, message, retryable, threads },
}: {
  cause: Job["causes"][number];
}): JSX.Element {
  const unlisted = failed - threads.length;
  return (
    <Card title={`${counted(failed, "thread")} failed`}>
      <div class="stack cause">
        <div>
          <ErrorMessage message={message} />
          <p class="muted">
            This sweep left {failed === 1 ? "it" : "them"} in the live database.{" "}
            {retryable
              ? "This may pass by itself: retry, or leave it to the next sweep."
              : "Mend the cause, then retry."}
          </p>
        </div>
        <FoldedList title="Threads" items={threads}>
          {(thread) => (
            <>
              <ReplayLink {...thread} />
              <InSchema schema={thread.schema} />
            </>
          )}
        </FoldedList>
        {unlisted > 0 && (
          <p class="muted fine">
            Not listed: {count(unlisted)}. A run names up to 100 threads for each cause, for 30 days, and none that was
            erased.
          </p>
        )}
      </div>
    </Card>
  );
}
