// Drops from the journal's table the routine entries that the store has, and keeps an index of the copies that hold them.

import { createHash } from "node:crypto";
import { includesSorted } from "../base/collections.js";
import type { Sql } from "../db/database.js";
import { BATCH, ROUTINE_ACTIONS } from "./journal.js";
import type { ChainedEntry, EntryContent, EntryFilter, EntryRange } from "./journal-chain.js";
import { JOURNAL_COPY_COLUMNS, type JournalCopy } from "./journal-copies.js";

/** What tells, without reading a copy, whether it may have an entry that a filter wants. */
export interface CopyIndex {
  firstAt: Date;
  lastAt: Date;
  /** 32 bits for each thread, action, actor and case of its routine entries, in order. */
  terms: number[];
}

/** `&&` compares every pair of terms, so more than this are looked up in a hash table. */
const FEW_TERMS = 8;
const TERM_DIGITS = 8;
const COPIES_A_PAGE = 64;

/** Whether the entry may leave the table once the store has it. */
export function isRoutine({ action, noteHash, details }: EntryContent): boolean {
  return ROUTINE_ACTIONS.has(action) && noteHash === null && details?.cause !== "even if forgotten";
}

/** `isRoutine` for a row `e`, less what a rebuild needs to tell what became of a forgotten thread. */
const MAY_BE_DROPPED = `action = any('{${[BATCH, ...ROUTINE_ACTIONS]}}') and note_hash is null
  and details->>'cause' is distinct from 'even if forgotten'
  and not (action in ('restore', 'expire')
    and exists (select from coldthread.journal where thread_digest = e.thread_digest and action = 'forget' offset 0))`;

export function indexOfEntries(entries: ChainedEntry[]): CopyIndex {
  const times = entries.map(({ at }) => Date.parse(at));
  const routine = entries.filter(isRoutine);
  const valuesOf = (field: "thread" | "action" | "actor" | "case"): string[] => [
    ...new Set(routine.flatMap((entry) => entry[field] ?? [])),
  ];
  const terms = [
    ...valuesOf("thread").map(termOfDigest),
    ...(["action", "actor", "case"] as const).flatMap((field) => valuesOf(field).map((text) => termOf(field, text))),
  ];
  return {
    firstAt: new Date(Math.min(...times)),
    lastAt: new Date(Math.max(...times)),
    terms: terms.sort((a, b) => a - b),
  };
}

function termOfDigest(digest: string): number {
  return Number.parseInt(digest.slice(0, TERM_DIGITS), 16) | 0;
}

function termOf(field: string, text: string): number {
  return createHash("sha256").update(`${field}\0${text}`).digest().readInt32BE();
}

/** A page of the stored copies that begin after `after`, end by `through`, and have had nothing dropped. */
export function undroppedCopies(sql: Sql, after: number, through: number): Promise<JournalCopy[]> {
  return sql.query(
    `select ${JOURNAL_COPY_COLUMNS} from coldthread.journal_copies
      where first_seq > $1 and last_seq <= $2 and stored and terms is null order by first_seq limit ${COPIES_A_PAGE}`,
    [after, through],
  );
}

/**
 * The caller has the journal's lock, and has just read `entries` from the store and found the copy intact. Does nothing
 * if the copy is no longer on record as stored.
 */
export async function dropRoutineEntries(tx: Sql, copy: JournalCopy, entries: ChainedEntry[]): Promise<void> {
  const { firstAt, lastAt, terms } = indexOfEntries(entries);
  const recorded = await tx.query(
    `update coldthread.journal_copies set first_at = $4, last_at = $5, terms = $6
      where first_seq = $1 and last_seq = $2 and last_hash = decode($3, 'hex') and stored returning 1`,
    [copy.first, copy.last, copy.lastHash, firstAt, lastAt, terms],
  );
  if (recorded.length === 0) return;
  await tx.query(`delete from coldthread.journal e where seq between $1 and $2 and ${MAY_BE_DROPPED}`, [
    copy.first,
    copy.last,
  ]);
}

/** For a copy whose entries are back in the table, as far as anyone still has them. */
export async function clearCopyIndex(tx: Sql, { first }: JournalCopy): Promise<void> {
  await tx.query(
    "update coldthread.journal_copies set first_at = null, last_at = null, terms = null where first_seq = $1",
    [first],
  );
}

