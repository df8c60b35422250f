import fc from "fast-check";
import { expect, test } from "vitest";
import { streamThread, type TableRows } from "../../src/checkpoints/copy-out.js";
import { readLayout } from "../../src/checkpoints/layout.js";
import { COPY_HEADER, COPY_TRAILER, type CopyRow } from "../../src/db/copy.js";
import { CopyMessages } from "../../src/db/copy-reader.js";
import { writeArchive } from "../../src/format/archive.js";
import { MAX_MEMBER_BYTES } from "../../src/format/header.js";
import { headerFor, runsOf, SMALL } from "../format/build.js";
import { collect, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { pad } from "../support/padding.js";
import { createDatabase, throughPgbouncer } from "../support/postgres.js";
import { hasServer } from "../support/stores.js";

const MB = 1e6;

test("a row's parts announce its size, however the bytes are cut", () => {
  const int = (width: number, value: number) => Buffer.from(value.toString(16).padStart(2 * width, "0"), "hex");
  const message = (type: string, body: Buffer) => Buffer.concat([Buffer.from(type), int(4, body.length + 4), body]);
  const sizes = fc.array(fc.nat(90), { maxLength: 6 });
  const property = fc.property(sizes, fc.integer({ min: 1, max: 70 }), (lengths, step) => {
    const rows = lengths.map((length) => Buffer.concat([int(2, 1), int(4, length), Buffer.alloc(length, "d")]));
    const bodies = [...rows, COPY_TRAILER].map((body, at) => (at ? body : Buffer.concat([COPY_HEADER, body])));
    const data = bodies.flatMap((body) => [message("N", Buffer.alloc(60)), message("d", body)]);
    const end = Buffer.concat([message("c", Buffer.alloc(0)), message("C", Buffer.from("COPY 1\0"))]);
    const wire = Buffer.concat([message("H", Buffer.alloc(5)), ...data, end]);
    const messages = new CopyMessages(40);
    const parts: CopyRow[] = [];
    let at = 0;
    for (; !messages.after && at < wire.length; at += step) parts.push(...messages.add(wire.subarray(at, at + step)));
    expect(Buffer.concat([messages.after, wire.subarray(at)])).toEqual(end);
    for (const row of rows) {
      const own = parts.splice(0, parts.findIndex(({ rest }) => !rest) + 1);
      expect(Buffer.concat(own.flatMap(({ pieces }) => pieces))).toEqual(row);
      expect(own[0].bytes + (own[0].rest ?? 0)).toBe(row.length);
      if (row.length <= 40) expect(own).toHaveLength(1);
      else for (const { bytes } of own) expect(bytes).toBeLessThanOrEqual(step);
    }
    expect(parts).toEqual([]);
  });
  fc.assert(property, { seed: 1, numRuns: 100 });
});

test("a COPY that is empty or whole leaves its connection usable, and one that fails midway throws", async () => {
  const { db } = testContext(await createDatabase());
  const quotients = (from: number, to: number) => `select 1 / n from generate_series(${from}, ${to}) n`;
  await db.transaction(async (tx) => {
    expect(await collect(tx.copyOut(quotients(1, 0)))).toEqual([]);
    expect((await collect(tx.copyOut(quotients(1, 50_000)))).flat()).toHaveLength(50_000);
    expect(await tx.query("select 1 as one")).toEqual([{ one: 1 }]);
  });
  await expect(db.transaction((tx) => collect(tx.copyOut(quotients(-50_000, 1))))).rejects.toThrow(/division by zero/);
});

test("no archive is written if a row's parts do not add up", async () => {
  const runs = [...runsOf(SMALL)];
  const [first, ...others] = runs[0].rows;
  const whole = Buffer.concat(first.pieces);
  const parts = [
    { pieces: [whole.subarray(0, 1)], bytes: 1, rest: MAX_MEMBER_BYTES },
    { pieces: [whole.subarray(1)], bytes: whole.length - 1, rest: 0 },
  ];
  runs[0] = { ...runs[0], rows: [...parts, ...others] };
  await expect(writeArchive(headerFor(SMALL), runs, async () => {}, 1000)).rejects.toThrow(/announced/);
});

test.for(["directly", "through pgbouncer"])(
  "read %s, large rows come in parts and give the same archive",
  async (route, { skip }) => {
    if (route !== "directly" && !hasServer("pgbouncer")) skip();
    const { db } = await databaseWith("a");
    await pad(db, "a", 2, 5 * MB);
    await db.query(`update checkpoints set metadata = metadata || jsonb_build_object('note', repeat('é', ${3 * MB}))
      where parent_checkpoint_id is null;
    update checkpoint_writes set blob = repeat('x', ${5 * MB})::bytea where ctid = '(0,1)'`);
    const context = testContext({ url: route === "directly" ? db.url : throughPgbouncer(db.url) });
    const layout = await readLayout(context.db, "public");
    const read = (partsAbove?: number) =>
      context.db.transaction((tx) => collect(streamThread(tx, layout, "a", partsAbove)));
    const [whole, inParts] = [await read(), await read(MAX_MEMBER_BYTES)];
    const rowsOf = (runs: TableRows[], name?: string) =>
      runs.flatMap(({ table, rows }) => (!name || table === name ? rows : []));
    expect(rowsOf(inParts).filter(({ rest }) => rest === 0)).toHaveLength(4);

    const rows = Object.fromEntries(Object.keys(layout.tables).map((table) => [table, rowsOf(whole, table).length]));
    const header = { ...headerFor(SMALL), threadId: "a", tables: layout.tables, rows };
    const written = (runs: TableRows[]) => writeArchive(header, runs, async () => {}, 20 * MB);
    expect(await written(inParts)).toEqual(await written(whole));
  },
);
