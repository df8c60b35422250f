// Seals journal entries into the hash chain, and reads them back.

import { createHash } from "node:crypto";
import { inflateSync } from "node:zlib";
import type { Sql } from "../db/database.js";
import { BATCH, dropUnneededNames, MAX_BATCH_ENTRIES } from "./journal.js";
import { takeJournalLock } from "./locks.js";

/** What an entry says, whatever its position in the chain. */
export interface EntryContent {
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
export interface ChainHead {
  seq: number;
  hash: string;
}

/** An entry as the chain and the store's copies have it. */
export interface ChainedEntry extends EntryContent, ChainHead {
  prev: string;
}

export interface SealedEntry extends ChainedEntry {
  note: string | null;
  noteSalt: string | null;
}

/** What a row of the table says: one entry, or what the entries of its batch share. */
export interface RowContent extends EntryContent {
  entries: number;
  batch: Buffer | null;
}

type SealedRow = RowContent & SealedEntry;

/** Both ends are in it. */
export interface EntryRange {
  first: number;
  last: number;
}

export interface EntryFilter {
  /** Whole digests, or their beginnings. */
  digests?: string[] | undefined;
  actor?: string | undefined;
  actions?: string[] | undefined;
  case?: string | undefined;
  since?: Date | undefined;
  /** Exclusive. */
  until?: Date | undefined;
}

/** It begins below 1, so that a forged entry cannot hide there. */
export const WHOLE_CHAIN: EntryRange = { first: Number.MIN_SAFE_INTEGER, last: Number.MAX_SAFE_INTEGER };
export const EMPTY_CHAIN: ChainHead = { seq: 0, hash: "0".repeat(64) };
export const JOURNAL_PAGE = 2000;

export const CONTENT_COLUMNS: string = `to_char(at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') as at, actor,
  case_name as "case", action, thread_digest as thread, details, encode(note_hash, 'hex') as "noteHash", entries, batch`;
/** Sort by `journal.seq`: the plain name would mean the converted column, which has no index. */
const ENTRY_COLUMNS = `seq::float8 as seq, ${CONTENT_COLUMNS}, encode(prev, 'hex') as prev,
  encode(hash, 'hex') as hash, note, encode(note_salt, 'hex') as "noteSalt"`;

/** RFC 8785, for values that came from JSON. */
export function canonicalJson(value: unknown): string {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(canonicalJson).join(",")}]`;
  let members = "";
  for (const name of Object.keys(value).sort()) {
    members += `,${JSON.stringify(name)}:${canonicalJson((value as Record<string, unknown>)[name])}`;
  }
  return `{${members.slice(1)}}`;
}

export function entryContentOf({
  at,
  actor,
  case: caseName,
  action,
  thread,
  details,
  noteHash,
}: EntryContent): EntryContent {
  return { at, actor, case: caseName, action, thread, details, noteHash };
}

export function chainedEntryOf(entry: ChainedEntry): ChainedEntry {
  return { seq: entry.seq, ...entryContentOf(entry), prev: entry.prev, hash: entry.hash };
}

/** An entry's canonical JSON, in two halves, between which its hash belongs. Written out, since every entry comes here often. */
function halvesOf(entry: Omit<ChainedEntry, "hash">): [string, string] {
  const json = canonicalJson;
  return [
    `{"action":${json(entry.action)},"actor":${json(entry.actor)},"at":${json(entry.at)},"case":${json(entry.case)},"details":${json(entry.details)},`,
    `"noteHash":${json(entry.noteHash)},"prev":${json(entry.prev)},"seq":${json(entry.seq)},"thread":${json(entry.thread)}}`,
  ];
}

export function entryHashOf(entry: Omit<ChainedEntry, "hash">): string {
  return createHash("sha256").update(halvesOf(entry).join("")).digest("hex");
}

/** The entry as a copy has it, without the line's end. */
export function lineOf(entry: ChainedEntry): string {
  return halvesOf(entry).join(`"hash":${JSON.stringify(entry.hash)},`);
}

export function noteHashOf(salt: string, note: string): string {
  return createHash("sha256").update(Buffer.from(salt, "hex")).update(note).digest("hex");
}

export async function readChainHead(sql: Sql): Promise<ChainHead> {
  const [head] = await sql.query<ChainHead>(
    `select seq::float8 as seq, coalesce(encode(hash, 'hex'), '') as hash from coldthread.journal
      where seq is not null order by journal.seq desc limit 1`,
  );
  return head ?? EMPTY_CHAIN;
}

/** The entries that a row of the table holds: itself, or a batch. */
export function contentsOfRow(row: RowContent): EntryContent[] {
  const shared = entryContentOf(row);
  if (!row.batch && row.entries === 1) return [shared];
  // Queries go by columns that no hash covers. A row that has them wrong reads as one entry, which fails its hash.
  if (!isWellFormedBatch(row)) return [{ ...shared, details: { ...row.details, entries: row.entries } }];
  const batch = parseBatch(row.batch);
  return Array.from({ length: row.entries }, (_, at) => {
    const { action = row.action, thread = null, details = row.details } = batch[at] ?? {};
    return { ...shared, action, thread, details };
  });
}

function isWellFormedBatch(row: RowContent): row is RowContent & { batch: Buffer } {
  const { batch, entries, action, thread, details } = row;
  const isBlank = action === BATCH && thread === null && canonicalJson(details) === "{}";
  return batch !== null && isBlank && entries >= 1 && entries <= MAX_BATCH_ENTRIES;
}

function parseBatch(bytes: Buffer): Partial<EntryContent>[] {
  try {
    return [...JSON.parse(inflateSync(bytes).toString())];
  } catch {
    // Each of its entries then reads as the row itself, and the batch fails its hash like any that was edited.
    return [];
  }
}

function chainAfter(head: ChainHead, contents: EntryContent[]): ChainedEntry[] {
  let { seq, hash } = head;
  return contents.map((content) => {
    const entry = { seq: ++seq, ...content, prev: hash, hash };
    entry.hash = entryHashOf(entry);
    hash = entry.hash;
    return entry;
  });
}

/** A batch's last entry has the row's hash, whatever its content, so that a change to the batch shows there. */
function entriesOfRow(row: SealedRow): SealedEntry[] {
  if (!row.batch && row.entries === 1) return [{ ...chainedEntryOf(row), note: row.note, noteSalt: row.noteSalt }];
  const contents = contentsOfRow(row);
  return chainAfter({ seq: row.seq - contents.length, hash: row.prev }, contents).map((entry) =>
    Object.assign(entry, {
      hash: entry.seq === row.seq ? row.hash : entry.hash,
      note: row.note,
      noteSalt: row.noteSalt,
    }),
  );
}

/** True for a row with an entry between $1 and $2. */
export const ROW_IN_RANGE: string = `seq between $1 and $2::bigint + ${MAX_BATCH_ENTRIES} and seq - greatest(entries, 1) < $2`;

/** Those of the range's entries that the table has. */
export async function readEntryRange(sql: Sql, { first, last }: EntryRange): Promise<SealedEntry[]> {
  const rows = await sql.query<SealedRow>(
    `select ${ENTRY_COLUMNS} from coldthread.journal where ${ROW_IN_RANGE} order by journal.seq`,
    [first, last],
  );
  return rows.flatMap(entriesOfRow).filter(({ seq }) => seq >= first && seq <= last);
}

export interface EntryPage {
  /** In order. A batch comes whole, so some may be outside the filter or the range. */
  entries: SealedEntry[];
  /** The part of the range whose matching rows are all here. */
  covered: EntryRange;
  /** Null at the end. */
  rest: EntryRange | null;
}

/** The table's first entries in the range that may match. */
export async function findEntryPage(
  sql: Sql,
  filter: EntryFilter,
  range: EntryRange,
  { newestFirst, pageSize = JOURNAL_PAGE }: { newestFirst?: boolean | undefined; pageSize?: number } = {},
): Promise<EntryPage> {
  const values: unknown[] = [range.first, range.last, pageSize];
  const terms = [ROW_IN_RANGE];
  const where = (value: unknown, term: (bound: string) => string): void => {
    if (value !== undefined) terms.push(term(`$${values.push(value)}`));
  };
  const digests = filter.digests && (await completeDigests(sql, filter.digests));
  where(digests, (list) => `(thread_digest = any(${list}) or thread_digest is null and action = '${BATCH}')`);
  where(filter.actor, (actor) => `actor = ${actor}`);
  where(filter.actions && [...filter.actions, BATCH], (actions) => `action = any(${actions})`);
  where(filter.case, (name) => `case_name = ${name}`);
  where(filter.since, (time) => `at >= ${time}`);
  where(filter.until, (time) => `at < ${time}`);
  const order = `order by journal.seq ${newestFirst ? "desc" : "asc"}`;
  const rows = await sql.query<SealedRow>(
    `select ${ENTRY_COLUMNS} from (select *, sum(entries) over (${order}) - entries as before from (
        select * from coldthread.journal where ${terms.join(" and ")} ${order} limit $3) journal) journal
      where before < $3 ${order}`,
    values,
  );
  const entries = rows.flatMap((row) => (newestFirst ? entriesOfRow(row).reverse() : entriesOfRow(row)));
  const end = rows.at(-1);
  if (!end || rows.reduce((sum, row) => sum + row.entries, 0) < pageSize)
    return { entries, covered: range, rest: null };
  const cut = newestFirst ? Math.max(end.seq - end.entries, range.first - 1) : Math.min(end.seq, range.last);
  const parts = [
    { ...range, last: cut },
    { ...range, first: cut + 1 },
  ];
  const [covered, rest] = (newestFirst ? parts.reverse() : parts) as [EntryRange, EntryRange];
  return { entries, covered, rest: rest.first <= rest.last ? rest : null };
}

/** The whole digests, and those in the table that begin with any of the others. */
async function completeDigests(sql: Sql, digests: string[]): Promise<string[]> {
  const starts = digests.filter(({ length }) => length < 64);
  if (starts.length === 0) return digests;
  const rows = await sql.query<{ digest: string }>(
    `select distinct thread_digest as digest from unnest($1::text[]) start
      join coldthread.journal on thread_digest >= start and thread_digest < start || 'g'`,
    [starts],
  );
  return [...digests, ...rows.map(({ digest }) => digest)];
}

export async function countUnsealed(sql: Sql): Promise<number> {
  const [row] = await sql.query<{ count: number }>(
    "select sum(entries)::int as count from coldthread.journal where seq is null",
  );
  return row?.count ?? 0;
}

/**
 * Seals a page of committed entries, and returns how many that was. An entry that commits late gets a later position
 * than its id would suggest, which is why the chain has numbers of its own. The chain goes on from `floor` if the table
 * ends before that.
 */
export async function sealPage(tx: Sql, floor: ChainHead = EMPTY_CHAIN): Promise<number> {
  await takeJournalLock(tx);
  // A locked entry is having its note erased, and whoever does that seals next.
  const unsealed = await tx.query<RowContent & { id: string }>(
    `select id, ${CONTENT_COLUMNS} from (select *, sum(entries) over (order by id) - entries as before from (
        select * from coldthread.journal where seq is null order by id limit $1 for update skip locked) locked) journal
      where before < $1 order by id`,
    [JOURNAL_PAGE],
  );
  let head = await readChainHead(tx);
  if (head.seq < floor.seq) head = floor;
  const sealed: EntryContent[] = [];
  const positions = unsealed.map((row) => {
    const [prev, contents] = [head.hash, contentsOfRow(row)];
    sealed.push(...contents);
    head = chainAfter(head, contents).at(-1) ?? head;
    return { id: row.id, prev, seq: head.seq, hash: head.hash };
  });
  await writeChainPositions(tx, positions);
  await dropUnneededNames(
    tx,
    sealed.flatMap(({ thread }) => thread ?? []),
  );
  return sealed.length;
}

/** Gives unsealed rows their positions in the chain, and makes their notes due for the store. */
export async function writeChainPositions(
  tx: Sql,
  positions: (ChainHead & { id: string; prev: string })[],
): Promise<void> {
  if (positions.length === 0) return;
  await tx.query(
    `with sealed as (
        update coldthread.journal set seq = place.seq, prev = decode(place.prev, 'hex'), hash = decode(place.hash, 'hex')
        from json_to_recordset($1) place(id bigint, seq bigint, prev text, hash text)
        where journal.id = place.id and journal.id = any($2) returning journal.id, note)
      insert into coldthread.journal_notes select id from sealed where note is not null on conflict do nothing`,
    [JSON.stringify(positions), positions.map(({ id }) => id)],
  );
}
