import type { Command } from "commander";
import { counted, HOW_TO_FREE_NEWEST_STATE, quoted, roughTime } from "../../base/text.js";
import { coversSeveral } from "../../settings/patterns.js";
import { formatDuration, formatSize, parseTime } from "../../settings/units.js";
import type { PlanCause, PlannedThread, PlanOutlook, PlanSummary } from "../../sweep/plan.js";
import {
  type ChoiceFlags,
  examples,
  parseChoice,
  positiveInteger,
  removeOption,
  withChoiceOptions,
} from "../shared/flags.js";
import { formatRow, formatTime, print, printNotice, progressBar } from "../shared/output.js";
import { printResult, wantsJson, withContext } from "../shared/run-command.js";

interface PlanFlags extends ChoiceFlags {
  all?: boolean;
  summary?: boolean;
  asOf?: string;
  limit?: number;
}

const PLAN_WIDTHS = [7, 16, -8, 36];
const SHOWN = 10;

const PLAN_HEADINGS: string = formatRow(["ACTION", "LAST ACTIVITY", "SIZE", "THREAD", "REASON"], PLAN_WIDTHS);

export const CATALOG_DENIED: string =
  "This role may not read the coldthread schema, so legal holds, rests after a restore and a pause are unknown, " +
  "and a sweep may keep threads that are counted here as due. Grant it USAGE on that schema and SELECT on its tables.";

const WHY_KEPT: Record<Exclude<PlanCause, "due">, string> = {
  "too-recent": "not idle long enough",
  state: "in a state that is never archived",
  table: "held back by the application's table",
  "no-time": "with no time, until a sweep has seen them",
  resting: "resting after a restore",
  held: "under a legal hold",
  trimmed: "already trimmed to their newest state",
  untrimmable: "due, with no history that can go safely",
  filtered: "not matching --where",
  limit: "due, but beyond --limit",
};

export function addPlan(program: Command): void {
  withChoiceOptions(program.command("plan"))
    .description("show what `archive` would do, and why; writes nothing")
    .option("--limit <count>", "as a run that takes at most this many threads", positiveInteger("--limit"))
    .option("--as-of <time>", "judge today's rows at another time, such as 2027-03-31")
    .addOption(removeOption())
    .option("--all", "list the threads that stay, too")
    .option("--summary", "print only the totals")
    .addHelpText("after", examples("plan", "plan --all --json", "plan --summary --as-of 2027-03-31 --older-than 30d"))
    .action(runPlan);
}

async function runPlan(flags: PlanFlags, command: Command): Promise<void> {
  const asOf = flags.asOf === undefined ? undefined : parseTime(flags.asOf, "--as-of");
  const request = { ...(await parseChoice(flags)), limit: flags.limit, asOf };
  const { plan } = await import("../../sweep/plan.js");
  const json = wantsJson(command);
  const bar = process.stderr.isTTY ? progressBar("Planning") : undefined;
  let [seen, listed] = [0, 0];
  const summary = await withContext(command, (context) => {
    const withSchema = coversSeveral(context.settings);
    const line = (thread: PlannedThread): string => (json ? JSON.stringify(thread) : planRow(thread, withSchema));
    return plan(context, request, async (page) => {
      const lines = flags.summary ? [] : page.filter(({ action }) => flags.all || action === "archive").map(line);
      if (lines.length > 0) {
        bar?.clear();
        await print([...(listed === 0 && !json ? [PLAN_HEADINGS] : []), ...lines].join("\n"));
      }
      listed += lines.length;
      seen += page.length;
      bar?.update({ done: seen, total: null, bytes: 0 });
    });
  }).finally(bar?.clear);

  if (json && !flags.summary) process.stderr.write(`${describePlan(summary).join("\n")}\n`);
  else await printResult(command, summary, () => [...(listed > 0 ? [""] : []), ...describePlan(summary)]);
  for (const warning of planWarnings(summary)) printNotice(warning);
}

