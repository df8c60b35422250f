import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { printable } from "../../src/base/text.js";
import { count } from "../format.js";
import { Icon, type IconName } from "../ui/icon.js";
import type { Cursor } from "./chat.js";
import type { Mark, Scene } from "./story.js";

const NOTABLE: Mark[] = ["branch", "question", "error"];
/** Marks that are closer than one part in this many are drawn as one. */
const RESOLUTION = 400;

export function Scrubber({ story, current, goTo }: Cursor): JSX.Element {
  const last = story.length;
  const ticks = useMemo(() => NOTABLE.map((mark) => ({ mark, path: ticksOf(story, mark) })), [story]);
  const notable = useMemo(() => story.filter(({ mark }) => NOTABLE.includes(mark)), [story]);
  const nextNotable = notable.find(({ step }) => step.number > current) ?? notable[0];

  const move = (icon: IconName, label: string, target: number): JSX.Element => (
    <button
      type="button"
      class="square"
      aria-label={label}
      title={label}
      aria-disabled={target === current || target < 1 || target > last}
      onClick={() => goTo(target)}
    >
      <Icon name={icon} />
    </button>
  );

  return (
    <div class="scrubber">
      <div class="moves">
        {move("first", "First step", 1)}
        {move("left", "Previous step", current - 1)}
        {move("right", "Next step", current + 1)}
        {move("last", "Last step", last)}
      </div>
      <div class="track">
        <svg viewBox={`0 0 ${RESOLUTION} 1`} preserveAspectRatio="none" aria-hidden="true">
          {ticks.map(({ mark, path }) => (
            <path key={mark} class={mark} d={path} />
          ))}
        </svg>
        <input
          type="range"
          min={1}
          max={last}
          value={current}
          aria-label="Step"
          aria-valuetext={`Step ${current} of ${last}: ${printable(story[current - 1]?.title ?? "")}`}
          onInput={(event) => goTo(event.currentTarget.valueAsNumber)}
        />
      </div>
      <span class="position" role="status">
        Step {count(current)} of {count(last)}
      </span>
      {nextNotable && (
        <button
          type="button"
          class="small"
          title="Go to the next approval, error or branch"
          onClick={() => goTo(nextNotable.step.number)}
        >
          Next key moment
        </button>
      )}
    </div>
  );
}

function ticksOf(story: Scene[], mark: Mark): string {
  const places = story.flatMap((scene, index) =>
    scene.mark === mark ? Math.round((RESOLUTION * index) / Math.max(1, story.length - 1)) : [],
  );
  return [...new Set(places)].map((place) => `M${place} 0v1`).join("");
}
