import { BaseCheckpointSaver, type CheckpointTuple } from "@langchain/langgraph-checkpoint";
import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Context } from "../core/context.js";
import { createContext } from "../core/create-context.js";
import { labelKeys } from "../policy/labels.js";
import { CatalogCaller } from "./catalog-caller.js";
import { type RehydratingOptions, settingsFor } from "./options.js";
import type { BareSaver } from "./read-through.js";
import { HIDDEN, ReadThrough } from "./read-through.js";
import { Recent } from "./recent.js";
import { Recovery } from "./recovery.js";
import { asStored } from "./run-labels.js";
import { requireSameDatabase, sendingWithCommit, statementsOn, whereaboutsOf } from "./wrapped.js";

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
    const { db, settings } = this.#context;
    this.#recovery = new Recovery(this.#context, () => requireSameDatabase(db, whereabouts));
    const catalog = new CatalogCaller(statementsOn(whereabouts), settings, () => this.#recovery.setUp());
    const bare: BareSaver = {
      hasRoot: async (thread_id) => (await saver.getTuple({ configurable: { thread_id } })) !== undefined,
      deleteThread: (threadId) => saver.deleteThread(threadId),
    };
    this.#through = new ReadThrough(catalog, this.#recovery, bare, labelKeys(settings));
    Object.defineProperty(this, "serde", {
      get: () => saver.serde,
      set: (serde) => Object.assign(saver, { serde }),
    });
  }

  setup(): Promise<void> {
    return this.#saver.setup();
  }

  async getTuple(config: Config): Promise<CheckpointTuple | undefined> {
    const tuple = await this.#readTuple(config);
    return tuple === HIDDEN ? undefined : tuple;
  }

  /** With no thread id it lists what is in Postgres, and no archive. */
  async *list(...[config, options]: ArgumentsOf<"list">): AsyncGenerator<CheckpointTuple> {
    const place = config?.configurable?.thread_id && placeOf(config);
    if (!place) return yield* this.#saver.list(config, options);
    const tuples = await this.#through.read(place.threadId, place.namespace, async () => {
      const value: CheckpointTuple[] = [];
      for await (const tuple of this.#saver.list(config, options)) value.push(tuple);
      const last = value.at(-1);
      // A trim keeps each namespace's newest checkpoints, so a full page of one namespace misses none.
      const full =
        config.configurable?.checkpoint_ns !== undefined &&
        value.length === (checkpointOf(config) ? 1 : options?.limit);
      return {
        value,
        found: last !== undefined,
        history: !full,
        needs: checkpointOf(last?.parentConfig),
        own: checkpointOf(last?.config),
      };
    });
    if (tuples !== HIDDEN) yield* tuples;
  }

  /** A trim keeps all that the checkpoints which it keeps are rebuilt from. */
  override async getDeltaChannelHistory(
    ...[options]: ArgumentsOf<"getDeltaChannelHistory">
  ): ReturnType<PostgresSaver["getDeltaChannelHistory"]> {
    const place = options.channels.length > 0 && placeOf(options.config);
    if (!place) return this.#saver.getDeltaChannelHistory(options);
    const histories = await this.#through.read(place.threadId, place.namespace, async () => {
      const value = await this.#saver.getDeltaChannelHistory(options);
      const found = Object.values(value).some((history) => history.writes.length > 0 || "seed" in history);
      return { value, found, needs: checkpointOf(options.config) };
    });
    return histories === HIDDEN
      ? Object.fromEntries(options.channels.map((channel) => [channel, { writes: [] }]))
      : histories;
  }

  async put(...args: ArgumentsOf<"put">): Promise<Config> {
    const [config, checkpoint, metadata] = args;
    const place = placeOf(config);
    if (!place) return this.#saver.put(...args);
    const { threadId, namespace } = place;
    const needs = checkpointOf(config);
    // A first checkpoint would hide an archive for good, so this write alone is checked beforehand too.
    if (!needs && namespace === "" && !this.#wasJustEmpty(threadId)) {
      if ((await this.#readTuple(config)) === HIDDEN) {
        throw new UnavailableError(`The id ${quoted(threadId)} cannot start a new conversation yet`, {
          hint: "Use another id, or try later.",
        });
      }
      this.#emptyAt.take(threadId);
    }
    const write = metadata?.source === "input" && namespace === "" ? "input" : "other";
    return this.#through.write(threadId, { namespace, needs, own: checkpoint.id, write }, config, (extra) =>
      sendingWithCommit(this.#saver, extra).put(...args),
    );
  }

  putWrites(...args: ArgumentsOf<"putWrites">): Promise<void> {
    const [config, writes] = args;
    const place = placeOf(config);
    if (!place) return this.#saver.putWrites(...args);
    const write = writes.some(([channel]) => channel === "__resume__") ? "answer" : "other";
    return this.#through.write(
      place.threadId,
      { namespace: place.namespace, needs: checkpointOf(config), write },
      config,
      (extra) => sendingWithCommit(this.#saver, extra).putWrites(...args),
    );
  }

  /** Archives the thread and marks it forgotten, also under a hold or a pause. It then reads as empty. */
  async deleteThread(threadId: string): Promise<void> {
    await this.#recovery.forget(asStored(threadId));
  }

  override getNextVersion(current: number | undefined): number {
    return this.#saver.getNextVersion(current);
  }

  /** Closes coldthread's connections, and leaves the wrapped saver open. */
  async close(): Promise<void> {
    this.#closed ??= this.#context.close();
    await this.#closed;
  }

  /** Closes coldthread's connections and the wrapped saver's pool. */
  async end(): Promise<void> {
    await Promise.all([this.close(), this.#saver.end()]);
  }

  async #readTuple(config: Config): Promise<CheckpointTuple | undefined | typeof HIDDEN> {
    const place = placeOf(config);
    if (!place) return this.#saver.getTuple(config);
    const asked = checkpointOf(config);
    const tuple = await this.#through.read(place.threadId, place.namespace, async () => {
      const value = await this.#saver.getTuple(config);
      return {
        value,
        found: value !== undefined,
        needs: value ? checkpointOf(value.parentConfig) : asked,
        own: checkpointOf(value?.config),
      };
    });
    if (!tuple && !asked && place.namespace === "") this.#emptyAt.set(place.threadId, performance.now());
    return tuple;
  }

  #wasJustEmpty(threadId: string): boolean {
    const time = this.#emptyAt.take(threadId);
    return time !== undefined && performance.now() - time < NEW_FOR;
  }
}

function placeOf(config: Config): { threadId: string; namespace: string } | undefined {
  const { thread_id, checkpoint_ns } = config.configurable ?? {};
  if (thread_id === undefined || thread_id === null) return undefined;
  return { threadId: asStored(thread_id), namespace: String(checkpoint_ns ?? "") };
}

function checkpointOf(config: Config | undefined): string | undefined {
  return config?.configurable?.checkpoint_id || undefined;
}
