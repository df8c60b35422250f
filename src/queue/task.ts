import pLimit from "p-limit";
import { ColdthreadError } from "../errors.js";
import { type Envelope, type JobType, type SealedJob, STOP, seal, unseal } from "./envelope.js";
import type { Lane } from "./lane.js";

/** A job in the hands of this process. */
export class Task<T extends JobType> {
  readonly id: string;
  readonly order: T["order"];
  /** Aborts when whoever waits for the job asks it to stop. */
  readonly stopped: AbortSignal;
  /** Aborts when the job has passed to another worker, or has vanished. */
  readonly lost: AbortSignal;
  private readonly stop = new AbortController();
  private readonly lose = new AbortController();
  private readonly inTurn = pLimit(1);
  private envelope: Envelope<T>;

  constructor(
    private readonly lane: Lane<T>,
    private readonly job: SealedJob,
    private readonly lockDuration: number,
  ) {
    this.id = job.id ?? "";
    this.envelope = unseal(job);
    this.order = this.envelope.order;
    this.stopped = this.stop.signal;
    this.lost = this.lose.signal;
    if (job.progress === STOP) this.stop.abort();
  }

  /** As last saved, by this attempt or an earlier one. */
  get state(): T["state"] | undefined {
    return this.envelope.state;
  }

  get answered(): boolean {
    return this.envelope.answer !== undefined && !this.envelope.early;
  }

  /** Throws if the job is no longer this worker's. */
  save(state: T["state"]): Promise<void> {
    return this.write({ state });
  }

  write(change: Partial<Envelope<T>>): Promise<void> {
    this.envelope = { ...this.envelope, ...change };
    const sealed = seal(this.envelope);
    return this.inTurn(async () => {
      await this.keepLock();
      await this.lane.call(this.job.updateData(sealed));
    });
  }

  /** Learns whether the job was asked to stop, or was lost. */
  async refresh(): Promise<void> {
    if ((await this.lane.find(this.id))?.progress === STOP) this.stop.abort();
    await this.keepLock();
  }

  private async keepLock(): Promise<void> {
    if (!(await this.lane.call(this.job.extendLock(this.job.token ?? "", this.lockDuration)))) {
      this.lose.abort(new ColdthreadError("The job is no longer this worker's"));
    }
    this.lost.throwIfAborted();
  }
}
