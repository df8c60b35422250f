import { MINUTE } from "../../settings/duration.js";

const MOST_FAILURES = 20;
const MOST_ADDRESSES = 10_000;

/** Counts each address's wrong credentials, a minute at a time. */
export class Throttle {
  private readonly failures = new Map<string, number>();
  private since = performance.now();

  fail(address: string): void {
    const key = this.keyOf(address);
    this.failures.set(key, (this.failures.get(key) ?? 0) + 1);
  }

  isShut(address: string): boolean {
    return (this.failures.get(this.keyOf(address)) ?? 0) >= MOST_FAILURES;
  }

  /** Addresses past the limit share one count, so that neither memory nor the number of guesses grows with them. */
  private keyOf(address: string): string {
    if (performance.now() - this.since > MINUTE) {
      this.failures.clear();
      this.since = performance.now();
    }
    return this.failures.has(address) || this.failures.size < MOST_ADDRESSES ? address : "others";
  }
}