function planRow(thread: PlannedThread, withSchema: boolean): string {
  const { action, lastActivity, bytes, schema, threadId, reason } = thread;
  const name = withSchema ? `${schema}: ${threadId}` : threadId;
  return formatRow(
    [
      thread.remove === "history" ? "trim" : action,
      formatTime(lastActivity),
      bytes === null ? "-" : formatSize(bytes),
      name,
      reason,
    ],
    PLAN_WIDTHS,
  );
}

function describePlan(summary: PlanSummary): string[] {
  const { asOf, threads, archive, causes, states, rules, trimmed, diskBytes, freedDiskBytes } = summary;
  const archivedByState = Object.entries(states).map(([state, counts]) => [counts.archive, state] as const);
  const kept = Object.entries(WHY_KEPT).map(([cause, words]) => [causes[cause as PlanCause], words] as const);
  const { keep: waiting } = states.waiting;
  return [
    `At ${formatTime(asOf)} UTC a sweep would archive ${archive.toLocaleString("en-US")} of ${counted(threads, "thread")}. Nothing was changed.`,
    ...withLabel("Archives", archive > 0 ? [nonZero(archivedByState).join(", ")] : []),
    ...withLabel(
      "Removes",
      archive > 0
        ? [
            `${counted(archive - trimmed, "thread")} whole and the history of ${trimmed.toLocaleString("en-US")}: ${formatSize(freedDiskBytes)} of their ${formatSize(diskBytes)} in Postgres`,
          ]
        : [],
    ),
    ...withLabel("Keeps", [
      ...nonZero(kept),
      ...(waiting > 0 ? [`of all these, ${counted(waiting, "thread")} waiting for a person`] : []),
    ]),
    ...withLabel(
      "Rules",
      rules.map(({ name, threads }) => `rule ${name} applies to ${counted(threads, "thread")}`),
    ),
    ...(archive > 0 ? [...withLabel("Takes", [describeDuration(summary)]), ...describeEffects(summary)] : []),
    ...withLabel("Reclaim", describeReclaim(summary)),
    ...withLabel("Next", describeNextSweep(summary)),
    ...(trimmed + causes.trimmed + causes.untrimmable > 0 && summary.remove === "auto"
      ? [HOW_TO_FREE_NEWEST_STATE]
      : []),
  ];
}

function describeReclaim({ disk: { reclaimableBytes, reusableBytes } }: PlanSummary): string[] {
  const amounts = [
    ...(reclaimableBytes > 0 ? [`${formatSize(reclaimableBytes)} now`] : []),
    ...(reusableBytes > 0 ? [`${formatSize(reclaimableBytes + reusableBytes)} after this sweep`] : []),
  ];
  return amounts.length > 0 ? [`\`coldthread reclaim\` would return about ${amounts.join(", and ")}`] : [];
}

function describeDuration({ duration }: PlanOutlook): string {
  if (!duration) return "an unknown time, until a first sweep has been timed";
  const { threads, seconds } = duration.measured;
  return `about ${roughTime(duration.seconds)}, as recent sweeps took ${roughTime(seconds)} for ${counted(threads, "thread")}`;
}

function describeNextSweep({ archive, nextSweep: next }: PlanSummary): string[] {
  if (!next) return [];
  const more = next.archive - archive;
  const stopsEarly = next.stopAfter !== null && next.duration !== null && next.duration.seconds > next.stopAfter;
  return [
    `the scheduled sweep at ${formatTime(next.asOf)} UTC would archive ${counted(next.archive, "thread")}` +
      (more > 0 ? `, of which ${more.toLocaleString("en-US")} will have fallen due by then` : ""),
    ...(next.duration ? [`it should take ${describeDuration(next)}`] : []),
    ...(stopsEarly ? ["that is longer than schedule.stopAfter, so it would leave some for the sweep after"] : []),
  ];
}

