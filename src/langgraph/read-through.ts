import type { ThreadCheck } from "../catalog/savers.js";
import { THREAD_IS_ARCHIVED } from "../checkpoints/guard.js";
import { UnavailableError } from "../errors.js";
import { quoted } from "../text.js";
import type { Lookout } from "./lookout.js";
import { Recent } from "./recent.js";
import type { Recovery } from "./recovery.js";

export interface Place {
  threadId: string;
  namespace: string;
}

/** A checkpoint that a call relies on, and the one that the call itself read or wrote. */
export interface Link {
  needs: string | undefined;
  own?: string | undefined;
}

export interface Reading<T> {
  value: T;
  found: boolean;
  link: Link | "whole history";
}

/** Each further round means that the thread was archived again within milliseconds of its restore. */
const ROUNDS = 20;
const REMEMBERED_THREADS = 10_000;

/**
 * LangGraph takes no lock, so a thread may be archived before, during or after any call. Each call is therefore made
 * first and checked afterwards.
 */
export class ReadThrough {
  /** Losing an entry costs one more read, never a wrong answer. */
  private readonly epochs = new Recent<number>(REMEMBERED_THREADS);

  constructor(
    private readonly lookout: Lookout,
    private readonly recovery: Recovery,
    /** Whether the thread has a checkpoint in the root namespace. */
    private readonly hasRoot: (threadId: string) => Promise<boolean>,
  ) {}

  /** Returns a reading only if the thread's epoch was the same before and after it. */
  async read<T>(place: Place, read: () => Promise<Reading<T>>): Promise<T> {
    const { threadId } = place;
    await this.lookout.verify();
    let before = this.epochs.get(threadId) ?? 0;
    for (let round = 0; round < ROUNDS; round++) {
      const reading = await read();
      const check = await this.look(place);
      const steady = check.epoch === before;
      before = check.epoch;
      if (await this.restoreIfNeeded(threadId, check, reading.link)) before = (await this.look(place)).epoch;
      else if (steady && (await this.stands(threadId, check, reading.found))) return reading.value;
    }
    throw keepsMoving(threadId);
  }

  /** A write that lands on an archived thread has the archive put back under it. One that the guard refuses is retried. */
  async write<T>(place: Place, link: Link, write: () => Promise<T>): Promise<T> {
    await this.lookout.verify();
    for (let round = 0; round < ROUNDS; round++) {
      const written = await write().then(
        (value) => ({ value }),
        (error: unknown) => {
          if (Object(error).code !== THREAD_IS_ARCHIVED) throw error;
        },
      );
      await this.settle(place, link);
      if (written) return written.value;
    }
    throw keepsMoving(place.threadId);
  }

  private async settle(place: Place, link: Link): Promise<void> {
    for (let round = 0; round < ROUNDS; round++) {
      if (!(await this.restoreIfNeeded(place.threadId, await this.look(place), link))) return;
    }
    throw keepsMoving(place.threadId);
  }

  private async look({ threadId, namespace }: Place): Promise<ThreadCheck> {
    await this.recovery.restoring(threadId);
    const check = await this.lookout.look(threadId, namespace);
    if (check.epoch !== (this.epochs.get(threadId) ?? 0)) this.epochs.set(threadId, check.epoch);
    return check;
  }

  private async restoreIfNeeded(
    threadId: string,
    check: ThreadCheck,
    link: Reading<unknown>["link"],
  ): Promise<boolean> {
    const status = missingPart(check, link);
    if (!status) return false;
    await this.recovery.restore(threadId, status);
    return true;
  }

  /** The two cases in which a steady reading can still be wrong. */
  private async stands(threadId: string, { status, bound }: ThreadCheck, found: boolean): Promise<boolean> {
    if (status === "forgotten" && found) {
      return !((await this.hasRoot(threadId)) && (await this.recovery.forgetLateWrites(threadId)));
    }
    return bound || found || (await this.hasRoot(threadId)) || !(await this.recovery.storeIsMarked());
  }
}

/** The thread's status, if a call relied on rows that only its archive has. */
export function missingPart(
  { status, oldest }: ThreadCheck,
  link: Link | "whole history",
): "archived" | "trimmed" | null {
  return status === "archived" || (status === "trimmed" && wasTrimmedAway(link, oldest)) ? status : null;
}

function wasTrimmedAway(link: Reading<unknown>["link"], oldest: string | null): boolean {
  // A trim leaves a checkpoint in every namespace, so one with none has lost nothing to it.
  if (oldest === null) return false;
  if (link === "whole history") return true;
  // The oldest checkpoint lost its parent to the trim itself, which kept all that it needs.
  return link.needs !== undefined && link.needs < oldest && link.own !== oldest;
}

function keepsMoving(threadId: string): UnavailableError {
  return new UnavailableError(`Thread ${quoted(threadId)} is archived again as fast as it is restored`, {
    hint: "Stop the sweep that takes threads of any age, then try again.",
  });
}
