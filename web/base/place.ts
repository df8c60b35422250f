// Keeps the reader's place for each entry of the browser's history, so that Back returns to it.

import { createContext } from "preact";
import { useContext, useState } from "preact/hooks";

export interface Place {
  scrollY: number;
  /** Such as the page of a list. Filters are in the address instead. */
  values: Map<string, unknown>;
}

/** In memory, and not in `history.state`: a cursor holds a thread's id, and browsers save their history to disk. */
const places = new Map<string, Place>();
let returningTo: Place | undefined;

export const CurrentPlace = createContext<Place>(newPlace());

/** The place of the history's current entry, which is given a name the first time. */
export function currentPlace(): Place {
  const name: string = history.state?.place ?? `${performance.timeOrigin} ${places.size}`;
  const place = places.get(name) ?? returningTo ?? newPlace();
  returningTo = undefined;
  places.set(name, place);
  history.replaceState({ place: name }, "");
  return place;
}

/** Gives the next new entry of the history an earlier one's place. */
export function returnTo({ scrollY, values }: Place): void {
  returningTo = { scrollY, values: new Map(values) };
}

function newPlace(): Place {
  return { scrollY: 0, values: new Map() };
}

/** Like `useState`, but the value is there again after Back. */
export function usePlaceState<T>(name: string, initial: T): [T, (next: T | ((last: T) => T)) => void] {
  const { values } = useContext(CurrentPlace);
  const [, render] = useState({});
  const read = (): T => (values.has(name) ? (values.get(name) as T) : initial);
  const write = (next: T | ((last: T) => T)): void => {
    values.set(name, next instanceof Function ? next(read()) : next);
    render({});
  };
  return [read(), write];
}

/** Scrolls to a place as the page loads and grows, until the reader takes over. Returns what stops it. */
export function restoreScroll({ scrollY: top }: Place): (() => void) | undefined {
  if (top === 0) return undefined;
  const done = new AbortController();
  const growth = new ResizeObserver(() => scrollTo(0, top));
  growth.observe(document.body);
  done.signal.addEventListener("abort", () => growth.disconnect());
  for (const event of ["wheel", "pointerdown", "keydown"]) addEventListener(event, () => done.abort(), done);
  return () => done.abort();
}
