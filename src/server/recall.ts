import { toProblem, UnavailableError, UsageError } from "../base/errors.js";
import type { Context } from "../core/context.js";
import { CatalogCaller } from "../langgraph/catalog-caller.js";
import { Recent } from "../langgraph/recent.js";
import { Recovery } from "../langgraph/recovery.js";
import { identifyRunningDatabase, type SaverCall } from "../langgraph/saver-call.js";
import { recordFailedRestores } from "../restore/failed-restores.js";
import type { Recall } from "./api/threads.js";

/** The wrapper's slow paths, for a wrapper in another process. That one compares the epochs. */
export class Recaller {
  /** One for each schema and caller, since a restore is journalled under its caller's name. */
  private readonly recoveries = new Recent<Recovery>(1000);

  async recall(
    context: Context,
    threadId: string,
    { found, setUp, ...given }: Omit<SaverCall, "write" | "labels"> & { found: boolean; setUp: boolean },
  ): Promise<Recall> {
    const { db, settings } = context;
    const { namespace, needs, own, history } = given;
    const recovery = this.recoveryOf(context);
    const catalog = new CatalogCaller(
      (text) => db.query(text),
      settings,
      () => recovery.setUp(),
    );
    const epochNow = async (): Promise<number> => (await catalog.call(threadId, { namespace })).epoch;

    if (setUp) {
      await recovery.setUp();
      return { outcome: "live", epoch: await epochNow() };
    }
    const { next, epoch, bound } = await catalog.call(threadId, { namespace, needs, own, history });
    if (next === "archived" || next === "trimmed") {
      await recovery.restore(threadId, next).catch((error: unknown) => rememberFailure(context, threadId, error));
      return { outcome: "restored", epoch: await epochNow() };
    }
    if (next === "forgotten") {
      const rows = found && namespace === "" ? await recovery.forgetLateWrites(threadId) : "other";
      return {
        outcome: "forgotten",
        epoch: rows === "removed" ? await epochNow() : epoch,
        ...(rows === "hidden" && { hidden: true }),
      };
    }
    if (!bound && !found && (await recovery.storeIsMarked(threadId))) {
      throw new UnavailableError("The catalog cannot yet tell a new thread from an archived one", {
        hint: "Try again.",
      });
    }
    return { outcome: "live", epoch };
  }

  private recoveryOf(context: Context): Recovery {
    const key = JSON.stringify([context.settings.schema, context.author.actor]);
    const recovery = this.recoveries.get(key) ?? new Recovery(context);
    this.recoveries.set(key, recovery);
    return recovery;
  }
}

/** A clone has its original's ids and tokens, so a wrapper could otherwise have the other's thread forgotten. */
export async function requireSaversDatabase({ db }: Context, database: string | undefined): Promise<void> {
  if (database === undefined || database === (await identifyRunningDatabase(db))) return;
  throw new UsageError("The saver does not use the database that this server is set to", {
    hint: "Give both the same database, and the saver no replica.",
  });
}

async function rememberFailure({ db, author, settings }: Context, threadId: string, error: unknown): Promise<never> {
  const failure = { schema: settings.schema, threadId, ...toProblem(error) };
  await recordFailedRestores(db, author.actor, [failure]).catch(() => {});
  throw error;
}
