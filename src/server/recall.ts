import { recordFailedRestores } from "../catalog/failed-restores.js";
import { toProblem, UnavailableError } from "../errors.js";
import { Lookout } from "../langgraph/lookout.js";
import { missingPart } from "../langgraph/read-through.js";
import { Recent } from "../langgraph/recent.js";
import { Recovery } from "../langgraph/recovery.js";
import type { Context } from "../operations/context.js";
import type { Recall } from "./api/threads.js";

export interface SaverCall {
  namespace: string;
  history: boolean;
  found: boolean;
  needs?: string | undefined;
  own?: string | undefined;
}

/** The read-through saver's check and restore, for a saver in another process. That saver compares the epochs. */
export class Recaller {
  private readonly lookouts = new Map<string, Lookout>();
  /** One for each schema and caller, since a restore is journalled under its caller's name. */
  private readonly recoveries = new Recent<Recovery>(1000);

  async recall(context: Context, threadId: string, call: SaverCall): Promise<Recall> {
    const { namespace, history, found, needs, own } = call;
    const [lookout, recovery] = [this.lookoutOf(context), this.recoveryOf(context)];
    const epochNow = async (): Promise<number> => (await lookout.look(threadId, namespace)).epoch;
    const check = await lookout.look(threadId, namespace);
    const missing = missingPart(check, history ? "whole history" : { needs, own });
    if (missing) {
      await recovery.restore(threadId, missing).catch((error: unknown) => rememberFailure(context, threadId, error));
      return { outcome: "restored", epoch: await epochNow() };
    }
    if (check.status === "forgotten") {
      const late = found && namespace === "" && (await recovery.forgetLateWrites(threadId));
      return { outcome: "forgotten", epoch: late ? await epochNow() : check.epoch };
    }
    if (!check.bound && !found && (await recovery.storeIsMarked())) {
      throw new UnavailableError("The catalog cannot yet tell a new thread from an archived one", {
        hint: "Try again.",
      });
    }
    return { outcome: "live", epoch: check.epoch };
  }

  async close(): Promise<void> {
    await Promise.all([...this.lookouts.values()].map((lookout) => lookout.close()));
  }

  private lookoutOf(context: Context): Lookout {
    const { schema } = context.settings;
    const lookout = this.lookouts.get(schema) ?? new Lookout(context, { schema });
    this.lookouts.set(schema, lookout);
    return lookout;
  }

  private recoveryOf(context: Context): Recovery {
    const key = JSON.stringify([context.settings.schema, context.author.actor]);
    const recovery = this.recoveries.get(key) ?? new Recovery(context);
    this.recoveries.set(key, recovery);
    return recovery;
  }
}

async function rememberFailure({ db, author, settings }: Context, threadId: string, error: unknown): Promise<never> {
  const failure = { schema: settings.schema, threadId, ...toProblem(error) };
  await recordFailedRestores(db, author.actor, [failure]).catch(() => {});
  throw error;
}
