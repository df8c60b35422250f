import { elementScroll, observeElementOffset, observeElementRect, Virtualizer } from "@tanstack/virtual-core";
import type { ComponentChildren, HTMLAttributes, JSX } from "preact";
import { useLayoutEffect, useReducer, useRef, useState } from "preact/hooks";

interface LongListProps {
  count: number;
  /** A guess at a row's height in pixels; each is measured once it is drawn. */
  estimate: number;
  /** The row to keep in view. */
  current?: number;
  /** Set while that row has a `mark.current`, which is then what is brought into view, again whenever this changes. */
  mark?: object | undefined;
  row(index: number): ComponentChildren;
  /** For the element that scrolls. */
  frame: HTMLAttributes<HTMLDivElement>;
}

/** Rows that come into view are measured, which moves the others, so the mark is watched until it stays put. */
const FRAMES = { still: 5, most: 120 };

/** Draws only the rows in and near view, so that a list of any length stays quick. */
export function LongList({ count, estimate, current, mark, row, frame }: LongListProps): JSX.Element {
  const scroller = useRef<HTMLDivElement>(null);
  const [, redraw] = useReducer<number, void>((times) => times + 1, 0);
  const options = {
    count,
    overscan: 6,
    paddingStart: 8,
    paddingEnd: 8,
    scrollPaddingStart: 8,
    scrollPaddingEnd: 8,
    getScrollElement: () => scroller.current,
    estimateSize: () => estimate,
    scrollToFn: elementScroll,
    observeElementRect,
    observeElementOffset,
    onChange: () => redraw(),
  };
  const [list] = useState(() => new Virtualizer<HTMLDivElement, HTMLDivElement>(options));
  list.setOptions(options);
  useLayoutEffect(() => list._didMount(), [list]);
  useLayoutEffect(() => list._willUpdate());

  const height = list.scrollRect?.height;
  useLayoutEffect(() => {
    if (!height || current === undefined || current < 0 || !scroller.current) return;
    if (mark) return scrollToMark(scroller.current, () => list.measurementsCache[current]?.start ?? 0);
    return list.scrollToIndex(current);
  }, [list, current, count, height, mark]);

  const items = list.getVirtualItems();
  // Rows are measured after they are in the page, which they are not yet when a ref is set.
  useLayoutEffect(() => {
    list.measureElement(null);
    for (const element of scroller.current?.querySelectorAll<HTMLDivElement>("[data-index]") ?? []) {
      if (list.elementsCache.get(Number(element.dataset.index)) !== element) list.measureElement(element);
    }
  });

  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: what scrolls must be reachable by keyboard.
    <div tabIndex={0} {...frame} ref={scroller} class={`long-list ${frame.class ?? ""}`}>
      <div style={{ height: `${list.getTotalSize()}px` }}>
        {items.map(({ index, start }) => (
          <div key={index} data-index={index} style={{ top: `${start}px` }}>
            {row(index)}
          </div>
        ))}
      </div>
    </div>
  );
}

/** Returns what stops it. */
function scrollToMark(scroller: HTMLElement, rowStart: () => number): () => void {
  let [request, frames, still] = [0, 0, 0];
  const follow = (): void => {
    const mark = scroller.querySelector("mark.current");
    const [line] = mark?.getClientRects() ?? [];
    const { top, bottom, height } = scroller.getBoundingClientRect();
    const margin = height / 8;
    const before = scroller.scrollTop;
    if (!line) scroller.scrollTop = rowStart();
    else if (line.top < top + margin || line.bottom > bottom - margin)
      scroller.scrollTop += line.top - top - height / 3;
    // On a phone the list itself may be below the screen.
    const [moved] = mark?.getClientRects() ?? [];
    if (moved && (moved.top < 0 || moved.bottom > innerHeight - margin)) scroller.scrollIntoView({ block: "nearest" });
    still = line && scroller.scrollTop === before ? still + 1 : 0;
    if (still < FRAMES.still && ++frames < FRAMES.most) request = requestAnimationFrame(follow);
  };
  follow();
  return () => cancelAnimationFrame(request);
}