function nonZero(counts: (readonly [number, string])[]): string[] {
  return counts.filter(([count]) => count > 0).map(([count, words]) => `${count.toLocaleString("en-US")} ${words}`);
}

function describeEffects({ rows, bytes, objects, wal, disk, retention }: PlanSummary): string[] {
  const [together, scattered] = [formatSize(wal.bytes), formatSize(wal.bytesIfScattered)];
  const worst = wal.bytesIfScattered > 1.5 * wal.bytes ? `, or up to ${scattered} if the rows are scattered` : "";
  return [
    ...withLabel("Moves", [`${counted(rows, "row")}, about ${formatSize(bytes)}, into ${counted(objects, "object")}`]),
    ...withLabel("WAL", [`about ${together}${worst}; the vacuum afterwards writes more`]),
    ...withLabel("Disk", [
      `about ${formatSize(disk.reusableBytes)} becomes free for new rows, once vacuumed`,
      `the files (${formatSize(disk.tableBytes)} with indexes) will not shrink, but for empty pages at a table's end`,
    ]),
    ...withLabel("Retention", describeRetention(retention)),
  ];
}

function describeRetention(retention: PlanSummary["retention"]): string[] {
  const { keep, grace, graceUntil, firstDestruction, objectLock, earliest, latest, alreadyPast } = retention;
  const dates = [...new Set([earliest, latest].map(dateOf))];
  return [
    `ends ${dates.length > 1 ? "between" : "on"} ${dates.join(" and ")}: ${formatDuration(keep)} from last activity, unless a rule sets another`,
    ...(objectLock === "off" ? [] : [`until then, the store locks each object in ${objectLock} mode`]),
    ...(alreadyPast > 0 ? [`is already over for ${counted(alreadyPast, "thread")}`] : []),
    ...(firstDestruction
      ? [
          `after that, \`expire\` destroys an archive for good (thenDelete is on), the first from ${dateOf(firstDestruction)}`,
          `the grace period (${formatDuration(grace)}) protects them all until ${formatTime(graceUntil)} UTC`,
        ]
      : ["after that, an archive stays: nothing is destroyed (thenDelete is off)"]),
  ];
}

function planWarnings(summary: PlanSummary): string[] {
  const { catalog, refusals, absent, absences, unseenKeys, states, retention } = summary;
  const pastRetention = retention.thenDelete ? retention.alreadyPast : 0;
  const approvals = states.waiting.archive;
  return [
    ...absences.slice(0, SHOWN).map(({ threadId, reason }) => `Not planned: ${quoted(threadId)}: ${reason}.`),
    ...(absent > SHOWN ? [`Not planned: ${absent - SHOWN} more of the named threads.`] : []),
    ...(catalog === "denied" ? [CATALOG_DENIED] : []),
    ...(catalog === "outdated"
      ? ["The catalog needs `coldthread init` to upgrade it, so this plan knows nothing of holds or a pause."]
      : []),
    ...(unseenKeys.length > 0
      ? [
          `None of these threads has ${unseenKeys.map(quoted).join(" or ")} as a label, so a rule that asks for it matches nothing. ` +
            "Check the spelling. `coldthread doctor` says how to label threads.",
        ]
      : []),
    ...(approvals > 0 ? [`${counted(approvals, "thread")} waiting for a person would be archived.`] : []),
    ...(pastRetention > 0
      ? [
          `${counted(pastRetention, "thread")} would be archived already past retention, and \`expire\` would destroy the archives for good ` +
            `once the grace period ends, at ${formatTime(retention.graceUntil)} UTC. To keep them, raise retention.keep before archiving.`,
        ]
      : []),
    ...refusals.map((refusal) => `A sweep would refuse to start. ${refusal}`),
  ];
}

function dateOf(time: Date | null): string {
  return formatTime(time).slice(0, 10);
}

function withLabel(label: string, lines: string[]): string[] {
  return lines.map((line, at) => formatRow([at === 0 ? `  ${label}` : "", line], [11]));
}
