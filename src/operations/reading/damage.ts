import type { ArchiveRecord } from "../../catalog/archives.js";
import { type Author, appendJournal } from "../../catalog/journal.js";
import type { Database } from "../../db/database.js";
import { toProblem } from "../../errors.js";
import { MINUTE, SECOND } from "../../settings/duration.js";
import { sleep } from "../../sleep.js";
import type { Log } from "../context.js";

/** A reader may hold the pool's last connection, or a lock that the mark needs, until it has failed. */
const READERS_WAIT = SECOND;

/** Marks archives that a reader found damaged. It has transactions of its own, since the reader's will roll back. */
export class DamageRecorder {
  private readonly writing = new Set<Promise<void>>();

  constructor(
    private readonly db: Database,
    private readonly log: Log,
  ) {}

  /** Never throws. If it returns before the mark is written, that goes on in the background. */
  async record(author: Author, archive: ArchiveRecord, damage: string): Promise<void> {
    const written = new AbortController();
    const writing = this.mark(author, archive, damage)
      .catch((error: unknown) => {
        this.log.warn({ error: toProblem(error).message }, "An archive is damaged, and could not be marked so");
      })
      .finally(() => {
        this.writing.delete(writing);
        written.abort();
      });
    this.writing.add(writing);
    await sleep(READERS_WAIT, written.signal);
  }

  async settled(): Promise<void> {
    await Promise.all(this.writing);
  }

  /** No row matches an upload that was never committed, nor an archive that has been erased or moved meanwhile. */
  private mark(author: Author, archive: ArchiveRecord, damage: string): Promise<void> {
    const { schema, threadId, generation, key, versionId } = archive;
    return this.db.transaction(
      async (tx) => {
        const marked = await tx.query(
          `update coldthread.archives set damage = $3, checked_at = now()
            where key = $1 and version_id is not distinct from $2 and damage is null returning 1`,
          [key, versionId, damage],
        );
        if (marked.length === 0) return;
        await appendJournal(tx, author, [{ action: "damage", thread: { schema, threadId }, details: { generation } }]);
      },
      { lockTimeout: MINUTE },
    );
  }
}
