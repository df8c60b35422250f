// The flags that several commands take, and their parsers.

import { type Command, Option } from "commander";
import { UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { Selection } from "../../core/select.js";
import type { PolicyOverrides } from "../../policy/decide.js";
import { requireFewIds } from "../../settings/id-limits.js";
import type { Remove, ThreadState } from "../../settings/settings.js";
import { REMOVALS } from "../../settings/settings.js";
import { parseLongDuration, parseTime, requirePeriod } from "../../settings/units.js";
import { parseWhere } from "../../settings/where.js";

export interface ThreadFlags {
  thread?: string[];
  threadsFrom?: string[];
  where?: string[];
}

export interface ChoiceFlags extends ThreadFlags {
  olderThan?: string;
  include?: string[];
  remove?: Remove;
}

export interface PeriodFlags {
  since?: string;
  until?: string;
}

export interface SelectionFlags extends ThreadFlags, PeriodFlags {
  prefix?: string;
  state?: string[];
}

interface NamedThreads {
  threadIds: string[] | undefined;
  where: Record<string, string> | undefined;
}

export function examples(...commands: string[]): string {
  return `\nExamples:\n${commands.map((command) => `  coldthread ${command}`).join("\n")}`;
}

/** A parser for an option that may be given several times. */
export function repeatable(value: string, earlier: string[] = []): string[] {
  return [...earlier, value];
}

/** For every command that takes thread ids. */
export function withThreadOptions(command: Command): Command {
  return command
    .option("--thread <id>", "only this thread; repeatable", repeatable)
    .option("--threads-from <file>", "only the threads in a list or CSV file; - for stdin", repeatable)
    .option("--where <key=value>", "only threads with this label; repeatable", repeatable);
}

/** For every command that takes a selection of threads. */
export function withSelectionOptions(command: Command): Command {
  return withThreadOptions(command)
    .option("--prefix <text>", "only ids that start with this")
    .option("--state <states>", "only threads in these states", repeatable)
    .option("--since <time>", "only threads active at or after this time, such as 2026-03-01")
    .option("--until <time>", "only threads active before this time");
}

export async function parseSelection(flags: SelectionFlags, positional?: string[]): Promise<Selection> {
  const states = flags.state && (await parseStates(flags.state, "--state"));
  return {
    ...(await readNamedThreads(flags, positional)),
    ...parsePeriod(flags),
    prefix: flags.prefix,
    states: states === "all" ? undefined : states,
  };
}

/** For every command that chooses by the policy. */
export function withChoiceOptions(command: Command): Command {
  return withThreadOptions(command)
    .option("--older-than <duration>", "replace the policy's ages, such as 30d")
    .option("--include <states>", "add states that the policy sets to never, or all", repeatable);
}

export function withPeriodOptions(command: Command): Command {
  return command
    .option("--since <time>", "from this time on, such as 2026-03-01; UTC unless it has a zone")
    .option("--until <time>", "before this time");
}

export function parsePeriod(flags: PeriodFlags): { since: Date | undefined; until: Date | undefined } {
  const since = flags.since === undefined ? undefined : parseTime(flags.since, "--since");
  const until = flags.until === undefined ? undefined : parseTime(flags.until, "--until");
  requirePeriod({ since, until });
  return { since, until };
}

export async function readNamedThreads(flags: ThreadFlags, positional: string[] = []): Promise<NamedThreads> {
  const ids = new Set([...positional, ...(flags.thread ?? [])]);
  for (const file of flags.threadsFrom ?? []) {
    for (const id of await (await import("../../settings/thread-list.js")).readThreadList(file)) ids.add(id);
    requireFewIds(ids.size);
  }
  return { threadIds: ids.size > 0 ? [...ids] : undefined, where: flags.where && parseWhere(flags.where) };
}

export async function parseChoice(flags: ChoiceFlags): Promise<PolicyOverrides & NamedThreads> {
  return {
    olderThan: flags.olderThan === undefined ? undefined : parseLongDuration(flags.olderThan, "--older-than"),
    include: flags.include && (await parseStates(flags.include, "--include")),
    remove: flags.remove,
    ...(await readNamedThreads(flags)),
  };
}

async function parseStates(given: string[], flag: string): Promise<ThreadState[] | "all"> {
  const { parseInclude } = await import("../../policy/decide.js");
  return parseInclude(given.join(","), flag);
}

/** A parser for an option that takes a whole number from 1 up. */
export function positiveInteger(flag: string): (text: string) => number {
  return (text) => {
    if (/^[1-9]\d{0,8}$/.test(text)) return Number(text);
    throw new UsageError(`${flag} cannot be ${quoted(text)}`, { hint: "Give a whole number from 1 up, in digits." });
  };
}

/** `5%` as 0.05. */
export function parseShare(text: string): number {
  const percent = Number(/^(\d+(?:\.\d+)?) ?%$/.exec(text)?.[1]);
  if (percent > 0 && percent <= 100) return percent / 100;
  throw new UsageError(`--sample cannot be ${quoted(text)}`, {
    hint: "Give a share above 0% and up to 100%, such as 5%.",
  });
}

export function removeOption(): Option {
  return new Option(
    "--remove <what>",
    "what leaves Postgres; auto takes the whole thread only if a wrapped saver last wrote it (COLDTHREAD_REMOVE)",
  ).choices(REMOVALS);
}
