import { randomInt, randomUUID } from "node:crypto";
import { findLayout, idType, type Layout } from "../checkpoints/layout.js";
import { timeLiveRead } from "../checkpoints/measure.js";
import { threadAfter } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { sweptSchemas } from "../core/find-threads.js";
import type { Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { MINUTE, SECOND } from "../settings/units.js";

const EVERY = 3 * SECOND;
const AFTER_LAST_SCRAPE = 5 * MINUTE;
/** Also keeps the probe from queueing for long behind a lock. */
const GIVE_UP = 2 * SECOND;
const TIMED_OUT = ["55P03", "57014"];
const FIRST = { text: "", uuid: "00000000-0000-0000-0000-000000000000" };

/** Times the read with which an agent resumes, on one live thread after another, for as long as anyone scrapes. */
export class LiveReads {
  private readonly places = new Map<string, string>();
  private readonly layouts = new Map<string, Layout>();
  private timer: NodeJS.Timeout | undefined;
  private wantedUntil = 0;
  private sampling = false;

  constructor(
    private readonly context: Context,
    private readonly observe: (seconds: number) => void,
  ) {}

  /** Samples now, and for some minutes more. */
  keepSampling(): void {
    this.wantedUntil = performance.now() + AFTER_LAST_SCRAPE;
    if (this.timer) return;
    this.timer = setInterval(() => this.tick(), EVERY).unref();
    this.tick();
  }

  stop(): void {
    clearInterval(this.timer);
    this.timer = undefined;
  }

  private tick(): void {
    if (performance.now() > this.wantedUntil) this.stop();
    if (this.sampling || !this.timer) return;
    this.sampling = true;
    // A database that is down shows in `coldthread_up`.
    void this.sample()
      .catch(() => {})
      .finally(() => {
        this.sampling = false;
      });
  }

  async sample(): Promise<void> {
    const { db, settings } = this.context;
    const schemas = await sweptSchemas(this.context);
    const schema = schemas[randomInt(schemas.length)] ?? settings.schema;
    const elapsed = await db
      .transaction((tx) => this.timeNext(tx, schema), { lockTimeout: GIVE_UP, statementTimeout: GIVE_UP })
      .catch((error: unknown) => (TIMED_OUT.includes(sqlState(error) ?? "") ? GIVE_UP : Promise.reject(error)));
    if (elapsed !== null) this.observe(elapsed / SECOND);
  }

  private async timeNext(sql: Sql, schema: string): Promise<number | null> {
    const layout = this.layouts.get(schema) ?? (await findLayout(sql, schema));
    if (!layout) return null;
    // Reading a layout would sit out a lock that the sample should show, so it is kept for as long as it works.
    this.layouts.delete(schema);
    const near = this.places.get(schema) ?? randomUUID();
    const elapsed = await timeLiveRead(sql, layout, near);
    this.places.set(schema, (await threadAfter(sql, layout, near)) ?? FIRST[idType(layout.tables.checkpoints)]);
    this.layouts.set(schema, layout);
    return elapsed;
  }
}
