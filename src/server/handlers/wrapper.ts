// The routes behind a wrapper in another process, such as the Python package's. They run the same code as the
// JavaScript wrapper's slow paths.
import { LRUCache } from "lru-cache";
import { forLog, toProblem, UnavailableError, UsageError } from "../../base/errors.js";
import { archiveBeforeRewrite, forget } from "../../compliance/forget.js";
import type { Context } from "../../core/context.js";
import { CatalogCaller, identifyRunningDatabase } from "../../langgraph/saver-call.js";
import { SlowPaths } from "../../langgraph/slow-paths.js";
import { recordFailedRestores } from "../../restore/failed-restores.js";
import { hasPermission } from "../http/authenticator.js";
import type { Answer, Call, Handlers } from "./call.js";

export function wrapperHandlers(): Handlers<"recall" | "forget" | "preserve"> {
  // One for each schema and caller, since a restore is journalled under its caller's name.
  const slowPathsByCaller = new LRUCache<string, SlowPaths>({ max: 1000 });
  return {
    async recall(call) {
      const { context, body } = call;
      await requireWrappersDatabase(context, body.database);
      const key = JSON.stringify([context.settings.schema, context.author.actor]);
      const slowPaths = slowPathsByCaller.get(key) ?? new SlowPaths(context);
      slowPathsByCaller.set(key, slowPaths);
      return restoreForWrapper(slowPaths, call);
    },

    async forget({ context, caller, id, body }) {
      await requireWrappersDatabase(context, body.database);
      return forget(context, id, context.settings.schema, { hide: body.hide ?? !hasPermission(caller, "view") });
    },

    async preserve({ context, id, body }) {
      await requireWrappersDatabase(context, body.database);
      return { removable: await archiveBeforeRewrite(context, id) };
    },
  };
}

/** Restores the thread if the wrapper's last read or write needs that. The wrapper itself compares the epochs. */
async function restoreForWrapper(slowPaths: SlowPaths, call: Call<"recall">): Promise<Answer<"recall">> {
  const { context, id: threadId } = call;
  const { namespace, needs, own, history, found, setUp } = call.body;
  const catalog = new CatalogCaller(
    (text) => context.db.query(text),
    context.settings,
    () => slowPaths.setUp(),
  );
  const readEpoch = async (): Promise<number> => (await catalog.call(threadId, { namespace })).epoch;

  if (setUp) {
    await slowPaths.setUp();
    return { outcome: "live", epoch: await readEpoch() };
  }
  const { next, epoch, bound } = await catalog.call(threadId, { namespace, needs, own, history });
  if (next === "archived" || next === "trimmed") {
    await slowPaths.restore(threadId, next).catch(async (error: unknown) => {
      await recordFailedRestore(context, threadId, error);
      throw error;
    });
    return { outcome: "restored", epoch: await readEpoch() };
  }
  if (next === "forgotten") {
    const rows = found && namespace === "" ? await slowPaths.forgetLateWrites(threadId) : "other";
    return {
      outcome: "forgotten",
      epoch: rows === "removed" ? await readEpoch() : epoch,
      ...(rows === "hidden" && { hidden: true }),
    };
  }
  if (!bound && !found && (await slowPaths.storeIsMarked(threadId))) {
    throw new UnavailableError("The catalog cannot yet tell a new thread from an archived one", { hint: "Try again." });
  }
  return { outcome: "live", epoch };
}

/** A clone has its original's thread ids and tokens, so a wrapper on one could have a thread of the other forgotten. */
async function requireWrappersDatabase({ db }: Context, database: string | undefined): Promise<void> {
  if (database === undefined || database === (await identifyRunningDatabase(db))) return;
  throw new UsageError("The saver does not use the database that this server is set to", {
    hint: "Give both the same database, and the saver no replica.",
  });
}

/** Lists the failure under `GET /jobs`. If that fails too, the caller must still get the restore's own error. */
async function recordFailedRestore(context: Context, threadId: string, error: unknown): Promise<void> {
  const { db, author, settings, log } = context;
  const failure = { schema: settings.schema, threadId, ...toProblem(error) };
  await recordFailedRestores(db, author.actor, [failure]).catch((cause: unknown) => {
    log.warn({ error: forLog(cause) }, "A failed restore could not be recorded");
  });
}
