import { sleep } from "../../sleep.js";

/** Keeps a flow to a number of bytes a second. With no rate it never waits. */
export class Throttle {
  private freeAt = 0;

  constructor(private readonly bytesPerSecond: number | undefined) {}

  /** Waits until what was taken before has been paid for, or until `signal` aborts. */
  async take(bytes: number, signal?: AbortSignal): Promise<void> {
    if (!this.bytesPerSecond) return;
    const now = performance.now();
    const wait = this.freeAt - now;
    this.freeAt = Math.max(this.freeAt, now) + (1000 * bytes) / this.bytesPerSecond;
    if (wait > 0) await sleep(wait, signal);
  }
}
