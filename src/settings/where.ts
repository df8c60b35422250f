import { UsageError } from "../errors.js";
import { quote } from "./wording.js";

/** The conditions of `--where KEY=VALUE`. The value is everything after the first `=`, exactly as given. */
export function parseWhere(pairs: string[]): Record<string, string> {
  const where = new Map<string, string>();
  for (const pair of pairs) {
    const split = pair.indexOf("=");
    const key = pair.slice(0, split);
    const value = pair.slice(split + 1);
    if (split < 1 || /^\s|[\s!<>]$/.test(key)) {
      throw new UsageError(`--where: ${quote(pair)} is not KEY=VALUE`, {
        hint: "Write it as --where tenant=acme, with no space before the =. Only equality can be tested.",
      });
    }
    if (where.has(key) && where.get(key) !== value) {
      throw new UsageError(`--where: ${quote(key)} is given two values, and no thread can have both`, {
        hint: "Run the command once for each value.",
      });
    }
    where.set(key, value);
  }
  return Object.fromEntries(where);
}
