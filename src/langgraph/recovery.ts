import { NotFoundError, toProblem } from "../base/errors.js";
import { readCurrentArchives } from "../catalog/archives.js";
import { isRebuilding } from "../catalog/control.js";
import { catalogVersion } from "../catalog/migrate.js";
import { isShallow, readLayout } from "../checkpoints/layout.js";
import { threadsContinuingArchive } from "../checkpoints/lineage.js";
import { forget } from "../compliance/forget.js";
import { requireNewThread } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import { init, requireCatalog, setUpWrappers } from "../core/init.js";
import { requireOwnMarker } from "../core/ownership.js";
import { restoreThread } from "../restore/restore-thread.js";
import { readMarker } from "../store/layout.js";

/** How long a failure to make the catalog stands, before the next call tries again. */
const SET_UP_AGAIN = 10_000;

/** The wrapper's rare, slow paths: all that needs the store, or coldthread's own role. Callers who want the same thing share one attempt. */
export class Recovery {
  private readonly running = new Map<string, Promise<unknown>>();
  private verified: Promise<void> | undefined;
  private withoutCatalogUntil = 0;

  constructor(
    private readonly context: Context,
    /** Throws unless the context's database is the saver's. */
    private readonly verify: () => Promise<void> = async () => {},
  ) {}

  /** An archived thread comes back whole, and a trimmed one gets its history. A forgotten one never does. */
  restore(threadId: string, status: "archived" | "trimmed"): Promise<void> {
    const { context } = this;
    return this.shared(`${status}/${threadId}`, async () => {
      const cause = status === "archived" ? "returning" : "heal";
      const outcome = await restoreThread(context, { schema: context.settings.schema, threadId, cause });
      if (outcome.result === "restored" && outcome.damagedTurn) {
        context.log.warn({}, "A turn of a restored thread had already run without its history");
      }
    });
  }

  /** A restore of the thread that this process has under way. */
  restoring(threadId: string): Promise<unknown> | undefined {
    return this.running.get(`archived/${threadId}`);
  }

  /** Whether its rows are still in Postgres, as under a pause. */
  forget(threadId: string): Promise<boolean> {
    return this.shared(undefined, () =>
      forget(this.context, threadId, this.context.settings.schema, { hide: true }).then(
        ({ hidden }) => hidden === true,
        (error: unknown) => {
          if (!(error instanceof NotFoundError)) throw error;
          return false;
        },
      ),
    );
  }

  /** Forgets what a run in flight wrote after its thread was forgotten. `other`: the live rows are not that. */
  forgetLateWrites(threadId: string): Promise<"removed" | "hidden" | "other"> {
    const { db, settings } = this.context;
    return this.shared(`forgotten/${threadId}`, async () => {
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

  /** Returns whether there is a catalog. One is made only for a store that has never been used, so that no label is lost. */
  async setUp(): Promise<boolean> {
    const { context } = this;
    if (performance.now() < this.withoutCatalogUntil) return false;
    return this.shared("set-up", async () => {
      if ((await catalogVersion(context.db)) > 0) {
        await requireCatalog(context);
        await setUpWrappers(context);
        return true;
      }
      try {
        await init(context);
        return true;
      } catch (error) {
        context.log.warn({ error: toProblem(error).message }, "No labels are recorded until `coldthread init` has run");
        this.withoutCatalogUntil = performance.now() + SET_UP_AGAIN;
        return false;
      }
    });
  }

  /** With no catalog, only the store can tell a new thread from an archived one. Returns whether to ask the catalog again. */
  storeIsMarked(threadId: string): Promise<boolean> {
    return this.shared(undefined, async () => {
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

  private shared<T>(key: string | undefined, work: () => Promise<T>): Promise<T> {
    this.verified ??= this.verify().catch((error: unknown) => {
      this.verified = undefined;
      throw error;
    });
    if (key === undefined) return this.verified.then(work);
    const running = this.running.get(key) ?? this.verified.then(work).finally(() => this.running.delete(key));
    this.running.set(key, running);
    return running as Promise<T>;
  }
}
