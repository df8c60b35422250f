import type { Layout } from "../../checkpoints/layout.js";
import { readReplicas, timeLiveRead } from "../../checkpoints/probe.js";
import { sqlState } from "../../db/postgres-errors.js";
import { UnavailableError } from "../../errors.js";
import { sleep } from "../../sleep.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { ReplicaLag } from "./replica-lag.js";

const PROBE_EVERY = 1000;
const FIRST_WAIT = 250;
const LONGEST_WAIT = 30_000;
const PATIENCE = 30 * 60_000;

/** Holds a sweep back while the database shows strain. */
export class BackOff {
  /** Milliseconds so far. */
  waited = 0;
  private probedAt = -Infinity;
  private readonly replicaLag: ReplicaLag;

  constructor(private readonly context: Context) {
    this.replicaLag = new ReplicaLag(context.settings.limits.maxReplicaLag, (name, lag) => {
      const message = `The replica ${quoted(name)} is ${Math.round(lag)} ms behind of its own accord, as a delayed one is`;
      context.log.warn({}, `${message}. The sweep waits only for lag that it adds.`);
    });
  }

  /** Returns when the database is calm or `signal` aborts. */
  async untilCalm(layout: Layout, near: string, signal: AbortSignal): Promise<void> {
    const start = performance.now();
    if (start - this.probedAt < PROBE_EVERY) return;
    for (let wait = FIRST_WAIT; !signal.aborted; wait = Math.min(2 * wait, LONGEST_WAIT)) {
      const strain = await this.strain(layout, near);
      this.probedAt = performance.now();
      if (!strain) return;
      if (this.probedAt - start > PATIENCE) {
        throw new UnavailableError(`The database has been under strain for ${PATIENCE / 60_000} minutes: ${strain}`, {
          hint: "Run it at a quieter time, or raise limits.maxReplicaLag or limits.maxLiveRead.",
        });
      }
      this.context.log.warn({ wait }, `Backing off: ${strain}`);
      await sleep(wait, signal);
      this.waited += performance.now() - this.probedAt;
    }
  }

  private async strain(layout: Layout, near: string): Promise<string | undefined> {
    const { db, settings } = this.context;
    try {
      const [replicas, read] = await db.transaction(
        async (tx) => [await readReplicas(tx), await timeLiveRead(tx, layout, near)] as const,
      );
      const slowest = this.replicaLag.tooSlow(replicas, performance.now());
      if (slowest) return `the replica ${quoted(slowest.name)} is ${Math.round(slowest.lag)} ms behind`;
      if (read > settings.limits.maxLiveRead) return `a live read took ${Math.round(read)} ms`;
      return undefined;
    } catch (error) {
      if (["55P03", "57014"].includes(sqlState(error) ?? "")) return "a live read timed out";
      throw error;
    }
  }
}
