import { catalogVersion } from "../catalog/migrate.js";
import { announceSaver, checkThread, type ThreadCheck } from "../catalog/savers.js";
import { Database } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { UnavailableError } from "../errors.js";
import type { Context } from "../operations/context.js";
import { requireCatalog } from "../operations/init.js";
import { sleep } from "../sleep.js";
import { quoted } from "../text.js";
import { requireSameDatabase, type Whereabouts } from "./wrapped.js";

const NO_CATALOG: ThreadCheck = { status: "live", epoch: 0, bound: false, oldest: null };
/** No such schema, routine or table. */
const MISSING = ["3F000", "42883", "42P01"];
const ANNOUNCE_EVERY = 600_000;
const LONGEST_PAUSE = 200;

/** Asks the catalog how a thread stands. */
export class Lookout {
  /** A pool of its own, so that restores which wait on the store cannot hold up a live thread. */
  private readonly db: Database;
  private verified: Promise<void> | undefined;
  private catalogued = false;
  private announcedAt = Number.NEGATIVE_INFINITY;
  private announcing: Promise<void> | undefined;

  constructor(
    private readonly context: Context,
    /** A saver in another process has no pool here. */
    private readonly saver: Whereabouts | Pick<Whereabouts, "schema">,
  ) {
    this.db = new Database(context.settings, context.settings.limits);
  }

  /** Throws unless the catalog is in the saver's database. Once it has passed, it costs nothing. */
  verify(): Promise<void> {
    if (!("pool" in this.saver)) return Promise.resolve();
    this.verified ??= requireSameDatabase(this.db, this.saver).catch((error: unknown) => {
      this.verified = undefined;
      throw error;
    });
    return this.verified;
  }

  /** Waits out an archive or a restore in progress, holding no connection meanwhile. */
  async look(threadId: string, namespace = ""): Promise<ThreadCheck> {
    const deadline = performance.now() + this.context.settings.limits.statementTimeout;
    for (let wait = 2; ; wait = Math.min(2 * wait, LONGEST_PAUSE)) {
      const check = await this.tryLook(threadId, namespace);
      if (check) return check;
      if (performance.now() > deadline) {
        throw new UnavailableError(`Another process is still archiving or restoring thread ${quoted(threadId)}`, {
          hint: "Try again.",
        });
      }
      await sleep(wait);
    }
  }

  async close(): Promise<void> {
    await this.announcing;
    await this.db.close();
  }

  private async tryLook(threadId: string, namespace: string): Promise<ThreadCheck | null> {
    if (!this.catalogued) {
      if ((await catalogVersion(this.db)) === 0) return NO_CATALOG;
      await requireCatalog({ ...this.context, db: this.db });
      this.catalogued = true;
    }
    this.announce();
    try {
      return await checkThread(this.db, this.saver.schema, threadId, namespace);
    } catch (error) {
      if (!MISSING.includes(sqlState(error) ?? "") || (await catalogVersion(this.db)) > 0) throw error;
      this.catalogued = false;
      return NO_CATALOG;
    }
  }

  private announce(): void {
    if (performance.now() - this.announcedAt < ANNOUNCE_EVERY) return;
    this.announcedAt = performance.now();
    // Only `doctor` reads it, so no call waits for it or fails with it.
    this.announcing = announceSaver(this.db, this.saver.schema).catch(() => {});
  }
}
