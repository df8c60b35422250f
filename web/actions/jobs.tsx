import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import type { Job, Plan } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { call, isOutage } from "../base/client.js";
import { count, sentence } from "../base/format.js";
import { Notice } from "../ui/parts.js";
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

/** Shows a job's progress until it ends, or the dialog is closed. */
export async function followJob(started: Job, { show, signal }: Submission): Promise<Outcome> {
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
  const { threads = 0, skipped = 0, failures = [] } = job.result ?? {};
  const problem = job.problem ?? failures[0];
  if (job.status === "failed" || problem) {
    return { tone: "bad", title: `The ${job.kind} failed`, text: problem && sentence(problem.message) };
  }
  if (job.threadId !== null) return RESTORED;
  const left =
    skipped > 0 ? `${counted(skipped, "thread")} stayed as ${skipped === 1 ? "it was" : "they were"}.` : undefined;
  return {
    tone: "good",
    title: `${counted(threads, "thread")} ${job.kind === "sweep" ? "archived" : "restored"}`,
    text: left,
  };
}

export const RESTORED: Outcome = {
  tone: "good",
  title: "Restored",
  text: "The thread is back in the live database, and its user can carry on. The archive is kept.",
};

function Progress({ job, lost }: { job: Job; lost: boolean }): JSX.Element {
  const { done = 0, total = null, bytes = 0 } = job.progress ?? {};
  const facts = [done > 0 && counted(done, "thread"), bytes > 0 && formatSize(bytes)].filter(Boolean);
  return (
    <>
      <strong>{[`${jobStatus(job)}…`, ...facts].join(" · ")}</strong>
      {total && done ? <progress aria-label="Progress" value={done} max={total} /> : <progress aria-label="Progress" />}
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
    run: async (submission) => followJob(await call("sweep", { body: submission.reasonAndCase }), submission),
  };
}

export function retry(job: Job): Action {
  return {
    label: "Retry",
    needs: "operate",
    title: `Retry this ${job.kind}`,
    about: "It runs again as it was first asked for. Whatever it had already done is not done twice.",
    noReason: true,
    confirm: "Retry",
    run: async (submission) => followJob(await call("retryJob", { jobId: job.id }), submission),
  };
}
