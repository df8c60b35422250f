// How a sweep is put into words, wherever it is shown.

import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import type { Job, Run } from "../../src/server/api/index.js";
import { formatDuration, formatSize } from "../../src/settings/units.js";
import { count, dateAndTime, sentence } from "../base/format.js";
import { href } from "../base/route.js";
import { Badge, FoldedList, type Tone } from "./parts.js";
import { UserText } from "./text.js";
import { describeRemoval, InSchema, ReplayLink } from "./threads.js";

const STATUSES: Record<Run["status"], [name: string, tone: Tone]> = {
  running: ["Running", "info"],
  done: ["Done", "good"],
  partial: ["Stopped early", "warn"],
  paused: ["Paused", "warn"],
  failed: ["Failed", "bad"],
};
const MODE_VERBS: Record<string, string> = { archive: "archived", copy: "copied", trim: "trimmed" };
const STOPPED_BY: Record<string, string> = {
  limit: "It reached its limit",
  time: "Its time ran out",
  signal: "It was told to stop",
};

export function statusOf({ status, outcome, waitingSince }: Run): [name: string, tone: Tone] {
  if (outcome === "killed") return ["Interrupted", "bad"];
  return status === "running" && waitingSince ? ["Waiting for a worker", "info"] : STATUSES[status];
}

export function RunBadge({ run }: { run: Run }): JSX.Element {
  const [name, tone] = statusOf(run);
  return <Badge tone={tone}>{name}</Badge>;
}

export function runHref({ jobId }: Run): string {
  return href("run", { job: jobId });
}

export function keptNewestStates({ mode, totals }: Pick<Run, "mode" | "totals">): boolean {
  return mode === "archive" && Boolean(totals?.trimmed);
}

/** What it did. */
export function resultOf({ mode, totals, status, outcome }: Run): string {
  // A process that is killed may have done work since it last saved its totals.
  const killed = outcome === "killed";
  if (!totals) return status === "running" ? "" : killed ? "No totals were recorded" : "It never started";
  const { archived = 0, skipped = 0, failed = 0, trimmed = 0 } = totals;
  const rest = [skipped > 0 && `${count(skipped)} skipped`, failed > 0 && `${count(failed)} failed`];
  const how = keptNewestStates({ mode, totals }) ? ` (${describeRemoval(archived, trimmed)})` : "";
  return [`${killed ? "At least " : ""}${counted(archived, "thread")} ${MODE_VERBS[mode] ?? mode}${how}`, ...rest]
    .filter(Boolean)
    .join(", ");
}

/** Why it did not do everything, and what comes next. Empty if it did. */
export function shortfallOf(run: Run): string {
  const { status, totals, error } = run;
  // The advice to resume outlives the pause. The Overview has the pauses that still stand.
  if (status === "paused")
    return `${error?.replace(/ Run `coldthread resume[^`]*`[^`]*$/, "")} A sweep after the pause does the rest.`;
  if (status === "partial" && !error) {
    return `${STOPPED_BY[String(totals?.stopped)] ?? "It stopped"} with threads still due. The next sweep carries on from there.`;
  }
  return [error && sentence(error), nextAttemptOf(run)].filter(Boolean).join(" ");
}

export function nextAttemptOf({ retryAt }: Run): string {
  return retryAt ? `The workers try again at ${dateAndTime(retryAt)}.` : "";
}

export function askerOf({ slot, actor }: Run): string {
  return slot ? "the schedule" : actor;
}

/** What it was asked to do, within a sentence. */
export function describeRequest({ asked }: Run): string | undefined {
  if (!asked) return undefined;
  const { threads, labelled, olderThan, limit, stopAfter } = asked;
  const which = threads === undefined ? "the threads that are due" : `${counted(threads, "named thread")}, if due`;
  return [
    `${which}${labelled ? ", with certain labels" : ""}`,
    olderThan !== undefined && (olderThan === 0 ? "at any age" : `once idle for ${formatDuration(olderThan)}`),
    limit !== undefined && `at most ${count(limit)}`,
    stopAfter !== undefined && `for at most ${formatDuration(stopAfter)}`,
  ]
    .filter(Boolean)
    .join(", ");
}

/** Only what has been archived or restored counts as done. */
export function describeProgress({ kind, progress, run }: Job): string {
  const { done = run?.totals?.archived ?? 0, total = null, bytes = 0 } = progress ?? {};
  const { skipped = 0, failed = 0 } = run?.totals ?? {};
  const verb = kind === "restore" ? "restored" : (MODE_VERBS[run?.mode ?? ""] ?? "archived");
  // A sweep judges each thread as it gets to it, so its total is only an upper bound.
  const toGo = total !== null && total > done && `${kind === "sweep" ? "at most " : ""}${count(total - done)} to go`;
  return [
    done > 0 && `${counted(done, "thread")} ${verb}`,
    bytes > 0 && formatSize(bytes),
    skipped > 0 && `${count(skipped)} skipped`,
    failed > 0 && `${count(failed)} failed`,
    (kind === "sweep" || done > 0) && toGo,
  ]
    .filter(Boolean)
    .join(" · ");
}

export function ProgressBar({ job: { progress } }: { job: Job }): JSX.Element {
  if (!progress?.total || !progress.done) return <progress aria-label="Progress" />;
  return <progress aria-label="Progress" value={progress.done} max={progress.total} />;
}

/** The threads that a sweep chose and then left, each with why. The server names them only for a short time. */
export function SkippedThreads({ job }: { job: Job }): JSX.Element {
  return (
    <FoldedList title="Skipped threads" items={job.result?.skips ?? []}>
      {(skip) => (
        <>
          <ReplayLink {...skip} />
          <InSchema schema={skip.schema} />: <UserText text={skip.reason} />
        </>
      )}
    </FoldedList>
  );
}
