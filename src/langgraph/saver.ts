import { randomBytes } from "node:crypto";
import { BaseCheckpointSaver, type CheckpointTuple } from "@langchain/langgraph-checkpoint";
import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { LRUCache } from "lru-cache";
import type pg from "pg";
import { UnavailableError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Context } from "../core/context.js";
import { type ContextOptions, createContext } from "../core/create-context.js";
import type { Database } from "../db/database.js";
import { labelKeys } from "../policy/labels.js";
import { loadSettings, readSettingsFile, type SettingsInput } from "../settings/load.js";
import { matchesPattern } from "../settings/patterns.js";
import type { Settings } from "../settings/settings.js";
import { STORE_FORMS } from "../settings/wording.js";
import { asStored, type BareSaver, type CheckBeforeCommit, CheckedCalls, HIDDEN } from "./checked-calls.js";
import { CatalogCaller, type RunStatements } from "./saver-call.js";
import { SlowPaths } from "./slow-paths.js";

type Config = CheckpointTuple["config"];
type ArgumentsOf<Method extends "list" | "put" | "putWrites" | "getDeltaChannelHistory"> = Parameters<
  PostgresSaver[Method]
>;

export interface RehydratingOptions extends ContextOptions {
  /** In place of `./coldthread.yaml`. */
  configFile?: string;
  /** Laid over the file and the environment. */
  settings?: SettingsInput;
}

/** Wraps a `PostgresSaver` so that a call on an archived thread restores it first, or fails. */
export function rehydrating(saver: PostgresSaver, options: RehydratingOptions = {}): RehydratingSaver {
  return new RehydratingSaver(saver, options);
}

export class RehydratingSaver extends BaseCheckpointSaver {
  readonly #saver: PostgresSaver;
  readonly #context: Context;
  readonly #slowPaths: SlowPaths;
  readonly #calls: CheckedCalls;
  /** Threads that a read has just found empty. Their first write needs no second look. */
  readonly #justEmpty = new LRUCache<string, true>({ max: 10_000, ttl: 60_000, ttlResolution: 0 });
  #closed: Promise<unknown> | undefined;

  constructor(saver: PostgresSaver, options: RehydratingOptions = {}) {
    super();
    const location = locateSaver(saver);
    this.#saver = saver;
    this.#context = createContext(settingsFor(location.schema, options), options);
    const { db, settings } = this.#context;
    this.#slowPaths = new SlowPaths(this.#context, () => requireSameDatabase(db, location));
    const catalog = new CatalogCaller(statementsOn(location), settings, () => this.#slowPaths.setUp());
    const bare: BareSaver = {
      hasRoot: async (thread_id) => (await saver.getTuple({ configurable: { thread_id } })) !== undefined,
      deleteThread: (threadId) => saver.deleteThread(threadId),
    };
    this.#calls = new CheckedCalls(catalog, this.#slowPaths, bare, labelKeys(settings));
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
    const target = config?.configurable?.thread_id && targetOf(config);
    if (!target) return yield* this.#saver.list(config, options);
    const tuples = await this.#calls.read(target.threadId, target.namespace, async () => {
      const value: CheckpointTuple[] = [];
      for await (const tuple of this.#saver.list(config, options)) value.push(tuple);
      const last = value.at(-1);
      // A trim keeps each namespace's newest checkpoints, so a full page of one namespace misses none.
      const full =
        config.configurable?.checkpoint_ns !== undefined &&
        value.length === (checkpointIdOf(config) ? 1 : options?.limit);
      return {
        value,
        found: last !== undefined,
        history: !full,
        needs: checkpointIdOf(last?.parentConfig),
        own: checkpointIdOf(last?.config),
      };
    });
    if (tuples !== HIDDEN) yield* tuples;
  }

  /** Needs no archive for a trimmed thread: a trim keeps every delta that its remaining checkpoints are built from. */
  override async getDeltaChannelHistory(
    ...[options]: ArgumentsOf<"getDeltaChannelHistory">
  ): ReturnType<PostgresSaver["getDeltaChannelHistory"]> {
    const target = options.channels.length > 0 && targetOf(options.config);
    if (!target) return this.#saver.getDeltaChannelHistory(options);
    const histories = await this.#calls.read(target.threadId, target.namespace, async () => {
      const value = await this.#saver.getDeltaChannelHistory(options);
      const found = Object.values(value).some((history) => history.writes.length > 0 || "seed" in history);
      return { value, found, needs: checkpointIdOf(options.config) };
    });
    return histories === HIDDEN
      ? Object.fromEntries(options.channels.map((channel) => [channel, { writes: [] }]))
      : histories;
  }

  async put(...args: ArgumentsOf<"put">): Promise<Config> {
    const [config, checkpoint, metadata] = args;
    const target = targetOf(config);
    if (!target) return this.#saver.put(...args);
    const { threadId, namespace } = target;
    const needs = checkpointIdOf(config);
    // A first checkpoint would hide an archive for good, so this is the one write that is also checked beforehand.
    if (!needs && namespace === "" && !this.#wasJustEmpty(threadId)) {
      if ((await this.#readTuple(config)) === HIDDEN) {
        throw new UnavailableError(`The id ${quoted(threadId)} cannot start a new conversation yet`, {
          hint: "Use another id, or try later.",
        });
      }
      this.#justEmpty.delete(threadId);
    }
    const write = metadata?.source === "input" && namespace === "" ? "input" : "other";
    return this.#calls.write(threadId, { namespace, needs, own: checkpoint.id, write }, config, (check) =>
      withCheckBeforeCommit(this.#saver, check).put(...args),
    );
  }

  putWrites(...args: ArgumentsOf<"putWrites">): Promise<void> {
    const [config, writes] = args;
    const target = targetOf(config);
    if (!target) return this.#saver.putWrites(...args);
    const write = writes.some(([channel]) => channel === "__resume__") ? "answer" : "other";
    return this.#calls.write(
      target.threadId,
      { namespace: target.namespace, needs: checkpointIdOf(config), write },
      config,
      (check) => withCheckBeforeCommit(this.#saver, check).putWrites(...args),
    );
  }

  /** Archives the thread and marks it forgotten, also under a hold or a pause. It then reads as empty. */
  async deleteThread(threadId: string): Promise<void> {
    await this.#slowPaths.forget(asStored(threadId));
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
    const target = targetOf(config);
    if (!target) return this.#saver.getTuple(config);
    const asked = checkpointIdOf(config);
    const tuple = await this.#calls.read(target.threadId, target.namespace, async () => {
      const value = await this.#saver.getTuple(config);
      return {
        value,
        found: value !== undefined,
        needs: value ? checkpointIdOf(value.parentConfig) : asked,
        own: checkpointIdOf(value?.config),
      };
    });
    if (!tuple && !asked && target.namespace === "") this.#justEmpty.set(target.threadId, true);
    return tuple;
  }

  /** True at most once for each read that found the thread empty. */
  #wasJustEmpty(threadId: string): boolean {
    const wasEmpty = this.#justEmpty.has(threadId);
    this.#justEmpty.delete(threadId);
    return wasEmpty;
  }
}

