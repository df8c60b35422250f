import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { clock, moment } from "../format.js";
import { Icon } from "../ui/icon.js";
import { LongList } from "../ui/long-list.js";
import { Name } from "../ui/text.js";
import { Entries } from "./entries.js";
import type { Scene } from "./story.js";

export interface Cursor {
  story: Scene[];
  /** The `number` of the step in view. */
  current: number;
  goTo(step: number): void;
}

/** A step that brings in a long history is split, so that it is windowed too. */
const ENTRIES_A_ROW = 30;

interface Row {
  scene: Scene;
  entries: Scene["entries"];
  first: boolean;
}

export function Chat({ story, current, goTo }: Cursor): JSX.Element {
  const [everything, setEverything] = useState(() => !story.some(({ mark }) => mark === "human" || mark === "ai"));
  const rows = useMemo(() => story.flatMap((scene) => rowsOf(scene, everything)), [story, everything]);
  const nearest = rows.findLastIndex(({ scene, first }) => first && scene.step.number <= current);

  const row = (index: number): JSX.Element => {
    const { scene, entries, first } = rows[index] as Row;
    const { number, depth, superseded, time } = scene.step;
    const newDay = time?.slice(0, 10) !== rows[index - 1]?.scene.step.time?.slice(0, 10);
    const passed = index === nearest && number !== current;
    const classes = ["scene", number === current && "current", depth > 0 && "nested", superseded && "superseded"];
    return (
      <>
        {first &&
          scene.dividers.map((divider) => (
            <p key={divider} class="divider">
              {divider.startsWith("Branch") && <Icon name="branch" />}
              {divider}
            </p>
          ))}
        <article class={classes.filter(Boolean).join(" ")} aria-current={number === current ? "step" : undefined}>
          {first && (
            <button type="button" class="scene-head" onClick={() => goTo(number)}>
              Step {number} · <Name text={scene.title} />
              {time && ` · ${newDay || number === current ? moment(time) : clock(time)}`}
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
        current={nearest}
        row={row}
        frame={{ role: "group", "aria-label": "Messages" }}
      />
    </section>
  );
}

function rowsOf(scene: Scene, everything: boolean): Row[] {
  const entries = everything ? scene.entries : scene.said;
  const least = everything || scene.dividers.length > 0 ? 1 : 0;
  return Array.from({ length: Math.max(least, Math.ceil(entries.length / ENTRIES_A_ROW)) }, (_, part) => ({
    scene,
    entries: entries.slice(part * ENTRIES_A_ROW, (part + 1) * ENTRIES_A_ROW),
    first: part === 0,
  }));
}
