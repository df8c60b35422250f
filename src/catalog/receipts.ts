import type { Sql } from "../db/sql.js";

export interface StoredReceipt {
  idDigest: string;
  /** Encrypted, in base64. */
  content: string;
  pendingId: string | null;
}

const FIELDS = `id_digest as "idDigest", encode(content, 'base64') as content, pending_id as "pendingId"`;

export async function readStoredReceipt(sql: Sql, idDigest: string): Promise<StoredReceipt | undefined> {
  return (
    await sql.query<StoredReceipt>(`select ${FIELDS} from coldthread.receipts where id_digest = $1`, [idDigest])
  )[0];
}

export async function* receiptPages(sql: Sql): AsyncGenerator<StoredReceipt[]> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const page: StoredReceipt[] = await sql.query<StoredReceipt>(
      `select ${FIELDS} from coldthread.receipts where id_digest > $1 order by id_digest limit 16`,
      [after],
    );
    yield page;
    after = page.at(-1)?.idDigest;
  }
}

export async function pendingReceiptIds(sql: Sql): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    "select pending_id as id from coldthread.receipts where pending_id is not null",
  );
  return rows.map(({ id }) => id);
}

/** One that is settled stays as it is. */
export async function writeStoredReceipt(sql: Sql, { idDigest, content, pendingId }: StoredReceipt): Promise<void> {
  await sql.query(
    `insert into coldthread.receipts as r values ($1, decode($2, 'base64'), $3)
     on conflict (id_digest) do update set content = excluded.content, pending_id = $3 where r.pending_id is not null`,
    [idDigest, content, pendingId],
  );
}

export async function dropStoredReceipt(sql: Sql, idDigest: string): Promise<void> {
  await sql.query("delete from coldthread.receipts where id_digest = $1", [idDigest]);
}
