// Holds the batches of every process together to `limits.bytesPerSecond`. They take turns through one catalog row.

import { sleep } from "../base/retry.js";
import type { Database } from "../db/database.js";

/** Seconds. A stream asks the catalog for a turn only once it has read this much of the allowance. */
const SHORTEST_TURN = 0.1;
/** Seconds. Turns are short so that readers alternate, and so that a killed process holds nobody up for long. */
const LONGEST_TURN = 1;

/** One batch's reads. With no rate it neither waits nor asks the catalog. */
export class Throttle {
  /** Bytes that were read and have had no turn yet. Negative while a turn is not used up. */
  private owed = 0;

  constructor(
    private readonly db: Database,
    private readonly bytesPerSecond: number | undefined,
  ) {}

  /** Waits for a turn to start reading about this many bytes. Call it before the transaction, which it would prolong. */
  async expect(bytes: number): Promise<void> {
    if (this.bytesPerSecond) await this.takeTurn(bytes, this.bytesPerSecond);
  }

  count(bytes: number): void {
    this.owed += bytes;
  }

  /** Waits until the rate allows for nearly all that was counted. */
  keepUp(): Promise<void> {
    return this.takeTurnsAbove(SHORTEST_TURN);
  }

  /** Waits for the rest, since compressed rows are larger than they were expected to be. */
  settle(): Promise<void> {
    return this.takeTurnsAbove(0);
  }

  private async takeTurnsAbove(seconds: number): Promise<void> {
    const rate = this.bytesPerSecond;
    while (rate && this.owed > seconds * rate) await this.takeTurn(this.owed, rate);
  }

  /** Books the time that `wanted` bytes take, on the database's clock, and waits until the earlier turns are over. */
  private async takeTurn(wanted: number, rate: number): Promise<void> {
    const bytes = Math.min(wanted, LONGEST_TURN * rate);
    // A lone statement would run at the server's default isolation, where a stricter one fails on a concurrent turn.
    const [turn] = await this.db.transaction((tx) =>
      tx.query<{ wait: number }>(
        `insert into coldthread.throttle as t (booked_until) values (clock_timestamp() + make_interval(secs => $1))
          on conflict (singleton) do update
            set booked_until = greatest(t.booked_until, clock_timestamp()) + make_interval(secs => $1)
          returning 1000 * (date_part('epoch', booked_until - clock_timestamp()) - $1) as wait`,
        [bytes / rate],
      ),
    );
    this.owed -= bytes;
    if (turn && turn.wait > 0) await sleep(turn.wait);
  }
}
