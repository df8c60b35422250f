import type { JSX } from "preact";
import { counted } from "../../src/base/text.js";
import { LongList } from "../ui/long-list.js";
import { Name } from "../ui/text.js";
import type { Cursor } from "./chat.js";
import { MARK_NAMES, type Scene } from "./story.js";

const PAGE = 10;
const MAX_INDENTS = 3;

export function Timeline({ story, current, goTo }: Cursor): JSX.Element {
  const moves: Record<string, number> = {
    ArrowUp: current - 1,
    ArrowDown: current + 1,
    PageUp: current - PAGE,
    PageDown: current + PAGE,
    Home: 1,
    End: story.length,
  };
  const onKeyDown = (event: KeyboardEvent): void => {
    const target = moves[event.key];
    if (target === undefined) return;
    event.preventDefault();
    goTo(target);
  };

  const row = (index: number): JSX.Element => {
    const { step, title, mark } = story[index] as Scene;
    return (
      // biome-ignore lint/a11y/useKeyWithClickEvents lint/a11y/useFocusableInteractive: the list has the focus and the keys.
      <div
        id={`step-${step.number}`}
        role="option"
        aria-selected={step.number === current}
        aria-posinset={step.number}
        aria-setsize={story.length}
        class={`step depth-${Math.min(step.depth, MAX_INDENTS)}${step.superseded ? " superseded" : ""}`}
        onClick={() => goTo(step.number)}
      >
        <span class="step-number">{step.number}</span>
        <span class={`dot ${mark}`} />
        <Name text={title} />
        <span class="step-kind">{step.complete ? MARK_NAMES[mark] : "Incomplete"}</span>
      </div>
    );
  };

  return (
    <section class="pane timeline" aria-labelledby="timeline-title">
      <header>
        <h2 id="timeline-title">Timeline</h2>
        <span class="muted">{counted(story.length, "step")}</span>
      </header>
      <LongList
        count={story.length}
        estimate={32}
        current={current - 1}
        row={row}
        frame={{ role: "listbox", "aria-label": "Steps", "aria-activedescendant": `step-${current}`, onKeyDown }}
      />
    </section>
  );
}
