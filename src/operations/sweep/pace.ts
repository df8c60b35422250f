import type { Pace } from "../../settings/settings.js";
import { sleep } from "../../sleep.js";

/** A gentle sweep rests this many times as long as it worked. */
const REST = 9;
/** A batch that waited for a worker or a retry has not earned a long rest. */
const LONGEST_REST = 30_000;

/** At a gentle pace, leaves the machine to the live agent nine tenths of the time. */
export class Pacer {
  /** Batches at once. */
  readonly concurrency: number;
  private workingSince = performance.now();

  constructor(
    private readonly pace: Pace,
    concurrency: number,
  ) {
    this.concurrency = pace === "gentle" ? 1 : concurrency;
  }

  /** Rests for the work done since `startWork`, or until `signal` aborts. */
  async rest(signal: AbortSignal): Promise<void> {
    if (this.pace !== "gentle") return;
    await sleep(Math.min(REST * (performance.now() - this.workingSince), LONGEST_REST), signal);
  }

  startWork(): void {
    this.workingSince = performance.now();
  }
}