/** Undefined unless entries of this very copy were dropped. */
export async function readCopyIndex(sql: Sql, { first, last, lastHash }: JournalCopy): Promise<CopyIndex | undefined> {
  const [index] = await sql.query<CopyIndex>(
    `select first_at as "firstAt", last_at as "lastAt", terms from coldthread.journal_copies
      where first_seq = $1 and last_seq = $2 and last_hash = decode($3, 'hex') and terms is not null`,
    [first, last, lastHash],
  );
  return index;
}

/** Returns a test for whether a thread has dropped entries. It needs no store, and rarely says yes in error. */
export async function openDroppedThreadTest(sql: Sql): Promise<(digest: string) => boolean> {
  const all: number[] = [];
  for (let after: number | undefined = 0; after !== undefined; ) {
    const page: (JournalCopy & CopyIndex)[] = await sql.query(
      `select ${JOURNAL_COPY_COLUMNS}, terms from coldthread.journal_copies
        where first_seq > $1 and terms is not null order by first_seq limit ${COPIES_A_PAGE}`,
      [after],
    );
    for (const { terms } of page) all.push(...terms);
    after = page.at(-1)?.first;
  }
  const sorted = Int32Array.from(all).sort();
  return (digest) => includesSorted(sorted, termOfDigest(digest));
}

/** The copies that overlap the range and may have a dropped entry that the filter wants, in order, a page at a time. */
export async function* droppedCopyPages(
  sql: Sql,
  range: EntryRange,
  filter: EntryFilter = {},
  newestFirst = false,
): AsyncGenerator<JournalCopy[]> {
  const values: unknown[] = [];
  const bind = (value: unknown): string => `$${values.push(value) + 2}`;
  const hasAny = (wanted: number[]): string =>
    wanted.length <= FEW_TERMS
      ? `terms && ${bind(wanted)}::int[]`
      : `exists (select from unnest(terms) term where (term in (select unnest(${bind(wanted)}::int[]))) is true)`;
  const { digests, actions, actor, case: caseName, since, until } = filter;
  const conditions = [
    "terms is not null",
    digests?.every(({ length }) => length >= TERM_DIGITS) && hasAny(digests.map(termOfDigest)),
    actions && hasAny(actions.map((action) => termOf("action", action))),
    actor !== undefined && hasAny([termOf("actor", actor)]),
    caseName !== undefined && hasAny([termOf("case", caseName)]),
    since && `last_at >= ${bind(since)}`,
    until && `first_at < ${bind(until)}`,
  ].filter(Boolean);
  for (let { first, last } = range; first <= last; ) {
    const page = await sql.query<JournalCopy>(
      `select ${JOURNAL_COPY_COLUMNS} from coldthread.journal_copies
        where first_seq between coalesce((select max(first_seq) from coldthread.journal_copies where first_seq <= $1), $1) and $2
          and last_seq >= $1 and ${conditions.join(" and ")}
        order by first_seq ${newestFirst ? "desc" : "asc"} limit ${COPIES_A_PAGE}`,
      [first, last, ...values],
    );
    yield page;
    const end = page.at(COPIES_A_PAGE - 1);
    if (!end) return;
    if (newestFirst) last = end.first - 1;
    else first = end.last + 1;
  }
}

/**
 * Whole copies that have every entry of the period, and reach past it on both sides: an entry that was removed from the
 * period's edge, or dated out of it, is then within the range too.
 */
export async function rangeAroundPeriod(sql: Sql, { since, until }: EntryFilter): Promise<EntryRange> {
  const [range] = await sql.query<EntryRange>(
    `with parts as not materialized (
        select seq as first, seq as last, at as first_at, at as last_at from coldthread.journal where seq is not null
        union all select first_seq, last_seq, first_at, last_at from coldthread.journal_copies where terms is not null),
      period as materialized (select
        coalesce(min(first) filter (where last_at >= coalesce($1::timestamptz, '-infinity')), $3) as start,
        coalesce(max(last) filter (where first_at < coalesce($2::timestamptz, 'infinity')), 0) as finish from parts),
      around as materialized (select coalesce(max(last) filter (where last < start), 1) as before,
        coalesce(min(first) filter (where first > finish), $3) as after from parts, period)
      select coalesce((select max(first_seq) from coldthread.journal_copies where first_seq <= before), 1)::float8 as first,
        greatest(after, (select last_seq from coldthread.journal_copies where first_seq <= after
          order by first_seq desc limit 1))::float8 as last
      from around`,
    [since, until, Number.MAX_SAFE_INTEGER],
  );
  return range as EntryRange;
}
