import { NotFoundError, toProblem } from "../base/errors.js";
import { readCurrentArchives } from "../catalog/archives.js";
import { isRebuilding } from "../catalog/control.js";
import { catalogVersion } from "../catalog/migrate.js";
import { isShallow, readLayout } from "../checkpoints/layout.js";
import { threadsContinuingArchive } from "../checkpoints/lineage.js";
import { forget } from "../compliance/forget.js";
import { requireNewThread } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import { init, prepareCatalogForWrappers, requireCatalog } from "../core/init.js";
import { requireOwnMarker } from "../core/ownership.js";
import { restoreThread } from "../restore/restore-thread.js";
import { readMarker } from "../store/layout.js";

/** After a failure to create the catalog, calls go without one for this long. */
const SET_UP_RETRY_DELAY = 10_000;

/**
 * The wrapper's rare work: whatever needs the store, or coldthread's own database role. Callers who want the same thing
 * at the same time share one attempt.
 */
export class SlowPaths {
  private readonly running = new Map<string, Promise<unknown>>();
  private databaseChecked: Promise<void> | undefined;
  private withoutCatalogUntil = 0;

  constructor(
    private readonly context: Context,
    /** Throws unless the context's database is the saver's. */
    private readonly checkDatabase: () => Promise<void> = async () => {},
  ) {}

  /** Restores an archived thread whole, or the history of a trimmed one. Never restores a forgotten thread. */
  restore(threadId: string, status: "archived" | "trimmed"): Promise<void> {
    const { context } = this;
    return this.runOrJoin(`${status}/${threadId}`, async () => {
      const cause = status === "archived" ? "returning" : "heal";
      const outcome = await restoreThread(context, { schema: context.settings.schema, threadId, cause });
      if (outcome.result === "restored" && outcome.damagedTurn) {
        context.log.warn({}, "A turn of a restored thread had already run without its history");
      }
    });
  }

  /** A restore of the thread that this process has under way. */
  restoreInProgress(threadId: string): Promise<unknown> | undefined {
    return this.running.get(`archived/${threadId}`);
  }

  /** Returns whether the rows are still in Postgres, as under a pause. Forgetting an unknown thread is no error. */
  forget(threadId: string): Promise<boolean> {
    return this.runOrJoin(undefined, () =>
      forget(this.context, threadId, this.context.settings.schema, { hide: true }).then(
        ({ hidden }) => hidden === true,
        (error: unknown) => {
          if (!(error instanceof NotFoundError)) throw error;
          return false;
        },
      ),
    );
  }

  /**
   * Forgets what a run in flight wrote after its thread was forgotten. `hidden`: those rows must stay in Postgres for
   * now. `other`: the live rows do not continue the forgotten thread, and are left alone.
   */
  forgetLateWrites(threadId: string): Promise<"removed" | "hidden" | "other"> {
    const { db, settings } = this.context;
    return this.runOrJoin(`forgotten/${threadId}`, async () => {
      const late = await db.transaction(
        async (tx) => {
          const [archives, layout] = [
            await readCurrentArchives(tx, settings.schema, [threadId]),
            await readLayout(tx, settings.schema),
          ];
          return isShallow(layout.tables) ? archives : threadsContinuingArchive(tx, layout, [...archives.values()]);
        },
        { snapshot: true },
      );
      if (late.size === 0) return "other";
      return (await this.forget(threadId)) ? "hidden" : "removed";
    });
  }

  /**
   * Lets the saver's role use the catalog, and returns whether there is one. If the store has never been used it creates
   * the catalog, so that labels are recorded from the first run on.
   */
  async setUp(): Promise<boolean> {
    const { context } = this;
    if (performance.now() < this.withoutCatalogUntil) return false;
    return this.runOrJoin("set-up", async () => {
      if ((await catalogVersion(context.db)) > 0) {
        await requireCatalog(context);
        await prepareCatalogForWrappers(context);
        return true;
      }
      try {
        await init(context);
        return true;
      } catch (error) {
        context.log.warn({ error: toProblem(error).message }, "No labels are recorded until `coldthread init` has run");
        this.withoutCatalogUntil = performance.now() + SET_UP_RETRY_DELAY;
        return false;
      }
    });
  }

  /**
   * With no catalog, only the store can tell a new thread from an archived one. Returns true if the store is in use, and
   * the caller must therefore ask the catalog again.
   */
  storeIsMarked(threadId: string): Promise<boolean> {
    return this.runOrJoin(undefined, async () => {
      const store = await this.context.store();
      const marker = await readMarker(store);
      if (marker) await requireOwnMarker(this.context, store, marker);
      if (marker && (await isRebuilding(this.context.db))) {
        await requireNewThread(this.context, { schema: this.context.settings.schema, threadId });
        return false;
      }
      if (marker) this.withoutCatalogUntil = 0;
      return marker !== null;
    });
  }

  /** Runs `work` once the database has been checked, or joins the work that is running under the same key. */
  private runOrJoin<T>(key: string | undefined, work: () => Promise<T>): Promise<T> {
    this.databaseChecked ??= this.checkDatabase().catch((error: unknown) => {
      this.databaseChecked = undefined;
      throw error;
    });
    if (key === undefined) return this.databaseChecked.then(work);
    const running = this.running.get(key) ?? this.databaseChecked.then(work).finally(() => this.running.delete(key));
    this.running.set(key, running);
    return running as Promise<T>;
  }
}
