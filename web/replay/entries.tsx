import type { JSX } from "preact";
import type { TranscriptEntry } from "../../src/replay/describe-steps.js";
import { Icon, type IconName } from "../ui/icon.js";
import { Name, Prose } from "../ui/text.js";

const ICONS: Partial<Record<TranscriptEntry["tone"], IconName>> = {
  tool: "tool",
  question: "question",
  error: "warning",
};

/** Entries as a chat. A question and what became of it share one card. */
export function Entries({ entries }: { entries: TranscriptEntry[] }): JSX.Element {
  const groups: TranscriptEntry[][] = [];
  for (const entry of entries) {
    const last = groups.at(-1);
    if (last?.[0]?.tone === "question" && isOutcome(entry)) last.push(entry);
    else groups.push([entry]);
  }
  return (
    <>
      {groups.map((group, index) => (
        <div key={index} class={`said ${group[0]?.tone}`}>
          {group.map((entry) => (
            <Line key={entry.label} entry={entry} />
          ))}
        </div>
      ))}
    </>
  );
}

function isOutcome({ tone, label }: TranscriptEntry): boolean {
  return tone === "answer" || (tone === "note" && label.startsWith("Answer"));
}

export function Line({ entry: { tone, label, text } }: { entry: TranscriptEntry }): JSX.Element {
  const icon = ICONS[tone];
  return (
    <div class={`line ${tone}`}>
      <div class="label">
        {icon && <Icon name={icon} />}
        <Name text={label} />
      </div>
      <div class="body">
        <Prose text={text} code={tone === "tool" || tone === "data" || tone === "removed"} />
      </div>
    </div>
  );
}
