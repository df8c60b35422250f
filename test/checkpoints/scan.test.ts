import fc from "fast-check";
import { expect, test } from "vitest";
import { TABLE_NAMES } from "../../src/checkpoints/layout.js";
import { scanThreadIds } from "../../src/checkpoints/scan.js";
import { otherCollation } from "../support/postgres.js";
import { emptyTables } from "./surveying.js";

const AWKWARD = ["", " ", "a", "A", "a b", "a-b", "ab", "B", "é", "e\u0301", "\u200b", "10", "2", "'", "\n"];

/** Gives thread number n rows in the tables named by the bits of `n % 7 + 1`. */
async function fill({ query }, ids: string[]) {
  const rows = (bit: number) =>
    `from unnest($1::text[]) with ordinality t(id, n), generate_series(1, 3) i where (n % 7 + 1) & ${bit} > 0`;
  await query(`insert into checkpoints (thread_id, checkpoint_id, checkpoint) select id, i, '{}' ${rows(1)}`, [ids]);
  await query(`insert into checkpoint_blobs select id, '', 'c', i, 'empty' ${rows(2)}`, [ids]);
  await query(`insert into checkpoint_writes select id, '', 'c', 't', i, 'c', 'json', '' ${rows(4)}`, [ids]);
}

test.each(["C", "another"])("yields every id once, in the order of the collation: %s", async (which) => {
  const tables = await emptyTables();
  const collation = which === "C" ? which : await otherCollation(tables);
  expect(await tables.pages()).toEqual([]);
  for (const table of TABLE_NAMES) {
    await tables.query(`alter table ${table} alter thread_id type text collate "${collation}"`);
  }
  const ids = [...new Set([...AWKWARD, ...fc.sample(fc.string({ unit: "grapheme" }), { seed: 3, numRuns: 30 })])];
  await fill(tables, ids);
  const sorted = await tables.query(`select id from unnest($1::text[]) id order by id collate "${collation}"`, [ids]);
  const ordered = sorted.map(({ id }) => id);
  expect(await tables.pages({ pageSize: 1 })).toEqual(ordered.map((id) => [id]));
  expect((await tables.pages({ pageSize: 4 })).flat()).toEqual(ordered);
  expect(await tables.pages({ after: "" })).toEqual([ordered.slice(1)]);
  expect(await tables.pages({ after: ordered[20] })).toEqual([ordered.slice(21)]);
});

test("holds no transaction between pages, and goes on when the last page has been deleted", async () => {
  const tables = await emptyTables();
  await fill(tables, [..."abcde"]);
  const seen = [];
  for await (const page of scanThreadIds(tables.db, await tables.layout(), { pageSize: 2 })) {
    const open =
      "select from pg_stat_activity where datname = $1 and application_name = 'coldthread' and state <> 'idle'";
    expect(await tables.admin(open, [tables.name])).toEqual([]);
    for (const table of TABLE_NAMES) await tables.query(`delete from ${table} where thread_id = any($1)`, [page]);
    seen.push(...page);
  }
  expect(seen).toEqual([..."abcde"]);
});

test("reads only a page's rows from tables that were never analysed", async () => {
  const tables = await emptyTables();
  const ids = Array.from({ length: 7000 }, (_, n) => `thread ${n}`);
  await fill(tables, ids);
  const read = "select sum(seq_tup_read + idx_tup_fetch)::int as rows from pg_stat_xact_user_tables";
  const counts: number[] = [];
  const transaction = tables.db.transaction.bind(tables.db);
  tables.db.transaction = (work, options) =>
    transaction(async (tx) => {
      const [before] = await tx.query(read);
      const result = await work(tx);
      counts.push((await tx.query(read))[0].rows - before.rows);
      return result;
    }, options);

  const { value: page } = await scanThreadIds(tables.db, await tables.layout(), { pageSize: 300 }).next();
  await tables.survey(page);
  expect(counts).toHaveLength(2);
  for (const count of counts) expect(count).toBeLessThan(300 * 10);
});
