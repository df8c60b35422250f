import { LRUCache } from "lru-cache";
import { RefusedError, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { THREAD_IS_ARCHIVED, THREAD_WAS_ERASED } from "../checkpoints/guard.js";
import { type CatalogCaller, NOT_SET_UP, type SaverAnswer, type SaverCall } from "./saver-call.js";
import type { SlowPaths } from "./slow-paths.js";

/** What a read of the wrapped saver gave, and which checkpoints it involved. */
export interface SaverRead<T> extends Pick<SaverCall, "needs" | "own" | "history"> {
  value: T;
  found: boolean;
}

/** The two things that the wrapper asks of the saver besides the application's own calls. */
export interface BareSaver {
  /** Whether the thread has a checkpoint in the root namespace. */
  hasRoot(threadId: string): Promise<boolean>;
  deleteThread(threadId: string): Promise<void>;
}

/** The catalog's check as a statement for the end of a write's own transaction. `answer` is filled in once it has run. */
export interface CheckBeforeCommit {
  statement: string;
  answer?: SaverAnswer | { next: "busy" | "isolation" } | undefined;
}

/** What a read gives for a forgotten thread whose rows are still in Postgres, because deletion is paused. */
export const HIDDEN: unique symbol = Symbol("hidden");

/** A call is repeated only if its thread was archived again within milliseconds of its restore. */
const MAX_ROUNDS = 20;

/**
 * LangGraph takes no lock, so a thread may be archived before, during or after any call. Each call to the
 * wrapped saver is therefore made first, and checked against the catalog afterwards.
 */
export class CheckedCalls {
  /**
   * Each thread's epoch as last seen. The catalog raises it whenever the thread is archived or restored. Losing an entry
   * costs one more read, never a wrong answer.
   */
  private readonly epochs = new LRUCache<string, number>({ max: 10_000 });
  /** The label keys to record. The catalog may name more than the settings do. */
  private readonly labelKeys: Set<string>;

  constructor(
    private readonly catalog: CatalogCaller,
    private readonly slowPaths: SlowPaths,
    private readonly saver: BareSaver,
    labelKeys: string[],
  ) {
    this.labelKeys = new Set(labelKeys);
  }

  /** Repeats the read, restoring the thread if need be, until the thread's epoch is the same before and after it. */
  async read<T>(threadId: string, namespace: string, read: () => Promise<SaverRead<T>>): Promise<T | typeof HIDDEN> {
    let before = this.epochs.get(threadId) ?? 0;
    for (let round = 0; round < MAX_ROUNDS; round++) {
      const { value, found, needs, own, history } = await read();
      const answer = await this.callCatalog(threadId, { namespace, needs, own, history });
      const { next, epoch } = answer;
      const sameEpoch = epoch === before;
      before = epoch;
      if (next === "archived" || next === "trimmed") {
        await this.slowPaths.restore(answer.threadId, next);
        before = (await this.callCatalog(threadId, { namespace })).epoch;
      } else if (next === "erased") await this.saver.deleteThread(threadId);
      else if (!sameEpoch) continue;
      else if (next === "forgotten" && found && (await this.saver.hasRoot(threadId))) {
        const rows = await this.slowPaths.forgetLateWrites(answer.threadId);
        if (rows !== "removed") return rows === "hidden" ? HIDDEN : value;
      } else if (
        answer.bound ||
        found ||
        (await this.saver.hasRoot(threadId)) ||
        !(await this.slowPaths.storeIsMarked(answer.threadId))
      )
        return value;
    }
    throw archivedTooOften(threadId);
  }

  /** Heals the thread if the write landed just after a sweep. A write that the guard refuses is tried again. */
  async write<T>(
    threadId: string,
    call: SaverCall,
    config: RunConfig,
    write: (check?: CheckBeforeCommit) => Promise<T>,
  ): Promise<T> {
    for (let round = 0; round < MAX_ROUNDS; round++) {
      const keysSent = this.labelKeys.size;
      const statement =
        round === 0 && this.catalog.statementFor(threadId, { ...call, labels: labelsOfRun(config, this.labelKeys) });
      const check: CheckBeforeCommit | undefined = statement ? { statement } : undefined;
      const written = await write(check).then(
        (value) => ({ value }),
        (error: unknown) => {
          // Nothing was written. The next round sends the write and the check separately, to show which one failed.
          const expected = [THREAD_IS_ARCHIVED, THREAD_WAS_ERASED, ...(check ? NOT_SET_UP : [])];
          if (!expected.includes(Object(error).code)) throw error;
        },
      );
      const answer = check?.answer?.next === "ok" ? this.remember(threadId, check.answer) : undefined;
      if (!answer || this.labelKeys.size !== keysSent) await this.checkWrite(threadId, call, config);
      if (written) return written.value;
    }
    throw archivedTooOften(threadId);
  }

  /** Goes on until the thread is live and the catalog has every label that it asks for. */
  private async checkWrite(threadId: string, call: SaverCall, config: RunConfig): Promise<void> {
    for (let round = 0; round < MAX_ROUNDS; round++) {
      const keysSent = this.labelKeys.size;
      const answer = await this.callCatalog(threadId, { ...call, labels: labelsOfRun(config, this.labelKeys) });
      if (answer.next === "erased") {
        await this.saver.deleteThread(threadId);
        throw new RefusedError(`Thread ${quoted(threadId)} was erased while this run was in flight`, {
          hint: "Start a new conversation.",
        });
      }
      if (answer.next === "archived" || answer.next === "trimmed")
        await this.slowPaths.restore(answer.threadId, answer.next);
      else if (this.labelKeys.size === keysSent) return;
    }
    throw archivedTooOften(threadId);
  }

  private async callCatalog(threadId: string, call: SaverCall): Promise<SaverAnswer> {
    await this.slowPaths.restoreInProgress(threadId);
    return this.remember(threadId, await this.catalog.call(threadId, call));
  }

  private remember(threadId: string, answer: SaverAnswer): SaverAnswer {
    if (answer.epoch !== (this.epochs.get(threadId) ?? 0)) this.epochs.set(threadId, answer.epoch);
    for (const key of answer.keys) this.labelKeys.add(key);
    return answer;
  }
}

function archivedTooOften(threadId: string): UnavailableError {
  return new UnavailableError(`Thread ${quoted(threadId)} is archived again as fast as it is restored`, {
    hint: "Stop the sweep that takes threads of any age, then try again.",
  });
}

/** The three places where an application gives a run its values. */
interface RunConfig {
  configurable?: unknown;
  metadata?: unknown;
  context?: unknown;
}

/** The run's values for these keys, as text. Nothing else of a run, such as a credential, leaves the process. */
function labelsOfRun(
  { configurable, metadata, context }: RunConfig,
  labelKeys: Iterable<string>,
): [key: string, value: string][] {
  return [...labelKeys].flatMap((key) => {
    const values = [configurable, metadata, context].map((source) => textOf(Object(source)[key])?.trim());
    return [...new Set(values)].flatMap((value): [string, string][] => (value ? [[key, value]] : []));
  });
}

/** Text as Postgres will store it: half a surrogate pair becomes U+FFFD. */
export function asStored(value: unknown): string {
  return Buffer.from(String(value)).toString();
}

/** An object counts if it has a `toString` of its own, as some libraries' ids do. */
function textOf(value: unknown): string | undefined {
  if (value === null || !["string", "number", "bigint", "boolean", "object"].includes(typeof value)) return undefined;
  const { toString: own } = Object(value);
  if (Array.isArray(value) || typeof own !== "function" || own === Object.prototype.toString) return undefined;
  return asStored(value).replaceAll("\0", "");
}
