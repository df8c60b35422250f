import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Overview } from "../../src/server/api/index.js";
import { formatSize } from "../../src/settings/units.js";
import { clock, day, moment } from "../format.js";
import { Empty } from "./parts.js";

const SERIES = [
  ["hotBytes", "hot", "Live database"],
  ["coldBytes", "cold", "Archive"],
] as const;
const LINES = [4, 3, 2, 1, 0];

export function SizeChart({ history }: Pick<Overview, "history">): JSX.Element {
  const [pointed, setPointed] = useState<number>();
  const [first, last] = [history[0], history.at(-1)];
  if (!first || !last || first.at === last.at) {
    return (
      <Empty icon="runs" title="No history yet">
        Sizes are measured from time to time, and drawn here from the second measurement on.
      </Empty>
    );
  }
  const start = Date.parse(first.at);
  const xs = history.map(({ at }) => (100 * (Date.parse(at) - start)) / (Date.parse(last.at) - start));
  const step = roundedUp(Math.max(1000, ...history.flatMap(({ hotBytes, coldBytes }) => [hotBytes, coldBytes])) / 4);
  const shown = history[pointed ?? -1] ?? last;
  const label = day(first.at) === day(last.at) ? (time: string) => `${clock(time)} UTC` : day;
  const summary = SERIES.map(([key, , name]) => `${name}: from ${formatSize(first[key])} to ${formatSize(last[key])}`);

  const point = (event: PointerEvent): void => {
    const { left, width } = (event.currentTarget as Element).getBoundingClientRect();
    const distances = xs.map((x) => Math.abs(x - (100 * (event.clientX - left)) / width));
    setPointed(distances.indexOf(Math.min(...distances)));
  };

  return (
    <div class="chart">
      <div class="legend">
        {SERIES.map(([key, colour, name]) => (
          <span key={key}>
            <span class={`dot ${colour}`} /> {name} <strong>{formatSize(shown[key])}</strong>
          </span>
        ))}
        <span class="muted">{moment(shown.at)}</span>
      </div>
      <div class="scale muted fine" aria-hidden="true">
        {LINES.map((line) => (
          <span key={line}>{formatSize(line * step)}</span>
        ))}
      </div>
      <div class="plot" onPointerMove={point} onPointerLeave={() => setPointed(undefined)}>
        <svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label={summary.join(". ")}>
          <path class="grid" d={LINES.map((line) => `M0 ${25 * line}h100`).join("")} />
          {SERIES.map(([key, colour]) => {
            const line = history.map((size, index) => `${xs[index]} ${100 - (25 * size[key]) / step}`).join("L");
            return (
              <g key={key} class={colour}>
                <path class="area" d={`M0 100L${line}V100z`} />
                <path class="curve" d={`M${line}`} />
              </g>
            );
          })}
          {pointed !== undefined && <path class="pointer" d={`M${xs[pointed]} 0v100`} />}
        </svg>
      </div>
      <div class="dates muted fine">
        <span>{label(first.at)}</span>
        <span>{label(last.at)}</span>
      </div>
    </div>
  );
}

function roundedUp(value: number): number {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 1.5, 2, 2.5, 5].find((factor) => factor * power >= value) ?? 10);
}
