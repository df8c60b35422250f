import { createContext } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { isOutage } from "./client.js";
import { usePlaceState } from "./place.js";

/** Rises after each action and each outage, so that what is on the page is read again. */
export const Revision = createContext(0);

/** Data that is still shown, though reading it again has failed. */
export interface Staleness {
  /** When it was last read. */
  readAt: string;
  error: Error;
}

/** Tells the page of stale data. It returns what takes that back. */
export const ReportStale = createContext<(stale: Staleness) => () => void>(() => () => {});

export interface Load<T> {
  data: T | undefined;
  /** Why there is no data. */
  error: Error | undefined;
  stale: Staleness | undefined;
  retry(): void;
}

export interface LoadOptions<T> {
  /** Milliseconds until it is read again, if it should be. */
  again?(data: T): number | undefined;
  /** For a read that is journalled: an action does not load it again. */
  once?: boolean;
}

const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 10_000;
/** A connection can die with no error. A poll that has had no answer for this long is given up. */
const POLL_TIMEOUT_MS = 20_000;

/**
 * Loads when `key` changes. While the same key is read again, what was loaded stays on the page. After an outage, and
 * after any failure of a read that recurs, it tries again by itself.
 */
export function useLoad<T>(
  key: string,
  load: (signal: AbortSignal) => Promise<T>,
  options: LoadOptions<T> = {},
): Load<T> {
  const revision = useContext(Revision);
  const reportStale = useContext(ReportStale);
  const [attempt, setAttempt] = useState(0);
  const [result, setResult] = useState<{ key: string; loaded?: { data: T; readAt: string }; error?: Error }>();
  const latest = useRef({ load, options });
  latest.current = { load, options };

  useEffect(() => {
    const stop = new AbortController();
    let timer: ReturnType<typeof setTimeout> | undefined;
    let failures = 0;
    const read = async (): Promise<void> => {
      timer = undefined;
      const { load, options } = latest.current;
      let wait: number | undefined;
      try {
        const data = await (options.again ? withTimeout(load, stop.signal) : load(stop.signal));
        if (stop.signal.aborted) return;
        setResult({ key, loaded: { data, readAt: new Date().toISOString() } });
        failures = 0;
        wait = options.again?.(data);
      } catch (error) {
        if (stop.signal.aborted) return;
        const mayPass = isOutage(error) || options.again !== undefined;
        setResult((last) => ({
          key,
          loaded: mayPass && last?.key === key ? last.loaded : undefined,
          error: error as Error,
        }));
        if (mayPass) wait = Math.min(FIRST_RETRY_MS * 2 ** failures++, LAST_RETRY_MS);
      }
      if (wait !== undefined) timer = setTimeout(read, wait);
    };
    // Browsers slow the timers of a hidden tab, and stop them while the computer sleeps.
    const readNow = (): void => {
      if (timer === undefined || document.hidden) return;
      clearTimeout(timer);
      void read();
    };
    for (const event of ["online", "offline", "visibilitychange"]) addEventListener(event, readNow, stop);
    void read();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [key, attempt, options.once ? 0 : revision]);

  const retry = (): void => {
    setResult(undefined);
    setAttempt(attempt + 1);
  };
  const { loaded, error } = result?.key === key ? result : {};
  const stale = loaded && error && { readAt: loaded.readAt, error };
  useEffect(() => stale && reportStale(stale), [stale?.readAt, stale?.error]);
  return { data: loaded?.data, error: loaded ? undefined : error, stale, retry };
}

async function withTimeout<T>(load: (signal: AbortSignal) => Promise<T>, signal: AbortSignal): Promise<T> {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), POLL_TIMEOUT_MS);
  try {
    return await load(AbortSignal.any([signal, timeout.signal]));
  } finally {
    clearTimeout(timer);
  }
}

export interface Page {
  items: unknown[];
  nextCursor: string | null;
}

export interface Pages<P extends Page> extends Load<P> {
  number: number;
  turn(to: "back" | "on"): void;
}

/** Loads one page of a list at a time, and the same page again after Back. The API may give empty pages before the end, and those are passed over. */
export function usePages<P extends Page>(
  key: string,
  load: (cursor: string | undefined, signal: AbortSignal) => Promise<P>,
  options: LoadOptions<P> = {},
): Pages<P> {
  const [cursors, setCursors] = usePlaceState<string[]>(`cursors ${key}`, []);
  const firstWithItems = async (signal: AbortSignal): Promise<P> => {
    let page = await load(cursors.at(-1), signal);
    while (page.items.length === 0 && page.nextCursor !== null) page = await load(page.nextCursor, signal);
    return page;
  };
  const loaded = useLoad(JSON.stringify([key, cursors.at(-1)]), firstWithItems, options);
  const turn = (to: "back" | "on"): void => {
    const next = loaded.data?.nextCursor;
    if (to === "back") setCursors(cursors.slice(0, -1));
    else if (next) setCursors([...cursors, next]);
  };
  return { ...loaded, number: cursors.length + 1, turn };
}
