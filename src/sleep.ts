import { setTimeout } from "node:timers/promises";

/** An abort only cuts it short. */
export function sleep(milliseconds: number, signal?: AbortSignal): Promise<void> {
  return setTimeout(Math.min(milliseconds, 2 ** 31 - 1), undefined, { signal }).catch(() => {});
}
