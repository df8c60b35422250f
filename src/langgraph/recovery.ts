import { readCurrentArchives } from "../catalog/archives.js";
import { readLayout } from "../checkpoints/layout.js";
import { continuingThreads } from "../checkpoints/lineage.js";
import { NotFoundError } from "../errors.js";
import type { Context } from "../operations/context.js";
import { forget } from "../operations/forget.js";
import { restoreThread } from "../operations/restoring/restore-thread.js";
import { refuseIfRebuilding, requireOwnMarker } from "../operations/storage/ownership.js";
import { readMarker } from "../store/marker.js";

/** The saver's rare, slow paths: all that needs the store. Callers who want the same thing share one attempt. */
export class Recovery {
  private readonly running = new Map<string, Promise<boolean>>();

  constructor(private readonly context: Context) {}

  /** An archived thread comes back whole, and a trimmed one gets its history. A forgotten one never does. */
  async restore(threadId: string, status: "archived" | "trimmed"): Promise<void> {
    const { context } = this;
    await this.shared(`${status}/${threadId}`, async () => {
      const cause = status === "archived" ? "returning" : "heal";
      const outcome = await restoreThread(context, { schema: context.settings.schema, threadId, cause });
      if (outcome.result === "restored" && outcome.damagedTurn) {
        context.log.warn({}, "A turn of a restored thread had already run without its history");
      }
      return true;
    });
  }

  /** A restore of the thread that this process has under way. */
  restoring(threadId: string): Promise<unknown> | undefined {
    return this.running.get(`archived/${threadId}`);
  }

  async forget(threadId: string): Promise<void> {
    try {
      await forget(this.context, threadId);
    } catch (error) {
      if (!(error instanceof NotFoundError)) throw error;
    }
  }

  /** Forgets what a run in flight wrote after its thread was forgotten. Returns whether the live rows were that. */
  forgetLateWrites(threadId: string): Promise<boolean> {
    const { db, settings } = this.context;
    return this.shared(`forgotten/${threadId}`, async () => {
      const late = await db.transaction(
        async (tx) => {
          const archives = await readCurrentArchives(tx, settings.schema, [threadId]);
          return continuingThreads(tx, await readLayout(tx, settings.schema), [...archives.values()]);
        },
        { snapshot: true },
      );
      if (late.size > 0) await this.forget(threadId);
      return late.size > 0;
    });
  }

  /** With no catalog, only the store can tell a new thread from an archived one. Returns whether it was ever used. */
  async storeIsMarked(): Promise<boolean> {
    const store = await this.context.store();
    const marker = await readMarker(store);
    if (marker) await requireOwnMarker(this.context, store, marker);
    if (marker) await refuseIfRebuilding(this.context.db);
    return marker !== null;
  }

  private shared(key: string, work: () => Promise<boolean>): Promise<boolean> {
    const running = this.running.get(key) ?? work().finally(() => this.running.delete(key));
    this.running.set(key, running);
    return running;
  }
}
