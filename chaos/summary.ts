// Adds the rounds up.

import { availableParallelism } from "node:os";
import { CHECKS, type Check } from "./check/findings.js";
import type { RoundResult } from "./round.js";

export interface Round extends RoundResult {
  /** Repeats it alone. */
  command: string;
}

export interface Run {
  command: string;
  seconds: number;
  rounds: Round[];
  problems: string[];
}

/** A fault that should have hit this often, and never did, has lost its step. */
const SURE_TO_HIT = 8;
const EVERY_CHECK = Object.keys(CHECKS) as Check[];

/** Each round's problems, and then what the run as a whole failed to try. */
export function problemsOfRun(rounds: Round[]): string[] {
  const idle = EVERY_CHECK.filter((check) => casesOf(rounds, check) === 0);
  const unfired = faultsOf(rounds).filter(({ hits, share }) => hits === 0 && share >= SURE_TO_HIT);
  return [
    ...rounds.flatMap(({ command, problems }) => problems.map((problem) => `\`${command}\`: ${problem}`)),
    ...idle.map((check) => `[${check}] There was nothing to check: no ${CHECKS[check][1]}`),
    ...unfired.map(({ kind, variant }) => `This fault never found its step: ${kind}, ${variant}`),
  ];
}

/** In Markdown. */
export function summarise({ command, seconds, rounds, problems }: Run): string {
  const faults = faultsOf(rounds).filter(({ hits }) => hits > 0);
  const hitsOf = (some: typeof faults): string => format(sum(some.map(({ hits }) => hits)));
  const passed = rounds.filter((round) => round.problems.length === 0).length;
  const work = [...new Set(rounds.flatMap((round) => Object.keys(round.work)))].sort();
  return [
    `**${problems.length === 0 ? "Passed" : "FAILED"}: ${hitsOf(faults)} faults, ${passed} of ${rounds.length} rounds passed.**`,
    ...(problems.length > 0 ? [problems.map((problem) => `- ${problem}`).join("\n")] : []),
    `\`${command}\` took ${Math.round(seconds)} s on ${availableParallelism()} cores, with Node ` +
      `${process.versions.node} and Postgres ${rounds[0]?.postgres}.`,
    table(
      ["Check", "Cases", "Which are"],
      EVERY_CHECK.map((check) => [CHECKS[check][0], format(casesOf(rounds, check)), CHECKS[check][1]]),
    ),
    table(
      ["Fault", "Hits", "Where"],
      [...new Set(faults.map(({ kind }) => kind))].map((kind) => {
        const variants = faults.filter((fault) => fault.kind === kind);
        return [kind, hitsOf(variants), variants.map(({ variant, hits }) => `${variant} (${hits})`).join(", ")];
      }),
    ),
    table(
      ["Work", "Count"],
      work.map((what) => [what, format(sum(rounds.map((round) => round.work[what] ?? 0)))]),
    ),
  ].join("\n\n");
}

function casesOf(rounds: Round[], check: Check): number {
  return sum(rounds.map(({ cases }) => cases[check] ?? 0));
}

function faultsOf(rounds: Round[]): Round["tally"] {
  const faults = new Map<string, Round["tally"][number]>();
  for (const fault of rounds.flatMap(({ tally }) => tally)) {
    const name = `${fault.kind}, ${fault.variant}`;
    const { hits = 0, share = 0 } = faults.get(name) ?? {};
    faults.set(name, { ...fault, hits: hits + fault.hits, share: share + fault.share });
  }
  return [...faults.values()];
}

function table(head: string[], rows: string[][]): string {
  return [head, head.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

function sum(counts: number[]): number {
  return counts.reduce((total, count) => total + count, 0);
}

function format(count: number): string {
  return count.toLocaleString("en-US");
}
