// When each thread of a batch may begin its upload.

import pLimit from "p-limit";
import { sleep } from "../base/retry.js";
import type { Pace } from "../settings/settings.js";

const UPLOADS_AT_ONCE = 16;
/** Of one processor. The rest of it is left for what an upload causes in the kernel, and in a store on this machine. */
const GENTLE_SHARE = 2 / 3;
/** Milliseconds. */
const LOOK_EVERY = 4;

/**
 * Runs `upload`, which must not throw, for each thread. At full pace they overlap, which can fill every processor, and
 * a live read that shares those then queues for one. So at a gentle pace they overlap only to fill the time in which
 * this process would wait for the store: hardly at all if it is near, and more the further away it is.
 */
export async function uploadInTurns<T>(threads: T[], pace: Pace, upload: (thread: T) => Promise<void>): Promise<void> {
  if (pace === "full") return void (await pLimit(UPLOADS_AT_ONCE).map(threads, upload));
  const running = new Set<Promise<void>>();
  for (const thread of threads) {
    const shareUsed = measureProcessorShare();
    const done = upload(thread).finally(() => running.delete(done));
    running.add(done);
    do await Promise.race([...running, sleep(LOOK_EVERY)]);
    while (running.size === UPLOADS_AT_ONCE || (running.size > 0 && shareUsed() > GENTLE_SHARE));
  }
  await Promise.all(running);
}

/** Returns a function that tells how much of one processor this process has used since, in all of its threads. */
function measureProcessorShare(): () => number {
  const [before, began] = [process.cpuUsage(), performance.now()];
  return () => {
    const { user, system } = process.cpuUsage(before);
    return (user + system) / 1000 / (performance.now() - began);
  };
}
