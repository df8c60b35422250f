import { RefusedError, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { THREAD_IS_ARCHIVED, THREAD_WAS_ERASED } from "../checkpoints/guard.js";
import { type CatalogCaller, NOT_SET_UP } from "./catalog-caller.js";
import { Recent } from "./recent.js";
import type { Recovery } from "./recovery.js";
import type { RunConfig } from "./run-labels.js";
import { labelsOfRun } from "./run-labels.js";
import type { SaverAnswer, SaverCall } from "./saver-call.js";
import type { BeforeCommit } from "./wrapped.js";

export interface Reading<T> extends Pick<SaverCall, "needs" | "own" | "history"> {
  value: T;
  found: boolean;
}

/** The two things that the wrapper asks of the saver besides the application's own calls. */
export interface BareSaver {
  /** Whether the thread has a checkpoint in the root namespace. */
  hasRoot(threadId: string): Promise<boolean>;
  deleteThread(threadId: string): Promise<void>;
}

/** What a read gives for a deleted chat whose rows a pause still keeps. */
export const HIDDEN: unique symbol = Symbol("hidden");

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
  private readonly keys: Set<string>;

  constructor(
    private readonly catalog: CatalogCaller,
    private readonly recovery: Recovery,
    private readonly saver: BareSaver,
    keys: string[],
  ) {
    this.keys = new Set(keys);
  }

  /** Returns a reading only if the thread's epoch was the same before and after it. */
  async read<T>(threadId: string, namespace: string, read: () => Promise<Reading<T>>): Promise<T | typeof HIDDEN> {
    let before = this.epochs.get(threadId) ?? 0;
    for (let round = 0; round < ROUNDS; round++) {
      const { value, found, needs, own, history } = await read();
      const answer = await this.tell(threadId, { namespace, needs, own, history });
      const { next, epoch } = answer;
      const steady = epoch === before;
      before = epoch;
      if (next === "archived" || next === "trimmed") {
        await this.recovery.restore(answer.threadId, next);
        before = (await this.tell(threadId, { namespace })).epoch;
      } else if (next === "erased") await this.saver.deleteThread(threadId);
      else if (!steady) continue;
      else if (next === "forgotten" && found && (await this.saver.hasRoot(threadId))) {
        const rows = await this.recovery.forgetLateWrites(answer.threadId);
        if (rows !== "removed") return rows === "hidden" ? HIDDEN : value;
      } else if (
        answer.bound ||
        found ||
        (await this.saver.hasRoot(threadId)) ||
        !(await this.recovery.storeIsMarked(answer.threadId))
      )
        return value;
    }
    throw keepsMoving(threadId);
  }

  /** A write that lands on an archived thread has the archive put back under it. One that the guard refuses is retried. */
  async write<T>(
    threadId: string,
    call: SaverCall,
    config: RunConfig,
    write: (extra?: BeforeCommit) => Promise<T>,
  ): Promise<T> {
    for (let round = 0; round < ROUNDS; round++) {
      const sent = this.keys.size;
      const statement =
        round === 0 && this.catalog.statementFor(threadId, { ...call, labels: labelsOfRun(config, this.keys) });
      const extra: BeforeCommit | undefined = statement ? { statement } : undefined;
      const written = await write(extra).then(
        (value) => ({ value }),
        (error: unknown) => {
          // Nothing was written. The next round has two separate steps, which show which one failed.
          const expected = [THREAD_IS_ARCHIVED, THREAD_WAS_ERASED, ...(extra ? NOT_SET_UP : [])];
          if (!expected.includes(Object(error).code)) throw error;
        },
      );
      const answer = extra?.answer?.next === "ok" ? this.note(threadId, extra.answer) : undefined;
      if (!answer || this.keys.size !== sent) await this.settle(threadId, call, config);
      if (written) return written.value;
    }
    throw keepsMoving(threadId);
  }

  private async settle(threadId: string, call: SaverCall, config: RunConfig): Promise<void> {
    for (let round = 0; round < ROUNDS; round++) {
      const sent = this.keys.size;
      const answer = await this.tell(threadId, { ...call, labels: labelsOfRun(config, this.keys) });
      if (answer.next === "erased") {
        await this.saver.deleteThread(threadId);
        throw new RefusedError(`Thread ${quoted(threadId)} was erased while this run was in flight`, {
          hint: "Start a new conversation.",
        });
      }
      if (answer.next === "archived" || answer.next === "trimmed")
        await this.recovery.restore(answer.threadId, answer.next);
      else if (this.keys.size === sent) return;
    }
    throw keepsMoving(threadId);
  }

  private async tell(threadId: string, call: SaverCall): Promise<SaverAnswer> {
    await this.recovery.restoring(threadId);
    return this.note(threadId, await this.catalog.call(threadId, call));
  }

  private note(threadId: string, answer: SaverAnswer): SaverAnswer {
    if (answer.epoch !== (this.epochs.get(threadId) ?? 0)) this.epochs.set(threadId, answer.epoch);
    for (const key of answer.keys) this.keys.add(key);
    return answer;
  }
}

function keepsMoving(threadId: string): UnavailableError {
  return new UnavailableError(`Thread ${quoted(threadId)} is archived again as fast as it is restored`, {
    hint: "Stop the sweep that takes threads of any age, then try again.",
  });
}
