import { useEffect, useState } from "preact/hooks";

export type Query = Record<string, string | number | boolean | null | undefined>;

export interface Route {
  page: string;
  query: URLSearchParams;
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

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const follow = (): void => setRoute(currentRoute());
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}

function currentRoute(): Route {
  const [, page = "", query = ""] = /^#\/([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  return { page, query: new URLSearchParams(query) };
}
