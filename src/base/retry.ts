import { setTimeout } from "node:timers/promises";

/** Resolves early, without an error, when `signal` aborts. */
export function sleep(milliseconds: number, signal?: AbortSignal): Promise<void> {
  return setTimeout(Math.min(milliseconds, 2 ** 31 - 1), undefined, { signal }).catch((error: unknown) => {
    if (!signal?.aborted) throw error;
  });
}

/** Milliseconds between attempts. The wait doubles from `first` until it reaches `longest`. */
export interface Backoff {
  first: number;
  longest: number;
  /** Waits a random half to all of each time, so that callers who failed together do not return together. */
  jitter?: boolean;
}

/** How long to wait after an attempt has failed, the first being 1. */
export function waitAfter(attempt: number, { first, longest, jitter }: Backoff): number {
  return Math.min(first * 2 ** (attempt - 1), longest) * (jitter ? 0.5 + Math.random() / 2 : 1);
}

/** Counts attempts from 1, and waits between them. The caller leaves the loop when one succeeds. */
export async function* attempts({
  limit = Infinity,
  signal,
  ...backoff
}: Backoff & { limit?: number; signal?: AbortSignal | undefined }): AsyncGenerator<number, void> {
  for (let attempt = 1; !signal?.aborted; attempt++) {
    yield attempt;
    if (attempt >= limit) return;
    await sleep(waitAfter(attempt, backoff), signal);
  }
}
