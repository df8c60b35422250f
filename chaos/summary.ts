import { availableParallelism } from "node:os";
import { PROTECTIONS, type Protection } from "./conversations.js";
import type { Crew } from "./crew.js";
import type { Director } from "./director.js";
import type { Fault } from "./faults.js";
import type { Verdict } from "./verdict.js";

export interface Run {
  command: string;
  seconds: number;
  postgres: string;
  /** Every fault that this machine can produce, in the order for the table. */
  faults: Fault[];
  director: Director;
  crews: Crew[];
  verdicts: Verdict[];
  problems: string[];
}

const PROTECTED_BY: Record<Protection, string> = {
  wrapped: "the wrapper",
  guarded: "the guard",
  plain: "neither",
};

/** In Markdown. */
export function summarise(run: Run): string {
  const { director, crews, verdicts, problems } = run;
  const total = (field: keyof Verdict): string => sum(verdicts.map((verdict) => verdict[field]));
  const outcome = problems.length === 0 ? "Passed" : "FAILED";
  return [
    `**${outcome}: ${sum([director.hits.length])} faults, ${total("rows")} rows checked, ${total("lost")} lost.**`,
    ...(problems.length > 0 ? [problems.map((problem) => `- ${problem}`).join("\n")] : []),
    `\`${run.command}\` took ${Math.round(run.seconds)} s on ${availableParallelism()} cores, with Node ` +
      `${process.versions.node} and Postgres ${run.postgres}.`,
    table(["Fault", "Hits", "Where"], faultRows(run)),
    table(
      ["Work", "Count"],
      [
        ["Threads", sum(crews.map(({ conversations }) => conversations.threads.size))],
        ["Times a thread was archived or trimmed under the faults", total("archived")],
        ["Times a thread was restored under the faults", total("restored")],
        ["Times a thread was healed under the faults", total("healed")],
        ["Turns started between a snapshot and its delete (not counted as faults)", sum([director.races])],
        ["Strikes that hit nothing (not counted, and repeated)", sum([director.misses])],
        ["Archives unpacked by the check", total("archives")],
        ["Rows that came back from an earlier generation, not with `restore --all`", total("setAside")],
      ],
    ),
    table(
      ["Turns protected by", "Finished", "Of those, without their history", "Refused by the guard", "Failed"],
      PROTECTIONS.map((protection) => [
        PROTECTED_BY[protection],
        ...(["finished", "forgetful", "refused", "failed"] as const).map((field) =>
          sum(crews.map(({ conversations }) => conversations.turns[protection][field])),
        ),
      ]),
    ),
  ].join("\n\n");
}

function faultRows({ faults, director }: Run): string[][] {
  return [...new Set(faults.map(({ kind }) => kind))].map((kind) => {
    const hits = director.hits.filter((hit) => hit.kind === kind);
    const variants = [...new Set([...faults, ...hits].filter((fault) => hits.includes(fault)))];
    const places = variants.map((fault) => `${fault.variant} (${hits.filter((hit) => hit === fault).length})`);
    return [kind, sum([hits.length]), places.join(", ")];
  });
}

function table(head: string[], rows: string[][]): string {
  return [head, head.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

function sum(counts: number[]): string {
  return counts.reduce((total, count) => total + count, 0).toLocaleString("en-US");
}
