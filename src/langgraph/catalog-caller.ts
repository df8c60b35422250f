import { UnavailableError, UsageError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import { quoted } from "../base/text.js";
import { sqlState } from "../db/postgres-errors.js";
import type { Settings } from "../settings/settings.js";
import type { RunStatements, SaverAnswer, SaverCall } from "./saver-call.js";
import { callForSaver, saverCallSql } from "./saver-call.js";

const NO_CATALOG = { next: "ok", epoch: 0, bound: false, keys: [] } satisfies Partial<SaverAnswer>;
/** Postgres's codes for no such schema, no such function, and no right to call it. */
export const NOT_SET_UP = ["3F000", "42883", "42501"];
const LONGEST_PAUSE = 200;

/** Reports each read or write to the catalog, on the saver's own connection, and returns what the wrapper must do next. */
export class CatalogCaller {
  private lastWorked = false;

  constructor(
    private readonly run: RunStatements,
    private readonly settings: Pick<Settings, "schema" | "limits">,
    /** Makes the catalog, upgrades it or grants its use, as far as it can. Returns whether there is one. */
    private readonly setUp: () => Promise<boolean>,
  ) {}

  /** Waits for an archive or a restore in progress, holding no connection meanwhile. */
  async call(threadId: string, call: SaverCall): Promise<SaverAnswer> {
    const deadline = performance.now() + this.settings.limits.statementTimeout;
    for (let wait = 2; ; wait = Math.min(2 * wait, LONGEST_PAUSE)) {
      const answer = await this.tryCall(threadId, call);
      if (answer) return answer;
      if (performance.now() > deadline) {
        throw new UnavailableError(`Another process is still archiving or restoring thread ${quoted(threadId)}`, {
          hint: "Try again.",
        });
      }
      await sleep(wait);
    }
  }

  /**
   * The call as a statement for a write's own transaction. Undefined until a call has worked, since a
   * statement that fails would undo the write.
   */
  statementFor(threadId: string, call: SaverCall): string | undefined {
    return this.lastWorked ? saverCallSql(this.settings.schema, threadId, call) : undefined;
  }

  private async tryCall(threadId: string, call: SaverCall, afterSetUp = false): Promise<SaverAnswer | null> {
    try {
      const answer = await callForSaver(this.run, this.settings.schema, threadId, call);
      this.lastWorked = true;
      return answer;
    } catch (cause) {
      this.lastWorked = false;
      if (!NOT_SET_UP.includes(sqlState(cause) ?? Object(cause).code)) throw cause;
      if (!afterSetUp) return (await this.setUp()) ? this.tryCall(threadId, call, true) : { ...NO_CATALOG, threadId };
      throw new UsageError("The saver's role may not call coldthread.saver_call", {
        hint: "Have the catalog's owner run `coldthread init`, or an administrator the output of `coldthread init --print-sql`.",
        cause,
      });
    }
  }
}
