import { escapeRegExp } from "../base/text.js";

/** Whether an entry of `schemas` stands for several. */
export function isPattern(name: string): boolean {
  return name.includes("*");
}

/** `*` matches any text. */
export function matchesPattern(pattern: string, name: string): boolean {
  return new RegExp(`^${pattern.split("*").map(escapeRegExp).join(".*")}$`, "s").test(name);
}

/** `labels.idPattern`, taken apart: fixed text, `*`, and `{key}`. */
type Part = { text: string } | { key: string | null };

function partsOf(pattern: string): Part[] {
  return pattern
    .split(/(\*|\{[^{}]+\})/)
    .filter(Boolean)
    .map((part) =>
      part === "*" ? { key: null } : keyOf(part) === undefined ? { text: part } : { key: keyOf(part) ?? null },
    );
}

/** The key of a `{key}`. */
export function keyOf(placeholder: string): string | undefined {
  return /^\{([^{}]+)\}$/.exec(placeholder)?.[1];
}

export function idPatternKeys(pattern: string): string[] {
  return partsOf(pattern).flatMap((part) => ("key" in part && part.key) || []);
}

/** What is wrong with the pattern, if anything. */
export function idPatternFault(pattern: string): string | undefined {
  const [parts, keys] = [partsOf(pattern), idPatternKeys(pattern)];
  if (keys.length === 0) return "names no key";
  if (new Set(keys).size < keys.length) return "names a key twice";
  const touching = parts.some((part, at) => "key" in part && "key" in (parts[at + 1] ?? {}));
  return touching ? "has nothing between two of its variable parts" : undefined;
}

/** A regular expression that JavaScript and Postgres read alike. A value ends at the first character of the next text. */
export function idPatternRegExp(pattern: string): string {
  const sources = partsOf(pattern).map((part, at, parts) => {
    if ("text" in part) return escapeRegExp(part.text);
    const next = parts[at + 1];
    if (part.key === null) return ".*";
    return next && "text" in next ? `([^${escapeRegExp([...next.text][0] ?? "")}]+)` : "(.+)";
  });
  return `^${sources.join("")}$`;
}

/** The labels that the pattern finds in a thread id. */
export function idPatternReader(pattern: string): (threadId: string) => [key: string, value: string][] {
  const [expression, keys] = [new RegExp(idPatternRegExp(pattern), "su"), idPatternKeys(pattern)];
  return (threadId) =>
    expression
      .exec(threadId)
      ?.slice(1)
      .map((value, at) => [keys[at] ?? "", value]) ?? [];
}

export function coversSeveral({ schemas }: { schemas: string[] }): boolean {
  return schemas.length > 1 || schemas.some(isPattern);
}