function targetOf(config: Config): { threadId: string; namespace: string } | undefined {
  const { thread_id, checkpoint_ns } = config.configurable ?? {};
  if (thread_id === undefined || thread_id === null) return undefined;
  return { threadId: asStored(thread_id), namespace: String(checkpoint_ns ?? "") };
}

function checkpointIdOf(config: Config | undefined): string | undefined {
  return config?.configurable?.checkpoint_id || undefined;
}

/** The settings, for the schema that the saver uses. */
function settingsFor(schema: string, options: RehydratingOptions): Settings {
  const { configFile, env = process.env, settings: overrides } = options;
  const settings = loadSettings({ configFile, env, overrides });
  if (!settings.schemas.some((entry) => matchesPattern(entry, schema)) && namesSchema(options, env)) {
    const named = settings.schemas.map(quoted).join(", ");
    throw new UsageError(`The saver uses the schema ${quoted(schema)}, but coldthread is set to ${named}`, {
      hint: "Make them agree, or list the saver's schema under `schemas` in the settings.",
    });
  }
  // A missing store is better found at start-up than when the first user comes back.
  if (!settings.store) {
    throw new UsageError("No store is set", {
      hint: `Set COLDTHREAD_STORE to ${STORE_FORMS}.`,
    });
  }
  return { ...settings, schema, schemas: [schema] };
}

/** Whether any source sets a schema. The default, `public`, gives way to the saver's own. */
function namesSchema({ configFile, settings }: RehydratingOptions, env: NodeJS.ProcessEnv): boolean {
  const file = readSettingsFile(configFile ?? (env.COLDTHREAD_CONFIG || undefined), process.cwd());
  return Boolean(env.COLDTHREAD_SCHEMA) || [settings, file?.data].some((source) => source?.schema || source?.schemas);
}

/** Where a `PostgresSaver` keeps its rows. It has no public way to ask, so these come from its private fields. */
interface SaverLocation {
  schema: string;
  pool: Pick<pg.Pool, "query" | "connect">;
}

function locateSaver(saver: unknown): SaverLocation {
  const { pool, options } = Object(saver);
  if (typeof pool?.query === "function" && typeof options?.schema === "string") return { pool, schema: options.schema };
  throw new UsageError("rehydrating() needs a PostgresSaver", {
    hint: "Pass it the saver from @langchain/langgraph-checkpoint-postgres itself, inside any other wrapper.",
  });
}

/**
 * Two URLs can name one database, and a clone shares every id with its original. An advisory lock, though, is felt
 * only in the database where it is held.
 */
async function requireSameDatabase(db: Database, { pool }: SaverLocation): Promise<void> {
  const key = randomBytes(8).readBigInt64BE().toString();
  const { rows } = await db.transaction(async (tx) => {
    await tx.query("select pg_advisory_xact_lock($1::bigint)", [key]);
    return pool.query("select pg_try_advisory_xact_lock_shared($1::bigint) as free", [key]);
  });
  if (rows[0]?.free === false) return;
  throw new UsageError(`The saver does not use the database that coldthread is set to, ${db.server}`, {
    hint: "Point COLDTHREAD_DATABASE_URL at the saver's database.",
  });
}

function statementsOn({ pool }: SaverLocation): RunStatements {
  return async (text) => [await pool.query(text)].flat().at(-1)?.rows ?? [];
}

/**
 * A view of the saver that sends the statement along with its COMMIT, which saves a round trip and a transaction.
 * A subclass, which may keep state of its own, is used as it is. The check then gets no answer, and
 * is sent again on its own.
 */
function withCheckBeforeCommit(saver: PostgresSaver, check: CheckBeforeCommit | undefined): PostgresSaver {
  if (!check || saver.constructor.name !== "PostgresSaver") return saver;
  const { pool } = locateSaver(saver);
  const connect = async (): Promise<object> => {
    const client = await pool.connect();
    const query = async (text: string, values?: unknown[]): Promise<unknown> => {
      if (text !== "COMMIT") return client.query(text, values);
      const [own, commit] = [await client.query(`${check.statement}; COMMIT`)].flat();
      check.answer = own?.rows[0]?.answer;
      return commit;
    };
    return { query, release: client.release.bind(client) };
  };
  return Object.create(saver, { pool: { value: { connect, query: pool.query.bind(pool) } } });
}
