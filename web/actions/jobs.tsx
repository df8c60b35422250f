import type { JSX } from "preact";
import { counted, printable } from "../../src/base/text.js";
import type { Job, Plan, Run } from "../../src/server/api/index.js";
import { call, isOutage } from "../base/client.js";
import { clock, count, sentence } from "../base/format.js";
import { Notice } from "../ui/parts.js";
import {
  describeProgress,
  describeRequest,
  ProgressBar,
  resultOf,
  runHref,
  SkippedThreads,
  shortfallOf,
  statusOf,
} from "../ui/runs.js";
import { ErrorMessage } from "../ui/text.js";
import type { Action, Outcome, Submission } from "./dialog.js";

const POLL_MS = 400;

export function jobStatus({ status, kind }: Job): string {
  const running = kind === "restore" ? "Restoring" : "Archiving";
  const names = {
    waiting: "Waiting for a worker",
    thawing: "Fetching from cold storage",
    done: "Done",
    failed: "Failed",
  };
  return status === "running" ? running : names[status];
}

/** Shows a job's progress until it ends, or the dialog is closed. `planned` is what a sweep was expected to do. */
export async function followJob(started: Job, { show, signal }: Submission, planned?: Plan): Promise<Outcome> {
  let job = started;
  let lost = false;
  while (job.status !== "done" && job.status !== "failed") {
    show(<Progress job={job} lost={lost} />);
    await new Promise((resolve) => setTimeout(resolve, job.status === "thawing" ? 10 * POLL_MS : POLL_MS));
    signal.throwIfAborted();
    try {
      job = await call("job", { jobId: job.id, signal });
      lost = false;
    } catch (error) {
      if (!isOutage(error)) throw error;
      lost = true;
    }
  }
  return job.run ? sweepOutcome(job, job.run, planned) : restoreOutcome(job);
}

function sweepOutcome(job: Job, run: Run, planned: Plan | undefined): Outcome {
  const [status, tone] = statusOf(run);
  const body = (
    <>
      <SkippedThreads job={job} />
      <a href={runHref(run)}>See this run</a>
    </>
  );
  if (run.status !== "done") {
    return { tone, title: `${status}: ${resultOf(run)}`, text: printable(sentence(shortfallOf(run))), body };
  }
  return { tone, title: resultOf(run), text: explainDifference(run, planned), body };
}

/** Why a sweep that ended well archived more or fewer threads than were due. */
function explainDifference({ totals }: Run, planned: Plan | undefined): string | undefined {
  const { archived = 0, skipped = 0 } = totals ?? {};
  const unforeseen = planned ? archived + skipped - planned.now.archive : 0;
  const reasons = [
    skipped > 0 && `${counted(skipped, "thread")} had to stay after all.`,
    unforeseen > 0 && `${count(unforeseen)} more had fallen due since.`,
    unforeseen < 0 && `${count(-unforeseen)} had been used, held, swept or deleted since.`,
  ].filter(Boolean);
  if (reasons.length === 0) return undefined;
  const expected = planned ? [`The plan of ${clock(planned.madeAt)} UTC had ${count(planned.now.archive)} due.`] : [];
  return [...expected, ...reasons].join(" ");
}

function restoreOutcome({ status, problem, result, threadId }: Job): Outcome {
  if (status === "failed" || problem) {
    return { tone: "bad", title: "The restore failed", text: problem ? sentence(problem.message) : undefined };
  }
  if (threadId !== null) return RESTORED;
  const { threads = 0, skipped = 0 } = result ?? {};
  const text = skipped > 0 ? `${counted(skipped, "thread")} needed no restoring.` : undefined;
  return { tone: "good", title: `${counted(threads, "thread")} restored`, text };
}

export const RESTORED: Outcome = {
  tone: "good",
  title: "Restored",
  text: "The thread is back in the live database, and its user can carry on. The archive is kept.",
};

function Progress({ job, lost }: { job: Job; lost: boolean }): JSX.Element {
  return (
    <>
      <div>
        <strong>{jobStatus(job)}…</strong>
        <p class="muted">{describeProgress(job)}</p>
      </div>
      <ProgressBar job={job} />
      {job.problem && job.status !== "thawing" && (
        <Notice tone="warn" title="The last attempt failed. The workers will try again">
          <div>
            <ErrorMessage message={job.problem.message} />
          </div>
        </Notice>
      )}
      {lost && <Notice tone="warn" title="No connection, so this is out of date. Trying again…" />}
      <p class="muted">This carries on if you close the window. You can follow it under Runs.</p>
    </>
  );
}

export const SWEEP: Action = sweep();

/** `planned` is what the Plan page shows. */
export function sweep(planned?: Plan): Action {
  const later = planned ? planned.archive - planned.now.archive : 0;
  return {
    label: "Sweep now",
    icon: "archive",
    needs: "operate",
    title: "Sweep now",
    about: [
      planned
        ? `Archives what is due now: ${counted(planned.now.archive, "thread")}.`
        : "Archives every thread that is due now.",
      later > 0 && `It leaves the ${count(later)} that will fall due by the next scheduled sweep.`,
      "Each archive is checked before anything is deleted from the live database. Threads on hold stay.",
    ]
      .filter(Boolean)
      .join(" "),
    confirm: "Start the sweep",
    run: async (submission) => followJob(await call("sweep", { body: submission.reasonAndCase }), submission, planned),
  };
}

export function retry(job: Job): Action {
  const request = job.run && describeRequest(job.run);
  return {
    label: "Retry",
    needs: "operate",
    title: `Retry this ${job.kind}`,
    about: `It runs again as it was first asked for${request ? `: ${request}` : ""}. Whatever it had already done is not done twice.`,
    noReason: true,
    confirm: "Retry",
    run: async (submission) => followJob(await call("retryJob", { jobId: job.id }), submission),
  };
}
