import type { z } from "zod";
import { UsageError } from "../base/errors.js";
import { KEY } from "./fields.js";
import { formatPath, type KeyPath } from "./key-path.js";
import { listKeys } from "./keys.js";
import { closest } from "./wording.js";

const KINDS: Record<string, string> = {
  object: 'a section of "key: value" lines',
  record: 'a section of "key: value" lines',
  array: "a list, such as [a, b]",
  string: "text; put it in quotes",
};

/** Words for the issues that the schema has none of its own for. */
export function describeIssue(issue: z.core.$ZodRawIssue): string | undefined {
  if (issue.code === "invalid_key") return "has an empty or unusable key";
  return issue.code === "invalid_type" ? `must be ${KINDS[issue.expected] ?? issue.expected}` : undefined;
}

/** One line for the first thing to mend. `locate` says where a key was set. */
export function explain(issues: z.core.$ZodIssue[], locate: (path: KeyPath) => string): UsageError {
  // A misspelt key comes first: it is often why another is missing.
  const issue = issues.find(({ code }) => code === "unrecognized_keys") ?? (issues[0] as z.core.$ZodIssue);
  if (issue.code === "unrecognized_keys") {
    const key = issue.keys[0] ?? "";
    return new UsageError(`${locate([...issue.path, key])}: is not a setting`, { hint: suggest(issue.path, key) });
  }
  const place = locate(issue.path);
  if (issue.code === "custom") {
    return new UsageError(`${place}: ${issue.message.replace(`${KEY}: `, "")}`, { hint: issue.params?.hint });
  }
  if (issue.input === undefined) return new UsageError(`${place}: is missing`, { hint: "Add it." });
  if (issue.input === null) {
    return new UsageError(`${place}: has no value`, { hint: "Give it one, or remove the key." });
  }
  return new UsageError(`${place}: ${issue.message}`, { hint: "The keys are described in docs/settings.md." });
}

function suggest(path: KeyPath, key: string): string {
  if (closest(key, ["langgraphAesKey"])) return "Secrets come from the environment: set COLDTHREAD_LANGGRAPH_AES_KEY.";
  if (/[:=]/.test(key)) return "Put a colon and a space between the key and its value.";

  const section = formatPath(path).replace(/\[\d+\]/g, "[]");
  const keys = listKeys();
  const here = keys.filter((known) => known.section === section).map(({ name }) => name);
  const near = closest(key, here);
  if (near) return `Did you mean ${near}?`;
  const homes = keys.filter(({ name }) => name === key).map((known) => known.section);
  const home = homes.find((other) => other.startsWith(section)) ?? homes[0];
  if (home !== undefined) return `It belongs ${home ? `under ${home}` : "at the top level"}: check the indentation.`;
  return `The keys here are ${here.join(", ")}.`;
}
