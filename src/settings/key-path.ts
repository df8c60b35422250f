import { spelledOut } from "./wording.js";

export type KeyPath = readonly PropertyKey[];

export function isSection(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** `policy.rules[0].match`. A key is cut at a colon: with the space after it forgotten, the value is part of the key. */
export function formatPath(path: KeyPath): string {
  const step = (key: PropertyKey): string =>
    typeof key === "number"
      ? `[${key}]`
      : `.${spelledOut(
          String(key)
            .replace(/([:=]).+/s, "$1…")
            .slice(0, 60),
        )}`;
  return path.map(step).join("").replace(/^\./, "");
}
