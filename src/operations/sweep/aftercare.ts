import { MINUTE } from "../../settings/duration.js";
import type { Context } from "../context.js";
import { type HealReport, healInto } from "../upkeep/heal.js";

/** Thread ids by schema. */
type Threads = Map<string, string[]>;

/** A run that was in flight during a delete must not wait for the end of a long sweep to be healed. */
export class Aftercare {
  private recent: Threads = new Map();
  private settling: Threads = new Map();
  private turnedAt = performance.now();

  constructor(
    private readonly context: Context,
    private readonly report: HealReport,
  ) {}

  note(schema: string, threadId: string): void {
    const threadIds = this.recent.get(schema) ?? [];
    this.recent.set(schema, threadIds);
    threadIds.push(threadId);
  }

  /** Once a minute, heals the threads that were noted in the minute before last. */
  async healDue(signal: AbortSignal): Promise<void> {
    if (performance.now() - this.turnedAt < MINUTE) return;
    const due = this.settling;
    [this.settling, this.recent, this.turnedAt] = [this.recent, new Map(), performance.now()];
    for (const [schema, threadIds] of due) {
      await healInto(this.context, { schemas: [schema], threadIds }, this.report, signal);
    }
  }
}
