import { useEffect, useState } from "preact/hooks";
import { currentPlace, type Place, returnTo } from "./place.js";

export type Query = Record<string, string | number | boolean | null | undefined>;

export interface Route {
  page: string;
  query: URLSearchParams;
  place: Place;
}

export function queryString(query: Query): string {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  const text = new URLSearchParams(given.map(([key, value]) => [key, String(value)])).toString();
  return text && `?${text}`;
}

/** Ids travel in the query, which can carry any text. */
export function href(page: string, query: Query = {}): string {
  return `#/${page}${queryString(query)}`;
}

export function go(page: string, query: Query = {}): void {
  location.hash = href(page, query);
}

const lastAddresses = new Map<string, Route>();

/** A link back to a page as the reader last had it: its filters, and its place in the list. */
export function linkBack(page: string): { href: string; onClick(): void } {
  const last = lastAddresses.get(page);
  return { href: href(page, Object.fromEntries(last?.query ?? [])), onClick: () => last && returnTo(last.place) };
}

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    history.scrollRestoration = "manual";
    let shown = route;
    const follow = (): void => {
      shown.place.scrollY = scrollY;
      lastAddresses.set(shown.page, shown);
      shown = currentRoute();
      setRoute(shown);
    };
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}

function currentRoute(): Route {
  const [, page = "", query = ""] = /^#\/([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  return { page, query: new URLSearchParams(query), place: currentPlace() };
}
