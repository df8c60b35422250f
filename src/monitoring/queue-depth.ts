import type { Context } from "../core/context.js";
import type { Backend } from "../queue/backend.js";
import type { JobType } from "../queue/job-queue.js";
import { closeQueues, JobQueue, openBackend, queueNames, readQueuePrefix } from "../queue/job-queue.js";

export interface Depth {
  queue: string;
  state: string;
  jobs: number;
}

interface Opened {
  name: string;
  backend: Backend;
  lanes: Map<string, JobQueue<JobType>>;
}

/** Counts unfinished jobs over connections of its own, and creates nothing. */
export class QueueDepth {
  private opened: Opened | undefined;

  constructor(private readonly context: Context) {}

  async read(): Promise<Depth[]> {
    // A rebuild renames the queues. With the database down, the last known name will do.
    const name = await readQueuePrefix(this.context.db).catch(
      (error: unknown) => this.opened?.name ?? Promise.reject(error),
    );
    try {
      const { lanes } = this.opened?.name === name ? this.opened : await this.open(name);
      const depths: Depth[] = [];
      for (const [queue, lane] of lanes) {
        for (const [state, jobs] of Object.entries(await lane.countUnfinished())) depths.push({ queue, state, jobs });
      }
      return depths;
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  async close(): Promise<void> {
    const { opened } = this;
    this.opened = undefined;
    if (opened) await closeQueues(opened.backend, [...opened.lanes.values()]);
  }

  private async open(name: string): Promise<Opened> {
    await this.close();
    const backend = await openBackend(this.context.settings);
    const opened: Opened = { name, backend, lanes: new Map() };
    this.opened = opened;
    await backend.check().catch((error: unknown) => Promise.reject(backend.explain(error)));
    for (const [queue, lane] of Object.entries(queueNames(name))) opened.lanes.set(queue, new JobQueue(backend, lane));
    return opened;
  }
}
