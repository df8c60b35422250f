import type { BodyOf } from "../../src/server/api/index.js";
import { ApiError } from "./client.js";
import { dateAndTime, day } from "./format.js";

export type Where = Record<string, string>;

/** The threads that an action is for. */
export type Selection = Pick<BodyOf<"export">, "schema" | "threadIds" | "where" | "since" | "until">;
export type PersonSelection = Omit<Selection, "threadIds"> & { where: Where };

export function describeWhere(where: Where): string {
  return Object.entries(where)
    .map(([key, value]) => `${key} is ${value}`)
    .join(" and ");
}

export function describeFilter(where: Where | null): string {
  return `every thread whose ${describeWhere(where ?? {})}`;
}

/** Such as "from 1 Mar 2026 to 31 Mar 2026". Empty if there is no period. */
export function describePeriod({ since, until }: Pick<Selection, "since" | "until">): string {
  const isMidnight = (time: string): boolean => Date.parse(time) % 86_400_000 === 0;
  const from = since && `from ${isMidnight(since) ? day(since) : dateAndTime(since)}`;
  const to =
    until &&
    (isMidnight(until) ? `up to ${day(new Date(Date.parse(until) - 1).toJSON())}` : `before ${dateAndTime(until)}`);
  return [from, to].filter(Boolean).join(" ");
}

/** The server refuses these too, but its words do not fit the console's form, whose period includes its last day. */
export function checkSelection({ where = {}, since, until }: Selection): void {
  const refuse = (message: string): never => {
    throw new ApiError("usage", message);
  };
  for (const [key, value] of Object.entries(where)) if (value === "") refuse(`Enter the ${key} to look for.`);
  const [from, to] = [since, until].map((time) => (time === undefined ? undefined : Date.parse(time)));
  if (Number.isNaN(from) || Number.isNaN(to)) refuse("The period has a day that is no date. Choose it again.");
  if (from !== undefined && to !== undefined && from >= to) refuse("The period ends before it starts. Swap its days.");
}

/** `KEY=VALUE`, as the API takes labels in a query. */
export function wherePairs(where: Where): string[] {
  return Object.entries(where).map((pair) => pair.join("="));
}
