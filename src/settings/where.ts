import { UsageError } from "../base/errors.js";
import { counted, printable } from "../base/text.js";
import { quote } from "./wording.js";

/** Labels that a thread must all have. */
export type Where = Record<string, string>;

/** The conditions of `--where KEY=VALUE`. The value is everything after the first `=`. */
export function parseWhere(pairs: string[]): Where {
  return whereOf(
    pairs.map((pair) => {
      const split = pair.indexOf("=");
      if (split > 0 && !/[!<>]\s*$/.test(pair.slice(0, split))) return [pair.slice(0, split), pair.slice(split + 1)];
      throw new UsageError(`where: ${quote(pair)} is not KEY=VALUE`, {
        cliMessage: `--where: ${quote(pair)} is not KEY=VALUE`,
        hint: "Write it as tenant=acme. Only equality can be tested.",
        cliHint: "Write it as --where tenant=acme. Only equality can be tested.",
      });
    }),
  );
}

/** Without the spaces that come with pasting. Undefined if there is no condition. */
export function cleanWhere(where: Where | undefined): Where | undefined {
  const pairs = Object.entries(where ?? {});
  return pairs.length > 0 ? whereOf(pairs) : undefined;
}

export function describeWhere(where: Where): string {
  return printable(
    Object.entries(where)
      .map((pair) => pair.join("="))
      .join(" and "),
  );
}

function whereOf(pairs: [string, string][]): Where {
  const where = new Map<string, string>();
  for (const pair of pairs) {
    const [key = "", value = ""] = pair.map((text) => String(text).trim());
    if (key === "" || value === "") {
      throw new UsageError(key ? `The label ${quote(key)} is given no value` : "A label is given no key", {
        hint: "Give both, as in user_id=u42. A shell variable may be unset.",
      });
    }
    if (`${key}${value}`.includes("\0")) throw new UsageError("A label holds a NUL character", { hint: "Remove it." });
    if (where.has(key) && where.get(key) !== value) {
      throw new UsageError(`The label ${quote(key)} is given two values`, { hint: "Ask once for each value." });
    }
    where.set(key, value);
  }
  return Object.fromEntries(where);
}

export function describeUnlabelled(count: number, where: Where): string {
  const keys = Object.keys(where).map(printable).join(" or ");
  return `${counted(count, "thread")} ${count === 1 ? "has" : "have"} no value for ${keys}, and could not be judged.`;
}
