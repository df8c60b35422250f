import type { Sql } from "../db/sql.js";
import type { Transaction } from "../db/transaction.js";
import { ENTRY_COLUMNS, type SealedEntry } from "./journal-chain.js";
import { OF_ERASED_THREAD } from "./journal-names.js";
import { threadDigestSql } from "./thread-digest.js";

export interface Period {
  since?: Date | undefined;
  /** Exclusive. */
  until?: Date | undefined;
}

export interface NamedEntry extends SealedEntry {
  schema: string | null;
  threadId: string | null;
  erased: boolean;
}

const WITHIN = `seq is not null and at >= coalesce($1::timestamptz, '-infinity') and at < coalesce($2::timestamptz, 'infinity')`;
const NAMES = `(select schema_name, thread_id, ${threadDigestSql("schema_name", "thread_id")} collate "C" as digest
    from coldthread.control, (select schema_name, thread_id from coldthread.threads
      union select schema_name, thread_id from coldthread.holds where thread_id is not null
      union select schema_name, thread_id from coldthread.erasure_requests) known) names`;

/** A period's entries in order, up to `last`, each with its thread's id where the catalog still has that. */
export function streamPeriod(tx: Transaction, { since, until }: Period, last: number): AsyncGenerator<NamedEntry> {
  return tx.stream(
    `select ${ENTRY_COLUMNS}, schema_name as schema, thread_id as "threadId", ${OF_ERASED_THREAD} as erased
      from coldthread.journal left join ${NAMES} on digest = thread_digest
      where ${WITHIN} and seq <= $3 order by journal.seq`,
    [since, until, last],
  );
}

/** The period's threads that the catalog cannot name and has not erased: mostly live ones that were only read. */
export async function namelessDigests(sql: Sql, { since, until }: Period, limit: number): Promise<string[]> {
  const rows = await sql.query<{ digest: string }>(
    `select thread_digest as digest from coldthread.journal where ${WITHIN} and thread_digest is not null
      and not ${OF_ERASED_THREAD} except select digest from ${NAMES} limit $3`,
    [since, until, limit],
  );
  return rows.map(({ digest }) => digest);
}
