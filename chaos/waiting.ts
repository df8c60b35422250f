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
