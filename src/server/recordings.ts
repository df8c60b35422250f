import { readTombstones } from "../catalog/erasures.js";
import { readThread } from "../catalog/threads.js";
import type { Context } from "../core/context.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { noSuchStep } from "../replay/build.js";
import type { Replay } from "../replay/model.js";
import { type LoadedThread, loadThread } from "../replay/replay.js";
import { MINUTE } from "../settings/duration.js";
import { threadDigest } from "../store/object-names.js";
import type { ReplayStep } from "./api/threads.js";

interface Reading {
  recording: LoadedThread;
  replay: Replay;
}

interface Kept {
  standing: string;
  reading: Promise<Reading>;
  timer: NodeJS.Timeout;
}

const MOST_KEPT = 4;
const KEPT_FOR = 5 * MINUTE;

/** Keeps the last few readings, so that stepping through a thread reads it once. Each serves only the caller it was journalled for. */
export class Recordings {
  private readonly kept = new Map<string, Kept>();

  /** Always reads afresh. */
  async replay(context: Context, threadId: string, generation: number | undefined): Promise<Replay> {
    return (await this.reading(context, threadId, generation, true)).replay;
  }

  async step(
    context: Context,
    threadId: string,
    { generation, number, from }: { generation?: number | undefined; number: number; from?: number | undefined },
  ): Promise<ReplayStep> {
    const { recording, replay } = await this.reading(context, threadId, generation, false);
    const step = replay.steps[number - 1];
    if (!step) throw noSuchStep(number);
    return { step, ...recording.stateAtStep(number, from ?? step.previous) };
  }

  private async reading(
    context: Context,
    threadId: string,
    generation: number | undefined,
    afresh: boolean,
  ): Promise<Reading> {
    const key = JSON.stringify([context.author, context.settings.schema, threadId, generation]);
    const standing = await standingOf(context, threadId);
    const kept = this.kept.get(key);
    if (!afresh && kept?.standing === standing) return kept.reading;
    this.drop(key);
    const reading = loadThread(context, threadId, { generation }).then((recording) => ({
      recording,
      replay: recording.replay(),
    }));
    this.kept.set(key, { standing, reading, timer: setTimeout(() => this.drop(key), KEPT_FOR).unref() });
    for (const old of [...this.kept.keys()].slice(0, -MOST_KEPT)) this.drop(old);
    reading.catch(() => this.drop(key));
    return reading;
  }

  private drop(key: string): void {
    clearTimeout(this.kept.get(key)?.timer);
    this.kept.delete(key);
  }
}

/** Changes when any process archives, restores, expires or erases the thread. */
async function standingOf(context: Context, threadId: string): Promise<string> {
  const { db, settings } = context;
  const digest = threadDigest((await requireStoreIdentity(context)).salt, settings.schema, threadId);
  const { epoch } = await readThread(db, settings.schema, threadId);
  return JSON.stringify([epoch, (await readTombstones(db, [digest])).get(digest)]);
}
