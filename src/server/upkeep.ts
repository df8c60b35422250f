import { sleep } from "../base/retry.js";
import type { Context } from "../core/context.js";
import { measureOverview } from "../maintenance/stats.js";
import { lastMeasurement, type RecordedMeasurement } from "../maintenance/stats-queries.js";
import { HOUR, SECOND } from "../settings/duration.js";
import { forLog } from "./problems.js";

const TICK = 15 * SECOND;
/** Unasked, for the chart's sake. */
const MEASURE_EVERY = 6 * HOUR;
/** While someone looks, measuring takes at most this share of the time. */
const DUTY = 1 / 30;
/** A request waits only for a measurement that is likely to be this quick. */
const WORTH_WAITING = SECOND;

/** What `serve` does between requests: it keeps the overview's figures. */
export class Upkeep {
  private measuring: Promise<void> | undefined;
  /** A measurement that fails is tried again only when someone looks. */
  private failed = false;

  constructor(
    private readonly context: Context,
    private readonly closing: AbortSignal,
  ) {}

  /** Until the server closes. */
  async run(): Promise<void> {
    for (await sleep(TICK, this.closing); !this.closing.aborted; await sleep(TICK, this.closing)) {
      await this.tick().catch((error: unknown) => this.complain(error));
    }
    await this.measuring;
  }

  /** The last figures. If they are old for what they cost, new ones are taken. */
  async figures(): Promise<RecordedMeasurement | undefined> {
    const last = await this.last();
    if (last && last.age * DUTY < last.took) return last;
    const measuring = this.measure();
    if (last && last.took > WORTH_WAITING) return last;
    await Promise.race([measuring, sleep(2 * WORTH_WAITING, this.closing)]);
    return this.last();
  }

  private async tick(): Promise<void> {
    if (((await this.last())?.age ?? Infinity) > MEASURE_EVERY && !this.failed) void this.measure();
  }

  private measure(): Promise<void> {
    this.measuring ??= measureOverview(this.context, this.closing)
      .then(
        () => false,
        (error: unknown) => {
          this.complain(error);
          return true;
        },
      )
      .then((failed) => {
        [this.failed, this.measuring] = [failed, undefined];
      });
    return this.measuring;
  }

  private last(): Promise<RecordedMeasurement | undefined> {
    return lastMeasurement(this.context.db, this.context.settings.schemas);
  }

  private complain(error: unknown): void {
    if (!this.closing.aborted) this.context.log.warn({ error: forLog(error) }, "The overview could not be measured");
  }
}
