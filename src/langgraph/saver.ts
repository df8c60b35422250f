import { BaseCheckpointSaver, type CheckpointTuple } from "@langchain/langgraph-checkpoint";
import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { type Context, createContext } from "../operations/context.js";
import { Lookout } from "./lookout.js";
import { type RehydratingOptions, settingsFor } from "./options.js";
import { type Place, ReadThrough } from "./read-through.js";
import { Recent } from "./recent.js";
import { Recovery } from "./recovery.js";
import { whereaboutsOf } from "./wrapped.js";

type Config = CheckpointTuple["config"];
type ArgumentsOf<Method extends "list" | "put" | "putWrites" | "getDeltaChannelHistory"> = Parameters<
  PostgresSaver[Method]
>;

const NEW_THREADS = 10_000;
const NEW_FOR = 60_000;

/** Wraps a `PostgresSaver` so that a call on an archived thread restores it first, or fails. */
export function rehydrating(saver: PostgresSaver, options: RehydratingOptions = {}): RehydratingSaver {
  return new RehydratingSaver(saver, options);
}

export class RehydratingSaver extends BaseCheckpointSaver {
  readonly #saver: PostgresSaver;
  readonly #context: Context;
  readonly #lookout: Lookout;
  readonly #recovery: Recovery;
  readonly #through: ReadThrough;
  /** When a thread was last read and had no conversation. */
  readonly #emptyAt = new Recent<number>(NEW_THREADS);
  #closed: Promise<unknown> | undefined;

  constructor(saver: PostgresSaver, options: RehydratingOptions = {}) {
    super();
    const whereabouts = whereaboutsOf(saver);
    this.#saver = saver;
    this.#context = createContext(settingsFor(whereabouts.schema, options), options);
    this.#lookout = new Lookout(this.#context, whereabouts);
    this.#recovery = new Recovery(this.#context);
    const hasRoot = async (thread_id: string): Promise<boolean> =>
      (await saver.getTuple({ configurable: { thread_id } })) !== undefined;
    this.#through = new ReadThrough(this.#lookout, this.#recovery, hasRoot);
    Object.defineProperty(this, "serde", {
      get: () => saver.serde,
      set: (serde) => Object.assign(saver, { serde }),
    });
  }

  async setup(): Promise<void> {
    await this.#lookout.verify();
    await this.#saver.setup();
  }

  async getTuple(config: Config): Promise<CheckpointTuple | undefined> {
    const place = placeOf(config);
    if (!place) return this.#saver.getTuple(config);
    const asked = checkpointOf(config);
    const tuple = await this.#through.read(place, async () => {
      const value = await this.#saver.getTuple(config);
      const link = value
        ? { needs: checkpointOf(value.parentConfig), own: checkpointOf(value.config) }
        : { needs: asked };
      return { value, found: value !== undefined, link };
    });
    if (!tuple && !asked && place.namespace === "") this.#emptyAt.set(place.threadId, performance.now());
    return tuple;
  }

  /** With no thread id it lists what is in Postgres, and no archive. */
  async *list(...[config, options]: ArgumentsOf<"list">): AsyncGenerator<CheckpointTuple> {
    const place = config?.configurable?.thread_id && placeOf(config);
    if (!place) return yield* this.#saver.list(config, options);
    // The saver has run all of its queries by the time that it yields.
    const { first, rest } = await this.#through.read(place, async () => {
      const rest = this.#saver.list(config, options);
      const first = await rest.next();
      return { value: { first, rest }, found: !first.done, link: "whole history" };
    });
    if (first.done) return;
    yield first.value;
    yield* rest;
  }

  override getDeltaChannelHistory(
    ...[options]: ArgumentsOf<"getDeltaChannelHistory">
  ): ReturnType<PostgresSaver["getDeltaChannelHistory"]> {
    const place = options.channels.length > 0 && placeOf(options.config);
    if (!place) return this.#saver.getDeltaChannelHistory(options);
    return this.#through.read(place, async () => {
      const value = await this.#saver.getDeltaChannelHistory(options);
      const found = Object.values(value).some((history) => history.writes.length > 0 || "seed" in history);
      return { value, found, link: "whole history" };
    });
  }

  async put(...args: ArgumentsOf<"put">): Promise<Config> {
    const [config, checkpoint] = args;
    const place = placeOf(config);
    if (!place) return this.#saver.put(...args);
    const needs = checkpointOf(config);
    // A first checkpoint would hide an archive for good, so this write alone is checked beforehand too.
    if (!needs && place.namespace === "" && !this.#wasJustEmpty(place.threadId)) {
      await this.getTuple(config);
      this.#emptyAt.take(place.threadId);
    }
    return this.#through.write(place, { needs, own: checkpoint.id }, () => this.#saver.put(...args));
  }

  putWrites(...args: ArgumentsOf<"putWrites">): Promise<void> {
    const [config] = args;
    const place = placeOf(config);
    if (!place) return this.#saver.putWrites(...args);
    return this.#through.write(place, { needs: checkpointOf(config) }, () => this.#saver.putWrites(...args));
  }

  /** Archives the thread and marks it forgotten. It then reads as empty, and its id can start a new conversation. */
  async deleteThread(threadId: string): Promise<void> {
    await this.#lookout.verify();
    await this.#recovery.forget(asStored(threadId));
  }

  override getNextVersion(current: number | undefined): number {
    return this.#saver.getNextVersion(current);
  }

  /** Closes coldthread's connections, and leaves the wrapped saver open. */
  async close(): Promise<void> {
    this.#closed ??= Promise.all([this.#lookout.close(), this.#context.close()]);
    await this.#closed;
  }

  /** Closes coldthread's connections and the wrapped saver's pool. */
  async end(): Promise<void> {
    await Promise.all([this.close(), this.#saver.end()]);
  }

  #wasJustEmpty(threadId: string): boolean {
    const time = this.#emptyAt.take(threadId);
    return time !== undefined && performance.now() - time < NEW_FOR;
  }
}

function placeOf(config: Config): Place | undefined {
  const { thread_id, checkpoint_ns } = config.configurable ?? {};
  if (thread_id === undefined || thread_id === null) return undefined;
  return { threadId: asStored(thread_id), namespace: String(checkpoint_ns ?? "") };
}

function checkpointOf(config: Config | undefined): string | undefined {
  return config?.configurable?.checkpoint_id || undefined;
}

/** The id as the driver sends it: a number becomes text, and half a surrogate pair U+FFFD. */
function asStored(threadId: unknown): string {
  return Buffer.from(String(threadId)).toString();
}
