import { setTimeout as sleep } from "node:timers/promises";

/** Whether the condition came true in time. */
export async function eventually(
  condition: () => boolean | Promise<boolean>,
  milliseconds: number,
  every = 25,
): Promise<boolean> {
  for (const deadline = Date.now() + milliseconds; Date.now() < deadline; await sleep(every)) {
    if (await condition()) return true;
  }
  return false;
}

/** Whether the work ended in time. */
export function within(work: Promise<unknown>, milliseconds: number): Promise<boolean> {
  return Promise.race([work.then(() => true), sleep(milliseconds, false, { ref: false })]);
}

/** Does the work again and again until the signal aborts, with a pause before each time. */
export async function repeat(signal: AbortSignal, pause: () => number, work: () => Promise<unknown>): Promise<void> {
  for (;;) {
    await sleep(pause(), undefined, { signal }).catch(() => {});
    if (signal.aborted) return;
    await work();
  }
}
