import { expect, test } from "vitest";
import { perTable, readShapes, type TableShape } from "../../src/checkpoints/layout.js";
import { damaged } from "../../src/format/bytes.js";
import { parseHeader } from "../../src/format/header.js";
import { createDatabase } from "../support/postgres.js";
import { headerFor, SMALL } from "./build.js";

const parse = (header: unknown) => parseHeader(Buffer.from(JSON.stringify(header)), damaged);

test("whatever Postgres says of a table is accepted", async () => {
  const db = await createDatabase();
  // A negative scale came with Postgres 15.
  const [{ scale }] = await db.admin(
    "select case when current_setting('server_version_num')::int < 150000 then 2 else -2 end as scale",
  );
  await db.admin(`create schema "My Schema"; create type "My Schema"."my ""type""" as enum ('a;b');
    create table checkpoints (thread_id varchar(36), "; drop -- ""é""\n" numeric(10,2) default -1.5,
      a timestamp(3) with time zone default now() - interval '1 day', b text[] default array['x', 'y'],
      c "My Schema"."my ""type"""[] default '{a;b}', d double precision, e interval day to second(3), f "char",
      g bit varying(5) default B'101', h time without time zone, i numeric(5,${scale}), j serial, k character(2),
      l text default 'it''s \\ $$ -- /*', m jsonb default jsonb_build_object('a', 1), n interval(2),
      o int default case when random() > 0.5 then 1 else 2 end, p int generated always as identity,
      q int generated always as (1) stored, r date default date '2020-01-01', primary key (thread_id, q))`);
  const shape = (await readShapes({ query: db.admin as never }, "public")).checkpoints as TableShape;
  expect(shape.columns).toHaveLength(19);
  shape.columns.push(
    ...["vector(3)", "geometry(Point,4326)"].map((type) => ({ name: type, type, notNull: false, default: null })),
  );
  const metadata = JSON.parse('{"__proto__": "kept", "absent": null}');
  const header = headerFor(SMALL, { tables: perTable(() => shape), threadId: "", schema: 'a "b".c', metadata });
  expect(JSON.stringify(parse(header).metadata)).toBe(JSON.stringify(metadata));
  expect(parse(header)).toEqual(header);
});

test.each([
  ...["text); drop table x; --", "text, extra int", "text default f()", "text(1--)", '"a"" ', "text\n", ""].map(
    (type) => ({ type }),
  ),
  ...[
    "1); drop table x",
    "1; select 1",
    "1, extra int",
    "1 -- x",
    "1 /*",
    "$$x$$",
    "E'\\'' || '",
    "'open",
    "(1",
    "1) + (2",
  ].map((text) => ({ default: text })),
  ...["", "a\0b", "x".repeat(64), "thread_id"].map((name) => ({ name })),
])("refuses a column with %j", (change) => {
  const header = headerFor(SMALL);
  Object.assign(header.tables.checkpoints.columns[0] ?? {}, change);
  expect(() => parse(header)).toThrow(/no valid tables\.checkpoints\.columns(\.0\.\w+)?$/);
});

test.each([
  { format: "other" },
  { version: "2" },
  { generation: 0 },
  { parent: 1 },
  { kind: "some" },
  { archivedAt: "2026-13-01T00:00:00Z" },
  { threadId: "a\0" },
  { metadata: { key: {} } },
  { rows: perTable(() => -1) },
  { tables: perTable(() => ({ columns: [], primaryKey: [], indexes: [] })) },
])("refuses a header with %j", (change) => {
  expect(() => parse({ ...headerFor(SMALL), ...change })).toThrow(`no valid ${Object.keys(change)}`);
});
