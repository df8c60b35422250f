import type { JSX } from "preact";
import { useContext, useMemo, useState } from "preact/hooks";
import type { TranscriptEntry } from "../../src/replay/describe-message.js";
import { clock, dateAndTime } from "../base/format.js";
import { Icon, type IconName } from "../ui/icon.js";
import { LongUserText, UserText } from "../ui/text.js";
import { type Found, Marked } from "./find.js";
import { LongList } from "./long-list.js";
import { Pictures } from "./pictures.js";
import type { DescribedStep, StepCursor } from "./steps.js";

/** A step that brings in a long history is split, so that only the part in view is drawn. */
const ENTRIES_A_ROW = 30;

interface ChatRow {
  described: DescribedStep;
  entries: DescribedStep["entries"];
  first: boolean;
}

export function Chat({ steps, current, goTo }: StepCursor): JSX.Element {
  const [everything, setEverything] = useState(() => !steps.some(({ mark }) => mark === "human" || mark === "ai"));
  const { spans, current: occurrence } = useContext(Marked);
  const rows = useMemo(
    () => steps.flatMap((described) => rowsOf(described, everything, spans)),
    [steps, everything, spans],
  );
  const nearest = rows.findLastIndex(({ described, first }) => first && described.step.number <= current);

  const row = (index: number): JSX.Element => {
    const { described, entries, first } = rows[index] as ChatRow;
    const { number, depth, superseded, time } = described.step;
    const newDay = time?.slice(0, 10) !== rows[index - 1]?.described.step.time?.slice(0, 10);
    const passed = index === nearest && number !== current;
    const classes = ["scene", number === current && "current", depth > 0 && "nested", superseded && "superseded"];
    return (
      <>
        {first &&
          described.dividers.map((divider) => (
            <p key={divider} class="divider">
              {divider.startsWith("Branch") && <Icon name="branch" />}
              {divider}
            </p>
          ))}
        <article class={classes.filter(Boolean).join(" ")} aria-current={number === current ? "step" : undefined}>
          {first && (
            <button type="button" class="scene-head" onClick={() => goTo(number)}>
              Step {number} · <UserText text={described.title} />
              {time && ` · ${newDay || number === current ? dateAndTime(time) : clock(time)}`}
            </button>
          )}
          <Entries entries={entries} />
        </article>
        {passed && <p class="divider here">Step {current} adds nothing to the conversation</p>}
      </>
    );
  };

  return (
    <section class="pane chat" aria-labelledby="chat-title">
      <header>
        <h2 id="chat-title">Conversation</h2>
        <label class="check">
          <input type="checkbox" checked={everything} onChange={() => setEverything(!everything)} />
          Show data changes
        </label>
      </header>
      <LongList
        key={everything}
        count={rows.length}
        estimate={110}
        current={occurrence ? rows.findIndex(({ entries }) => entries.includes(occurrence.entry)) : nearest}
        mark={occurrence}
        row={row}
        frame={{ role: "group", "aria-label": "Messages" }}
      />
    </section>
  );
}

/** A change of data that has a match is shown, whatever is chosen. */
function rowsOf(described: DescribedStep, everything: boolean, spans: Found["spans"]): ChatRow[] {
  const inChat = new Set(described.chatEntries);
  const entries = described.entries.filter((entry) => everything || inChat.has(entry) || spans.has(entry));
  const least = everything || described.dividers.length > 0 ? 1 : 0;
  return Array.from({ length: Math.max(least, Math.ceil(entries.length / ENTRIES_A_ROW)) }, (_, part) => ({
    described,
    entries: entries.slice(part * ENTRIES_A_ROW, (part + 1) * ENTRIES_A_ROW),
    first: part === 0,
  }));
}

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
        <div key={index} class={`said ${group[0]?.tone}${group[0]?.aside ? " aside" : ""}`}>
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

export function Line({ entry }: { entry: TranscriptEntry }): JSX.Element {
  const { tone, label, text } = entry;
  const icon = ICONS[tone];
  const { spans, current } = useContext(Marked);
  return (
    <div class={`line ${tone}`}>
      <div class="label">
        {icon && <Icon name={icon} />}
        <UserText text={label} />
      </div>
      <div class="body">
        <LongUserText
          text={text}
          code={tone === "tool" || tone === "data" || tone === "removed"}
          spans={spans.get(entry)}
          current={current?.entry === entry ? current.span : undefined}
        />
        <Pictures entry={entry} />
      </div>
    </div>
  );
}
