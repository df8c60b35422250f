import type { JSX } from "preact";
import { HOW_TO_FREE_NEWEST_STATE } from "../../src/base/text.js";
import { formatSize } from "../../src/settings/units.js";
import { count } from "../format.js";
import { Notice } from "./parts.js";

export function describeRemoval(archived: number, trimmed: number): string {
  if (trimmed === 0) return "All whole";
  return `${count(archived - trimmed)} whole, ${count(trimmed)} keeping ${trimmed === 1 ? "its" : "their"} newest state`;
}

export function freedOf(freed: number, all: number): string {
  return freed < all ? `${formatSize(freed)} of ${formatSize(all)}` : formatSize(freed);
}

export function FreesTheRest(): JSX.Element {
  return (
    <Notice tone="info" title="Some threads keep their newest state, so that their users can carry on">
      <p>
        {HOW_TO_FREE_NEWEST_STATE.split("`").map((part, at) => (at % 2 === 1 ? <code key={at}>{part}</code> : part))}
      </p>
    </Notice>
  );
}
