import type { Retention } from "../settings/settings.js";

/** Whether a legal hold forbids this. A copy removes nothing, and is how a hold protects a live thread. */
export function isFrozenByHold(action: "archive" | "copy" | "trim" | "forget", { archiveHeld }: Retention): boolean {
  return action !== "copy" && !(action === "archive" && archiveHeld);
}

/** Whether an archive's indexed metadata matches a filter. `unknown` if that turns on a key that it lacks. */
export function archiveMatches(
  metadata: Record<string, string | null>,
  filter: Record<string, string>,
): boolean | "unknown" {
  const known = Object.entries(filter).filter(([key]) => Object.hasOwn(metadata, key));
  if (known.some(([key, value]) => metadata[key] !== value)) return false;
  return known.length === Object.keys(filter).length || "unknown";
}
