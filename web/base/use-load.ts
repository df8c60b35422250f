import { createContext } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";

/** Rises after each action, so that what is on the page is read again. */
export const Revision = createContext(0);

export interface Load<T> {
  data: T | undefined;
  error: Error | undefined;
  retry(): void;
}

export interface LoadOptions<T> {
  /** Milliseconds until it is read again, if it should be. */
  again?(data: T): number | undefined;
  /** For a read that is journalled: an action does not load it again. */
  once?: boolean;
}

/** Loads when `key` changes. While the same key is read again, what was loaded stays on the page. */
export function useLoad<T>(
  key: string,
  load: (signal: AbortSignal) => Promise<T>,
  options: LoadOptions<T> = {},
): Load<T> {
  const revision = useContext(Revision);
  const [attempt, setAttempt] = useState(0);
  const [result, setResult] = useState<{ key: string; data?: T; error?: Error }>();
  const latest = useRef({ load, options });
  latest.current = { load, options };

  useEffect(() => {
    const stop = new AbortController();
    let timer: ReturnType<typeof setTimeout> | undefined;
    const read = async (): Promise<void> => {
      try {
        const data = await latest.current.load(stop.signal);
        if (stop.signal.aborted) return;
        setResult({ key, data });
        const wait = latest.current.options.again?.(data);
        if (wait !== undefined) timer = setTimeout(read, wait);
      } catch (error) {
        if (!stop.signal.aborted) setResult({ key, error: error as Error });
      }
    };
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
  const own = result?.key === key ? result : undefined;
  return { data: own?.data, error: own?.error, retry };
}

export interface Page {
  items: unknown[];
  nextCursor: string | null;
}

export interface Pages<P extends Page> extends Load<P> {
  number: number;
  turn(to: "back" | "on"): void;
}

/** Loads one page of a list at a time. The API may give empty pages before the end, and those are passed over. */
export function usePages<P extends Page>(
  key: string,
  load: (cursor: string | undefined, signal: AbortSignal) => Promise<P>,
  options: LoadOptions<P> = {},
): Pages<P> {
  const [trail, setTrail] = useState({ key, cursors: [] as string[] });
  const cursors = trail.key === key ? trail.cursors : [];
  const firstWithItems = async (signal: AbortSignal): Promise<P> => {
    let page = await load(cursors.at(-1), signal);
    while (page.items.length === 0 && page.nextCursor !== null) page = await load(page.nextCursor, signal);
    return page;
  };
  const loaded = useLoad(JSON.stringify([key, cursors.at(-1)]), firstWithItems, options);
  const turn = (to: "back" | "on"): void => {
    const next = loaded.data?.nextCursor;
    if (to === "back") setTrail({ key, cursors: cursors.slice(0, -1) });
    else if (next) setTrail({ key, cursors: [...cursors, next] });
  };
  return { ...loaded, number: cursors.length + 1, turn };
}
