import type { Context } from "../src/core/context.js";
import type { Backend } from "../src/queue/backend.js";
import { closeLanes, Lane, laneNames, queueName } from "../src/queue/job-queue.js";
import { backendFor } from "../src/queue/open.js";
import type { Batching, Chore, Rehydrating, Sweeping } from "./jobs.js";

/** A queue for each kind of work, so that a restore never waits behind a sweep, nor a batch behind its own sweep. */
export interface Queues {
  backend: Backend;
  /** What the queues' names start with. */
  name: string;
  sweeps: Lane<Sweeping>;
  batches: Lane<Batching>;
  restores: Lane<Rehydrating>;
  chores: Lane<Chore>;
  close(): Promise<void>;
}

/** Needs a catalog that is bound to its store. */
export async function openQueues(context: Context): Promise<Queues> {
  const backend = await backendFor(context.settings);
  const [name] = await Promise.all([queueName(context.db), backend.prepare()]);
  const names = laneNames(name);
  const lanes = {
    sweeps: new Lane<Sweeping>(backend, names.sweeps),
    batches: new Lane<Batching>(backend, names.batches),
    restores: new Lane<Rehydrating>(backend, names.restores),
    chores: new Lane<Chore>(backend, names.chores),
  };
  return { backend, name, ...lanes, close: () => closeLanes(backend, Object.values(lanes)) };
}
