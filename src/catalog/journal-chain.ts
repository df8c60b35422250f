import { createHash } from "node:crypto";
import type { Sql } from "../db/sql.js";
import { dropSpareNames } from "./journal-names.js";
import { takeJournalLock } from "./locks.js";

/** What an entry says, wherever it comes to stand in the chain. */
export interface Deed {
  /** UTC, to the microsecond. */
  at: string;
  actor: string;
  case: string | null;
  action: string;
  /** The thread's digest. */
  thread: string | null;
  details: Record<string, unknown>;
  noteHash: string | null;
}

/** The end of a chain. */
export interface Head {
  seq: number;
  hash: string;
}

/** An entry as the chain and the store's copies have it. */
export interface Link extends Deed, Head {
  prev: string;
}

export interface SealedEntry extends Link {
  note: string | null;
  noteSalt: string | null;
}

export const EMPTY_CHAIN: Head = { seq: 0, hash: "0".repeat(64) };
export const JOURNAL_PAGE = 2000;

export const DEED_COLUMNS: string = `to_char(at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') as at, actor,
  case_name as "case", action, thread_digest as thread, details, encode(note_hash, 'hex') as "noteHash"`;
/** Sort by `journal.seq`: the plain name would mean the converted column, which has no index. */
export const ENTRY_COLUMNS: string = `seq::float8 as seq, ${DEED_COLUMNS}, encode(prev, 'hex') as prev,
  encode(hash, 'hex') as hash, note, encode(note_salt, 'hex') as "noteSalt"`;

/** RFC 8785, for values that came from JSON. */
export function canonicalJson(value: unknown): string {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(canonicalJson).join(",")}]`;
  const members = Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1));
  return `{${members.map(([name, member]) => `${JSON.stringify(name)}:${canonicalJson(member)}`).join(",")}}`;
}

export function deedOf({ at, actor, case: caseName, action, thread, details, noteHash }: Deed): Deed {
  return { at, actor, case: caseName, action, thread, details, noteHash };
}

export function linkOf(entry: Link): Link {
  return { seq: entry.seq, ...deedOf(entry), prev: entry.prev, hash: entry.hash };
}

export function hashOf(entry: Omit<Link, "hash">): string {
  return createHash("sha256")
    .update(canonicalJson({ ...deedOf(entry), seq: entry.seq, prev: entry.prev }))
    .digest("hex");
}

export function noteHashOf(salt: string, note: string): string {
  return createHash("sha256").update(Buffer.from(salt, "hex")).update(note).digest("hex");
}

export async function readHead(sql: Sql): Promise<Head> {
  const [head] = await sql.query<Head>(
    `select seq::float8 as seq, coalesce(encode(hash, 'hex'), '') as hash from coldthread.journal
      where seq is not null order by journal.seq desc limit 1`,
  );
  return head ?? EMPTY_CHAIN;
}

export function readEntries(sql: Sql, after: number, limit: number = JOURNAL_PAGE): Promise<SealedEntry[]> {
  return sql.query(`select ${ENTRY_COLUMNS} from coldthread.journal where seq > $1 order by journal.seq limit $2`, [
    after,
    limit,
  ]);
}

export function readRange(sql: Sql, { first, last }: { first: number; last: number }): Promise<SealedEntry[]> {
  return sql.query(`select ${ENTRY_COLUMNS} from coldthread.journal where seq between $1 and $2 order by journal.seq`, [
    first,
    last,
  ]);
}

export async function countUnsealed(sql: Sql): Promise<number> {
  const [row] = await sql.query<{ count: number }>("select count(*)::int from coldthread.journal where seq is null");
  return row?.count ?? 0;
}

/**
 * Chains a page of what has been committed, and returns how many entries that was. An entry that commits late gets
 * a later place than its id would suggest, which is why the chain has numbers of its own. It goes on from `floor` if
 * the table ends before that.
 */
export async function sealPage(tx: Sql, floor: Head = EMPTY_CHAIN): Promise<number> {
  await takeJournalLock(tx);
  // A locked entry is having its note erased, and whoever does that seals next.
  const unsealed = await tx.query<Deed & { id: string }>(
    `select id, ${DEED_COLUMNS} from coldthread.journal where seq is null order by id limit $1 for update skip locked`,
    [JOURNAL_PAGE],
  );
  let head = await readHead(tx);
  if (head.seq < floor.seq) head = floor;
  const places = unsealed.map((deed) => {
    const place = { seq: head.seq + 1, prev: head.hash };
    head = { seq: place.seq, hash: hashOf({ ...deed, ...place }) };
    return { id: deed.id, prev: place.prev, ...head };
  });
  await placeEntries(tx, places);
  await dropSpareNames(
    tx,
    unsealed.flatMap(({ thread }) => thread ?? []),
  );
  return places.length;
}

/** Gives unsealed entries their places, and makes their notes due for the store. */
export async function placeEntries(tx: Sql, places: (Head & { id: string; prev: string })[]): Promise<void> {
  if (places.length === 0) return;
  await tx.query(
    `with sealed as (
        update coldthread.journal set seq = place.seq, prev = decode(place.prev, 'hex'), hash = decode(place.hash, 'hex')
        from json_to_recordset($1) place(id bigint, seq bigint, prev text, hash text)
        where journal.id = place.id and journal.id = any($2) returning journal.id, note)
      insert into coldthread.journal_notes select id from sealed where note is not null on conflict do nothing`,
    [JSON.stringify(places), places.map(({ id }) => id)],
  );
}
